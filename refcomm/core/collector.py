"""Holds off the garbage collector for the few steps in which a finalizer that waits could never be served."""

from __future__ import annotations

import gc
from threading import get_ident

# The threads that have paused it, and its threshold before. `gc.disable` is left to the program.
_pausing: dict[int, None] = {}
_threshold = 0


def pause_collector() -> None:
    global _threshold
    _pausing[get_ident()] = None
    if threshold := gc.get_threshold()[0]:
        _threshold = threshold
        gc.set_threshold(0)


def resume_collector() -> None:
    """Does nothing if this thread has not paused it."""
    global _threshold
    _pausing.pop(get_ident(), None)
    if _threshold and not _pausing:
        earlier, _threshold = _threshold, 0
        # The program may have set one of its own meanwhile.
        gc.set_threshold(gc.get_threshold()[0] or earlier)
