"""Errors in one-sided communication."""

import contextlib

import numpy as np
from mpi4py import MPI


@contextlib.contextmanager
def window(comm):
    """Four doubles on each rank. It is not freed after an exception, which would hide that behind a second fault."""
    win = MPI.Win.Allocate(32, 8, comm=comm)
    yield win
    win.Free()


def invalid_window(comm, faulty):
    """MBI InvalidWindow."""
    with window(comm) as win:
        (MPI.WIN_NULL if faulty else win).Fence()  # at: invalid_window


def window_leak(comm, faulty):
    """CorrBench ArgError WinCreate-OverwriteWin."""
    win = MPI.Win.Allocate(32, 8, comm=comm)  # at: window_leak
    if not faulty:
        win.Free()


def window_memory_freed(comm, faulty):
    """CorrBench MisplacedCall WinFree-bufferFree, ArgError WinCreate-invalidBuffer."""
    memory = MPI.Alloc_mem(32)
    win = MPI.Win.Create(memory, 8, comm=comm)  # at: window_memory_freed
    if faulty:
        MPI.Free_mem(memory)
    win.Free()
    if not faulty:
        MPI.Free_mem(memory)


def access_outside_window(comm, faulty):
    """CorrBench ArgError InvalidAccess."""
    data = np.zeros(4)
    with window(comm) as win:
        win.Fence()
        if comm.rank == 0:
            win.Get(data, 1, (2 if faulty else 0, 4, MPI.DOUBLE))  # at: access_outside_window
        win.Fence()


def target_type_mismatch(comm, faulty):
    """CorrBench ArgMismatch Put-type, Get-type, ArgError SizeNotMatching; MBI DatatypeMatching."""
    data = np.ones(4)
    with window(comm) as win:
        win.Fence()
        if comm.rank == 0:
            win.Put(data, 1, (0, 4, MPI.INT64_T if faulty else MPI.DOUBLE))  # at: target_type_mismatch
        win.Fence()


def access_without_epoch(comm, faulty):
    """CorrBench MissingCall Fence, MisplacedCall WinFence; MBI MissingStart."""
    data = np.ones(4)
    with window(comm) as win:
        if not faulty:
            win.Fence()
        if comm.rank == 0:
            win.Put(data, 1)  # at: access_without_epoch
        win.Fence()


def epoch_never_closed(comm, faulty):
    """CorrBench MissingCall WinFence; MBI MissingWait."""
    data = np.ones(4)
    with window(comm) as win:
        win.Fence()
        if comm.rank == 0:
            win.Put(data, 1)  # at: epoch_never_closed
        if not faulty:
            win.Fence()


def epoch_within_epoch(comm, faulty):
    """CorrBench MisplacedCall WinLock; MBI MissingWait."""
    data = np.ones(2)
    with window(comm) as win:
        win.Fence()
        if comm.rank == 0:
            win.Put(data, 1, 0)
        if not faulty:
            win.Fence(MPI.MODE_NOSUCCEED)
        comm.Barrier()  # The target must have left its fence before it is locked.
        if comm.rank == 0:
            win.Lock(1)  # at: epoch_within_epoch
            win.Put(data, 1, 2)
            win.Unlock(1)
        if faulty:
            win.Fence(MPI.MODE_NOSUCCEED)


def false_fence_assertion(comm, faulty):
    """CorrBench ArgError WinFence-assert."""
    data = np.ones(4)
    with window(comm) as win:
        win.Fence()
        if comm.rank == 0:
            win.Put(data, 1)
        win.Fence(MPI.MODE_NOPRECEDE if faulty else 0)  # at: false_fence_assertion


def origin_buffer_written(comm, faulty):
    """CorrBench MisplacedCall bufferModification; MBI LocalConcurrency."""
    data = np.ones(4)
    with window(comm) as win:
        win.Fence()
        if comm.rank == 0:
            win.Put(data, 1)  # at: origin_buffer_written
            if faulty:
                data[0] = 7
        win.Fence()


def conflicting_accesses(comm, faulty):
    """MBI GlobalConcurrency."""
    data = np.full(1, float(comm.rank))
    with window(comm) as win:
        win.Fence()
        if comm.rank != 0:
            win.Put(data, 0, 0 if faulty else comm.rank)  # at: conflicting_accesses
        win.Fence()
