"""One rank's record: its ring of calls, its groups and their counters, and its state. See `ring` on locks."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import monotonic_ns
from typing import Any

import numpy as np

from refcomm import errors
from refcomm.analysis.finding import ERRORS, Finding
from refcomm.config import supervision
from refcomm.records import layout
from refcomm.records.folder import name_folder, working_folder
from refcomm.records.layout import COLLECTIVE, ENTRY_WORDS
from refcomm.records.model import Json, Record
from refcomm.records.reader import Reader, telling_rows
from refcomm.records.writer import RecordWriter
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import CallRecord
from refcomm.tracker.failure import Failure, local_failure
from refcomm.tracker.ring import BLOCKING, Ring, row_of
from refcomm.tracker.sites import Sites

_CLOSED_GROUPS_KEPT = 64
_VERDICTS_KEPT = 4
_WARNINGS_KEPT = 16
_UNCERTAIN_KEPT = 256
_RECENT_CALLS = 4
_MANY_OPEN_CALLS = 128
# Rows of counters that single tags may not take, so that groups and whole peers always find one.
_RESERVED_ROWS = 4096


class Tracker(Ring, Sites):
    def __init__(self, path: Path | None, identity: Json, capacity: int) -> None:
        Ring.__init__(self, RecordWriter(path, identity, capacity), identity["epoch"])
        Sites.__init__(self)
        self.identity = identity
        self.rank: int = identity["rank"]
        self.folder = self.writer.path.parent if self.writer.path else None
        self.groups: dict[str, GroupCounters] = {}
        self.failures: dict[str, Failure] = {}
        self.state: Json = {}
        self._groups_made = 0
        self._closed: deque[GroupCounters] = deque()
        # The table of groups, in pieces; their bytes; and whether the record has only its beginning.
        self._listings: dict[str, bytes] = {}
        self._listed_bytes = 0
        self._is_table_cut = False
        # The groups that have found no room for a counter.
        self._uncounted: set[str] = set()
        # Whoever finds that this has grown while it was writing a note may have written an old one, and tries again.
        self._notes = 0
        self._first_collectives: list[CallRecord] = []
        self._next_scan = self._lines_noted = 0
        self._topics: set[str] = set()
        self.beat(monotonic_ns())

    @property
    def folder_name(self) -> str | None:
        """The run's folder as verdicts name it."""
        return name_folder(self.folder, working_folder(), supervision()[2]) if self.folder else None

    def open_group(self, name: str, desc: str, ranks: Sequence[int], timeout: float) -> GroupCounters:
        self._groups_made = made = self._groups_made + 1
        self.groups[name] = counters = GroupCounters(made - 1, name, desc, ranks, timeout)
        counters.failure = self.failures.get(name)
        counters.row = self._add_row(counters, layout.COLLECTIVES, 0)
        self._list(counters)
        return counters

    def set_timeout(self, counters: GroupCounters, timeout: float) -> None:
        counters.timeout = timeout
        self._list(counters)

    def close_group(self, counters: GroupCounters) -> None:
        """The oldest closed groups are forgotten, once no call on them is open."""
        if counters.closed:
            return
        counters.closed = True
        self._closed.append(counters)
        in_use = {entry.counters for entry in self.open_entries()}
        for _ in range(len(self._closed) - _CLOSED_GROUPS_KEPT):
            if (old := self._closed.popleft()) in in_use:
                self._closed.append(old)
                continue
            self.groups.pop(old.name, None)
            self._uncounted.discard(old.name)
            freed = len(self._listings.pop(old.name, b""))
            self._listed_bytes -= freed
            self.writer.drop_counters({old.row, *old.channels.values()} - {layout.SPARE_ROW})
        self._list(counters)

    def break_group(self, failure: Failure) -> bool:
        """Make the group's pending and later calls fail. False if it was broken already."""
        if failure.group in self.failures:
            return False
        self.failures[failure.group] = failure
        self.keep_verdicts(failure.verdicts)
        self.note(broken={name: kept.culprits for name, kept in list(self.failures.copy().items())[:64]})
        if counters := self.groups.get(failure.group):
            counters.failure = failure
        return True

    def count(self, counters: GroupCounters, peer: int, tag: int, word: int, change: int = 1) -> int:
        """Add to a channel's sent or received. Returns the new count, or 0 if the tag has no counter of its own."""
        try:
            index = counters.channels[peer, tag] + word
        except KeyError:
            row, is_own = self._find_row(counters, peer, tag)
            index = row + word
            if not is_own:
                self._words[index] += change
                return 0
        self._words[index] = count = self._words[index] + change
        return count

    def sent_less_received(self) -> int:
        """Over all ranks, these add up to the messages that are under way."""
        rows = [row for counters in self.groups.copy().values() for row in counters.channels.copy().values()]
        return sum(self._words[row + layout.SENT_WORD] - self._words[row + layout.RECEIVED_WORD] for row in rows)

    def _find_row(self, counters: GroupCounters, peer: int, tag: int) -> tuple[int, bool]:
        # Once a peer's tags are pooled, a new row would miss that tag's earlier messages.
        if (row := counters.channels.get((peer, layout.OTHER_TAGS))) is not None:
            return row, False
        is_own = len(self.writer.free_counters) > _RESERVED_ROWS + self.identity["world_size"]
        key = (peer, tag if is_own else layout.OTHER_TAGS)
        fresh = self._add_row(counters, *key)
        # Another thread or a handler may have made the row meanwhile.
        if (row := counters.channels.setdefault(key, fresh)) != fresh:
            self.writer.drop_counters({fresh} - {layout.SPARE_ROW})
        return row, is_own

    def _add_row(self, counters: GroupCounters, peer: int, tag: int) -> int:
        row = self.writer.add_counter(counters.pg_id, peer, tag)
        if row is None and counters.name not in self._uncounted:
            self._uncounted.add(counters.name)
            self._list(counters)
        return row or layout.SPARE_ROW

    def _list(self, counters: GroupCounters) -> None:
        """Bring the table of groups up to date. One that is cut proves nothing, so it is left until all fit again."""
        listing = counters.listing() + b","
        growth = len(listing) - len(self._listings.get(counters.name, b""))
        self._listings[counters.name] = listing
        self._listed_bytes += growth
        self._notes += 1
        room, written = self.writer.room_for_note("groups") - 64, -1
        while written != self._notes and not (self._is_table_cut and self._listed_bytes > room):
            written, table = self._notes, b"".join(self._listings.copy().values())
            self._is_table_cut = len(table) > room
            if self._is_table_cut:
                table = table[: max(0, table.rfind(b',{"name":', 0, room) + 1)]
            incomplete = layout.encode(self._is_table_cut or bool(self._uncounted))
            self.writer.note("groups", b'{"groups":[%b],"incomplete":%b}' % (table[:-1], incomplete))

    def doubt(self, counters: GroupCounters) -> None:
        """Note that a group's collectives may no longer be numbered as on the other ranks."""
        if counters.name not in (names := self.state.get("uncertain", [])):
            self.note(uncertain=[*names, counters.name][-_UNCERTAIN_KEPT:])

    @property
    def missed(self) -> int:
        """The bits that say why calls have passed unseen."""
        return self._words[layout.MISSED_WORD]

    def keep_verdicts(self, verdicts: Iterable[Json]) -> None:
        now = monotonic_ns() - self.identity["epoch"]
        kept = [*self.state.get("verdicts", ()), *({**verdict, "time": now} for verdict in verdicts)]
        # The first is the likeliest root cause, and the last what ended the job.
        self.note(verdicts=kept if len(kept) <= _VERDICTS_KEPT else [*kept[: _VERDICTS_KEPT - 1], kept[-1]])

    def error_for(self, finding: Finding) -> errors.DistError:
        """Put on record what has been found in a call, and make its error."""
        failure = local_failure(finding.group or "", ERRORS[finding.kind], finding, self.folder_name)
        self.keep_verdicts(failure.verdicts)
        return failure.to_error()

    def keep_warning(self, finding: Finding) -> bool:
        """False for a suspicion that is on record already, or is one too many."""
        if finding.topic in self._topics or len(self._topics) >= _WARNINGS_KEPT:
            return False
        self._topics.add(finding.topic)
        self.note(warnings=[*self.state.get("warnings", ()), finding.to_stored_json()])
        return True

    def note_lines(self) -> None:
        """Bring the record's pages of lines up to date, for as many groups as there is room for, the oldest first."""
        if self._lines_noted == (calls := self.calls):
            return
        self._lines_noted, room, parts = calls, self.writer.room_for_note("lines") - 2, []
        for name, counters in self.groups.copy().items():
            if len(counters.ranks) > 1 and (pages := counters.lines.pages(counters.collectives)):
                part = layout.encode({name: pages})[1:-1]
                if len(part) < room:
                    parts.append(part)
                    room -= len(part) + 1
        self.writer.note("lines", b"{%b}" % b",".join(parts))

    def note_totals(self) -> None:
        self.totals.note(self.add_up())

    def note(self, **changes: Any) -> None:
        """Change the rank's state: how it ended, its stack, and so on."""
        if all(self.state.get(key) == value for key, value in changes.items()):
            return
        self.state.update(changes)
        self._notes += 1
        written = -1
        while written != self._notes:
            written, state = self._notes, self.state.copy()
            for bulky in ("", "other_threads", "stack", "warnings", "verdicts", "broken"):
                state.pop(bulky, None)
                if len(body := layout.encode(state)) <= self.writer.room_for_note("state"):
                    self.writer.note("state", body)
                    break

    @property
    def has_ended(self) -> bool:
        """Whether the program has finished or raised."""
        return self.state.get("ending", {}).get("how") in ("finished", "raised")

    def beat(self, now: int) -> None:
        self._words[layout.HEARTBEAT_WORD] = now

    def notable_entries(self) -> list[CallRecord]:
        """The open calls, or where there are very many: those waited for, and each group's first collective."""
        if len(self._open) + len(self._spilled) <= _MANY_OPEN_CALLS:
            return self.open_entries()
        if (began := monotonic_ns()) > self._next_scan:
            entries = [entry for entry in self.open_entries() if entry.kind == COLLECTIVE]
            entries.sort(key=lambda entry: -entry.seq)
            self._first_collectives = list({entry.counters: entry for entry in entries}.values())
            self._next_scan = began + 100 * (monotonic_ns() - began)
        modes = self.writer.octets[8 * layout.KIND_WORD + layout.MODE_BIT // 8 :: 8]
        watched = [entry for base, entry in self._open.copy().items() if modes[base]]
        first = [entry for entry in self._first_collectives if entry.is_open]
        blocking = [entry for entry in watched if entry.mode in BLOCKING]
        return self._renewed(list(dict.fromkeys([*first, *blocking, *watched[:_MANY_OPEN_CALLS]])))

    def read(self, whole: bool, collectives: Iterable[Sequence[Any]] | None = None) -> Record:
        """This rank's record as it is now: the whole ring, or the open and the latest calls.

        For a verdict, `collectives` names some more by group and number, and the last messages come too.
        """
        self.beat(monotonic_ns())
        state, first, end = self.state.copy(), self._first, self._first + self._span
        if len(self._open) + len(self._spilled) > _MANY_OPEN_CALLS and not whole:
            state["unlisted"] = True
        entries = self.open_entries() if whole else self.notable_entries()
        rows = [row_of(entry) for entry in entries if entry.words is not self._words]
        if whole:
            rows.append(self._words[first:end])
        else:
            recent = (self._cursor - first - ENTRY_WORDS * n for n in range(1, _RECENT_CALLS + 1))
            wanted = [(self.groups[name].pg_id, seq) for name, seq in collectives or () if name in self.groups]
            ring = np.frombuffer(self._words[first:end], layout.ENTRY)
            telling = [] if collectives is None else telling_rows(ring, wanted)
            bases = {first + place % (end - first) for place in recent} | {first + ENTRY_WORDS * n for n in telling}
            bases |= {entry.base for entry in entries} - {0}
            rows += [self._words[base : base + ENTRY_WORDS] for base in bases]
        # One call copies the counters and the entries, so they are of one moment.
        copy = b"".join([self._words[:first], *rows])
        # A whole record's texts are decoded later, when the ring of them may have moved on.
        texts: Any = bytes(self.writer.memory) if whole else self.writer.memory
        reader = Reader(lambda offset, size: (copy if offset < 8 * first else texts)[offset : offset + size])
        record = reader.record(copy[8 * first :], picked=not whole)
        record.state = state
        return record
