"""The program's code that runs as Python shuts down. It may still communicate, so a rank finishes only after it."""

from __future__ import annotations

import atexit
import ctypes
import gc
import sys
from collections.abc import Callable
from functools import cache
from threading import get_ident
from types import FunctionType, GeneratorType
from typing import Any

from refcomm.analysis import wording
from refcomm.monitor.sites import outwards

_COMMUNICATING = ("mpi4py", "refcomm")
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


def run_finalizers() -> None:
    """Run the `__del__` methods, and close the generators, that might communicate.

    Python would do so only after it has stopped the watchdog's thread, and will not do so again.
    """
    gc.unfreeze()
    if not _awaiting_finalization():
        return
    # As at Python's own teardown, a collection puts each object before those that only it holds.
    gc.collect()
    for item in _awaiting_finalization():
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))


def _awaiting_finalization() -> list[object]:
    everything = gc.get_objects()
    # By id, since a metaclass can make its classes unhashable.
    kinds = {id(kind): kind for kind in map(type, everything)}
    methods = {key: method for key, kind in kinds.items() if (method := _finalizer(kind))}
    uses_mpi = cache(_uses_mpi)

    def may_communicate(item: Any) -> bool:
        if type(item) is not GeneratorType:
            scope = methods[id(type(item))].__globals__
        elif item.gi_frame is None or item.gi_running:
            return False
        else:
            scope = item.gi_frame.f_globals
        filename, package = str(scope.get("__file__")), str(scope.get("__name__")).partition(".")[0]
        if package in _COMMUNICATING or package in sys.stdlib_module_names:
            return False
        return not wording.is_library(filename) or uses_mpi(package) or _holds_mpi(item)

    found = [item for item in everything if id(type(item)) in methods or type(item) is GeneratorType]
    found = [item for item in found if not gc.is_finalized(item) and may_communicate(item)]
    in_use = _held_by_other_threads() if found else set()
    return [item for item in found if id(item) not in in_use]


def _finalizer(kind: type) -> FunctionType | None:
    method = next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), None)
    return method if isinstance(method, FunctionType) else None


def _uses_mpi(package: str) -> bool:
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    return any(_is_mpi(value) for module in modules for value in list(getattr(module, "__dict__", {}).values()))


def _holds_mpi(item: object) -> bool:
    parts = gc.get_referents(item)
    return any(map(_is_mpi, parts + gc.get_referents(*(part for part in parts if type(part) is dict))))


def _is_mpi(value: object) -> bool:
    name = vars(value).get("__name__") if type(value) is type(sys) else type(value).__module__
    return str(name).partition(".")[0] in _COMMUNICATING


def _held_by_other_threads() -> set[int]:
    """Python never finalizes what a daemon thread is using."""
    tops = [frame for thread, frame in sys._current_frames().items() if thread != get_ident()]
    return {id(value) for top in tops for frame in outwards(top) for value in list(frame.f_locals.values())}
