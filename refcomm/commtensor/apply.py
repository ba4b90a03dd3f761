"""Sends each operation on a CommTensor to this thread's tracer, or else runs it."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from refcomm.api import dispatch
from refcomm.api.dispatch import Call, tracers
from refcomm.commtensor import eager
from refcomm.commtensor.claims import Handle
from refcomm.commtensor.operations import Effect, Operation
from refcomm.commtensor.places import user_line
from refcomm.commtensor.trees import leaves


def apply(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if tracers:
        if (tracer := tracers.get(get_ident())) is not None:
            return tracer.operate(op, args, kwargs)
        if op.effect is not Effect.DESCRIBES:
            _refuse_unrecorded((args, kwargs))
    return eager.run(op, args, kwargs)


def _communicate(call: Call) -> Any:
    if tracers:
        if (tracer := tracers.get(get_ident())) is not None:
            return tracer.communicate(call)
        _refuse_unrecorded(call.arguments)
    return eager.communicate(call)


def is_traced(handle: Handle) -> bool:
    """Whether its data comes from the arguments or the communication of a trace that is under way."""
    value = handle._value
    return value is not None and value.tracer.recording and bool(value.memory.traced)


def _refuse_unrecorded(arguments: Any) -> None:
    if any(isinstance(leaf, Handle) and is_traced(leaf) for leaf in leaves(arguments)):
        raise RuntimeError(
            f"trace: traced data is used at {user_line()} in a callback or on another thread, where it is not recorded"
        )


dispatch.handlers.append(_communicate)
