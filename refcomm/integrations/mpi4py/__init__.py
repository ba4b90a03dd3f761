"""Tracking of unchanged mpi4py programs, for `refcomm run`."""
