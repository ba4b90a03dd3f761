"""The hot path: entering and ending a call that has been made before, with all that is constant looked up.

These functions write what the tracker's methods do. While only one thread has made calls they take no lock, which
would cost as much as the entry. The watchdog can still read at any moment, since a call is listed as open only
once its entry is whole.
"""

from __future__ import annotations

import operator
import struct
import sys
from collections.abc import Callable, Hashable
from functools import partial
from threading import get_ident
from time import monotonic_ns
from types import CodeType
from typing import TYPE_CHECKING, Any

from mpi4py import MPI

from refcomm.analysis.transfers import RAW
from refcomm.integrations.mpi4py.history import PAGE, PeerAndTag
from refcomm.records import layout
from refcomm.records.layout import BLOCKED, ENDED_WORD, ENTRY_WORDS, MODE_BYTE, RECV, SEND, SENT_WORD, WAITED_WORD
from refcomm.tracker.sites import Site
from refcomm.tracker.tracker import CallRecord, Signature

if TYPE_CHECKING:
    from refcomm.integrations.mpi4py.communicators import Communicator
    from refcomm.integrations.mpi4py.interceptor import Interceptor

# As layout.REPEATED_ENTRY, but a message's number is not among the constants.
_MESSAGE_ENTRY = struct.Struct("<qq24xqqqq40sq")
_CHANNELS_KEPT = 256
_MAX_TAG = (1 << 31) - 1
_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG


class KnownCall:
    """One kind of call, from one line and thread.

    `begin` enters a call. For a message it takes the program's rank and tag, and gives None if `address` does.
    """

    __slots__ = (
        *("begin", "beside", "code", "dtype", "fingerprint", "group", "kind", "mode", "signature", "site", "spares"),
        *("texts", "thread"),
    )
    # The sending half, if this is the receiving half of a Sendrecv.
    beside: KnownCall

    def __init__(
        self,
        interceptor: Interceptor,
        group: Communicator,
        signature: Signature,
        site: Site,
        code: CodeType,
        mode: int,
        kind: int,
    ) -> None:
        self.group, self.mode, self.kind = group, mode, kind
        self.signature, self.fingerprint = signature, signature.fingerprint
        self.site = site
        # This keeps the code object's id, which is in the keys, from being given to another.
        self.code = code
        self.thread = get_ident()
        self.dtype: str = sys.intern(signature.spec.get("dtype", RAW))
        # Entries whose calls have ended.
        self.spares: list[TrackedCall] = []
        # Where in the record the texts are that `begin` has built in, if it has.
        self.texts = (-1, -1)
        self.begin: Callable[..., Any] = partial(interceptor.enter, self)

    def address(self, rank: Any, tag: Any) -> PeerAndTag | None:
        """None for PROC_NULL, and for what MPI will refuse."""
        try:
            rank, tag = operator.index(rank), operator.index(tag)
        except TypeError:
            return None
        if rank == _ANY_SOURCE and self.kind == RECV:
            rank = layout.ANY_SOURCE
        elif not 0 <= rank < len(self.group.peers):
            return None
        if tag == _ANY_TAG and self.kind == RECV:
            return rank, layout.ANY_TAG
        return (rank, tag) if 0 <= tag <= _MAX_TAG else None


class TrackedCall(CallRecord):
    """An open call, and for a nonblocking one the state of its request."""

    __slots__ = ("beside", "cancelled", "channel", "is_plain", "needs_status", "owner", "plan", "serial", "then")

    def __init__(self, plan: KnownCall) -> None:
        self.plan, self.counters, self.signature, self.site = plan, plan.group.counters, plan.signature, plan.site
        self.serial = 0
        self.channel: PeerAndTag = (-1, -1)
        # Whether only a status can say which message was received, if any.
        self.needs_status = False
        # The id of the request's Python object.
        self.owner = 0
        # Whether none of the following is set.
        self.is_plain = True
        self.cancelled = False
        # The sending half of an Isendrecv, and what is due on completion.
        self.beside: TrackedCall | None = None
        self.then: Callable[[], object] | None = None


