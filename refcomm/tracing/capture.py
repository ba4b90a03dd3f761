"""Brings the arrays that a traced function creates, or closes over, into the tracer's sight.

PyTorch reports every operation on a plain tensor to a mode. NumPy and CuPy report none, so for the length of a
trace, the variables that the function can reach are lent out: an array gives way to its CommTensor, and whatever
makes arrays to its stand-in. The libraries themselves are not touched, and all is undone when the trace ends.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from threading import get_ident
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from refcomm.api.dispatch import tracers
from refcomm.buffers.footprints import is_torch
from refcomm.commtensor import arrays
from refcomm.commtensor.claims import Handle, is_traced
from refcomm.commtensor.operations import functions
from refcomm.commtensor.tensor import wrap
from refcomm.commtensor.trees import leaves
from refcomm.tracing.known_arrays import KnownArrays
from refcomm.tracing.live import instances
from refcomm.tracing.modules import package, users_modules
from refcomm.tracing.stand_ins import StandIns
from refcomm.tracing.tracer import Tracer


@contextlib.contextmanager
def capturing(tracer: Tracer, function: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Gives the arguments to call `function` with."""
    with contextlib.ExitStack() as undo:
        lender = _Lender(tracer.known, users_modules(function))
        undo.callback(lender.restore)
        lender.search([function, args])
        if "torch" in sys.modules:
            if lender.has_met_torch():
                tracer.known.know_all_tensors(instances(sys.modules["torch"].Tensor))
            undo.enter_context(_torch_mode())
        yield lender.substitute(args)
        lender.refuse_rebinding()


def _torch_mode() -> Any:
    def report(self: object, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = tracers.get(get_ident())
        if tracer is None:
            return function(*args, **kwargs or {})
        return tracer.operate(functions[function], tuple(args), kwargs or {})

    return type("Mode", (sys.modules["torch"].overrides.TorchFunctionMode,), {"__torch_function__": report})()


class _Attribute:
    """One attribute of an object, as a container whose key is only for messages."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def __getitem__(self, key: str) -> Any:
        return getattr(self._owner, self._name, None)

    def __setitem__(self, key: str, value: Any) -> None:
        # Past the __setattr__ of a frozen dataclass.
        setter: Any = setattr if isinstance(self._owner, type) else object.__setattr__
        setter(self._owner, self._name, value)


class _Lender:
    """Follows closures, globals, defaults, containers and the attributes of the user's objects."""

    def __init__(self, known: KnownArrays, is_users: Callable[[object], bool]) -> None:
        self._known, self._is_users = known, is_users
        self._stand_ins = StandIns()
        self._seen: dict[int, Any] = {}
        self._todo: list[Any] = []
        self._wrappers: dict[int, Handle] = {}
        # The container, the key, what was there, and what is there now.
        self._loans: list[tuple[Any, Any, Any, Any]] = []

    def search(self, start: Any) -> None:
        self._todo.append(start)
        while self._todo:
            value = self._todo.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._open(value)

    def has_met_torch(self) -> bool:
        met = (value._array if isinstance(value, Handle) else value for value in self._seen.values())
        return any(value is sys.modules["torch"] or package(type(value).__module__) == "torch" for value in met)

    def _open(self, value: Any) -> None:
        if isinstance(value, (dict, list, deque)):
            self._lend(value, list(value) if isinstance(value, dict) else range(len(value)))
        elif isinstance(value, tuple):
            self._todo += value
        elif isinstance(value, MethodType):
            self._todo += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._todo += [value.func, value.args, value.keywords]
        elif isinstance(value, (staticmethod, classmethod)):
            self._todo.append(value.__func__)
        elif isinstance(value, property):
            self._todo.append(value.fget)
        elif isinstance(value, FunctionType):
            self._open_function(value)
        elif isinstance(value, type):
            if self._is_users(value.__module__):
                self._todo += [*vars(value).values(), *value.__bases__]
                self._lend_attributes(value, [name for name, own in vars(value).items() if _is_state(name, own)])
        elif isinstance(value, (Handle, ModuleType)):
            return
        elif arrays.is_array(value):
            self._known.older[id(value)] = value
        elif isinstance(value, SimpleNamespace) or self._is_users(type(value).__module__):
            self._todo += [getattr(value, "__dict__", None), type(value)]
            self._lend_attributes(value, _slots(type(value)))

    def _lend_attributes(self, owner: object, names: list[str]) -> None:
        for name in names:
            self._lend(_Attribute(owner, name), [name])

    def _open_function(self, function: FunctionType) -> None:
        self._todo.append(getattr(function, "__wrapped__", None))
        if not self._is_users(function.__globals__.get("__name__")):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # A variable that has not been assigned yet has an empty cell.
            with contextlib.suppress(ValueError):
                self._lend(_Attribute(cell, "cell_contents"), [name])
        names, scope = _names(function.__code__), function.__globals__
        modules = [scope[name] for name in names if isinstance(scope.get(name), ModuleType)]
        for variables in [scope, *(vars(module) for module in modules if self._is_users(module.__name__))]:
            self._lend(variables, names & variables.keys())
        self._lend(_Attribute(function, "__defaults__"), ["defaults"])
        self._todo.append(function.__kwdefaults__)

    def _lend(self, container: Any, keys: Any) -> None:
        for key in keys:
            value = container[key]
            if type(value) in (int, float, str):
                continue
            self._todo.append(value)
            substitute = self.substitute(value)
            if substitute is not value or isinstance(value, Handle) or is_torch(value):
                container[key] = substitute
                self._loans.append((container, key, value, substitute))

    def substitute(self, value: Any) -> Any:
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = tuple(map(self.substitute, value))
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else getattr(value, "_make", tuple)(items)
        if isinstance(value, (Handle, np.generic)) or not arrays.is_array(value) or is_torch(value):
            return self._stand_ins.of(value)
        if id(value) not in self._wrappers:
            self._wrappers[id(value)] = wrap(value)
        return self._wrappers[id(value)]

    def refuse_rebinding(self) -> None:
        """The next run would start from another array than this one did. The arguments' own lists count too."""
        for container, key, original, substitute in self._loans:
            if _at(container, key) is not substitute and any(map(self._has_used, leaves(original))):
                raise RuntimeError(
                    f"trace: the function replaces the array that it found under {key!r}, which a replay would not "
                    "do; change the array in place, or return the new one"
                )

    def _has_used(self, array: Any) -> bool:
        return self._known.has_used(array) or (isinstance(array, Handle) and is_traced(array))

    def restore(self) -> None:
        for container, key, original, substitute in reversed(self._loans):
            now = _at(container, key)
            if now is substitute:
                container[key] = original
            elif isinstance(now, Handle) and not isinstance(original, Handle):
                container[key] = now._array


def _is_state(name: str, value: object) -> bool:
    """Of a class's attributes. Methods and other descriptors must stay as they are."""
    return not name.startswith("__") and not hasattr(type(value), "__get__")


def _slots(kind: type) -> list[str]:
    own = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for members in own for name, member in members.items() if isinstance(member, MemberDescriptorType)]


def _at(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, ValueError):
        return None


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
