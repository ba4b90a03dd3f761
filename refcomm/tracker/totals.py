"""A rank's totals for its whole run. A call does no sums: the ring is added up in one go before it wraps."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from refcomm.records import layout, totals
from refcomm.records.frames import Frame
from refcomm.records.model import Json
from refcomm.records.totals import BETWEEN, INSIDE, OTHER, Column
from refcomm.records.writer import RecordWriter
from refcomm.tracker.garbage import CollectorPauses

_ROWS_KEPT = 256
_MOST_LINES = 16_384
# No text is shorter, so each has a slot of its own in the tables.
_TEXT_BYTES = 32
# The rates that `refcomm top` shows reach back this many notes.
_RECENT_NOTES = 3
_FRAME_KEYS = ("filename", "line", "name", "library")


class _Mark(NamedTuple):
    """How far the ring has been added up: the calls, the clock, and where the latest activity ended."""

    calls: int = 0
    now: int = 0
    first: float | None = None
    until: float = 0.0
    after: int = OTHER


class Totals:
    """Like the ring it takes no lock. Of two that add up the same calls, the second finds the mark moved."""

    def __init__(self, writer: RecordWriter, epoch: int) -> None:
        self._writer, self._epoch = writer, epoch
        offset, size = writer.sections["entries"]
        self._ring = np.frombuffer(writer.octets[offset : offset + size], layout.ENTRY)
        self._mark = _Mark()
        self._rows: dict[int, Column] = {}
        self._lines: dict[tuple[Any, ...], int] = {(): OTHER}
        self._operations: dict[tuple[str, int], int] = {("", -1): OTHER}
        # What the texts say, by their places in the ring of texts.
        self._slots = 1 << (writer.sections["texts"][1] // _TEXT_BYTES).bit_length()
        self._line_at, self._operation_at, self._size_at = (
            np.zeros(self._slots, dtype) for dtype in (np.int64, np.int64, float)
        )
        self._recent = deque([(0.0, 0, 0.0)], maxlen=_RECENT_NOTES)
        self.pauses = CollectorPauses(epoch)

    @property
    def calls(self) -> int:
        """How many have been added up."""
        return self._mark.calls

    def learn_site(self, position: int, frame: Frame) -> None:
        key, lines = tuple(map(frame.get, _FRAME_KEYS)), self._lines
        number = lines.setdefault(key, len(lines)) if len(lines) < _MOST_LINES else lines.get(key, OTHER)
        self._line_at[position // _TEXT_BYTES % self._slots] = number

    def learn_spec(self, position: int, operation: tuple[str, int], size: float) -> None:
        slot, operations = position // _TEXT_BYTES % self._slots, self._operations
        self._operation_at[slot], self._size_at[slot] = operations.setdefault(operation, len(operations)), size

    def catch_up(self, calls: int, now: int) -> None:
        """Add what has happened up to `now`, by when `calls` had been made."""
        mark = self._mark
        if calls < mark.calls or now < mark.now or not len((columns := self._read(mark, calls, now)).created):
            return
        first = float(np.minimum.reduce(columns.created)) if mark.first is None else mark.first
        sums = totals.add_up(columns, (mark.now - self._epoch) / 1e9, max(first, mark.until), mark.after)
        if sums is None:
            return
        moved = _Mark(calls, now, first, sums.until, sums.after)
        # Atomic to the move of the mark.
        if self._mark is not mark:
            return
        self._mark = moved
        for key, values in zip(sums.keys.tolist(), sums.values, strict=True):
            self._add(key, values)
        if len(self._rows) > 2 * _ROWS_KEPT:
            self._keep_costliest(_ROWS_KEPT)

    def _read(self, mark: _Mark, calls: int, now: int) -> totals.Calls:
        """The calls that are new, or were open at the mark. Another thread may be making more meanwhile."""
        ring = self._ring
        serial, ended = ring["serial"].copy(), ring["ended"].copy()
        rows = (
            ((ended > mark.now) | (ended == 0) | (serial > mark.calls)) & (serial > 0) & (serial <= calls)
        ).nonzero()[0]
        fields = ("created", "waited", "site", "spec", "kind", "mode", "seal")
        columns = [serial[rows], ended[rows], *(ring[name][rows] for name in fields)]
        if not np.logical_and.reduce(is_whole := columns[0] == columns[-1]):
            columns = [column[is_whole] for column in columns]
        serial, ended, created, waited, site, spec, kind, mode, _ = columns
        ended = np.where(ended == 0, now, np.minimum(ended, now))
        blocked = totals.blocked_from(kind, mode, created, waited, ended)
        created, blocked, ended = ((times - self._epoch) / 1e9 for times in (created, blocked, ended))
        site, spec = (position // _TEXT_BYTES & self._slots - 1 for position in (site, spec))
        described = self._line_at[site], self._operation_at[spec], self._size_at[spec]
        return totals.Calls(serial > mark.calls, created, blocked, ended, *described)

    def _add(self, key: int, values: Column) -> None:
        if (row := self._rows.setdefault(key, fresh := values.copy())) is not fresh:
            totals.merge(row, values)

    def _keep_costliest(self, count: int) -> None:
        """The others are pooled, so that the rank's sums stay right."""
        rows = self._rows.copy()
        for key in sorted(rows.keys() - {OTHER}, key=lambda key: -rows[key][INSIDE] - rows[key][BETWEEN])[count:]:
            if (values := self._rows.pop(key, None)) is not None:
                self._add(OTHER, values)

    def note(self, now: int) -> None:
        """Write the totals into the record."""
        mark, room = self._mark, self._writer.room_for_note("totals")
        if mark.first is None:
            return
        pauses = self.pauses.read(*(self._epoch + round(1e9 * seconds) for seconds in (mark.first, mark.until)))
        latest = ((now - self._epoch) / 1e9, mark.calls, sum(float(row[INSIDE]) for row in self._rows.copy().values()))
        about = {"first": mark.first, "until": mark.until, "noted": latest[0], "gc": pauses}
        about["recent"] = [new - old for new, old in zip(latest, self._recent[0], strict=True)]
        about["all"] = latest[1:]
        self._recent.append(latest)
        while len(body := layout.encode(about | self._table())) > room:
            self._keep_costliest(len(self._rows) * 3 // 4)
        self._writer.note("totals", body)

    def _table(self) -> Json:
        rows = self._rows.copy()
        frames, operations = ({n: key for key, n in known.copy().items()} for known in (self._lines, self._operations))
        used: dict[int, int] = {}
        listed = []
        for key, values in rows.items():
            *lines, operation = totals.split_key(key)
            numbers = [float(f"{value:.12g}") if math.isfinite(value) else None for value in values.tolist()]
            listed.append([*(used.setdefault(line, len(used)) for line in lines), *operations[operation], *numbers])
        named = [zip(_FRAME_KEYS, frames[line], strict=False) for line in used]
        return {"lines": [{key: value for key, value in pairs if value is not None} for pairs in named], "rows": listed}
