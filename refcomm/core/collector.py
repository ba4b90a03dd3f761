"""Holds off the garbage collector for the few steps in which a finalizer that waits could never be served."""

from __future__ import annotations

import gc
from threading import get_ident

# The threads that have paused it, and whether it was running before.
_pausing: dict[int, None] = {}
_was_running = False


def pause_collector() -> None:
    global _was_running
    _pausing[get_ident()] = None
    if gc.isenabled():
        _was_running = True
        gc.disable()


def resume_collector() -> None:
    """Does nothing if this thread has not paused it."""
    global _was_running
    _pausing.pop(get_ident(), None)
    if _was_running and not _pausing:
        _was_running = False
        gc.enable()
