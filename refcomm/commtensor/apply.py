"""Sends each operation on a CommTensor to this thread's tracer, or else runs it."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from refcomm.api.dispatch import tracers
from refcomm.commtensor import eager
from refcomm.commtensor.claims import Handle, is_traced, unrecorded_use
from refcomm.commtensor.operations import Effect, Operation
from refcomm.commtensor.trees import leaves


def apply(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if tracers:
        if (tracer := tracers.get(get_ident())) is not None:
            return tracer.operate(op, args, kwargs)
        handles = (leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Handle))
        if op.effect is not Effect.DESCRIBES and any(map(is_traced, handles)):
            raise unrecorded_use()
    return eager.run(op, args, kwargs)
