"""Tells the inspector what a send or a receive reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from refcomm.integrations.mpi4py.calls import KnownCall
from refcomm.integrations.mpi4py.datatypes import surely_fits, type_key
from refcomm.integrations.mpi4py.inspector import Buffers, Inspector, describe
from refcomm.records.layout import SEND
from refcomm.verify.calls import Subject
from refcomm.verify.loans import Loan

Verifier = Callable[[bool], Loan | None]


def inspect_message(inspector: Inspector | None, plan: KnownCall, argument: Any, peer: Any) -> tuple[Any, Verifier]:
    """The argument to make the call with, and the checks for it, which take whether the call is left pending."""
    op = plan.signature.fields["op"]
    if inspector is None or op.islower():
        plan.inspected = True
    elif plan.address(peer, 0) is not None and (side := describe(argument)):
        call = Subject(inspector.run.rank, plan.group.counters, op, plan.site)
        plan.inspected = surely_fits(type_key(argument)) and not inspector.sees_every_call
        may_shorten = plan.kind != SEND and not op.endswith("replace")
        if may_shorten and (shorter := inspector.shorten(call, argument, side, plan)) is not argument:
            return shorter, _nothing
        buffers = Buffers(side, None) if plan.kind == SEND else Buffers(None, side)
        inspector.inspect(call, buffers, plan)
        return argument, partial(inspector.verify, call, buffers)
    return argument, _nothing


def _nothing(is_pending: bool) -> None:
    return None
