"""What `refcomm.transfer` comes to for dense arrays that move in one step, as a function with no generator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from refcomm.algorithms.riding import Ride
from refcomm.algorithms.transfer import COLLECTIVE_TAG, Movement, Reduction, chunk_length
from refcomm.buffers.buffer import share_memory
from refcomm.buffers.dtypes import Array
from refcomm.buffers.scratch import Packing, Scratch
from refcomm.core.plan import Plan
from refcomm.ops import Op
from refcomm.transports.base import Direct, Request, Then

if TYPE_CHECKING:
    from refcomm.transports.mpi import MpiBackend


def bind(op: Op, plan: Plan, send: Any, recv: Any, blocking: bool, scratch: Scratch) -> Direct | None:
    """`send` and `recv` are models: each an array, a list of them, or None."""
    carrier, inputs, outputs = plan.carrier, _listed(send), _listed(recv)
    if carrier is None:
        return None
    if op.pattern == "barrier":
        return lambda send, recv: carrier.backend.barrier(blocking)
    # The general path leaves out some calls that would move nothing.
    if any(side and not _bytes(side) for side in (inputs, outputs)):
        return None
    if isinstance(carrier, Movement) and carrier.goes_pair_by_pair(op.pattern):
        return _pair_by_pair(op, carrier, send, recv) if op.listed and blocking else None
    packs = [isinstance(arrays, (list, tuple)) and bool(arrays) for arrays in (send, recv)]
    if (packs[0] and _bytes(inputs) > scratch.SIDE_BYTES) or (packs[1] and _bytes(outputs) > scratch.SIDE_BYTES):
        return None
    inward = scratch.lay_out(0, inputs) if packs[0] else None
    outward = inward if op.reads == op.writes else scratch.lay_out(1, outputs) if packs[1] else None
    model = inward[0] if inward else (inputs or outputs)[0]
    if isinstance(carrier, Movement):
        direct = _moving(op.pattern, carrier, model, blocking)
    else:
        direct = _reducing(op.pattern, carrier, plan.ride, model, blocking)
    return _packed(direct, inward, outward) if direct and any(packs) else direct


def _moving(pattern: str, carrier: Movement, model: Array, blocking: bool) -> Direct | None:
    if not carrier.is_one_call(pattern) or (pattern == "broadcast" and model.size > chunk_length(carrier.dtype)):
        return None
    counts = (carrier.counts, carrier.expects) if pattern == "all_to_all" and not carrier.all_alike else None
    return carrier.backend.bind(pattern, None, carrier.root, model, counts, blocking)


def _reducing(pattern: str, carrier: Reduction, ride: Ride | None, model: Array, blocking: bool) -> Direct | None:
    if not (ride or carrier.is_one_call(model.size, blocking)):
        return None
    codec = carrier.codec
    if ride:
        direct = ride.bind(model.shape)
    else:
        direct = carrier.backend.bind(pattern, codec.op, carrier.root, model, None, blocking)
    gets_result = pattern != "reduce" or carrier.rank == carrier.root
    return _followed_by(direct, codec.finish) if gets_result and not codec.is_plain else direct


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


def _pair_by_pair(op: Op, carrier: Movement, send: Any, recv: Any) -> Direct | None:
    # The general path sends nothing for an empty share, and several messages for a very large one.
    if not all(0 < count <= chunk_length(carrier.dtype) for count in (*carrier.counts, *carrier.expects)):
        return None
    mpi, size = cast("MpiBackend", carrier.mpi), len(carrier.counts)

    def peers(arrays: Any) -> Sequence[int]:
        is_own_share = type(arrays) is np.ndarray and op.pattern != "all_gather"
        return [carrier.root] if is_own_share else range(size) if len(_listed(arrays)) else ()

    exchange = mpi.bind_exchange(peers(send), peers(recv), COLLECTIVE_TAG)
    sends_one, receives_one = type(send) is np.ndarray, type(recv) is np.ndarray
    # An uneven all_to_all begins with a call for the pairs that are small, of which this rank has none.
    nothing, zeros = np.empty(0, np.uint8), [0] * size
    opening = mpi.bind("all_to_all", None, 0, nothing, (zeros, zeros), True) if op.pattern == "all_to_all" else None
    openers = nothing, nothing.copy()

    def move(send: Any, recv: Any) -> None:
        inputs: Any = [send] if sends_one else send or ()
        outputs: Any = [recv] if receives_one else recv or ()
        if share_memory(inputs, outputs):
            inputs = [array.copy() for array in inputs]
        if opening:
            opening(*openers)
        exchange(inputs * size if sends_one else inputs, outputs * size if receives_one else outputs)

    return move


def _listed(arrays: Any) -> Sequence[Array]:
    return [arrays] if type(arrays) is np.ndarray else arrays or ()


def _bytes(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)
