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
from refcomm.records import layout
from refcomm.records.layout import COLLECTIVE, ENDED_WORD, ENTRY_WORDS, SENT_WORD, STARTED_WORD
from refcomm.records.model import Json, Record
from refcomm.records.reader import Reader
from refcomm.records.writer import RecordWriter
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.failure import Failure
from refcomm.tracker.sites import Site, Sites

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


class CallRecord:
    """An open call. Its entry is the words from `base` on."""

    __slots__ = ("base", "counters", "expired", "polled", "signature", "site", "turn", "words")
    words: memoryview
    base: int
    counters: GroupCounters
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
        return float(self.signature.spec.get("timeout", self.counters.timeout))


class Tracker:
    """Methods that number or end a call need `lock` held. The others take it themselves."""

    def __init__(self, path: Path | None, identity: Json, capacity: int) -> None:
        self.writer = RecordWriter(path, identity, capacity)
        self.identity = identity
        self.rank: int = identity["rank"]
        self.folder = self.writer.path.parent if self.writer.path else None
        # Reentrant, because a signal handler or a finalizer may make a call in the middle of another.
        self.lock = threading.RLock()
        self.groups: dict[str, GroupCounters] = {}
        self.failures: dict[str, Failure] = {}
        self.state: Json = {}
        self.calls = 0
        # Open calls by their place in the ring, and those that the ring had no room for.
        self.open: dict[int, CallRecord] = {}
        self._spilled: dict[CallRecord, None] = {}
        self._sites = Sites()
        self._words = self.writer.words
        self.first = self.cursor = self.writer.sections["entries"][0] // 8
        self.end = self.first + capacity * ENTRY_WORDS
        self._groups_made = 0
        self._first_collectives: list[CallRecord] = []
        self._next_census = 0
        self.beat(monotonic_ns())

    def prepare(self, counters: GroupCounters, signature: Signature, caller: FrameType) -> CallRecord:
        """An entry for a call made from `caller` or above. It can be entered again once its call has ended."""
        entry = CallRecord()
        entry.counters, entry.signature, entry.site = counters, signature, self._sites.find(caller)
        return entry

    def enter(self, entry: CallRecord, mode: int, kind: int, peer: int, tag: int, pairing: int) -> None:
        """Number and record a call. For a send or a receive, the caller has advanced `counters.messages`."""
        counters, signature, site, words = entry.counters, entry.signature, entry.site, self._words
        floor, base = self.writer.text_floor, self.cursor
        if signature.position < floor or site.position < floor:
            self.renew_texts(signature, site)
        if base in self.open:
            base = self._find_room()
        self.cursor = following if (following := base + ENTRY_WORDS) < self.end else self.first
        self.calls = serial = self.calls + 1
        counters.operations = op_id = counters.operations + 1
        counters.collectives = seq = counters.collectives + (kind == COLLECTIVE)
        _write_entry(
            words, 8 * base, serial, monotonic_ns(), seq, counters.messages, op_id, pairing, signature.fingerprint,
            signature.position, site.position, peer, tag, counters.pg_id, kind, mode, serial,
        )  # fmt: skip
        words[counters.row + SENT_WORD] = seq
        entry.words, entry.base = words, base
        self.open[base] = entry

    def start(self, entry: CallRecord) -> int:
        """Note that data begins to move, and return the time."""
        entry.words[entry.base + STARTED_WORD] = now = monotonic_ns()
        return now

    def leave(self, entry: CallRecord, failed: bool = False) -> None:
        if failed:
            entry.words.cast("B")[8 * entry.base + layout.FAILED_BYTE] = 1
        entry.words[entry.base + ENDED_WORD] = monotonic_ns()
        if entry.words is self._words:
            del self.open[entry.base]
        else:
            del self._spilled[entry]

    def amend(self, entry: CallRecord, spec: Json) -> None:
        """Replace what the record says about an open call's arguments."""
        with self.lock:
            text = Signature(spec, 0, self.writer.text_limit).text
            entry.words[entry.base + layout.SPEC_WORD] = self.writer.add_text(text)

    def count_sent(self, counters: GroupCounters, peer: int, tag: int) -> int:
        return self.count(counters, peer, tag, layout.SENT_WORD)

    def count_received(self, entry: CallRecord, peer: int, tag: int, pairing: int) -> None:
        """Note which message a receive has matched."""
        with self.lock:
            struct.pack_into("i", entry.words, 8 * entry.base + layout.PEER_BYTE, peer)
            entry.words[entry.base + layout.PAIRING_WORD] = pairing
            self.start(entry)
            self.count(entry.counters, peer, tag, layout.RECEIVED_WORD)

    def is_open(self, entry: CallRecord) -> bool:
        return self.open.get(getattr(entry, "base", -1)) is entry or entry in self._spilled

    def watch(self, entry: CallRecord, mode: int, restart: bool = False) -> None:
        """Note how the program now waits for a call, if it is still open."""
        with self.lock:
            if entry in self._spilled and mode in _BLOCKING:
                row = self._row(entry)
                del self._spilled[entry]
                entry.base, entry.words = self._find_room(), self._words
                self.open[entry.base] = entry
                self._words[entry.base : entry.base + ENTRY_WORDS] = row
            if self.is_open(entry):
                entry.words.cast("B")[8 * entry.base + layout.MODE_BYTE] = mode
                if restart:
                    entry.words[entry.base + layout.WAITED_WORD] = monotonic_ns()

    def open_entries(self) -> list[CallRecord]:
        """The open calls. Their texts are renewed here, so that they outlast any number of later calls."""
        with self.lock:
            return self._renewed([*self.open.values(), *self._spilled])

    def notable_entries(self) -> list[CallRecord]:
        """The open calls, or where there are very many: those waited for, and each group's first collective."""
        with self.lock:
            if len(self.open) + len(self._spilled) <= _MANY_OPEN_CALLS:
                return self.open_entries()
            if (began := monotonic_ns()) > self._next_census:
                entries = [entry for entry in self.open_entries() if entry.kind == COLLECTIVE]
                entries.sort(key=lambda entry: -entry.words[entry.base])
                self._first_collectives = list({entry.counters: entry for entry in entries}.values())
                self._next_census = began + 100 * (monotonic_ns() - began)
            modes = self.writer.octets[layout.MODE_BYTE :: 8]
            # A copy, because under `refcomm run` calls begin and end without the lock.
            watched = [entry for base, entry in self.open.copy().items() if modes[base]]
            first = list(filter(self.is_open, self._first_collectives))
            blocking = [entry for entry in watched if modes[entry.base] in _BLOCKING]
            return self._renewed(list(dict.fromkeys([*first, *blocking, *watched[:_MANY_OPEN_CALLS]])))

    def _renewed(self, entries: list[CallRecord]) -> list[CallRecord]:
        floor = self.writer.text_floor
        for entry in entries if floor else ():
            words, base = entry.words, entry.base
            if words[base + layout.SPEC_WORD] < floor or words[base + layout.SITE_WORD] < floor:
                self.renew_texts(entry.signature, entry.site)
                words[base + layout.SPEC_WORD] = entry.signature.position
                words[base + layout.SITE_WORD] = entry.site.position
        return entries

    def open_group(self, name: str, desc: str, ranks: Sequence[int], timeout: float) -> GroupCounters:
        with self.lock:
            counters = GroupCounters(
                self.writer, self.identity["world_size"], self._groups_made, name, desc, ranks, timeout
            )
            counters.failure = self.failures.get(name)
            self._groups_made += 1
            self.groups[name] = counters
            self._note_groups()
            return counters

    def close_group(self, counters: GroupCounters) -> None:
        with self.lock:
            counters.closed = True
            closed = [other for other in self.groups.values() if other.closed]
            for old in closed[:-_CLOSED_GROUPS_KEPT]:
                self.writer.drop_counters(self.groups.pop(old.name).rows)
            self._note_groups()

    def break_group(self, failure: Failure) -> bool:
        """Make the group's pending and later calls fail. False if it was broken already."""
        with self.lock:
            if failure.group in self.failures:
                return False
            self.failures[failure.group] = failure
            self.keep_verdicts(failure.verdicts)
            self.note(broken={name: kept.culprits for name, kept in list(self.failures.items())[:64]})
            if failure.group in self.groups:
                self.groups[failure.group].failure = failure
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
            entries = self.open_entries() if whole else self.notable_entries()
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
                rows += map(self._row, entries)
            record = Reader(lambda offset, size: memory[offset : offset + size]).record(b"".join(rows))
            record.state = dict(self.state)
            if len(entries) < len(self.open) + len(self._spilled):
                record.state["unlisted"] = True
            return record

    def _find_collectives(self, wanted: Iterable[Sequence[Any]]) -> Iterator[int]:
        """Where in the ring some collectives are, each given by its group and number."""
        for name, seq in wanted:
            if name in self.groups:
                ring = np.frombuffer(self._words[self.first : self.end], layout.ENTRY)
                same = (ring["pg_id"] == self.groups[name].pg_id) & (ring["collective_seq"] == seq)
                slots = np.flatnonzero(same & (ring["kind"] == COLLECTIVE))
                yield from (self.first + slots * ENTRY_WORDS).tolist()

    def _row(self, entry: CallRecord) -> memoryview:
        return entry.words[entry.base : entry.base + ENTRY_WORDS]

    def _find_room(self) -> int:
        """The next slot whose call has ended. If most are open, one call moves out of the file."""
        base, mostly_open = self.cursor, 4 * len(self.open) > 3 * self.writer.capacity
        for _ in range(self.writer.capacity):
            entry = self.open.get(base)
            if entry is None or (mostly_open and entry.mode not in _BLOCKING):
                break
            base = base + ENTRY_WORDS if base + ENTRY_WORDS < self.end else self.first
        if entry := self.open.pop(base, None):
            entry.words, entry.base = memoryview(bytearray(self._row(entry))).cast("q"), 0
            self._spilled[entry] = None
        return base

    def renew_texts(self, *texts: Signature | Site) -> None:
        for text in texts:
            if text.position < self.writer.text_floor:
                text.position = self.writer.add_text(text.text)

    def count(self, counters: GroupCounters, peer: int, tag: int, word: int) -> int:
        was_whole = not counters.incomplete
        count = counters.count_message(peer, tag, word)
        if was_whole and counters.incomplete:
            self._note_groups()
        return count

    def _note_groups(self) -> None:
        groups = [{**counters.entry, "closed": counters.closed} for counters in self.groups.values()]
        incomplete = any(counters.incomplete for counters in self.groups.values())
        while not self.writer.note("groups", {"groups": groups, "incomplete": incomplete}):
            groups, incomplete = groups[: len(groups) // 2], True
