"""The sequence tracker: numbers every call and writes it into the record before anything is sent."""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from time import monotonic_ns
from types import FrameType
from typing import Any

import numpy as np

from refcomm.analysis import agreement
from refcomm.monitor.failure import Failure
from refcomm.monitor.ledger import Ledger
from refcomm.monitor.sites import Site, Sites
from refcomm.records import layout
from refcomm.records.layout import COLLECTIVE, ENDED_WORD, ENTRY_WORDS, SENT_WORD, STARTED_WORD
from refcomm.records.model import Json, Record
from refcomm.records.reader import Reader
from refcomm.records.writer import RecordWriter

_CLOSED_GROUPS_KEPT = 64
_VERDICTS_KEPT = 4
_RECENT_CALLS = 4
_MANY_OPEN_CALLS = 128
_BLOCKING = (layout.BLOCKED, layout.BOUNDED)
_write_entry = layout.NEW_ENTRY.pack_into


class Signature:
    """All that the record says about a call and that is the same each time that it is made."""

    __slots__ = ("balance", "fingerprint", "position", "spec", "text")

    def __init__(self, spec: Json, group_rank: int, text_limit: int) -> None:
        self.spec = spec
        self.fingerprint = agreement.fingerprint(spec)
        self.balance = agreement.balance(spec, group_rank)
        self.text = layout.encode(spec)
        if len(self.text) > text_limit:
            brief = {key: value for key, value in spec.items() if len(layout.encode(value)) < 256}
            self.text = layout.encode({**brief, "abridged": True})
        self.position = -1


class Ticket:
    """An open call. Its entry is the words from `base` on."""

    __slots__ = ("base", "expired", "ledger", "polled", "signature", "site", "turn", "words")
    words: memoryview
    base: int
    ledger: Ledger
    signature: Signature
    site: Site
    # When the program last asked about the call. Set only once it has.
    polled: int
    # Set when the program has given up on the call, which then has no time left.
    expired: bool
    # For a collective that had to queue: when its turn came, or infinity. Its timeout runs from then.
    turn: float

    def read(self, name: str) -> int:
        dtype, offset = layout.ENTRY.fields[name][:2]  # type: ignore[index]
        return int(struct.unpack_from(dtype.char, self.words, 8 * self.base + offset)[0])

    @property
    def mode(self) -> int:
        return self.words.cast("B")[8 * self.base + layout.MODE_BYTE]

    @property
    def kind(self) -> int:
        return layout.kind_and_mode(self.words[self.base + layout.KIND_WORD])[0]

    @property
    def timeout(self) -> float:
        if hasattr(self, "expired"):
            return 0.0
        return float(self.signature.spec.get("timeout", self.ledger.timeout))


