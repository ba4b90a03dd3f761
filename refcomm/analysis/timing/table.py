"""The calls of all ranks as columns, since a large run has millions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from refcomm.records import layout
from refcomm.records.dump_entries import COMPLETED, GIVEN_UP
from refcomm.records.model import GroupKey, GroupRecord, Record, RecordedCall, Run
from refcomm.records.totals import Column as Column
from refcomm.records.totals import blocked_from

DONE, FAILED, OPEN = range(3)
_FEWEST_CALLS = 64
_AS_ON_RECORD = ("kind", "peer", "tag", "pairing", "collective_seq", "fingerprint")


@dataclass
class CallTable:
    """One row for each call, by rank and then in the rank's order. Times are seconds, on the rank's own clock."""

    run: Run
    groups: list[GroupRecord]
    rows_of: dict[int, slice]
    # For each rank whose earlier calls are lacking, the row from which none is.
    whole_from: dict[int, int]
    # The rows as they are on record.
    entries: NDArray[np.void]
    rank: Column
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
        return record.decode(self.entries[row])

    def raw(self, rank: int, name: str) -> Column:
        """A field of one rank's entries that has no column."""
        return self.entries[name][self.rows_of[rank]]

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
    groups: dict[GroupKey, tuple[int, GroupRecord]] = {}
    parts, numbers, rows_of, whole_from, count = [], [], {}, {}, 0
    for rank, record in run.records.items():
        own = np.full(len(record.packed), -1, np.int32)
        pg_ids = record.packed["pg_id"]
        for group in record.groups.values():
            own[pg_ids == group.pg_id] = groups.setdefault(group.key, (len(groups), group))[0]
        kept, first = _choose(record, own >= 0, share, bool(run.gaps))
        rows_of[rank] = slice(count, count + len(kept))
        if first is not None:
            whole_from[rank] = count + first
        count += len(kept)
        # As bytes, which NumPy joins far faster than fields.
        parts.append(record.packed.take(kept).tobytes())
        numbers.append(own[kept])
    rows = np.frombuffer(b"".join(parts), layout.ENTRY)
    parts.clear()
    counts = list(map(len, numbers))
    columns = {"rank": np.repeat(np.array(list(rows_of), np.int32), counts), "group": np.concatenate(numbers)}
    columns |= _dump_times(run, rows) if run.gaps else _record_times(run, rows, counts)
    columns |= {name: rows[name] for name in _AS_ON_RECORD}
    return CallTable(run, [group for _, group in groups.values()], rows_of, whole_from, rows, **columns)


def _choose(record: Record, usable: Column, share: int | None, is_a_dump: bool) -> tuple[Column, int | None]:
    """A rank's open and latest entries; and if earlier calls are lacking, from which of these on none is."""
    entries = record.packed
    oldest = max(0, len(entries) - share) if share else 0
    if not is_a_dump and len(entries) and record.calls_made > len(entries):
        # Calls that stay open outlive their neighbours in the ring.
        oldest = max(oldest, int((entries["serial"] > record.calls_made - len(entries)).argmax()))
    wanted = entries["failed"] != COMPLETED if is_a_dump else entries["ended"] == 0
    wanted[oldest:] = True
    kept = np.flatnonzero(usable & wanted)
    first = int(kept.searchsorted(oldest))
    return kept, first if first < len(kept) and (oldest or entries["serial"][0] > 1) else None


def _record_times(run: Run, rows: NDArray[np.void], counts: list[int]) -> dict[str, Column]:
    """`counts` says how many of the rows each rank has."""
    records = run.records.values()
    epoch = np.repeat([record.identity["epoch"] for record in records], counts)
    heartbeat = np.repeat([record.heartbeat / 1e9 for record in records], counts)
    created, started, ended, waited = ((rows[key] - epoch) / 1e9 for key in ("created", "started", "ended", "waited"))
    is_open, is_collective = rows["ended"] == 0, rows["kind"] == layout.COLLECTIVE
    ended = np.maximum(created, np.where(is_open, heartbeat, ended))
    checks = np.repeat([bool(r.identity.get("check")) and not r.identity.get("intercepted") for r in records], counts)
    return {
        "state": np.where(is_open, OPEN, np.where(rows["failed"], FAILED, DONE)).astype(np.int8),
        "created": created,
        "passed": np.where(checks & is_collective & (rows["started"] != 0), started, np.nan),
        "blocked": blocked_from(rows["kind"], rows["mode"], created, np.where(rows["waited"], waited, 0), ended),
        "ended": ended,
        "timed": np.ones(len(rows), bool),
    }


def _dump_times(run: Run, rows: NDArray[np.void]) -> dict[str, Column]:
    # Dumps give wall-clock times, which are too large for a float to hold exactly.
    origin = min((int(r.packed["created"].min()) for r in run.records.values() if len(r.packed)), default=0)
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
