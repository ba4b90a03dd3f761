"""Where a public function hands a call to `refcomm.lazy`, which unwraps its arrays and makes it again.

A function asks only after the shortcut has declined, so an inner loop on plain arrays never gets here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from refcomm.core.work import Work
from refcomm.ops import Op
from refcomm.runtime.world import current
from refcomm.shortcuts import lookup

# By thread, the tracer that is recording there, or None while it is running an operation itself.
tracers: dict[int, Any] = {}


class Wrapper:
    """The base of `CommTensor`."""

    __slots__ = ()


@dataclass(frozen=True)
class Call:
    """`function(**arguments)`. Each of `parts` is an operation and its arguments, and has a Work of its own."""

    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    parts: Sequence[tuple[Op, dict[str, Any]]]


# `refcomm.lazy` is a later layer, so it puts its one handler here.
handlers: list[Callable[[Call], Any]] = []


def allow_shortcuts(allowed: bool) -> None:
    lookup.allow(allowed, list(current.runtime.groups) if current.runtime else ())


def needed(*arrays: Any) -> bool:
    """Whether this thread is tracing, or there is a CommTensor among `arrays`, which may be nested lists."""
    for value in arrays:
        if isinstance(value, Wrapper) or (isinstance(value, (list, tuple)) and needed(*value)):
            return True
    return bool(tracers) and tracers.get(get_ident()) is not None


def hand_over(call: Call) -> Any:
    return handlers[0](call)


def take(op: Op, function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """`variables` are the `locals()` of `function`, which has not assigned to any of its parameters."""
    code = function.__code__
    arguments = {name: variables[name] for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    return hand_over(Call(op.node, function, arguments, [(op, arguments)]))


def work(op: Op, function: Callable[..., Work | None], variables: dict[str, Any]) -> Work | None:
    """`take`, for the functions that return a Work or None."""
    result: Work | None = take(op, function, variables)
    return result


def refuse_in_trace(name: str) -> None:
    if needed():
        raise RuntimeError(f"trace: {name} moves Python objects, which a graph cannot replay; call it outside trace")
