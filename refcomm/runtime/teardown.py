"""Two moments in Python's exit: after the program's exit handlers, and after its finalizers. Both may communicate."""

from __future__ import annotations

import atexit
import builtins
import ctypes
import gc
import io
import sys
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from refcomm.core.progress import keep_for_ever

# What refcomm runs on, less the parts of the standard library that hold on to a program's classes and objects. Python
# must clear those, or the program's finalizers would be put off.
_HOLDERS = {"asyncio", "inspect", "logging", "multiprocessing", "typing", "unittest", "warnings"}
_NEEDED = {*sys.stdlib_module_names, "mpi4py", "numpy", "refcomm"} - _HOLDERS
_SYS_STATE = ("argv", "meta_path", "path", "path_hooks", "path_importer_cache")

_handlers: list[Callable[[], None]] = []


class _Last:
    """Python releases its exit handlers' arguments once all have run, so this one's finalizer comes after every other.

    It is never passed to Python code, since a thread that looks at stacks could keep that frame, and so keep it alive.
    """

    def __init__(self) -> None:
        self._was_called: list[bool] = []
        atexit.register(self._was_called.append, True)
        atexit.register(id, self)

    def __del__(self) -> None:
        # One that was registered during the exit is never called. `atexit._clear()` has a caller, and is no exit.
        if self._was_called or sys._getframe().f_back is None:
            for handler in _handlers:
                handler()


def after_exit_handlers(handler: Callable[[], None]) -> None:
    """Call `handler` at exit, after all of the program's handlers and after those given here earlier."""
    if not _handlers:
        _Last()
    _handlers.append(handler)


class _Marker:
    """Calls back when it is released."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


_late_handlers: list[Callable[[], None]] = []


def after_finalizers(handler: Callable[[], None]) -> None:
    """From one of the handlers above: call `handler` once the program's finalizers have run, and no thread lives."""
    if not _late_handlers:
        # After the other handlers, which still import.
        _handlers.append(_mark_modules)
    _late_handlers.append(handler)


def _mark_modules() -> None:
    """Python empties `sys.modules`, collects what has become garbage, and clears the modules that are left, the newest
    first. Three modules of ours call back: one as that collection begins, one after it, and one at the very end.
    Those that refcomm needs are hidden until Python has listed which to clear.
    """
    # Python's next step, which must still find every module.
    gc.collect()
    state = {name: getattr(sys, name) for name in _SYS_STATE}
    state["meta_path"] = [finder for finder in sys.meta_path if _package(finder.__module__) in _NEEDED]
    needed = {name: module for name, module in sys.modules.copy().items() if _package(name) in _NEEDED}
    others = {name: module for name, module in sys.modules.copy().items() if name not in needed}
    # None makes an import fail, as it would in plain Python, and not run the module a second time.
    gone: dict[str, Any] = {name: None for name in others if _package(name) not in sys.stdlib_module_names}

    oldest, garbage, newest = map(ModuleType, ("_refcomm_oldest", "_refcomm_garbage", "_refcomm_newest"))
    address = id(garbage)

    def restore() -> None:
        sys.modules.update(needed | gone)
        vars(sys).update(state)
        builtins.open = io.open

    def begin_collection(_: object) -> None:
        """Lend the finalizers their modules, for imports and pickles. Python has already chosen which it will run."""
        restore()
        sys.modules.update(ctypes.cast(address, ctypes.py_object).value.modules)

    def end_collection() -> None:
        restore()
        gc.collect()

    def finish() -> None:
        end_collection()
        for late in _late_handlers:
            late()
        # What Python would have done, so that whatever these still hold is finalized too.
        for name, module in needed.items():
            if _package(name) in sys.stdlib_module_names and name not in ("builtins", "sys"):
                vars(module).update(dict.fromkeys(vars(module).keys() - {"__builtins__"}))

    lent = {name: module for name, module in others.items() if not _dies_at_once(name, module)}
    vars(garbage).update(itself=garbage, modules=lent)
    vars(oldest)["marker"], vars(newest)["marker"] = _Marker(finish), _Marker(end_collection)
    # A weak reference is called back before any finalizer of the same collection, while its object is still whole.
    keep_for_ever([oldest, newest, weakref.ref(garbage, begin_collection), *map(others.get, _HOLDERS)])
    sys.modules.clear()
    sys.modules.update({oldest.__name__: oldest, garbage.__name__: garbage, "sys": sys, "builtins": builtins})
    sys.modules.update({**others, newest.__name__: newest})


def _dies_at_once(name: str, module: object) -> bool:
    """Whether only `sys.modules` holds a module's globals. Keeping it until the collection would change their order."""
    if type(module) is not ModuleType:
        return False
    names = vars(module)
    definitions = (
        value for value in [*names.values()] if issubclass(type(value), (type, FunctionType, BuiltinFunctionType))
    )
    return "__path__" not in names and not any(getattr(value, "__module__", None) == name for value in definitions)


def _package(module: str) -> str:
    return module.partition(".")[0]
