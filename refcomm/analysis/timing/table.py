"""The calls of all ranks as columns, since a large run has millions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refcomm.records import layout
from refcomm.records.dump_entries import COMPLETED, GIVEN_UP
from refcomm.records.model import GroupRecord, Record, RecordedCall, Run

Column = NDArray[Any]

DONE, FAILED, OPEN = range(3)
_FEWEST_CALLS = 64
_COPIED = ("kind", "peer", "tag", "pairing", "collective_seq", "fingerprint")


@dataclass
class CallTable:
    """One row for each call, by rank and then in the rank's order. Times are seconds, on the rank's own clock."""

    run: Run
    groups: list[GroupRecord]
    rows_of: dict[int, slice]
    # For each rank whose earlier calls are lacking, the row from which none is.
    whole_from: dict[int, int]
    # Each row's rank, and its index in that rank's `entries`.
    rank: Column
    entry: Column
    # An index into `groups`.
    group: Column
    state: Column
    created: Column
    # When the check was passed, which is at once on all ranks; NaN for a call that was not checked.
    passed: Column
    # From when the program waited for the call; `ended` if it never did.
    blocked: Column
    # For an open call, the rank's last sign of life. Where the end is not `timed`, `created`.
    ended: Column
    timed: Column
    kind: Column
    peer: Column
    tag: Column
    pairing: Column
    collective_seq: Column
    fingerprint: Column

    def __len__(self) -> int:
        return len(self.rank)

    def call(self, row: int) -> RecordedCall:
        record = self.run.records[int(self.rank[row])]
        assert record.decode is not None
        return record.decode(record.entries[self.entry[row]])

    def raw(self, rank: int, name: str) -> Column:
        """A field of one rank's entries that has no column."""
        return self.run.records[rank].entries[name][self.entry[self.rows_of[rank]]]

    def by_fingerprint(self, rows: Column) -> tuple[list[RecordedCall], Column]:
        """One call for each operation among `rows`, and which of them each row is like."""
        _, first, like = np.unique(self.fingerprint[rows], return_index=True, return_inverse=True)
        return [self.call(row) for row in rows[first]], like

    def shift(self, offsets: Column) -> None:
        for column in (self.created, self.passed, self.blocked, self.ended):
            column += offsets


def tabulate(run: Run, limit: int | None = None) -> CallTable:
    """With `limit`, only each rank's latest calls are taken, about that many in all."""
    share = None if limit is None else max(_FEWEST_CALLS, limit // len(run.records))
    # Dumps give wall-clock times, which are too large for a float to hold exactly.
    origin = min((int(r.entries["created"].min()) for r in run.records.values() if len(r.entries)), default=0)
    groups: dict[tuple[str, tuple[int, ...]], tuple[int, GroupRecord]] = {}
    parts, rows_of, whole_from, count = [], {}, {}, 0
    for rank, record in run.records.items():
        entries = record.entries
        numbers = np.full(len(entries), -1, np.int32)
        for group in record.groups.values():
            number = groups.setdefault((group.name, group.ranks), (len(groups), group))[0]
            numbers[entries["pg_id"] == group.pg_id] = number
        is_open = entries["failed"] != COMPLETED if run.gaps else entries["ended"] == 0
        oldest = max(0, len(entries) - share) if share else 0
        if not run.gaps and len(entries) and record.calls_made > len(entries):
            # Calls that stay open outlive their neighbours in the ring.
            recent = entries["serial"] > record.calls_made - len(entries)
            oldest = max(oldest, int(recent.argmax()))
        kept = np.flatnonzero((numbers >= 0) & (is_open | (np.arange(len(entries)) >= oldest)))
        rows_of[rank] = slice(count, count + len(kept))
        first = int(np.searchsorted(kept, oldest))
        if first < len(kept) and (oldest or entries["serial"][0] > 1):
            whole_from[rank] = count + first
        count += len(kept)
        rows = entries.take(kept)
        times = _dump_times(rows, origin) if run.gaps else _record_times(record, rows)
        own = {"rank": np.full(len(kept), rank, np.int32), "entry": kept.astype(np.int32), "group": numbers[kept]}
        parts.append(own | times | {name: rows[name].copy() for name in _COPIED})
    columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    return CallTable(run, [group for _, group in groups.values()], rows_of, whole_from, **columns)


def _record_times(record: Record, rows: NDArray[np.void]) -> dict[str, Column]:
    epoch, mode = record.identity["epoch"], rows["mode"]
    created, started, ended, waited = ((rows[key] - epoch) / 1e9 for key in ("created", "started", "ended", "waited"))
    is_open, is_collective = rows["ended"] == 0, rows["kind"] == layout.COLLECTIVE
    ended = np.maximum(created, np.where(is_open, record.heartbeat / 1e9, ended))
    blocks = (mode == layout.BLOCKED) | (mode == layout.BOUNDED)
    # Polling a message is how a program listens while it works.
    awaited = (rows["waited"] != 0) & (is_collective | (mode != layout.POLLED))
    blocked = np.clip(np.where(awaited, waited, np.where(blocks, created, ended)), created, ended)
    checks = bool(record.identity.get("check")) and not record.identity.get("intercepted")
    return {
        "state": np.where(is_open, OPEN, np.where(rows["failed"], FAILED, DONE)).astype(np.int8),
        "created": created,
        "passed": np.where(checks & is_collective & (rows["started"] != 0), started, np.nan),
        "blocked": blocked,
        "ended": ended,
        "timed": np.ones(len(rows), bool),
    }


def _dump_times(rows: NDArray[np.void], origin: int) -> dict[str, Column]:
    state, created = rows["failed"], (rows["created"] - origin) / 1e9
    timed = (state == COMPLETED) & (rows["ended"] >= rows["created"]) & (rows["created"] > 0)
    return {
        "state": np.where(state == COMPLETED, DONE, np.where(state == GIVEN_UP, FAILED, OPEN)).astype(np.int8),
        "created": created,
        "passed": np.full(len(rows), np.nan),
        "blocked": created.copy(),
        "ended": np.where(timed, (rows["ended"] - origin) / 1e9, created),
        "timed": timed,
    }
