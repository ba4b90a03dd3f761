"""Gives MPI a device pointer in a process of its own, because an MPI that cannot take one crashes."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import resource
import signal
import tempfile
from multiprocessing.connection import Connection

import numpy as np

from refcomm.api.gpus import select_gpu
from refcomm.buffers import cuda
from refcomm.runtime.launchers import leave_launch
from refcomm.transports.startup import start_mpi

# Whether it worked, or None if it could not be tried; and what happened.
Outcome = tuple[bool | None, str]

# Enough to leave the path that MPI keeps for small messages.
_ELEMENTS = 1 << 17


def try_device_pointer(limit: float) -> Outcome:
    """Call this before CUDA or MPI has been started, since neither survives a fork."""
    outcome: Outcome = None, "not tried: CUDA did not start"
    news, child_end = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        child = multiprocessing.get_context("fork").Process(target=_try, args=(child_end, scratch, limit))
        child.start()
        child.join()
    while news.poll():
        outcome = news.recv()
    if outcome[0] is False and (code := child.exitcode):
        how = f"exit status {code}" if code > 0 else signal.strsignal(-code)
        return False, "hung" if code == -signal.SIGALRM else f"crashed ({how})"
    return outcome


def _try(news: Connection, scratch: str, limit: float) -> None:
    """Each step first says what is to be made of a death in it."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, limit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for output in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    gpu, values = cuda.gpu(select_gpu()), np.arange(_ELEMENTS)
    with gpu.current():
        arrays = gpu.from_host(values), gpu.from_host(np.zeros_like(values))

    news.send((None, "not tried: MPI does not start without its launcher"))
    # Or it would join the job in its parent's place.
    leave_launch()
    os.environ["TMPDIR"] = scratch
    start_mpi()
    mpi = importlib.import_module("mpi4py.MPI")

    news.send((False, "crashed"))
    source, target = (mpi.buffer.fromaddress(gpu.pointer(array), array.nbytes) for array in arrays)
    try:
        mpi.COMM_SELF.Sendrecv(source, 0, recvbuf=target)
    except mpi.Exception as error:
        news.send((False, f"failed ({str(error).splitlines()[0]})"))
    else:
        gpu.synchronize()
        is_right = gpu.fetch(target.address, values.nbytes).tobytes() == values.tobytes()
        news.send((is_right, "worked" if is_right else "gave wrong values"))
    mpi.Finalize()
