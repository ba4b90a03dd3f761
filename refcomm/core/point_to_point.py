"""How one message travels: an envelope that says what it holds, then the data, unless that fits inside."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import cast

import numpy as np

from refcomm.algorithms.routing import mpi_for
from refcomm.algorithms.transfer import CHUNK_BYTES, Buffers, chunk_length, pieces, rooms
from refcomm.analysis import agreement, wording
from refcomm.analysis.finding import Finding
from refcomm.buffers.buffer import Buffer, Flat, wrap
from refcomm.buffers.cuda import Gpu
from refcomm.buffers.device import on_device
from refcomm.buffers.dtypes import UINT8
from refcomm.core.plan import Setting
from refcomm.ops import Op
from refcomm.tracker.failure import mismatch_error
from refcomm.tracker.tracker import CallRecord, Signature, Tracker
from refcomm.transports.base import Courier, Request, Steps

OBJECTS = "object"

MAX_TAG = 2**20 - 1

# The group's mark, the digest of the dtype, element count, element size, sender's group rank, pairing number, data tag
# (0 if the data is inside), and the lengths of the dtype's name and the sender's line, which follow.
ENVELOPE = struct.Struct("<qqqiiqiBB")
# Small enough to be sent eagerly, so that a short send returns without its receive, as in MPI.
_INSIDE_BYTES = 1024
_NAME_BYTES = 100
ROOM_BYTES = ENVELOPE.size + _NAME_BYTES + 255 + _INSIDE_BYTES


class MessagePlan(Signature):
    __slots__ = ("dtype_digest", "dtype_name", "gpu", "mpi")

    def __init__(self, setting: Setting, op: Op, buffer: Buffer | None) -> None:
        """`buffer` is None for objects."""
        spec: dict[str, object] = {"op": op.name, "backend": "mpi", "dtype": buffer.dtype.name if buffer else OBJECTS}
        if buffer:
            spec["inputs" if op.pattern == "send" else "outputs"] = [list(buffer.shape)]
            spec["device"] = buffer.space.name
        self.gpu = buffer.space if buffer and isinstance(buffer.space, Gpu) else None
        self.mpi = mpi_for(setting.team, self.gpu, setting.gpu_transfer)
        super().__init__(spec, setting.rank, setting.text_limit)
        self.dtype_digest = agreement.digest(spec["dtype"])
        self.dtype_name = str(spec["dtype"]).encode()[:_NAME_BYTES]

    def fits_inside(self, size: int) -> bool:
        # The envelope goes at once, when a GPU may still be writing the data.
        return size <= _INSIDE_BYTES and self.gpu is None


class Post:
    """One group's sends and receives. Each is posted at once, under the tracker's lock, which fixes their order."""

    def __init__(self, setting: Setting, tracker: Tracker, name: str) -> None:
        self._team = setting.team
        self._ranks = setting.ranks
        self._rank = setting.rank
        self._tracker = tracker
        # MPI gives a freed communicator's id to the next one, along with any message that nobody received. So each
        # group has a stretch of tags of its own where MPI has room, and its mark shows what still gets through.
        self._mark = agreement.digest(tracker.identity["run_id"], name)
        self.max_tag = min(MAX_TAG, setting.team.max_tag)
        self._first_tag = self._mark % ((setting.team.max_tag + 1) // (self.max_tag + 1)) * (self.max_tag + 1)
        self._data_tag = self._mark % setting.team.max_tag

    def send(self, entry: CallRecord, plan: MessagePlan, data: Buffer, peer: int, tag: int, pairing: int) -> Steps:
        itemsize = data.dtype.storage.itemsize
        inside = data.read(0, data.size).tobytes() if plan.fits_inside(data.size * itemsize) else None
        envelope, data_tag = self.announce(entry, plan, data.size, itemsize, inside, peer, tag, pairing)
        steps = _send_rest(plan.mpi, envelope, data, peer, data_tag)
        return steps if plan.gpu is None else on_device(plan.gpu, steps, [data])

    def announce(
        self, entry: CallRecord, plan: MessagePlan, count: int, itemsize: int, inside: bytes | None, peer: int,
        tag: int, pairing: int,
    ) -> tuple[Request, int]:  # fmt: skip
        """Post an envelope. Returns its request, and the tag under which the data is to follow, or 0."""
        data_tag, name, place = 0, plan.dtype_name, entry.site.place
        if inside is None and count:
            # Data has a tag of its own, because receives with different tags may be served in any order.
            self._data_tag = data_tag = self._data_tag % self._team.max_tag + 1
        head = ENVELOPE.pack(
            self._mark, plan.dtype_digest, count, itemsize, self._rank, pairing, data_tag, len(name), len(place)
        )
        request = self._team.post_envelope(b"".join((head, name, place, inside or b"")), peer, self._first_tag + tag)
        self._tracker.start(entry)
        return request, data_tag

    def beginning(self, plan: MessagePlan, count: int) -> bytes:
        """The first bytes of the envelopes that a receive accepts."""
        return struct.pack("<qqq", self._mark, plan.dtype_digest, count)

    def await_envelope(self, room: bytearray, peer: int | None, tag: int) -> Request:
        return self._team.await_envelope(room, peer, self._first_tag + tag)

    def receive(
        self,
        entry: CallRecord,
        plan: MessagePlan,
        target: Callable[[int], Buffer],
        outputs: Buffers,
        peer: int | None,
        tag: int,
        source: list[int],
    ) -> Steps:
        """`target` gives the buffer, given the element count that came. The sender's rank is added to `source`."""
        room = bytearray(ROOM_BYTES)
        request = self.await_envelope(room, peer, tag)
        steps = self.open(entry, plan, target, tag, source, request, room)
        return steps if plan.gpu is None else on_device(plan.gpu, steps, outputs)

    def open(
        self, entry: CallRecord, plan: MessagePlan, target: Callable[[int], Buffer], tag: int, source: list[int],
        envelope: Request, room: bytearray,
    ) -> Steps:  # fmt: skip
        yield envelope
        mark, digest, count, itemsize, peer, pairing, data_tag, name_length, place_length = ENVELOPE.unpack_from(room)
        if mark != self._mark:
            raise RuntimeError("got a message that was sent, and never received, on a group that has been destroyed")
        source.append(self._ranks[peer])
        self._tracker.count_received(entry, source[0], tag, pairing)
        inside = ENVELOPE.size + name_length + place_length
        data = target(count) if digest == plan.dtype_digest else None
        if data is None or data.size != count:
            if data_tag:
                yield from _drain(self._team.mpi, count, itemsize, peer, data_tag)
            name = room[ENVELOPE.size : inside - place_length].decode(errors="replace")
            place = room[inside - place_length : inside].decode(errors="replace")
            field = "dtype" if data is None else "shape"
            finding = _refusal(entry, self._tracker.rank, source[0], tag, field, _contents(name, count), place)
            self._tracker.keep_verdicts([finding.to_stored_json()])
            raise mismatch_error(finding, self._tracker.folder)
        if data_tag:
            yield from _receive_data(plan.mpi, data, peer, data_tag)
        elif count:
            data.copy_in(0, data.space.from_host(np.frombuffer(room, data.dtype.storage, count, inside)))


