"""Nodes that check what a function has learnt of an array in Python, and may have branched on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refcomm.buffers.footprints import is_torch
from refcomm.commtensor import arrays, claims
from refcomm.commtensor.claims import Handle
from refcomm.tracing.graph import Node, StaleError
from refcomm.tracker.sites import user_line

_LAYOUT_QUESTIONS = ("flags", "strides", "stride", "is_contiguous")


def on_values(handle: Handle) -> Node:
    seen = arrays.clone(handle._array)
    early = not handle._value.memory.written
    return _guard(handle, lambda array: arrays.same_values(array, seen), "values", early, reads=True)


def on_description(handle: Handle, question: str) -> list[Node]:
    """The shape of `x[x > 0]` depends on data, which matters only if the function asks for it."""
    value, guards = handle._value, []
    if not value.form_is_checked:
        value.form_is_checked = True
        guards.append(_keeps(handle, arrays.form, "dtype and shape"))
    if question in _LAYOUT_QUESTIONS:
        guards.append(_keeps(handle, _strides, "strides"))
    if question == "requires_grad" and value.memory.outside:
        guards.append(_keeps(handle, lambda tensor: tensor.requires_grad, "requires_grad"))
    return guards


def on_gradient(handle: Handle) -> Node:
    return _keeps(handle, lambda tensor: "None" if tensor.grad is None else "set", ".grad")


def _strides(array: Any) -> tuple[int, ...]:
    return tuple(array.stride() if is_torch(array) else array.strides)


def _keeps(handle: Handle, ask: Callable[[Any], object], what: str) -> Node:
    seen = ask(handle._array)
    return _guard(handle, lambda array: ask(array) == seen, f"{what} ({seen})", handle._value.memory.outside)


def _guard(handle: Handle, holds: Callable[[Any], bool], what: str, early: bool, reads: bool = False) -> Node:
    line = user_line()

    def check(args: tuple[Any, ...], _: object) -> list[Any]:
        if reads:
            claims.settle(args[0], False)
        if not holds(args[0]._array):
            raise StaleError(f"the {what} of an array at {line}")
        return []

    return Node("guard", check, (handle._value.slot,), {}, [], line, listed=False, early=early)
