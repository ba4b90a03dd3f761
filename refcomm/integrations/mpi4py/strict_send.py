"""`--strict-send`: a standard send waits for its receive, which exposes deadlocks that buffering hides."""

from __future__ import annotations

import os
from collections.abc import Container
from types import FrameType
from typing import Any

import mpi4py
from mpi4py import MPI

from refcomm.integrations.mpi4py.interceptor import caller
from refcomm.transports.patching import Method, original

_SYNCHRONOUS = {"Send": "Ssend", "send": "ssend", "Isend": "Issend", "isend": "issend", "Send_init": "Ssend_init"}
_PKL5 = os.path.join(os.path.dirname(mpi4py.__file__), "util", "pkl5.py")


def synchronous(method: Method, tracked: Container[int]) -> Method:
    """What a wrapper is to call in place of one of mpi4py's sends. `tracked` holds the communicators' handles."""
    if method.__name__ not in _SYNCHRONOUS:
        return method
    strict = original(MPI.Comm, _SYNCHRONOUS[method.__name__])

    def send(comm: Any, *args: Any) -> Any:
        is_standard = comm.handle not in tracked or _has_more_parts(caller(2))
        return (method if is_standard else strict)(comm, *args)

    return send


def _has_more_parts(frame: FrameType) -> bool:
    """pkl5 sends an object as several messages, and its matched probe receives none until all have come."""
    if frame.f_code.co_filename != _PKL5 or frame.f_code.co_name != "_send_raw":
        return False
    names = frame.f_locals
    return "bigmpi" not in names or any(names.get("sbuf") is not last for last in names.get("bufs", ())[-1:])
