"""The shortcuts of a send and a receive: `Group.send` and `Group.receive` for an array that moves in one piece."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

from refcomm import ops
from refcomm.algorithms.transfer import CHUNK_BYTES
from refcomm.buffers.adopt import adopt
from refcomm.buffers.dtypes import NATIVE, Array
from refcomm.core.group import Group
from refcomm.core.point_to_point import ENVELOPE, ROOM_BYTES, MessagePlan
from refcomm.ops import Op
from refcomm.records.layout import ANY_SOURCE, BLOCKED, RECV, SEND, SENT_WORD
from refcomm.tracker.sites import Site
from refcomm.tracker.tracker import CallRecord
from refcomm.transports.base import Request, awaiting

# Given the array, the peer's group rank and the tag. A receive's returns the sender's global rank in a tuple.
Shortcut = Callable[[Array, Any, int], Any]


def build(group: Group, op: Op, caller: FrameType, model: Array, *_: object) -> Shortcut | None:
    if model.dtype not in NATIVE or not 0 < model.nbytes <= CHUNK_BYTES:
        return None
    plan = group.message_plan(op, adopt(model, "tensor", True))
    with group.lock:
        site = group.tracker.prepare(group.counters, plan, caller).site
    return (_send if op is ops.SEND else _receive)(group, plan, site, model.size, model.itemsize)


def _send(group: Group, plan: MessagePlan, site: Site, count: int, itemsize: int) -> Shortcut:
    tracker, counters, ranks, post, spin = group.tracker, group.counters, group.ranks, group.post, group.progress.spin
    thread, lock = get_ident(), group.lock
    is_inside, post_data = plan.fits_inside(count * itemsize), group.setting.team.mpi.send

    def send(data: Array, peer: int, tag: int) -> bool:
        if counters.failure or get_ident() != thread:
            return False
        entry = CallRecord()
        entry.counters, entry.signature, entry.site = counters, plan, site
        requests: list[Request] = []
        try:
            with lock:
                counters.messages += 1
                pairing = tracker.count(counters, ranks[peer], tag, SENT_WORD)
                tracker.enter(entry, BLOCKED, SEND, ranks[peer], tag, pairing)
                inside = data.tobytes() if is_inside else None
                envelope, data_tag = post.announce(entry, plan, count, itemsize, inside, peer, tag, pairing)
                requests = [post_data(data, peer, data_tag), envelope] if data_tag else [envelope]
            if spin(requests[0]) and (not data_tag or spin(envelope)):
                with lock:
                    tracker.leave(entry)
            else:
                group.run_here(entry, awaiting(requests, data), False)
            return True
        except BaseException as raised:
            group.give_up(entry, raised, (data, requests), False)
            raise

    return send


def _receive(group: Group, plan: MessagePlan, site: Site, count: int, itemsize: int) -> Shortcut:
    tracker, counters, ranks, post, spin = group.tracker, group.counters, group.ranks, group.post, group.progress.spin
    thread, lock = get_ident(), group.lock
    expected, size, await_data = post.beginning(plan, count), count * itemsize, group.setting.team.mpi.receive

    def receive(data: Array, peer: int | None, tag: int) -> tuple[int] | bool:
        if counters.failure or get_ident() != thread:
            return False
        entry = CallRecord()
        entry.counters, entry.signature, entry.site = counters, plan, site
        room, octets = bytearray(ROOM_BYTES), data.data.cast("B")
        envelope = request = None
        try:
            with lock:
                counters.messages += 1
                tracker.enter(entry, BLOCKED, RECV, ANY_SOURCE if peer is None else ranks[peer], tag, 0)
                envelope = post.await_envelope(room, peer, tag)
            if not (spin(envelope) and room.startswith(expected)):
                buffer, source = adopt(data, "tensor", True), list[int]()
                group.run_here(entry, post.open(entry, plan, lambda _: buffer, tag, source, envelope, room), False)
                return (source[0],)
            _, _, _, _, sender, pairing, data_tag, name_length, place_length = ENVELOPE.unpack_from(room)
            request = await_data(data, sender, data_tag) if data_tag else None
            tracker.count_received(entry, ranks[sender], tag, pairing)
            if request is None:
                start = ENVELOPE.size + name_length + place_length
                octets[:] = room[start : start + size]
            if request is None or spin(request):
                with lock:
                    tracker.leave(entry)
            else:
                group.run_here(entry, awaiting([request], data), False)
            return (ranks[sender],)
        except BaseException as raised:
            group.give_up(entry, raised, (data, room, envelope, request), False)
            raise

    return receive
