"""What a traced function gets in place of the things that make arrays from nothing, so that those are recorded too."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from threading import get_ident
from types import ModuleType
from typing import Any

import numpy as np

from refcomm.api.dispatch import tracers
from refcomm.commtensor.claims import Handle
from refcomm.commtensor.operations import Effect, Operation, describe, functions
from refcomm.commtensor.trees import leaves

_CONSTRUCTORS = """
    empty zeros ones full empty_like zeros_like ones_like full_like arange linspace logspace geomspace eye identity tri
    array asarray asanyarray ascontiguousarray asfortranarray copy tile repeat stack concatenate fromfunction require
"""
# NumPy asks no wrapper inside a list, as in `np.mean(gathered, axis=0)`, and would take its data out of the graph.
_REDUCTIONS = (
    "sum prod mean average median std var max min amax amin argmax argmin any all nansum nanmean nanmax nanmin"
)
_MAKERS = {"numpy": _CONSTRUCTORS, "cupy": _CONSTRUCTORS, "torch": "from_numpy"}
# In `numpy.random` and on generators, these draw no numbers.
_NOT_DRAWING = ("default_rng", "spawn", "get_state", "get_bit_generator")


class StandIns:
    def __init__(self) -> None:
        # By the id of the original, which its stand-in keeps alive.
        self._made: dict[int, Any] = {}
        for library, names in _MAKERS.items():
            if (module := sys.modules.get(library)) is not None:
                for name in filter(functools.partial(hasattr, module), names.split()):
                    maker = getattr(module, name)
                    op = Operation(name, maker, Effect.READS, imitates=name.endswith("_like"))
                    self._made[id(maker)] = _recorded(op, maker)
        for name in _REDUCTIONS.split():
            self._made[id(getattr(np, name))] = _recorded_on_lists(getattr(np, name))

    def of(self, value: Any) -> Any:
        """`value` itself, unless it is a constructor, an array library or a source of random numbers."""
        if id(value) not in self._made:
            if isinstance(value, ModuleType) and value.__name__ in _MAKERS:
                self._made[id(value)] = _Proxy(value, lambda _, member: self.of(member))
            elif _is_random(value):
                self._made[id(value)] = _Proxy(value, _drawing)
        return self._made.get(id(value), value)


class _Proxy:
    def __init__(self, original: Any, change: Callable[[str, Any], Any]) -> None:
        self._original, self._change = original, change

    def __getattr__(self, name: str) -> Any:
        return self._change(name, getattr(self._original, name))


def _is_random(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in ("numpy.random", "cupy.random")
    kind = type(value)
    return kind.__name__ in ("Generator", "RandomState") and kind.__module__.startswith(("numpy.", "cupy."))


def _drawing(name: str, member: Any) -> Any:
    if not callable(member) or isinstance(member, type) or name in _NOT_DRAWING:
        return member

    def draw(*args: Any, **kwargs: Any) -> Any:
        result = member(*args, **kwargs)
        # A Python number would become a constant of the graph.
        return np.array(result)[()] if isinstance(result, (int, float)) else result

    return _recorded(dataclasses.replace(describe(name, draw), name=f"random.{name}", draws=True), member)


def _recorded(op: Operation, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        tracer = tracers.get(get_ident())
        return original(*args, **kwargs) if tracer is None else tracer.operate(op, args, kwargs)

    return make


def _recorded_on_lists(original: Callable[..., Any]) -> Callable[..., Any]:
    recorded = _recorded(functions[original], original)

    @functools.wraps(original)
    def reduce(*args: Any, **kwargs: Any) -> Any:
        wrapped = any(isinstance(leaf, Handle) for leaf in leaves((args, kwargs)))
        return (recorded if wrapped else original)(*args, **kwargs)

    return reduce
