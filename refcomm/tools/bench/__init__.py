"""`refcomm bench`: times each collective, checks its values, and compares it with plain mpi4py and gloo."""
