"""What `refcomm.transfer` comes to for dense arrays that move in one step, as a function with no generator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from refcomm.backends.base import Direct, Request, Then
from refcomm.buffers.dtypes import Array
from refcomm.buffers.scratch import Packing, Scratch
from refcomm.ops import Op
from refcomm.planning import Plan
from refcomm.transfer import COLLECTIVE_TAG, Movement, Reduction, chunk_length


def bind(op: Op, plan: Plan, send: Any, recv: Any, blocking: bool, scratch: Scratch) -> Direct | None:
    """`send` and `recv` are models: each an array, a list of them, or None."""
    carrier, sides = plan.carrier, [_listed(send), _listed(recv)]
    if carrier is None:
        return None
    if op.pattern == "barrier":
        return lambda send, recv: carrier.backend.barrier(blocking)
    # The general path leaves out some calls that would move nothing.
    if not all(any(array.size for array in side) for side in sides if side):
        return None
    model, how, counts = (sides[0] or sides[1])[0], None, None
    if isinstance(carrier, Reduction):
        if not carrier.is_one_call(sum(array.size for array in sides[0])):
            return None
        how = carrier.codec.op
    elif op.pattern == "broadcast":
        if model.size > chunk_length(carrier.dtype):
            return None
    elif carrier.goes_pair_by_pair(op.pattern):
        return _pair_by_pair(op, carrier) if op.listed and blocking else None
    elif not carrier.is_one_call(op.pattern):
        return None
    elif op.pattern == "all_to_all" and not carrier.all_alike:
        counts = carrier.counts, carrier.expects
    packs = [isinstance(arrays, (list, tuple)) for arrays in (send, recv)]
    if any(pack and sum(a.nbytes for a in side) > scratch.SIDE_BYTES for pack, side in zip(packs, sides, strict=True)):
        return None
    inward = scratch.lay_out(0, send) if packs[0] else None
    outward = inward if op.reads == op.writes else scratch.lay_out(1, recv) if packs[1] else None
    direct = carrier.backend.bind(op.pattern, how, carrier.root, inward[0] if inward else model, counts, blocking)
    averages = isinstance(carrier, Reduction) and not carrier.codec.is_plain
    if isinstance(carrier, Reduction) and averages and (op.pattern != "reduce" or carrier.rank == carrier.root):
        direct = _followed_by(direct, carrier.codec.finish)
    return _packed(direct, inward, outward) if any(packs) else direct


def _followed_by(direct: Direct, finish: Callable[[Array], object]) -> Direct:
    def move(send: Any, recv: Any) -> Request | None:
        if (request := direct(send, recv)) is not None:
            return Then(request, partial(finish, recv.ravel()))
        finish(recv.ravel())
        return None

    return move


def _packed(direct: Direct, inward: Packing | None, outward: Packing | None) -> Direct:
    (sent, sent_parts), (received, received_parts) = inward or (None, []), outward or (None, [])
    sent_places, received_places = list(enumerate(sent_parts)), list(enumerate(received_parts))

    def unpack(recv: Any) -> None:
        for index, part in received_places:
            recv[index][...] = part

    def move(send: Any, recv: Any) -> Request | None:
        for index, part in sent_places:
            part[...] = send[index]
        request = direct(send if sent is None else sent, recv if received is None else received)
        if received is None:
            return request
        if request is not None:
            return Then(request, partial(unpack, recv))
        unpack(recv)
        return None

    return move


def _pair_by_pair(op: Op, carrier: Movement) -> Direct | None:
    if max(*carrier.counts, *carrier.expects, 0) > chunk_length(carrier.dtype):
        return None
    mpi, everyone = carrier.mpi, range(len(carrier.counts))
    # The peers of a side that is one array.
    partners = everyone if op.pattern == "all_gather" else [carrier.root]
    # An uneven all_to_all begins with a call for the pairs that are small, of which this rank has none.
    nothing, zeros = np.empty((2, 0), np.uint8), [0] * len(everyone)
    opening = mpi.bind("all_to_all", None, 0, nothing, (zeros, zeros), True) if op.pattern == "all_to_all" else None

    def pairs(arrays: Any) -> list[tuple[int, Array]]:
        return [(peer, arrays) for peer in partners] if type(arrays) is np.ndarray else list(enumerate(arrays or ()))

    def move(send: Any, recv: Any) -> Request | None:
        if _overlap(_listed(send), _listed(recv)):
            send = send.copy() if type(send) is np.ndarray else [array.copy() for array in send]
        if opening:
            opening(*nothing)
        return mpi.exchange(pairs(send), pairs(recv), COLLECTIVE_TAG, True)

    return move


def _overlap(inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    for one in inputs:
        for other in outputs:
            if np.may_share_memory(one, other):
                return True
    return False


def _listed(arrays: Any) -> Sequence[Array]:
    return [arrays] if type(arrays) is np.ndarray else arrays or ()
