"""Tells the inspector what a send or a receive reads and writes."""

from __future__ import annotations

from typing import Any

from refcomm.integrations.mpi4py.calls import KnownCall
from refcomm.integrations.mpi4py.datatypes import surely_fits, type_key
from refcomm.integrations.mpi4py.inspector import Buffers, Inspector, Verifier, describe
from refcomm.records.layout import SEND
from refcomm.verify.calls import Subject
from refcomm.verify.loans import Loan, Use


def inspect_message(
    inspector: Inspector | None, plan: KnownCall, argument: Any, peer: Any
) -> tuple[Any, Verifier | None]:
    """The argument to make the call with, and any checks for it."""
    op = plan.signature.fields["op"]
    if inspector is None or op.islower():
        plan.inspected = True
    elif plan.address(peer, 0) is not None and (side := describe(argument)):
        call = Subject(inspector.run.rank, plan.group.counters, op, plan.site)
        plan.inspected = surely_fits(type_key(argument)) and not inspector.sees_every_call
        # Sendrecv_replace sends all of its buffer.
        if plan.kind != SEND and not op.endswith("replace") and (shorter := inspector.shorten(call, side)):
            return shorter[0], lambda is_pending: Loan({}, Use(call), [], None, shorter[1])
        buffers = Buffers(side, None) if plan.kind == SEND else Buffers(None, side)
        inspector.inspect(call, buffers, plan)
        return argument, inspector.verifier(call, buffers)
    return argument, None
