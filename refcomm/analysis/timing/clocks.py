"""Puts all ranks on one clock, by the calls themselves: ranks leave a collective together, and no message is
received before it is sent. The epoch that hosts agree on at start-up is only a first guess, since clocks drift.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from refcomm.analysis.timing.meetings import Meetings
from refcomm.analysis.timing.table import CallTable, Column

_MARKS_FOR_DRIFT = 12
# No clock is off by more; a steeper trend is the program's.
_MOST_DRIFT = 0.002
# A call that took this long was waiting, and so ended soon after what it needed had come.
_HELD = 0.001


def align(table: CallTable, meetings: Meetings) -> list[int]:
    """Shift the table's times. Returns the ranks that nothing ties to the first rank's clock."""
    clocks = _clocks(table, meetings)
    if len(clocks) < 2:
        return []
    shared, offsets = _SharedClock(table, meetings), np.zeros(len(table))
    loose: list[int] = []
    apart = False
    shared.add(clocks.pop(0), offsets)
    while clocks:
        left = []
        for rows in clocks:
            if (fitted := shared.fit(rows)) is None:
                left.append(rows)
                continue
            offsets[rows] = fitted
            shared.add(rows, offsets)
            if apart:
                loose += np.unique(table.rank[rows]).tolist()
        if len(left) == len(clocks):
            apart = True
            loose += np.unique(table.rank[left[0]]).tolist()
            shared.add(left.pop(0), offsets)
        # A chain of hosts may run either way.
        clocks = left[::-1]
    table.shift(offsets)
    return sorted(loose)


def _clocks(table: CallTable, meetings: Meetings) -> list[Column]:
    """The rows of each clock."""
    hosts = defaultdict(list)
    for rank, rows in table.rows_of.items():
        identity = table.run.records[rank].identity
        key = rank if table.run.gaps else (str(identity.get("host")), identity["epoch"])
        if rows.stop > rows.start:
            hosts[key].append(np.arange(rows.start, rows.stop))
    clocks: list[Column] = []
    for ranks in hosts.values():
        together = np.concatenate(ranks)
        # Containers may share a host's name and not its clock.
        clocks += ranks if len(ranks) > 1 and _is_acausal(table, meetings, together) else [together]
    return clocks


def _is_acausal(table: CallTable, meetings: Meetings, rows: Column) -> bool:
    rows = rows[(meetings.number[rows] >= 0) & meetings.gives[rows] & meetings.needs[rows]]
    numbers, at = np.unique(meetings.number[rows], return_inverse=True)
    last_in, first_out = np.full(len(numbers), -np.inf), np.full(len(numbers), np.inf)
    np.maximum.at(last_in, at, table.created[rows])
    np.minimum.at(first_out, at, table.ended[rows])
    return bool(4 * np.count_nonzero(last_in > first_out) > len(numbers))


class _SharedClock:
    """What the clocks that have been placed so far say about each meeting."""

    def __init__(self, table: CallTable, meetings: Meetings) -> None:
        self._table, self._meetings = table, meetings
        known = meetings.number >= 0
        self._gives, self._needs = meetings.gives & known, meetings.needs & known
        self._released = np.where(np.isnan(table.passed), table.ended, table.passed)
        self._last_in = np.full(meetings.count, -np.inf)
        self._first_out = np.full(meetings.count, np.inf)
        self._mark = np.full(meetings.count, np.inf)
        self._held = np.full(meetings.count, np.inf)

    def add(self, rows: Column, offsets: Column) -> None:
        table, number = self._table, self._meetings.number
        gives, needs = rows[self._gives[rows]], rows[self._needs[rows]]
        both = needs[self._gives[needs]]
        np.maximum.at(self._last_in, number[gives], table.created[gives] + offsets[gives])
        np.minimum.at(self._first_out, number[needs], table.ended[needs] + offsets[needs])
        np.minimum.at(self._held, number[needs], table.ended[needs] - table.blocked[needs])
        np.minimum.at(self._mark, number[both], self._released[both] + offsets[both])

    def fit(self, rows: Column) -> Column | None:
        """What to add to the times of one clock's rows; None if they have met no row that has been placed."""
        table, number = self._table, self._meetings.number
        gives, needs = rows[self._gives[rows]], rows[self._needs[rows]]
        gives = gives[np.isfinite(self._first_out[number[gives]])]
        needs = needs[np.isfinite(self._last_in[number[needs]])]
        if not len(gives) and not len(needs):
            return None
        both = needs[self._gives[needs] & np.isfinite(self._mark[number[needs]])]
        numbers, at = np.unique(number[both], return_inverse=True)
        marks = np.full(len(numbers), np.inf)
        np.minimum.at(marks, at, self._released[both])
        gaps = self._mark[numbers] - marks
        # Where ranks never leave a call together, go by the side that waits more for the other.
        here, there = table.ended[needs] - table.blocked[needs], self._held[number[gives]]
        waits_here = here.sum() >= there.sum()
        if len(marks):
            rate = _drift(marks, gaps)
        elif waits_here:
            held = needs[here >= _HELD]
            rate = _drift(table.ended[held], self._last_in[number[held]] - table.ended[held])
        else:
            held = gives[there >= _HELD]
            rate = _drift(table.created[held], self._first_out[number[held]] - table.created[held])

        least = (self._last_in[number[needs]] - table.ended[needs] * (1 + rate)).max(initial=-np.inf)
        most = (self._first_out[number[gives]] - table.created[gives] * (1 + rate)).min(initial=np.inf)
        if len(marks):
            offset = _median(gaps - rate * marks)
        else:
            offset = _tight_bound(least, here) if waits_here else _tight_bound(most, there)
        offset = min(max(offset, min(least, most)), max(least, most))
        # By when calls end, since a long wait would carry the drift along.
        return offset + rate * table.ended[rows]


def _drift(marks: Column, gaps: Column) -> float:
    """How much faster the shared clock runs, if that stands out from the scatter."""
    if len(marks) < _MARKS_FOR_DRIFT:
        return 0.0
    order, third = np.argsort(marks), len(marks) // 3
    early, late = order[:third], order[-third:]
    rise, span = (_median(values[late]) - _median(values[early]) for values in (gaps, marks))
    if span <= 0:
        return 0.0
    rest = gaps - rise / span * marks
    stands_out = abs(rise) > 3 * _median(np.abs(rest - _median(rest)))
    return rise / span if stands_out and abs(rise) <= _MOST_DRIFT * span else 0.0


def _median(values: Column) -> float:
    """For the few values of one host, NumPy's takes ten times as long."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def _tight_bound(bound: float, waits: Column) -> float:
    """With traffic in one direction, a slow transfer looks like skew. The epoch stands if it could be that."""
    held = waits[waits >= _HELD]
    return bound if len(held) and abs(bound) > held.min() else 0.0
