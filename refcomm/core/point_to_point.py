"""The path of a message: a header that says what it holds, then the data, unless that fits in the header."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomm import ops
from refcomm.algorithms.movements import CHUNK_BYTES, in_chunks
from refcomm.algorithms.routing import Route
from refcomm.analysis import agreement, wording
from refcomm.analysis.finding import Finding
from refcomm.buffers.blocks import HOST, Form, View, arrays_of, may_overlap, to_read
from refcomm.buffers.device import copy_of, on_device
from refcomm.buffers.dtypes import UINT8
from refcomm.buffers.views import owners_in
from refcomm.core.call import CALLER, Call
from refcomm.core.context import Context
from refcomm.core.plan import Planner
from refcomm.errors import DistError
from refcomm.ops import Op
from refcomm.records.frames import without_library
from refcomm.records.layout import ANY_SOURCE, BLOCKED, RECEIVED_WORD, RECV, SEND, SENT_WORD, UNWATCHED
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import Signature
from refcomm.transports.base import Request, Start, Steps

if TYPE_CHECKING:
    from refcomm.transports.team import Team

# No arithmetic on ranks comes near it.
NO_PEER = -1_000_000_000
"""A peer with which any send, receive or `P2POp` does nothing, as at the edge of a grid.

Such a call is not recorded, and does not look at its array. Its `Work` has ended already, and a receive gives `NO_PEER`
as its sender.
"""

_OBJECTS = "object"
_MAX_TAG = 2**20 - 1

# The group's mark, the digest of the dtype, element count, element size, sender's group rank, pairing number and data
# tag (0 if the data is inside). The data, the dtype's name and the sender's line follow.
_HEADER = struct.Struct("qqqqqqq")
# With its header, this stays below MPI's eager limit, so that a short send returns without its receive, as in MPI.
INSIDE_BYTES = 3072
_NAME_BYTES = 100
_ROOM_BYTES = _HEADER.size + INSIDE_BYTES + _NAME_BYTES + 255


class MessagePlan:
    """For a send or a receive of arrays of one form, or with none of a pickle, whose size is not known yet."""

    __slots__ = (
        *("about", "count", "digest", "gpu", "is_flat", "is_small", "most_inside", "route", "sends", "signature"),
        "storage",
    )

    def __init__(self, planner: Planner, op: Op, form: Form | None) -> None:
        dtype, shape, space, self.is_flat = form or (UINT8, (), HOST, True)
        name = dtype.name if form else _OBJECTS
        about = {"inputs" if op.reads else "outputs": [shape], "device": space.name} if form else {}
        self.signature = Signature({"op": op.name, "backend": "mpi", "dtype": name, **about})
        self.route: Route = planner.route(space)
        self.storage, self.count = dtype.storage, math.prod(shape) if form else -1
        self.gpu, self.sends = self.route.gpu, op.pattern == "send"
        # The header goes at once, when a GPU may still be writing the data.
        self.most_inside = -1 if self.gpu else INSIDE_BYTES // self.storage.itemsize
        self.is_small = 0 <= self.count <= self.most_inside
        self.digest, self.about = agreement.digest(name), name.encode()[:_NAME_BYTES] + b"\0"

    def bind(self, count: int, peer: int, tag: int) -> Start:
        start = self.route.messages(self.route.team.mpi.bind_message(self.storage, peer, tag))
        return in_chunks(start, self.route, self.storage, count, self.is_flat)


class PointToPoint:
    """One group's sends and receives. Each posts its header at once, which fixes their order. Peers are group ranks."""

    def __init__(self, context: Context, counters: GroupCounters, team: Team, planner: Planner) -> None:
        self._context, self._tracker, self._counters, self._team = context, context.tracker, counters, team
        self._planner, self._plans, self._ranks, self._rank = planner, planner.plans, counters.ranks, team.rank
        self._watchdog, self._progress = context.watchdog, context.progress
        self._control, self._byte = team.control, team.BYTE
        # MPI gives a freed communicator's id to the next one, along with any message that nobody received. So each
        # group has a stretch of tags of its own where MPI has room, and its mark shows what still gets through.
        self._mark = agreement.digest(context.tracker.identity["run_id"], counters.name)
        self.max_tag = min(_MAX_TAG, team.max_tag)
        self._first_tag = self._mark % ((team.max_tag + 1) // (self.max_tag + 1)) * (self.max_tag + 1)
        self._data_tag = self._mark % team.max_tag

    def run(
        self, op: Op, form: Form | None, data: Any, owner: object, peer: int | None, tag: int,
        async_op: bool, batch: int = 0,
    ) -> Call:  # fmt: skip
        """Number, record and post a message. A receive of a pickle is given a list, to which it adds the bytes."""
        tracker, counters = self._tracker, self._counters
        plan: MessagePlan = self._plans.get((op, form)) or self._planner.keep(
            (op, form), MessagePlan(self._planner, op, form)
        )
        if counters.failure is not None or not self._watchdog.threaded:
            self._context.admit(counters, plan.signature.spec)
        site, mode = tracker.find_site(CALLER), UNWATCHED if async_op else BLOCKED
        call, steps = Call(), None
        try:
            if peer is not None and plan.sends:
                pairing = tracker.count(counters, other := self._ranks[peer], tag, SENT_WORD)
                tracker.begin(call, counters, plan.signature, site, mode, SEND, other, tag, pairing, batch)
                steps = self._send(call, plan, data, peer, tag, pairing)
            else:
                other = ANY_SOURCE if peer is None else self._ranks[peer]
                tracker.begin(call, counters, plan.signature, site, mode, RECV, other, tag, 0, batch)
                room = bytearray(_ROOM_BYTES)
                header = self._control.Irecv(
                    (room, self._byte), self._team.ANY_SOURCE if peer is None else peer, self._first_tag + tag
                )
                steps = self._receive(call, plan, data, other, tag, header, room)
            if plan.gpu is not None:
                steps = on_device(plan.gpu, steps, owners_in(owner))
            for request in steps:
                # Among a few others it is left pending at once, so that they all advance together.
                if not request.Test() and (async_op or self._progress.has_few() or not self._progress.spin(request)):
                    return call.attach(self._context, None, (data, owner)).pend(steps, request, async_op)
            tracker.end(call)
        except BaseException as raised:
            return call.attach(self._context, None, (data, owner, steps)).give_up(raised, async_op)
        return call

    def exchange(self, sent: View, dst: int, due: View, src: int | None, tag: int) -> Call:
        """A send and a receive as one synchronous call, whose arrays may overlap. Returns the receive."""
        if sent[0][2] is due[0][2] and may_overlap(arrays_of(sent[1]), arrays_of(due[1]), sent[0][2]):
            sent = copy_of(sent[0], sent[1], owners_in(sent[2]))
        number = self._tracker.number_batch(self._counters)
        send = self.run(ops.SENDRECV_SEND, *sent, dst, tag, True, number)
        try:
            receive = self.run(ops.SENDRECV_RECV, *due, src, tag, False, number)
        except DistError:
            # The program is about to own the array again. One error is enough for it to hear.
            if send.wait() and send.error is not None:
                self._context.hand_over(send.error, self._counters)
            raise
        send.finish()
        return receive

    def skip(self, op: Op) -> Call:
        """A message to or from `NO_PEER`, which has no number and no entry."""
        call = Call()
        call.counters, call.signature, call.source = self._counters, _unrecorded(op.name), NO_PEER
        return call

    def _send(self, call: Call, plan: MessagePlan, data: Any, peer: int, tag: int, pairing: int) -> Iterator[Request]:
        count, inside, data_tag = data.size, b"", 0
        if count <= plan.most_inside:
            inside = (data if plan.is_flat else to_read(data)).tobytes()
        elif count:
            # Data has a tag of its own, because receives with different tags may be served in any order.
            self._data_tag = data_tag = self._data_tag % self._team.max_tag + 1
        fields = _HEADER.pack(self._mark, plan.digest, count, plan.storage.itemsize, self._rank, pairing, data_tag)
        header = self._control.Isend(
            (b"".join((fields, inside, plan.about, call.site.place)), self._byte), peer, self._first_tag + tag
        )
        self._tracker.start(call)
        return _then(plan.bind(count, peer, data_tag), data, header) if data_tag else iter((header,))

    def _receive(
        self, call: Call, plan: MessagePlan, data: Any, source: int, tag: int, header: Request, room: bytearray
    ) -> Steps:
        # Made now, since the sender may be waiting for an answer once the header has come.
        inside = np.ndarray(plan.count, plan.storage, room, _HEADER.size) if plan.is_small else None
        yield header
        mark, digest, count, _, peer, pairing, data_tag = _HEADER.unpack_from(room)
        if mark != self._mark:
            raise RuntimeError("got a message that was sent, and never received, on a group that has been destroyed")
        call.source = sender = self._ranks[peer]
        if sender != source:
            self._tracker.resolve(call, sender, tag)
        self._tracker.match(call, pairing)
        self._tracker.count(self._counters, sender, tag, RECEIVED_WORD)
        if digest != plan.digest or (count != plan.count and plan.count >= 0):
            yield from self._refuse(call, "dtype" if digest != plan.digest else "shape", tag, room)
        if plan.count < 0:
            data.append(data := np.empty(count, np.uint8))
        if data_tag:
            yield from plan.bind(count, peer, data_tag)(None, data, False)
        elif count:
            if inside is None:
                inside = np.ndarray(count, plan.storage, room, _HEADER.size)
            data[...] = inside if plan.gpu is None else plan.gpu.from_host(inside)

    def _refuse(self, call: Call, field: str, tag: int, room: bytearray) -> Steps:
        _, _, count, itemsize, peer, _, data_tag = _HEADER.unpack_from(room)
        # Take the data, so that its sender is not left waiting.
        length = max(1, CHUNK_BYTES // itemsize)
        scratch = np.empty(min(length, count) * itemsize, np.uint8)
        for _ in range(0, count * bool(data_tag), length):
            yield from self._team.mpi.bind_message(scratch.dtype, peer, data_tag)(None, scratch, False)
        texts = room[_HEADER.size + (0 if data_tag else count * itemsize) :].decode(errors="replace")
        dtype, sent_at = texts.split("\0")[:2]
        spec, here, rank = call.signature.spec, call.site.place.decode(errors="replace"), self._tracker.rank
        expected = "objects" if spec.dtype == _OBJECTS else f"{spec.dtype}{wording.shapes_text(spec.outputs)}"
        message = (
            f"mismatch in {field} at {spec.op} (tag {tag}) on {self._counters.about}: "
            f"rank {call.source} sent what rank {rank} does not expect.\n"
            f"  rank {call.source}: sent {'objects' if dtype == _OBJECTS else f'{dtype}[{count}]'} at {sent_at}\n"
            f"  rank {rank}: expects {expected} at {here}"
        )
        where = {str(call.source): without_library(sent_at), str(rank): without_library(here)}
        finding = Finding("mismatch", [call.source], message, [rank], self._counters.name, None, spec.op, where, field)
        raise self._tracker.error_for(finding)


@cache
def _unrecorded(op: str) -> Signature:
    return Signature({"op": op})


def _then(start: Start, data: Any, header: Request) -> Steps:
    yield from start(data, None, False)
    yield header
