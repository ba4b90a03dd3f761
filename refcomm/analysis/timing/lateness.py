"""For each call that has ended, how long its rank waited in it, and for whom."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from refcomm.analysis.timing.clocks import align
from refcomm.analysis.timing.meetings import Meetings, find_meetings
from refcomm.analysis.timing.table import DONE, OPEN, CallTable, Column, tabulate
from refcomm.analysis.wording import plural
from refcomm.ranks import name_ranks
from refcomm.records import layout
from refcomm.records.model import Run
from refcomm.records.totals import count_once

# Keeps the summary and the page of a very large run to seconds.
CALLS_LOOKED_AT = 1 << 18
# What aligned clocks may still be off by.
_SLACK = 0.002
# A send that took longer than this has waited for its receiver, even if it ended before the receive began: the
# receiver's watchdog lets MPI take the message in.
_STALLED_SEND = 0.002


@dataclass
class Timing:
    """A table on one clock, and columns beside it."""

    table: CallTable
    meetings: Meetings
    # The stretch of which every rank's calls are in the table.
    start: float
    end: float
    # The row whose creation ended this row's wait, or -1; and when that was, or else `table.blocked`.
    cause: Column
    ready: Column
    # Seconds of that stretch in the call, and waiting in it. Where a rank's calls overlap, a moment counts once.
    spent: Column
    waited: Column
    # For how long some other rank had been waiting when this call was made.
    late: Column
    notes: list[str]

    def per_rank(self, column: Column) -> Column:
        return np.bincount(self.table.rank, column, self.table.run.world_size)

    def waits(self) -> list[tuple[int, int, float]]:
        """Each rank, a rank that it waited for, and for how long in all."""
        rows, size = np.flatnonzero(self.waited > 0), self.table.run.world_size
        ranks = self.table.rank.astype(np.int64)
        pairs, at = np.unique(ranks[rows] * size + ranks[self.cause[rows]], return_inverse=True)
        totals = np.bincount(at, self.waited[rows], len(pairs))
        return list(zip((pairs // size).tolist(), (pairs % size).tolist(), totals.tolist(), strict=True))


def time_run(run: Run, limit: int | None = CALLS_LOOKED_AT) -> Timing:
    table = tabulate(run, limit)
    meetings = find_meetings(table)
    loose = align(table, meetings)
    _drop_impossible_pairs(table, meetings)
    cause, late = _causes(table, meetings)
    ready = np.where(cause >= 0, np.clip(table.created[cause], table.blocked, table.ended), table.blocked)
    cause[ready <= table.blocked] = -1

    first, end = (float(table.created.min()), float(table.ended.max())) if len(table) else (0.0, 0.0)
    start = max([first, *(float(table.created[row]) for row in table.whole_from.values())])
    spent, waited = (_spans(table, np.maximum(table.blocked, start), until) for until in (table.ended, ready))
    late[table.created < start] = 0
    return Timing(table, meetings, start, end, cause, ready, spent, waited, late, _notes(table, meetings, loose))


def _drop_impossible_pairs(table: CallTable, meetings: Meetings) -> None:
    """Counting goes astray where a receive was cancelled or made out of sight, and then a whole channel is off."""
    rows = np.flatnonzero((meetings.send >= 0) & (table.pairing == 0) & table.timed)
    sends = meetings.send[rows]
    channels = table.rank[rows].astype(np.int64) * table.run.world_size + table.rank[sends]
    early = table.ended[rows] < table.created[sends] - _SLACK
    meetings.forget(rows[np.isin(channels, channels[early])])


def _causes(table: CallTable, meetings: Meetings) -> tuple[Column, Column]:
    """A call waited for the last party that came while it was blocked. That holds for any operation and algorithm."""
    cause, late = np.full(len(table), -1), np.zeros(len(table))
    rows = np.flatnonzero(meetings.whole)
    rows = rows[np.lexsort((table.created[rows], meetings.number[rows]))]
    number, created, ended = meetings.number[rows], table.created[rows], table.ended[rows]
    # One sorted key for all meetings: the meeting's number, and as a fraction the time.
    origin, scale = created.min(initial=0.0), 2 * (ended.max(initial=0.0) - created.min(initial=0.0)) + 1e-9
    at = np.searchsorted(number, number, side="right") - 1
    left_early = np.flatnonzero((ended < created[at]) & ~(meetings.needs[rows] & meetings.gives[rows[at]]))
    keys = number + (created - origin) / scale
    at[left_early] = np.searchsorted(keys, (number + (ended - origin) / scale)[left_early], side="right") - 1
    cause[rows] = rows[at]
    probes = np.flatnonzero(meetings.peeks)
    cause[probes] = meetings.send[probes]
    cause[(table.state == OPEN) | ~table.timed | (table.rank[cause] == table.rank)] = -1

    waiting = rows[(cause[rows] >= 0) & (table.blocked[rows] < table.ended[rows])]
    since, until = np.full(meetings.count, np.inf), np.full(meetings.count, -np.inf)
    np.minimum.at(since, meetings.number[waiting], table.blocked[waiting])
    np.maximum.at(until, meetings.number[waiting], table.created[cause[waiting]])
    late[rows] = np.where(created <= until[number], np.maximum(0, created - since[number]), 0)
    probes = probes[cause[probes] >= 0]
    np.maximum.at(late, cause[probes], table.created[cause[probes]] - table.blocked[probes])

    receives = np.flatnonzero((meetings.send >= 0) & ~meetings.peeks)
    sends = meetings.send[receives]
    blocked_for = table.ended[sends] - table.blocked[sends]
    stalled = (blocked_for > _STALLED_SEND) & (table.ended[sends] < table.created[receives])
    stalled &= table.rank[sends] != table.rank[receives]
    cause[sends[stalled]], late[receives[stalled]] = receives[stalled], blocked_for[stalled]
    return cause, late


def _spans(table: CallTable, starts: Column, ends: Column) -> Column:
    """The length of each row's interval, less what an earlier one of the same rank has covered."""
    lengths, ends = np.zeros(len(table)), np.maximum(starts, ends)
    for rows in table.rows_of.values():
        order = rows.start + np.argsort(starts[rows], kind="stable")
        lengths[order] = count_once(starts[order], ends[order])[0]
    return lengths


def _notes(table: CallTable, meetings: Meetings, loose: list[int]) -> list[str]:
    notes = []
    if table.run.gaps and not table.timed.any():
        return ["these dumps do not say when calls ended, so waits are not known and clocks are not aligned"]
    if table.run.gaps:
        notes.append("a dump says when a call was queued and when it was seen to be over, so times are rough")
    if loose:
        notes.append(f"no call ties the clock of {name_ranks(loose)} to that of rank {table.rank[0]}")
    unpaired = (table.kind == layout.RECV) & (table.state == DONE) & (meetings.send < 0)
    if count := np.count_nonzero(unpaired & (table.peer == layout.ANY_SOURCE)):
        notes.append(f"the senders of {plural(int(count), 'receive')} from any source are not on record")
    return notes
