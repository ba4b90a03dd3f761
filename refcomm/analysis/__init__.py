"""From records to findings. Pure: the live watchdog and `refcomm analyze` share it, and it needs no MPI."""
