"""The path of a message: a header that says what it holds, then the data, unless that fits in the header."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomm.algorithms.movements import CHUNK_BYTES, in_chunks
from refcomm.algorithms.routing import Route
from refcomm.analysis import agreement, wording
from refcomm.analysis.finding import Finding
from refcomm.buffers.blocks import HOST, Form, to_read
from refcomm.buffers.device import on_device
from refcomm.buffers.dtypes import UINT8
from refcomm.buffers.views import owners_in
from refcomm.core.call import Call
from refcomm.core.context import Context
from refcomm.core.plan import Planner
from refcomm.ops import Op
from refcomm.records.layout import ANY_SOURCE, BLOCKED, RECEIVED_WORD, RECV, SEND, SENT_WORD, UNWATCHED
from refcomm.records.spec import Spec
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import Signature
from refcomm.tracker.failure import mismatch_error
from refcomm.transports.base import Request, Start, Steps

if TYPE_CHECKING:
    from refcomm.transports.team import Team

_OBJECTS = "object"
_MAX_TAG = 2**20 - 1

# The group's mark, the digest of the dtype, element count, element size, sender's group rank, pairing number, data tag
# (0 if the data is inside), and the length of the dtype's name. The data, that name and the sender's line follow.
_HEADER = struct.Struct("<qqqiiqiB")
# Small enough to be sent eagerly, so that a short send returns without its receive, as in MPI.
_INSIDE_BYTES = 1024
_NAME_BYTES = 100
_ROOM_BYTES = _HEADER.size + _INSIDE_BYTES + _NAME_BYTES + 255


class MessagePlan:
    """For a send or a receive of arrays of one form, or with none of a pickle, whose size is not known yet."""

    __slots__ = ("count", "digest", "is_flat", "name", "route", "signature", "storage")

    def __init__(self, planner: Planner, op: Op, form: Form | None) -> None:
        dtype, shape, space, self.is_flat = form or (UINT8, (), HOST, True)
        spec = Spec(op=op.name, backend="mpi", dtype=dtype.name if form else _OBJECTS)
        if form:
            spec = spec.replace(**{"inputs" if op.reads else "outputs": [shape]}, device=space.name)
        self.signature = Signature(spec, 0)
        self.route: Route = planner.route(space)
        self.storage, self.count = dtype.storage, math.prod(shape) if form else None
        self.digest, self.name = agreement.digest(spec.dtype), str(spec.dtype).encode()[:_NAME_BYTES]

    def bind(self, count: int, peer: int, tag: int) -> Start:
        start = self.route.messages(self.route.team.mpi.bind_message(self.storage, peer, tag))
        return in_chunks(start, self.route, self.storage, count, self.is_flat)


class PointToPoint:
    """One group's sends and receives. Each posts its header at once, which fixes their order. Peers are group ranks."""

    def __init__(self, context: Context, counters: GroupCounters, team: Team, planner: Planner) -> None:
        self._context, self._tracker, self._counters, self._team = context, context.tracker, counters, team
        self._planner, self._ranks = planner, counters.ranks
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
        context, tracker, counters, team = self._context, self._tracker, self._counters, self._team
        plan: MessagePlan = self._planner.plans.get((op, form)) or self._planner.keep(
            (op, form), MessagePlan(self._planner, op, form)
        )
        if counters.failure is not None or not context.watchdog.threaded:
            context.admit(counters, plan.signature.spec)
        call = Call()
        call.context, call.queue, call.kept = context, None, (data, owner)
        # The two frames above are a public function's and its helper's.
        site, mode = tracker.find_site(3), UNWATCHED if async_op else BLOCKED
        other = ANY_SOURCE if peer is None else self._ranks[peer]
        try:
            if peer is not None and op.pattern == "send":
                pairing = tracker.count(counters, other, tag, SENT_WORD)
                tracker.begin(call, counters, plan.signature, site, mode, SEND, other, tag, pairing, batch)
                steps = self._send(call, plan, data, peer, tag, pairing)
            else:
                tracker.begin(call, counters, plan.signature, site, mode, RECV, other, tag, 0, batch)
                call.kept = data, owner, (room := bytearray(_ROOM_BYTES))
                header = team.control.Irecv(
                    (room, team.BYTE), team.ANY_SOURCE if peer is None else peer, self._first_tag + tag
                )
                steps = self._receive(call, plan, data, tag, header, room)
            if plan.route.gpu is not None:
                steps = on_device(plan.route.gpu, steps, owners_in(owner))
            if async_op:
                call.leave_pending(steps)
            else:
                call.run(steps)
        except BaseException as raised:
            call.give_up(raised)
            raise
        return call

    def _send(self, call: Call, plan: MessagePlan, data: Any, peer: int, tag: int, pairing: int) -> Iterator[Request]:
        team, count, itemsize, inside, data_tag = self._team, data.size, plan.storage.itemsize, b"", 0
        # The header goes at once, when a GPU may still be writing the data.
        if count * itemsize <= _INSIDE_BYTES and plan.route.gpu is None:
            inside = (data if plan.is_flat else to_read(data)).tobytes()
        elif count:
            # Data has a tag of its own, because receives with different tags may be served in any order.
            self._data_tag = data_tag = self._data_tag % team.max_tag + 1
        fields = _HEADER.pack(self._mark, plan.digest, count, itemsize, team.rank, pairing, data_tag, len(plan.name))
        text = b"".join((fields, inside, plan.name, call.site.place))
        header = team.control.Isend((text, team.BYTE), peer, self._first_tag + tag)
        self._tracker.start(call, monotonic_ns())
        return _then(plan.bind(count, peer, data_tag), data, header) if data_tag else iter((header,))

    def _receive(self, call: Call, plan: MessagePlan, data: Any, tag: int, header: Request, room: bytearray) -> Steps:
        yield header
        mark, digest, count, _, peer, pairing, data_tag, _ = _HEADER.unpack_from(room)
        if mark != self._mark:
            raise RuntimeError("got a message that was sent, and never received, on a group that has been destroyed")
        call.source = sender = self._ranks[peer]
        self._tracker.match(call, sender, pairing)
        self._tracker.count(self._counters, sender, tag, RECEIVED_WORD)
        if digest != plan.digest or (count != plan.count and plan.count is not None):
            yield from self._refuse(call, "dtype" if digest != plan.digest else "shape", tag, room)
        if plan.count is None:
            data.append(data := np.empty(count, np.uint8))
        if data_tag:
            yield from plan.bind(count, peer, data_tag)(None, data, False)
        elif count:
            values = np.frombuffer(room, plan.storage, count, _HEADER.size)
            data[...] = values if plan.route.gpu is None else plan.route.gpu.from_host(values)

    def _refuse(self, call: Call, field: str, tag: int, room: bytearray) -> Steps:
        _, _, count, itemsize, peer, _, data_tag, name_length = _HEADER.unpack_from(room)
        # Take the data, so that its sender is not left waiting.
        length = max(1, CHUNK_BYTES // itemsize)
        scratch = np.empty(min(length, count) * itemsize, np.uint8)
        for _ in range(0, count * bool(data_tag), length):
            yield from self._team.mpi.bind_message(scratch.dtype, peer, data_tag)(None, scratch, False)
        texts = room[_HEADER.size + (0 if data_tag else count * itemsize) :].rstrip(b"\0")
        dtype, sent_at = (part.decode(errors="replace") for part in (texts[:name_length], texts[name_length:]))
        spec, here, rank = call.signature.spec, call.site.place.decode(errors="replace"), self._tracker.rank
        expected = "objects" if spec.dtype == _OBJECTS else f"{spec.dtype}{wording.shapes_text(spec.outputs)}"
        message = (
            f"mismatch in {field} at {spec.op} (tag {tag}) on {self._counters.about}: "
            f"rank {call.source} sent what rank {rank} does not expect.\n"
            f"  rank {call.source}: sent {'objects' if dtype == _OBJECTS else f'{dtype}[{count}]'} at {sent_at}\n"
            f"  rank {rank}: expects {expected} at {here}"
        )
        where = {str(call.source): sent_at, str(rank): here}
        finding = Finding("mismatch", [call.source], message, [rank], self._counters.name, None, spec.op, where, field)
        self._tracker.keep_verdicts([finding.to_stored_json()])
        raise mismatch_error(finding, self._tracker.folder)


def _then(start: Start, data: Any, header: Request) -> Steps:
    yield from start(data, None, False)
    yield header
