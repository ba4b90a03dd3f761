"""The hot path: entering and ending a call that has been made before, with all that is constant looked up.

These functions write what the tracker's methods do. While only one thread has made calls they take no lock, which
would cost as much as the entry. The watchdog can still read at any moment, since a call is listed as open only
once its entry is whole.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from types import CodeType
from typing import TYPE_CHECKING

from refcomm.analysis.transfers import RAW
from refcomm.intercept.journal import PAGE, Flow
from refcomm.monitor.sites import Site
from refcomm.monitor.tracker import Signature, Ticket
from refcomm.records import layout
from refcomm.records.layout import BLOCKED, COLLECTIVE, ENDED_WORD, ENTRY_WORDS, MODE_BYTE, SEND, SENT_WORD, WAITED_WORD

if TYPE_CHECKING:
    from refcomm.intercept.communicators import Communicator
    from refcomm.intercept.recorder import Recorder

# As layout.REPEATED_ENTRY, but a send's number is not among the constants.
_SEND_ENTRY = struct.Struct("<qq24xqqqq40sq")


class Plan:
    """One kind of call, from one line and thread."""

    __slots__ = ("code", "dtype", "fingerprint", "group", "signature", "site", "thread")

    def __init__(self, group: Communicator, signature: Signature, site: Site, code: CodeType) -> None:
        self.group = group
        self.signature, self.fingerprint = signature, signature.fingerprint
        self.site = site
        # This keeps the code object's id, which is in the keys, from being given to another.
        self.code = code
        self.thread = get_ident()
        self.dtype: str = sys.intern(signature.spec.get("dtype", RAW))


class Route:
    """A plan with its peer and tag. `rank` is the peer's in the communicator; both are as the record has them."""

    __slots__ = ("begin", "flow", "is_wild", "kind", "mode", "plan", "rank", "spares", "tag", "texts")

    def __init__(self, recorder: Recorder, plan: Plan, mode: int, kind: int, rank: int = -1, tag: int = -1) -> None:
        self.plan, self.mode, self.kind, self.rank, self.tag = plan, mode, kind, rank, tag
        self.is_wild = kind == layout.RECV and (rank == layout.ANY_SOURCE or tag == layout.ANY_TAG)
        self.flow: Flow | None = None
        # Entries whose calls have ended.
        self.spares: list[Entry] = []
        # Where in the record the texts are that `begin` has built in, if it has.
        self.texts = (-1, -1)
        self.begin: Callable[[], Entry] = lambda: recorder.enter(self)

    @property
    def peer(self) -> int:
        return self.rank if self.rank < 0 else self.plan.group.peers[self.rank]


class Entry(Ticket):
    """An open call, and for a nonblocking one the state of its request."""

    __slots__ = ("beside", "cancelled", "is_plain", "owner", "plan", "route", "serial", "then")

    def __init__(self, route: Route) -> None:
        self.route, self.plan = route, route.plan
        self.ledger, self.signature, self.site = route.plan.group.ledger, route.plan.signature, route.plan.site
        self.serial = 0
        # The id of the request's Python object.
        self.owner = 0
        # Whether none of the following is set.
        self.is_plain = True
        self.cancelled = False
        # The sending half of an Isendrecv, and what is due on completion.
        self.beside: Entry | None = None
        self.then: Callable[[], object] | None = None

    @property
    def needs_status(self) -> bool:
        return self.route.is_wild or self.cancelled