class Tracker:
    """Methods that number or end a call need `lock` held. The others take it themselves."""

    def __init__(self, path: Path | None, identity: Json, capacity: int) -> None:
        self.writer = RecordWriter(path, identity, capacity)
        self.identity = identity
        self.rank: int = identity["rank"]
        self.folder = self.writer.path.parent if self.writer.path else None
        # Reentrant, because a signal handler or a finalizer may make a call in the middle of another.
        self.lock = threading.RLock()
        self.ledgers: dict[str, Ledger] = {}
        self.failures: dict[str, Failure] = {}
        self.state: Json = {}
        self.calls = 0
        # Open calls by their place in the ring, and those that the ring had no room for.
        self.open: dict[int, Ticket] = {}
        self._spilled: dict[Ticket, None] = {}
        self._sites = Sites()
        self._words = self.writer.words
        self.first = self.cursor = self.writer.sections["entries"][0] // 8
        self.end = self.first + capacity * ENTRY_WORDS
        self._groups_made = 0
        self._first_collectives: list[Ticket] = []
        self._next_census = 0
        self.beat(monotonic_ns())

    def prepare(self, ledger: Ledger, signature: Signature, caller: FrameType) -> Ticket:
        """A ticket for a call made from `caller` or above. It can be entered again once its call has ended."""
        ticket = Ticket()
        ticket.ledger, ticket.signature, ticket.site = ledger, signature, self._sites.find(caller)
        return ticket

    def enter(self, ticket: Ticket, mode: int, kind: int, peer: int, tag: int, pairing: int) -> None:
        """Number and record a call. For a send or a receive, the caller has advanced `ledger.messages`."""
        ledger, signature, site, words = ticket.ledger, ticket.signature, ticket.site, self._words
        floor, base = self.writer.text_floor, self.cursor
        if signature.position < floor or site.position < floor:
            self.renew_texts(signature, site)
        if base in self.open:
            base = self._find_room()
        self.cursor = following if (following := base + ENTRY_WORDS) < self.end else self.first
        self.calls = serial = self.calls + 1
        ledger.operations = op_id = ledger.operations + 1
        ledger.collectives = seq = ledger.collectives + (kind == COLLECTIVE)
        _write_entry(
            words, 8 * base, serial, monotonic_ns(), seq, ledger.messages, op_id, pairing, signature.fingerprint,
            signature.position, site.position, peer, tag, ledger.pg_id, kind, mode, serial,
        )  # fmt: skip
        words[ledger.row + SENT_WORD] = seq
        ticket.words, ticket.base = words, base
        self.open[base] = ticket

    def start(self, ticket: Ticket) -> int:
        """Note that data begins to move, and return the time."""
        ticket.words[ticket.base + STARTED_WORD] = now = monotonic_ns()
        return now

    def leave(self, ticket: Ticket, failed: bool = False) -> None:
        if failed:
            ticket.words.cast("B")[8 * ticket.base + layout.FAILED_BYTE] = 1
        ticket.words[ticket.base + ENDED_WORD] = monotonic_ns()
        if ticket.words is self._words:
            del self.open[ticket.base]
        else:
            del self._spilled[ticket]

    def amend(self, ticket: Ticket, spec: Json) -> None:
        """Replace what the record says about an open call's arguments."""
        with self.lock:
            text = Signature(spec, 0, self.writer.text_limit).text
            ticket.words[ticket.base + layout.SPEC_WORD] = self.writer.add_text(text)

    def count_sent(self, ledger: Ledger, peer: int, tag: int) -> int:
        return self.count(ledger, peer, tag, layout.SENT_WORD)

    def count_received(self, ticket: Ticket, peer: int, tag: int, pairing: int) -> None:
        """Note which message a receive has matched."""
        with self.lock:
            struct.pack_into("i", ticket.words, 8 * ticket.base + layout.PEER_BYTE, peer)
            ticket.words[ticket.base + layout.PAIRING_WORD] = pairing
            self.start(ticket)
            self.count(ticket.ledger, peer, tag, layout.RECEIVED_WORD)

    def is_open(self, ticket: Ticket) -> bool:
        return self.open.get(getattr(ticket, "base", -1)) is ticket or ticket in self._spilled

    def watch(self, ticket: Ticket, mode: int, restart: bool = False) -> None:
        """Note how the program now waits for a call, if it is still open."""
        with self.lock:
            if ticket in self._spilled and mode in _BLOCKING:
                row = self._row(ticket)
                del self._spilled[ticket]
                ticket.base, ticket.words = self._find_room(), self._words
                self.open[ticket.base] = ticket
                self._words[ticket.base : ticket.base + ENTRY_WORDS] = row
            if self.is_open(ticket):
                ticket.words.cast("B")[8 * ticket.base + layout.MODE_BYTE] = mode
                if restart:
                    ticket.words[ticket.base + layout.WAITED_WORD] = monotonic_ns()

    def open_tickets(self) -> list[Ticket]:
        """The open calls. Their texts are renewed here, so that they outlast any number of later calls."""
        with self.lock:
            return self._renewed([*self.open.values(), *self._spilled])

    def notable_tickets(self) -> list[Ticket]:
        """The open calls, or where there are very many: those waited for, and each group's first collective."""
        with self.lock:
            if len(self.open) + len(self._spilled) <= _MANY_OPEN_CALLS:
                return self.open_tickets()
            if (began := monotonic_ns()) > self._next_census:
                tickets = [ticket for ticket in self.open_tickets() if ticket.kind == COLLECTIVE]
                tickets.sort(key=lambda ticket: -ticket.words[ticket.base])
                self._first_collectives = list({ticket.ledger: ticket for ticket in tickets}.values())
                self._next_census = began + 100 * (monotonic_ns() - began)
            modes = self.writer.octets[layout.MODE_BYTE :: 8]
            # A copy, because under `refcomm run` calls begin and end without the lock.
            watched = [ticket for base, ticket in self.open.copy().items() if modes[base]]
            first = list(filter(self.is_open, self._first_collectives))
            blocking = [ticket for ticket in watched if modes[ticket.base] in _BLOCKING]
            return self._renewed(list(dict.fromkeys([*first, *blocking, *watched[:_MANY_OPEN_CALLS]])))

    def _renewed(self, tickets: list[Ticket]) -> list[Ticket]:
        floor = self.writer.text_floor
        for ticket in tickets if floor else ():
            words, base = ticket.words, ticket.base
            if words[base + layout.SPEC_WORD] < floor or words[base + layout.SITE_WORD] < floor:
                self.renew_texts(ticket.signature, ticket.site)
                words[base + layout.SPEC_WORD] = ticket.signature.position
                words[base + layout.SITE_WORD] = ticket.site.position
        return tickets

    def open_group(self, name: str, desc: str, ranks: Sequence[int], timeout: float) -> Ledger:
        with self.lock:
            ledger = Ledger(self.writer, self.identity["world_size"], self._groups_made, name, desc, ranks, timeout)
            ledger.failure = self.failures.get(name)
            self._groups_made += 1
            self.ledgers[name] = ledger
            self._note_groups()
            return ledger

    def close_group(self, ledger: Ledger) -> None:
        with self.lock:
            ledger.closed = True
            closed = [other for other in self.ledgers.values() if other.closed]
            for old in closed[:-_CLOSED_GROUPS_KEPT]:
                self.writer.drop_counters(self.ledgers.pop(old.name).rows)
            self._note_groups()

    def break_group(self, failure: Failure) -> bool:
        """Make the group's pending and later calls fail. False if it was broken already."""
        with self.lock:
            if failure.group in self.failures:
                return False
            self.failures[failure.group] = failure
            self.keep_verdicts(failure.verdicts)
            self.note(broken={name: kept.culprits for name, kept in list(self.failures.items())[:64]})
            if failure.group in self.ledgers:
                self.ledgers[failure.group].failure = failure
            return True

    def keep_verdicts(self, verdicts: Iterable[Json]) -> None:
        with self.lock:
            now = monotonic_ns() - self.identity["epoch"]
            kept = [*self.state.get("verdicts", ()), *({**verdict, "time": now} for verdict in verdicts)]
            # The first is the likeliest root cause, and the last what ended the job.
            self.note(verdicts=kept if len(kept) <= _VERDICTS_KEPT else [*kept[: _VERDICTS_KEPT - 1], kept[-1]])

    def note(self, **changes: Any) -> None:
        """Change the rank's state: how it ended, its stack, and so on."""
        with self.lock:
            if all(self.state.get(key) == value for key, value in changes.items()):
                return
            self.state = state = self.state | changes
            for bulky in ("stack", "verdicts", "broken", ""):
                if self.writer.note("state", state):
                    break
                state = {key: value for key, value in state.items() if key != bulky}

    def beat(self, now: int) -> None:
        self._words[layout.HEARTBEAT_WORD] = now

    def read(self, whole: bool, collectives: Iterable[Sequence[Any]] = ()) -> Record:
        """This rank's record as it is now: the whole ring, or the open and the latest calls, and `collectives`."""
        with self.lock:
            self.beat(monotonic_ns())
            tickets = self.open_tickets() if whole else self.notable_tickets()
            if whole:
                memory: Any = bytes(self.writer.memory)
                rows = [self._words[self.first : self.end], *map(self._row, self._spilled)]
            else:
                memory, span = self.writer.memory, self.end - self.first
                recent = {
                    self.first + (self.cursor - self.first - ENTRY_WORDS * n) % span
                    for n in range(1, _RECENT_CALLS + 1)
                }
                recent.update(self._find_collectives(collectives))
                rows = [self._words[base : base + ENTRY_WORDS] for base in recent - self.open.keys()]
                rows += map(self._row, tickets)
            record = Reader(lambda offset, size: memory[offset : offset + size]).record(b"".join(rows))
            record.state = dict(self.state)
            if len(tickets) < len(self.open) + len(self._spilled):
                record.state["unlisted"] = True
            return record

    def _find_collectives(self, wanted: Iterable[Sequence[Any]]) -> Iterator[int]:
        """Where in the ring some collectives are, each given by its group and number."""
        for name, seq in wanted:
            if name in self.ledgers:
                ring = np.frombuffer(self._words[self.first : self.end], layout.ENTRY)
                same = (ring["pg_id"] == self.ledgers[name].pg_id) & (ring["collective_seq"] == seq)
                slots = np.flatnonzero(same & (ring["kind"] == COLLECTIVE))
                yield from (self.first + slots * ENTRY_WORDS).tolist()

    def _row(self, ticket: Ticket) -> memoryview:
        return ticket.words[ticket.base : ticket.base + ENTRY_WORDS]

    def _find_room(self) -> int:
        """The next slot whose call has ended. If most are open, one call moves out of the file."""
        base, crowded = self.cursor, 4 * len(self.open) > 3 * self.writer.capacity
        for _ in range(self.writer.capacity):
            ticket = self.open.get(base)
            if ticket is None or (crowded and ticket.mode not in _BLOCKING):
                break
            base = base + ENTRY_WORDS if base + ENTRY_WORDS < self.end else self.first
        if ticket := self.open.pop(base, None):
            ticket.words, ticket.base = memoryview(bytearray(self._row(ticket))).cast("q"), 0
            self._spilled[ticket] = None
        return base

    def renew_texts(self, *texts: Signature | Site) -> None:
        for text in texts:
            if text.position < self.writer.text_floor:
                text.position = self.writer.add_text(text.text)

    def count(self, ledger: Ledger, peer: int, tag: int, word: int) -> int:
        was_whole = not ledger.incomplete
        count = ledger.count_message(peer, tag, word)
        if was_whole and ledger.incomplete:
            self._note_groups()
        return count

    def _note_groups(self) -> None:
        groups = [{**ledger.entry, "closed": ledger.closed} for ledger in self.ledgers.values()]
        incomplete = any(ledger.incomplete for ledger in self.ledgers.values())
        while not self.writer.note("groups", {"groups": groups, "incomplete": incomplete}):
            groups, incomplete = groups[: len(groups) // 2], True
