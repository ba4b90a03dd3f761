"""Ends a job, or sets this process's exit status, when ordinary means would hang or lose output."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

STATUS = 1


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def abort_job(
    abort: Callable[[int], None], at_once: bool = True, meanwhile: Callable[[], Iterable[object]] = tuple
) -> NoReturn:
    """One rank aborts at once. The others follow only if that has not reached them, as when a link is cut."""
    pause = 0.3 if at_once else 3.0
    # Flushing or aborting may hang, with the GIL held. This timer needs neither a signal nor the GIL.
    faulthandler.dump_traceback_later(pause + 3, exit=True, file=os.open(os.devnull, os.O_WRONLY))
    flush_output()
    # The launcher needs a moment to forward what was written, and the peers to hear of the end.
    deadline = time.monotonic() + pause
    while time.monotonic() < deadline:
        list(meanwhile())
        time.sleep(0.01)
    try:
        abort(STATUS)
    finally:
        # MPICH's Abort can return.
        os._exit(STATUS)


def fail_at_exit() -> None:
    """Make the process exit with STATUS after Python and MPI have shut down in good order."""
    libc = ctypes.CDLL(None)
    register = libc["__cxa_atexit"]
    # The last to be registered runs first.
    register(libc._exit, ctypes.c_void_p(STATUS), None)
    register(libc.fflush, None, None)
