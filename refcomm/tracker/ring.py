"""The ring of entries: numbers every call, and writes it into the record before anything is sent.

Nothing here takes a lock, because a finalizer or a signal handler could run under it and wait there. CPython switches
threads, runs handlers and collects garbage only at a call, at a loop's turn, as it makes a container, or in 3.10 where
an `if` skips its body. So a run of statements with none of those is atomic, and each change is made in one such run,
which a comment marks.
"""

from __future__ import annotations

from time import monotonic_ns

from refcomm.records import layout
from refcomm.records.layout import (
    COLLECTIVE,
    ENDED_WORD,
    ENTRY_WORDS,
    KIND_WORD,
    MODE_BIT,
    PAIRING_WORD,
    PEER_WORD,
    SENT_WORD,
    SITE_WORD,
    SPEC_WORD,
    STARTED_WORD,
    WAITED_WORD,
    WILDCARD_BIT,
)
from refcomm.records.lines import PAGE
from refcomm.records.writer import RecordWriter
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import CallRecord, Signature
from refcomm.tracker.sites import Site
from refcomm.tracker.totals import Totals

BLOCKING = (layout.BLOCKED, layout.BOUNDED)
_ALL_BUT_MODE = ~(0xFF << MODE_BIT)
_WHOLE = slice(None)
_write_entry = layout.NEW_ENTRY.pack_into


