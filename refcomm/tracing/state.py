"""Finds the Python state that a function can read, by following its accesses through the objects that exist now.

`options.rate` depends on that attribute alone. A value that is called, passed on or put in a local variable is out of
the bytecode's sight, so all that it holds counts. In doubt a value is watched: that can only cause a refusal.
"""

from __future__ import annotations

import collections
import io
import random
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from refcomm.commtensor.trees import by_path, leaves
from refcomm.tracing import live
from refcomm.tracing.accesses import Step, Use, accesses
from refcomm.tracing.modules import package
from refcomm.tracing.names import APPEND, Names, read_steps
from refcomm.tracing.watches import (
    ABSENT,
    CONTAINERS,
    VALUES,
    Watch,
    attribute,
    is_data,
    item,
    items,
    own_attributes,
    variable,
)

_Steps = tuple[Step, ...]
_LISTS = (list, collections.deque)
_PLAINLY_INDEXED = (*_LISTS, tuple, dict, collections.defaultdict, collections.OrderedDict, collections.Counter)
# What the objects of these packages change as they are used, such as caches, has no bearing on a result.
_OPAQUE = ("refcomm", "logging", "pathlib")


class State:
    """Make this before the function runs, and `conclude` after."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], is_users: Callable[[object], bool]) -> None:
        self._is_users = is_users
        # By id, every object that the function can reach.
        self.objects: dict[int, Any] = {}
        self._watches: list[Watch] = []
        # Of those, the ones on all attributes of one of the user's objects.
        self._broad: set[Watch] = set()
        # Values that the code sets or adds to without reading them, each with what holds it.
        self._written: list[tuple[Any, Use, Watch]] = []
        self._generators: list[Watch] = []
        self._names = Names()
        # Whether these are read depends on the names in code that may be found later.
        self._by_name: list[tuple[Any, str]] = []
        self._lists: list[tuple[str, Any, str]] = []
        self._seen: set[object] = set()
        self._todo: list[tuple[Any, str, _Steps, Use]] = []
        # The function gets a copy of the arguments' lists and dicts, and a replay checks its own.
        self._arguments = Watch(lambda: by_path(args, "args"), str)
        for path, value in (self._arguments.seen | {"fn": function}).items():
            self._follow(value, path)
        while self._todo:
            while self._todo:
                self._take(*self._todo.pop())
            self._follow_names()
        # A live call reads these, and a replay does not set them.
        settings = {id(holder) for owner in self.objects.values() for holder in live.settings(owner)}
        self._watches += [watch for holder, _, watch in self._written if id(holder) in settings]

    def conclude(self, has_used: Callable[[Any], bool]) -> list[Watch]:
        """What each replay must check. Refuses a function whose next run would find other values than this one did."""
        for watch in self._generators:
            for path, _, _ in watch.changes():
                raise RuntimeError(
                    f"trace: the function draws from Python's generator {path}, which a replay would not do again; "
                    "draw from NumPy or PyTorch"
                )
        for key, old, new in self._arguments.changes():
            if old is not ABSENT and not is_data(old):
                raise _changed_by_the_function(self._arguments.describe(key, old, new))
        for _, use, watch in self._written:
            for key, old, new in watch.changes():
                # A number that has become an array is a running total.
                if use is Use.UPDATES and is_data(new):
                    raise _changed_by_the_function(watch.describe(key, old, new))
        for watch in self._watches:
            for key, old, new in list(watch.changes()):
                is_counter = watch in self._broad and self._is_counter(key, new)
                if not is_counter and not self._is_scratch(key, old, has_used):
                    raise _changed_by_the_function(watch.describe(key, old, new))
                watch.ignore(key)
        return self._watches

    def _is_counter(self, name: str, new: Any) -> bool:
        """Whether the code sets the attribute and never reads it, as with `self.calls += 1`."""
        return self._names.is_only_written(name) and not (self._names.is_updated(name) and is_data(new))

    def _is_scratch(self, key: Any, old: Any, has_used: Callable[[Any], bool]) -> bool:
        """Whether the function replaced a value before it read it, as a layer does the input kept for backward."""
        held = leaves(old)
        if held and all(is_data(leaf) and not isinstance(leaf, np.generic) for leaf in held):
            return not any(map(has_used, held))
        was_empty = all(leaf is None or leaf is ABSENT for leaf in held)
        return was_empty and self._names.is_assigned_first(key)

    def _follow(self, value: Any, path: str, steps: _Steps = (), use: Use = Use.READS) -> None:
        """With no steps, all of the value is used."""
        is_leaf = is_data(value) or isinstance(value, VALUES) or value is ABSENT
        if not is_leaf and self._is_new(id(value), steps, steps and use):
            self.objects[id(value)] = value
            self._todo.append((value, path, steps, use))

    def _follow_names(self) -> None:
        for owner, path in self._by_name:
            # Every object has `__init__` and the like, so that those say nothing of this one.
            for name in self._names.loose - vars(object).keys():
                if attribute(owner, name) is not ABSENT:
                    self._follow(owner, path, (Step(name),))
        for name, value, path in self._lists:
            if not self._names.is_log(name):
                self._follow(value, path)

    def _take(self, value: Any, path: str, steps: _Steps, use: Use) -> None:
        if self._is_opaque(value):
            # `random.random` is a method of a hidden generator.
            if steps and value is random:
                self._follow(attribute(value, steps[0].key), f"{path}.{steps[0].key}")
        elif not steps:
            self._use_whole(value, path)
        elif steps[0].is_attribute:
            self._take_attribute(value, path, steps, use)
        elif type(value) in _PLAINLY_INDEXED:
            self._reach(value, item, f"{path}[{steps[0].key!r}]", steps, use)
        else:
            self._follow(value, path)
            self._names.loosen(steps, use)

    def _is_opaque(self, value: Any) -> bool:
        if isinstance(value, (ModuleType, type)):
            return not self._is_users(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        return package(type(value).__module__) in _OPAQUE

    def _take_attribute(self, owner: Any, path: str, steps: _Steps, use: Use) -> None:
        name = steps[0].key
        if name in live.methods(owner) or (type(owner) in _LISTS and steps == (APPEND,)):
            return
        value = attribute(owner, name)
        is_computed = hasattr(type(owner), "__getattr__") if value is ABSENT else hasattr(type(value), "__get__")
        if not is_computed or (not isinstance(owner, type) and name in own_attributes(owner)):
            self._reach(owner, attribute, f"{path}.{name}", steps, use)
            return
        self._watch(Watch(lambda: {name: attribute(owner, name)}, lambda _: f"{path}.{name}"), owner, attribute, name)
        self._names.loosen(steps[1:], use)
        if isinstance(owner, type):
            self._follow(owner, path)
        elif isinstance(value, (staticmethod, classmethod)):
            self._follow(type(owner), type(owner).__name__)
        elif isinstance(value, property) and read_steps(steps, use):
            self._open_method(value.fget, owner, path)
        else:
            self._open_method(value, owner, path)

    def _reach(self, holder: Any, get: Callable[[Any, Any], Any], path: str, steps: _Steps, use: Use) -> None:
        """Takes the first step, to `path`."""
        key, rest = steps[0].key, steps[1:]
        watch = Watch(lambda: {key: get(holder, key)}, lambda _: path)
        value = watch.seen[key]
        is_total = use is Use.UPDATES and (isinstance(value, (*VALUES, list)) or value is ABSENT)
        if not rest and (use is Use.ASSIGNS or is_total):
            self._written.append((holder, use, watch))
            return
        if not rest and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            raise RuntimeError(
                f"trace: the function uses an iterator, {path}, which a replay would not advance; take its next "
                "value outside the function, and pass that"
            )
        self._watch(watch, holder, get, key)
        self._follow(value, path, rest, use)

    def _watch(self, watch: Watch, holder: Any, get: object, key: Any) -> None:
        if self._is_new(id(holder), get, key):
            self._watches.append(watch)

    def _is_new(self, *task: object) -> bool:
        is_new = task not in self._seen
        self._seen.add(task)
        return is_new

    def _use_whole(self, value: Any, path: str) -> None:
        if isinstance(value, FunctionType):
            self._open_function(value, {})
        elif isinstance(value, MethodType):
            self._open_method(value.__func__, value.__self__, "self" if path == "fn" else path)
        elif isinstance(value, BuiltinMethodType):
            self._follow(value.__self__, path, (Step(value.__name__),))
        elif isinstance(value, ModuleType) or live.settings(value):
            self._by_name.append((value, path))
        else:
            self._use_contents(value, path)

    def _use_contents(self, value: Any, path: str) -> None:
        if not self._is_new(id(value)):
            return
        self.objects[id(value)] = value
        if isinstance(value, random.Random):
            if not isinstance(value, random.SystemRandom):
                self._generators.append(Watch(lambda: {path: value.getstate()}, str))
            return
        if isinstance(value, CONTAINERS):
            self._watches.append(watch := Watch(lambda: items(value), lambda key: f"{path}[{key!r}]"))
            for key, part in watch.seen.items():
                self._follow(part, watch.form(key))
            if type(value) in _PLAINLY_INDEXED:
                return
        self._watches.append(watch := Watch(lambda: own_attributes(value), lambda name: f"{path}.{name}"))
        kind = value if isinstance(value, type) else type(value)
        if is_users := self._is_users(kind.__module__):
            self._broad.add(watch)
        for name, part in watch.seen.items():
            if is_users and type(part) in _LISTS:
                self._lists.append((name, part, watch.form(name)))
            else:
                self._follow(part, watch.form(name))
        for base in kind.__mro__:
            self._follow(base, base.__name__)

    def _open_method(self, function: Any, owner: Any, path: str) -> None:
        """Of a library's method, or anything else that is handed the owner, nothing is known."""
        while isinstance(function, FunctionType) and not self._has_users_code(function):
            function = getattr(function, "__wrapped__", None)
        code = function.__code__ if isinstance(function, FunctionType) else None
        # `super()` takes the owner without naming it.
        if code is not None and code.co_argcount and "__class__" not in code.co_freevars:
            self._open_function(function, {code.co_varnames[0]: (owner, path)})
        else:
            self._follow(function, path)
            if not self._is_opaque(owner):
                self._use_contents(owner, path)

    def _has_users_code(self, function: FunctionType) -> bool:
        return self._is_users(function.__globals__.get("__name__"))

    def _open_function(self, function: FunctionType, known: dict[str, tuple[Any, str]]) -> None:
        if not self._is_new(id(function), *(id(owner) for owner, _ in known.values()), "code"):
            return
        self._follow(getattr(function, "__wrapped__", None), function.__name__)
        if self._has_users_code(function):
            code = function.__code__
            defaults = zip(
                code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
            )
            for name, value in (dict(defaults) | (function.__kwdefaults__ or {})).items():
                self._follow(value, name)
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            self._read_code(code, known, cells, function.__globals__)

    def _read_code(
        self, code: CodeType, known: dict[str, tuple[Any, str]], cells: dict[str, Any], scope: dict[str, Any]
    ) -> None:
        """`known` are local variables with their values and paths."""
        local = {None, *code.co_varnames, *code.co_cellvars, *code.co_freevars} - cells.keys()
        self._names.note(accesses(code), local)
        for name, steps, use in accesses(code):
            if name is not None and name not in local:
                self._reach(cells.get(name, scope), variable, name, (Step(name), *steps), use)
            elif name in known:
                self._follow(*known[name], steps, use)
            else:
                self._names.loosen(steps, use)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                shared = set(inner.co_freevars)
                inner_known = {name: known[name] for name in shared & known.keys()}
                self._read_code(inner, inner_known, {name: cells[name] for name in shared & cells.keys()}, scope)


def _changed_by_the_function(change: str) -> RuntimeError:
    return RuntimeError(
        f"trace: {change} while the function ran. Its next run would start from that, and a replay would not. If only "
        "a first run does this, trace again; if each does, make the change outside the function, or keep the value "
        "in an array that is changed in place"
    )