def build_begin(recorder: Recorder, route: Route) -> Callable[[], Entry]:
    """Valid while the route's texts stay where they are in the record."""
    tracker, plan, spares, flow = recorder.tracker, route.plan, route.spares, route.flow
    writer, open_calls, first, last = tracker.writer, tracker.open, tracker.first, tracker.end - ENTRY_WORDS
    ledger, words, texts = plan.group.ledger, writer.words, (plan.signature.position, plan.site.position)
    oldest, counter, recent = min(texts), ledger.row + SENT_WORD, plan.group.journal.recent
    constant = layout.ENTRY_CONSTANTS.pack(
        plan.signature.balance, plan.fingerprint, *texts, route.peer, route.tag, ledger.pg_id, route.kind, route.mode
    )
    write, write_send, after_number = layout.REPEATED_ENTRY.pack_into, _SEND_ENTRY.pack_into, constant[8:]

    def collective() -> Entry:
        base = tracker.cursor
        if not spares or recorder.is_shared or oldest < writer.text_floor or base in open_calls or len(recent) >= PAGE:
            return recorder.enter(route)
        tracker.cursor = base + ENTRY_WORDS if base < last else first
        tracker.calls = serial = tracker.calls + 1
        ledger.operations = op_id = ledger.operations + 1
        words[counter] = ledger.collectives = seq = ledger.collectives + 1
        write(words, 8 * base, serial, monotonic_ns(), seq, ledger.messages, op_id, constant, serial)
        recent.append(plan)
        entry = spares.pop()
        entry.base = base
        open_calls[base] = entry
        return entry

    def message() -> Entry:
        base = tracker.cursor
        if not spares or recorder.is_shared or oldest < writer.text_floor or base in open_calls:
            return recorder.enter(route)
        tracker.cursor = base + ENTRY_WORDS if base < last else first
        tracker.calls = serial = tracker.calls + 1
        ledger.operations = op_id = ledger.operations + 1
        ledger.messages = seq = ledger.messages + 1
        if sent is None:
            write(words, 8 * base, serial, monotonic_ns(), ledger.collectives, seq, op_id, constant, serial)
        else:
            words[sent.word] = sent.count = number = sent.count + 1
            now = monotonic_ns()
            write_send(words, 8 * base, serial, now, ledger.collectives, seq, op_id, number, after_number, serial)
            if sent.plan is not plan:
                sent.turn(plan)
        entry = spares.pop()
        entry.base, entry.serial = base, serial
        open_calls[base] = entry
        return entry

    sent = flow if route.kind == SEND else None
    return collective if route.kind == COLLECTIVE else message


def build_leave(recorder: Recorder) -> Callable[[Entry], None]:
    """Ends a call, and counts no message."""
    tracker = recorder.tracker
    words, open_calls = tracker.writer.words, tracker.open

    def leave(entry: Entry) -> None:
        if recorder.is_shared or entry.words is not words:
            with tracker.lock:
                tracker.leave(entry)
            return
        words[entry.base + ENDED_WORD] = monotonic_ns()
        del open_calls[entry.base]
        entry.route.spares.append(entry)

    return leave


def build_finish(recorder: Recorder) -> Callable[[Entry, object], None]:
    """Ends a call that has done its work. The status is looked at only if the entry needs one."""
    words, open_calls = recorder.tracker.writer.words, recorder.tracker.open

    def finish(entry: Entry, status: object) -> None:
        route = entry.route
        if recorder.is_shared or entry.words is not words or not entry.is_plain:
            return recorder.finish_slowly(entry, status)
        if route.kind == layout.RECV:
            flow = route.flow
            if flow is None or flow.plan is not route.plan or entry.serial < flow.latest:
                recorder.count_received(entry, status)
            else:
                words[flow.word] = flow.count = flow.count + 1
                flow.latest = entry.serial
        words[entry.base + ENDED_WORD] = monotonic_ns()
        del open_calls[entry.base]
        route.spares.append(entry)

    return finish


def build_block(recorder: Recorder) -> Callable[[Entry], None]:
    """Notes that the program begins to wait for a request."""
    tracker = recorder.tracker
    words, octets = tracker.writer.words, tracker.writer.octets

    def block(entry: Entry) -> None:
        if recorder.is_shared or entry.words is not words:
            return tracker.watch(entry, BLOCKED, True)
        words[entry.base + WAITED_WORD] = monotonic_ns()
        octets[8 * entry.base + MODE_BYTE] = BLOCKED

    return block
