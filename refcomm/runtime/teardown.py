"""The program's exit handlers may still communicate, so a rank finishes only after them."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable

_handlers: list[Callable[[], None]] = []


class _Last:
    """Python releases its exit handlers once all have run, so this one's finalizer comes after every other."""

    was_called = False

    def __call__(self) -> None:
        self.was_called = True

    def __del__(self) -> None:
        # One that was registered during the exit is never called. `atexit._clear()` has a caller, and is no exit.
        if self.was_called or sys._getframe().f_back is None:
            for handler in _handlers:
                handler()


def after_exit_handlers(handler: Callable[[], None]) -> None:
    """Call `handler` at exit, after all of the program's handlers and after those given here earlier."""
    if not _handlers:
        atexit.register(_Last())
    _handlers.append(handler)
