"""Finds the `__del__` methods and suspended generators that would communicate during Python's teardown, and runs them.

Python would run them only after it has stopped the watchdog's thread. Running one early changes the order in which a
program's objects close, so all that show no sign of communicating are left to Python.
"""

from __future__ import annotations

import ctypes
import gc
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import compress
from threading import get_ident
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

from refcomm.tracker.sites import outwards
from refcomm.watchdog.threads import user_frames

_LIBRARIES = ("mpi4py", "refcomm")
_NOT_THE_PROGRAMS = {*_LIBRARIES, *sys.stdlib_module_names}
_CALLS = re.compile(
    r"(?i:(i?[sbr]?send|i?m?recv|sendrecv|i?m?probe|i?bcast|broadcast|(monitored_|i)?barrier|i?(ex)?scan|batch_isend"
    r"|i?(neighbor_)?(all_?)?(reduce|gather|scatter|to_?all))[vw]?(_\w+)?|wait(all|any|some))"
    r"|Wait|Start(all)?|Finalize|destroy_process_group"
)
# How many calls away from a finalizer, and how many functions in all, are looked at.
_DEPTH, _FUNCTIONS = 5, 200


def run_communicating_finalizers() -> None:
    gc.unfreeze()
    if not _find():
        return
    # As at Python's own teardown, a collection puts each object before those that only it holds.
    gc.collect()
    found, in_use = _find(), _still_in_use()
    for item in found:
        if id(item) not in in_use:
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))


def _find() -> list[object]:
    everything = gc.get_objects()
    # By id, since a metaclass can make its classes unhashable.
    ids = list(map(id, map(type, everything)))
    kinds = dict(zip(ids, map(type, everything), strict=True))
    methods = {key: method for key, kind in kinds.items() if (method := _function(kind, "__del__"))}
    uses_mpi = cache(_uses_mpi)

    def communicates(item: Any) -> bool:
        if type(item) is not GeneratorType:
            method = methods[id(type(item))]
            code, scope, state = method.__code__, method.__globals__, _parts(item)
        elif item.gi_frame is None or item.gi_running:
            return False
        else:
            code, scope, state = item.gi_code, item.gi_frame.f_globals, list(item.gi_frame.f_locals.values())
        package = _package(scope)
        if package in _NOT_THE_PROGRAMS or gc.is_finalized(item):
            return False
        return (uses_mpi(package) or any(map(_is_mpi, state))) and _leads_to_a_call(code, scope, [item, *state])

    return list(filter(communicates, compress(everything, map({*methods, id(GeneratorType)}.__contains__, ids))))


def _leads_to_a_call(code: CodeType, scope: dict[str, Any], objects: list[object]) -> bool:
    """Whether `code` names a call of MPI's, or a function or a method of one of `objects` that does."""
    level, seen = [(code, scope)], {code}
    for _ in range(_DEPTH):
        following = []
        for code, scope in level:
            names = set(_names(code))
            if any(map(_CALLS.fullmatch, names)):
                return True
            named = [scope[name] for name in names if name in scope]
            objects = list({id(value): value for value in (*objects, *named)}.values())
            members = [_function(value, name) for value in objects for name in names]
            for function in [value for value in (*objects, *members) if type(value) is FunctionType]:
                is_foreign = _package(function.__globals__) in _NOT_THE_PROGRAMS
                if not is_foreign and function.__code__ not in seen and len(seen) < _FUNCTIONS:
                    seen.add(function.__code__)
                    following.append((function.__code__, function.__globals__))
        level = following
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _function(owner: object, name: str) -> FunctionType | None:
    """A module's function, or the method of a class or an instance, found without running any of their code."""
    if issubclass(type(owner), ModuleType):
        found = vars(owner).get(name)
    else:
        kind: Any = owner if issubclass(type(owner), type) else type(owner)
        found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return found if type(found) is FunctionType else None


def _parts(item: object) -> list[object]:
    parts = gc.get_referents(item)
    return parts + gc.get_referents(*(part for part in parts if type(part) is dict))


def _package(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _uses_mpi(package: str) -> bool:
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    return any(_is_mpi(value) for module in modules for value in list(getattr(module, "__dict__", {}).values()))


def _is_mpi(value: object) -> bool:
    if type(value) is FunctionType:
        return _package(value.__globals__) in _LIBRARIES
    return _package(vars(value) if type(value) is ModuleType else {"__name__": type(value).__module__}) in _LIBRARIES


def _still_in_use() -> set[int]:
    """Python flushes the standard streams later, and never finalizes what a daemon thread can reach."""
    frames = [frame for thread, top in user_frames().items() if thread != get_ident() for frame in outwards(top)]
    # The standard library's own globals lead everywhere, and are cleared all the same.
    scopes = [frame.f_globals for frame in frames if _package(frame.f_globals) not in sys.stdlib_module_names]
    others = {id(vars(module)) for module in sys.modules.copy().values() if type(module) is ModuleType}
    others -= set(map(id, scopes))
    variables = [value for frame in frames for value in list(frame.f_locals.values())]
    level: Iterable[object] = [sys.stdin, sys.stdout, sys.stderr, *scopes, *variables]
    reached: set[int] = set()
    while fresh := {id(value): value for value in level if id(value) not in reached and id(value) not in others}:
        reached.update(fresh)
        level = gc.get_referents(*fresh.values())
    return reached