def build_begin(interceptor: Interceptor, plan: KnownCall) -> Callable[..., TrackedCall | None]:
    """Valid while the plan's texts stay where they are in the record."""
    tracker, group, spares, oldest = interceptor.tracker, plan.group, plan.spares, min(plan.texts)
    writer, open_calls, first, last = tracker.writer, tracker.open, tracker.first, tracker.end - ENTRY_WORDS
    counters, words, recent = group.counters, writer.words, group.history.recent
    counter, write = counters.row + SENT_WORD, layout.REPEATED_ENTRY.pack_into
    of_the_call = (plan.signature.balance, plan.fingerprint, *plan.texts)

    def constants(peer: int, tag: int) -> bytes:
        return layout.ENTRY_CONSTANTS.pack(*of_the_call, peer, tag, counters.pg_id, plan.kind, plan.mode)

    constant = constants(-1, -1)

    def collective() -> TrackedCall | None:
        base = tracker.cursor
        if (
            not spares
            or interceptor.is_shared
            or oldest < writer.text_floor
            or base in open_calls
            or len(recent) >= PAGE
        ):
            return interceptor.enter(plan)
        tracker.cursor = base + ENTRY_WORDS if base < last else first
        tracker.calls = serial = tracker.calls + 1
        counters.operations = op_id = counters.operations + 1
        words[counter] = counters.collectives = seq = counters.collectives + 1
        write(words, 8 * base, serial, monotonic_ns(), seq, counters.messages, op_id, constant, serial)
        recent.append(plan)
        entry = spares.pop()
        entry.base = base
        open_calls[base] = entry
        return entry

    sends, outbound, pack = plan.kind == SEND, group.outbound, _MESSAGE_ENTRY.pack_into
    # By the program's rank and tag: the channel, whether it is a wildcard, and the entry's constants.
    known: dict[tuple[Any, Any], tuple[PeerAndTag, bool, bytes]] = {}

    def learn(rank: Any, tag: Any) -> tuple[PeerAndTag, bool, bytes] | None:
        if (channel := plan.address(rank, tag)) is None:
            return None
        found = channel, min(channel) < 0, constants(group.peer(channel[0]), channel[1])[8:]
        if len(known) < _CHANNELS_KEPT and isinstance(rank, Hashable) and isinstance(tag, Hashable):
            known[rank, tag] = found
        return found

    def message(rank: Any, tag: Any) -> TrackedCall | None:
        try:
            found = known.get((rank, tag))
        except TypeError:
            found = None
        if found is None and (found := learn(rank, tag)) is None:
            return None
        channel, is_wild, after_number = found
        base = tracker.cursor
        if not spares or interceptor.is_shared or oldest < writer.text_floor or base in open_calls:
            return interceptor.enter_at(plan, channel)
        tracker.cursor = base + ENTRY_WORDS if base < last else first
        tracker.calls = serial = tracker.calls + 1
        counters.operations = op_id = counters.operations + 1
        counters.messages = seq = counters.messages + 1
        if not sends:
            number = 0
        elif (flow := outbound.get(channel)) and flow.plan is plan:
            words[flow.word] = flow.count = number = flow.count + 1
        else:
            number = interceptor.count_sent(plan, channel)
        now = monotonic_ns()
        pack(words, 8 * base, serial, now, counters.collectives, seq, op_id, number, after_number, serial)
        entry = spares.pop()
        entry.base, entry.serial = base, serial
        entry.channel, entry.needs_status = channel, is_wild
        open_calls[base] = entry
        return entry

    return collective if plan.kind == layout.COLLECTIVE else message


def build_leave(interceptor: Interceptor) -> Callable[[TrackedCall], None]:
    """Ends a call, and counts no message."""
    tracker = interceptor.tracker
    words, open_calls = tracker.writer.words, tracker.open

    def leave(entry: TrackedCall) -> None:
        if interceptor.is_shared or entry.words is not words:
            with tracker.lock:
                tracker.leave(entry)
            return
        words[entry.base + ENDED_WORD] = monotonic_ns()
        del open_calls[entry.base]
        entry.plan.spares.append(entry)

    return leave


def build_finish(interceptor: Interceptor) -> Callable[[TrackedCall, object], None]:
    """Ends a call that has done its work. The status is looked at only if the entry needs one."""
    words, open_calls = interceptor.tracker.writer.words, interceptor.tracker.open

    def finish(entry: TrackedCall, status: Any) -> None:
        plan = entry.plan
        if interceptor.is_shared or entry.words is not words or not entry.is_plain:
            return interceptor.finish_slowly(entry, status)
        if plan.kind == RECV:
            # A wildcard has no flow.
            channel = (status.source, status.tag) if entry.needs_status and status else entry.channel
            flow = plan.group.inbound.get(channel)
            if flow is None or flow.plan is not plan or entry.serial < flow.latest:
                interceptor.count_received(entry, status)
            else:
                words[flow.word] = flow.count = flow.count + 1
                flow.latest = entry.serial
        words[entry.base + ENDED_WORD] = monotonic_ns()
        del open_calls[entry.base]
        plan.spares.append(entry)

    return finish


def build_block(interceptor: Interceptor) -> Callable[[TrackedCall], None]:
    """Notes that the program begins to wait for a request."""
    tracker = interceptor.tracker
    words, octets = tracker.writer.words, tracker.writer.octets

    def block(entry: TrackedCall) -> None:
        if interceptor.is_shared or entry.words is not words:
            return tracker.watch(entry, BLOCKED, True)
        words[entry.base + WAITED_WORD] = monotonic_ns()
        octets[8 * entry.base + MODE_BYTE] = BLOCKED

    return block