def byte_buffer(count: int) -> Buffer:
    return wrap(np.empty(count, np.uint8), UINT8)


def _send_rest(mpi: Courier, envelope: Request, data: Flat, peer: int, data_tag: int) -> Steps:
    for _, values in pieces(mpi, "exchange", False, data, chunk_length(data.dtype)) if data_tag else ():
        yield cast(Request, mpi.exchange([(peer, values)], (), data_tag, False))
    yield envelope


def _receive_data(mpi: Courier, data: Flat, peer: int, data_tag: int) -> Steps:
    for start, values in rooms(data, chunk_length(data.dtype)):
        yield cast(Request, mpi.exchange((), [(peer, values)], data_tag, False))
        data.commit(start, values)


def _drain(mpi: Courier, count: int, itemsize: int, peer: int, data_tag: int) -> Steps:
    """Take a refused message's data, so that its sender is not left waiting."""
    step = max(1, CHUNK_BYTES // itemsize)
    scratch = np.empty(min(step, count) * itemsize, np.uint8)
    for _ in range(0, count, step):
        yield cast(Request, mpi.exchange((), [(peer, scratch)], data_tag, False))


def _contents(dtype: str, count: int) -> str:
    return "objects" if dtype == OBJECTS else f"{dtype}[{count}]"


def _refusal(entry: CallRecord, rank: int, sender: int, tag: int, field: str, sent: str, sent_at: str) -> Finding:
    spec, here = entry.signature.spec, entry.site.place.decode(errors="replace")
    expected = "objects" if spec["dtype"] == OBJECTS else spec["dtype"] + wording.shapes_text(spec["outputs"])
    message = (
        f"mismatch in {field} at {spec['op']} (tag {tag}) on {entry.counters.about}: "
        f"rank {sender} sent what rank {rank} does not expect.\n"
        f"  rank {sender}: sent {sent} at {sent_at}\n"
        f"  rank {rank}: expects {expected} at {here}"
    )
    where = {str(sender): sent_at, str(rank): here}
    return Finding("mismatch", [sender], message, [rank], entry.counters.name, None, spec["op"], where, field)
