"""The UCC backend: libucc through ctypes, with MPI for start-up."""
