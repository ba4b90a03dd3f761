"""Two moments in Python's exit: after the program's exit handlers, and after its finalizers. Both may communicate."""

from __future__ import annotations

import atexit
import gc
import sys
import weakref
from collections.abc import Callable
from types import ModuleType

# What refcomm runs on, less the parts of the standard library that hold on to a program's classes and objects. Python
# must clear those, or the program's finalizers would be put off.
_HOLDERS = {"asyncio", "inspect", "logging", "multiprocessing", "typing", "unittest", "warnings"}
_NEEDED = {*sys.stdlib_module_names, "mpi4py", "numpy", "refcomm"} - _HOLDERS
_IMPORT_STATE = ("meta_path", "path", "path_hooks", "path_importer_cache")

_handlers: list[Callable[[], None]] = []
_held: list[object] = []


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


class _Marker:
    """Calls back when it is released."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


_late_handlers: list[Callable[[], None]] = []


def after_finalizers(handler: Callable[[], None]) -> None:
    """From an exit handler: call `handler` once Python has run the program's finalizers. No other thread lives then.

    Python empties `sys.modules`, collects what has become garbage, and clears the modules that are left, the oldest
    last. So the oldest is made one that calls back, and those that refcomm needs are hidden until Python has listed
    which to clear.
    """
    _late_handlers.append(handler)
    if len(_late_handlers) > 1:
        return
    # Python's next step, which must still find every module.
    gc.collect()
    modules, state = sys.modules.copy(), {name: getattr(sys, name) for name in _IMPORT_STATE}
    state["meta_path"] = [finder for finder in sys.meta_path if _package(finder.__module__) in _NEEDED]
    needed = {name: module for name, module in modules.items() if _package(name) in _NEEDED}

    def restore(_: object = None) -> None:
        sys.modules.update(needed)
        vars(sys).update(state)

    def finish() -> None:
        restore()
        gc.collect()
        for late in _late_handlers:
            late()
        # What Python would have done, so that whatever these still hold is finalized too.
        for name, module in needed.items():
            if _package(name) in sys.stdlib_module_names and name not in ("builtins", "sys"):
                vars(module).update(dict.fromkeys(vars(module).keys() - {"__builtins__"}))

    oldest, garbage = ModuleType("_refcomm_last"), ModuleType("_refcomm_first")
    vars(oldest)["marker"], vars(garbage)["itself"] = _Marker(finish), garbage
    # Weak references are called back before any finalizer of the same collection.
    _held.extend([oldest, weakref.ref(garbage, restore), *map(modules.get, _HOLDERS)])
    others = {name: module for name, module in modules.items() if name not in needed or name in ("builtins", "sys")}
    sys.modules.clear()
    sys.modules.update({oldest.__name__: oldest, garbage.__name__: garbage, **others})


def _package(module: str) -> str:
    return module.partition(".")[0]