class Ring:
    def __init__(self, writer: RecordWriter, epoch: int) -> None:
        self.writer = writer
        self.calls = 0
        # Open calls by their place in the ring, and those that the ring had no room for, whose base is 0.
        self._open: dict[int, CallRecord] = {}
        self._spilled: dict[CallRecord, None] = {}
        self._words = writer.words
        self._first = self._cursor = writer.sections["entries"][0] // 8
        self._span, self._step = writer.capacity * ENTRY_WORDS, ENTRY_WORDS - self._first
        self.totals = Totals(writer, epoch)
        # After so many calls, or once so many bytes of texts are due to be overwritten, the totals must catch up.
        self._calls_due = self._texts_due = 0

    def begin(
        self,
        entry: CallRecord,
        counters: GroupCounters,
        signature: Signature,
        site: Site,
        mode: int,
        kind: int = COLLECTIVE,
        peer: int = -1,
        tag: int = -1,
        pairing: int = 0,
        batch: int = 0,
    ) -> int:
        """Number and record a call, and return the time. The members of a `batch` share that number."""
        if self.calls >= self._calls_due:
            self.add_up()
        now = monotonic_ns()
        if signature.position < (floor := self.writer.text_floor) or site.position < floor:
            self._renew_texts(signature, site, kind, counters)
        if collective := kind == COLLECTIVE:
            pairing = signature.balance
            if len(lines := counters.lines.recent) >= PAGE:
                counters.lines.turn_page()
        message = not (collective or batch)
        while True:
            # Atomic to the return.
            if (base := self._cursor) not in self._open:
                self._cursor = (base + self._step) % self._span + self._first
                self.calls = serial = self.calls + 1
                counters.operations = op_id = counters.operations + 1
                counters.messages = messages = counters.messages + message
                entry.words = words = self._words
                words[counters.row + SENT_WORD] = entry.seq = counters.collectives = counters.collectives + collective
                entry.base = base
                entry.counters = counters
                entry.signature = signature
                entry.site = site
                entry.is_open = True
                self._open[base] = entry
                if collective and entry.seq:
                    # Unlike `append`, this is no call.
                    lines += site.lines[signature.is_exempt]
                _write_entry(
                    words, 8 * base, serial, now, entry.seq, batch or messages, op_id, pairing, signature.fingerprint,
                    signature.position, site.position, peer, tag, counters.pg_id, kind, mode, serial,
                )  # fmt: skip
                return now
            self._make_room()

    def add_up(self) -> int:
        """Bring the totals up to date, and return the time. The next turn comes before anything is overwritten."""
        calls, now, writer = self.calls, monotonic_ns(), self.writer
        free, floor = writer.capacity - len(self._open), writer.text_floor
        self.totals.catch_up(calls, now)
        self._calls_due, self._texts_due = self.totals.calls + 3 * free // 4, floor + 3 * writer.text_limit
        return now

    def number_batch(self, counters: GroupCounters) -> int:
        counters.messages = number = counters.messages + 1
        return number

    def start(self, entry: CallRecord) -> int:
        """Note that data begins to move, and return the time."""
        entry.words[entry.base + STARTED_WORD] = now = monotonic_ns()
        return now

    def match(self, entry: CallRecord, pairing: int) -> None:
        """Note which message a receive has got, whose data now begins to move."""
        now = monotonic_ns()
        # Atomic to the end.
        words, base = entry.words, entry.base
        words[base + PAIRING_WORD], words[base + STARTED_WORD] = pairing, now

    def resolve(self, entry: CallRecord, peer: int, tag: int) -> None:
        """Note whose message, and which, a receive with a wildcard has got."""
        # Atomic to the end.
        words, base = entry.words, entry.base
        words[base + PEER_WORD] = tag << 32 | peer
        words[base + KIND_WORD] |= 1 << WILDCARD_BIT

    def end(self, entry: CallRecord, failed: bool = False) -> None:
        now = monotonic_ns()
        if failed and entry.is_open:
            entry.words[entry.base + KIND_WORD] |= 1 << layout.FAILED_BIT
            if entry.kind == COLLECTIVE:
                # It has mixed no values.
                entry.counters.lines.replace(entry.seq, entry.site.lines[True][0])
        # Atomic to the end.
        if entry.is_open:
            entry.is_open = False
            entry.words[entry.base + ENDED_WORD] = now
            if entry.base:
                del self._open[entry.base]
            else:
                del self._spilled[entry]

    def withdraw(self, entry: CallRecord) -> None:
        """Take back a call that was refused before any other rank could see it."""
        counters, is_collective = entry.counters, entry.kind == COLLECTIVE
        self._words[counters.row + SENT_WORD] = counters.collectives = counters.collectives - is_collective
        if is_collective:
            del counters.lines.recent[-1:]
        self.end(entry)
        row_of(entry)[:] = _blank()

    def watch(self, entry: CallRecord, mode: int, restart: bool = False) -> None:
        """Note how the program now waits for a call, if it is still open."""
        if entry.words is not self._words and mode in BLOCKING:
            self._bring_back(entry)
        now = monotonic_ns() if restart else 0
        # Atomic to the end.
        if entry.is_open:
            words, base = entry.words, entry.base
            words[base + KIND_WORD] = words[base + KIND_WORD] & _ALL_BUT_MODE | mode << MODE_BIT
            if restart:
                words[base + WAITED_WORD] = now

    def amend(self, entry: CallRecord, signature: Signature) -> None:
        """Replace what the record says about an open call's arguments."""
        self._renew_texts(signature, entry.site, entry.kind, entry.counters)
        entry.words[entry.base + SPEC_WORD] = signature.position

    def relocate(self, entry: CallRecord, site: Site) -> None:
        """Replace an open call's line by the one that waits for it."""
        self._renew_texts(entry.signature, site, entry.kind, entry.counters)
        # Atomic to the end.
        if entry.is_open:
            entry.site, entry.words[entry.base + SITE_WORD] = site, site.position

    def open_entries(self) -> list[CallRecord]:
        return self._renewed([*self._open.copy().values(), *self._spilled.copy()])

    def _renewed(self, entries: list[CallRecord]) -> list[CallRecord]:
        """So that their texts outlast any number of later calls."""
        floor = self.writer.text_floor
        for entry in entries if floor else ():
            if entry.words[entry.base + SPEC_WORD] < floor or entry.words[entry.base + SITE_WORD] < floor:
                self._renew_texts(entry.signature, entry.site, entry.kind, entry.counters)
                # Atomic to the loop's turn.
                if entry.is_open:
                    entry.words[entry.base + SPEC_WORD] = entry.signature.position
                    entry.words[entry.base + SITE_WORD] = entry.site.position
        return entries

    def _renew_texts(self, signature: Signature, site: Site, kind: int, counters: GroupCounters) -> None:
        writer = self.writer
        if signature.position < writer.text_floor:
            if len(text := signature.text) > writer.text_limit:
                brief = {key: value for key, value in signature.fields.items() if len(layout.encode(value)) < 256}
                text = layout.encode({**brief, "abridged": True})
            position = writer.add_text(text)
            self.totals.learn_spec(position, *signature.size(kind, len(counters.ranks)))
            signature.position = position
        if site.position < writer.text_floor:
            position = writer.add_text(site.text)
            self.totals.learn_site(position, site.frame)
            site.position = position
        if writer.text_floor > self._texts_due:
            self._calls_due = 0

    def _make_room(self) -> None:
        """Move the cursor to a slot whose call has ended. If most are open, one call moves out of the file."""
        mostly_open = 4 * len(self._open) > 3 * self.writer.capacity
        for _ in range(self.writer.capacity):
            entry = self._open.get(self._cursor)
            if entry is None:
                return
            if mostly_open and entry.mode not in BLOCKING:
                break
            self._cursor = (self._cursor + self._step) % self._span + self._first
        assert entry is not None
        base, row, copy = entry.base, row_of(entry), _blank()
        # Atomic to the end.
        if entry.is_open and entry.base == base and entry.words is self._words:
            copy[_WHOLE] = row
            del self._open[base]
            entry.words, entry.base, self._spilled[entry] = copy, 0, None
            self._cursor = base

    def _bring_back(self, entry: CallRecord) -> None:
        while entry.is_open and entry in self._spilled:
            base = self._cursor
            slot = self._words[base : base + ENTRY_WORDS]
            # Atomic to the loop's turn, unless there is no room yet.
            if base not in self._open and entry.is_open and entry in self._spilled:
                slot[_WHOLE] = entry.words
                del self._spilled[entry]
                entry.words, entry.base, self._open[base] = self._words, base, entry
            else:
                self._make_room()


def row_of(entry: CallRecord) -> memoryview:
    words, base = entry.words, entry.base
    return words[base : base + ENTRY_WORDS]


def _blank() -> memoryview:
    return memoryview(bytearray(8 * ENTRY_WORDS)).cast("q")
