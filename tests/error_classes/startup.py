"""Errors in starting and ending MPI. A process does that once, so each twin needs a job of its own."""

import mpi4py

mpi4py.rc(initialize=False, finalize=False)

from mpi4py import MPI  # noqa: E402


def call_before_init(comm, faulty):
    """CorrBench MisplacedCall Send; MBI OutOfInitFini."""
    if faulty:
        comm.Send(b"early", 0)  # at: call_before_init
    MPI.Init()
    MPI.Finalize()


def call_after_finalize(comm, faulty):
    """MBI OutOfInitFini."""
    MPI.Init()
    MPI.Finalize()
    if faulty:
        comm.Barrier()  # at: call_after_finalize


def missing_finalize(comm, faulty):
    """CorrBench MissingCall Finalize."""
    MPI.Init()  # at: missing_finalize
    comm.Barrier()
    if not faulty:
        MPI.Finalize()
