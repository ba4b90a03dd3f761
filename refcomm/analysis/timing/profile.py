"""Where each rank's time went, line by line: over the whole run if the records have totals, or else in their calls."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from refcomm.analysis.timing.lateness import Timing
from refcomm.analysis.timing.sites import LineTotals, describe
from refcomm.records import totals
from refcomm.records.frames import Frame
from refcomm.records.model import Json
from refcomm.records.totals import BETWEEN, BYTES, CALLS, GAPS, INSIDE, OTHER, SHORTEST, SQUARES, Column

_SIZE_CLASSES = 64


@dataclass
class Profile:
    """A row for each rank, call site, size of call and line before it. Times are seconds."""

    timing: Timing
    start: float
    end: float
    # Whether it comes from the ranks' totals, and so reaches back further than the table.
    has_totals: bool
    sites: list[LineTotals]
    # The site of each of the table's rows.
    site_of_call: Column
    lines: list[Frame]
    rank: Column
    # An index into `sites`, and two into `lines`.
    site: Column
    line: Column
    after: Column
    size_class: Column
    # The columns of `records.totals`.
    values: Column
    # For each rank: how much later than the first its first call came, and what its totals say beside their rows.
    lead: Column
    notes: dict[int, Json]
    waited: Column = field(init=False)

    @property
    def span(self) -> float:
        return self.end - self.start

    @property
    def is_whole(self) -> bool:
        return self.has_totals or not self.timing.table.whole_from

    @cached_property
    def active(self) -> Column:
        """The ranks that have made a call."""
        return np.unique(self.rank)

    @property
    def busy(self) -> Column:
        """Each rank's time between calls."""
        return np.asarray(self.per_rank(self.values[BETWEEN]) + self.lead)

    @cached_property
    def stretches(self) -> Stretches:
        return find_stretches(self)

    @property
    def unevenness(self) -> float:
        """The most that the average rank can have waited because work was uneven."""
        busy = self.busy[self.active]
        return float(busy.max() - busy.mean() + self.stretches.waiting.sum()) if len(busy) else 0.0

    def per_rank(self, column: Column) -> Column:
        return np.bincount(self.rank, column, len(self.lead))

    def per_site(self, column: Column) -> Column:
        return np.bincount(self.site, column, len(self.sites))


@dataclass
class Stretches:
    """The program between two lines, pooled over ranks. `line` and `after` are as in a profile."""

    line: Column
    after: Column
    # Which stretch each of the profile's rows is; -1 for one that was left out.
    of_row: Column
    ranks: Column
    count: Column
    mean: Column
    deviation: Column
    # The most that the average rank can have waited for this scatter, which is when one rank at a time is late.
    waiting: Column


def find_profile(timing: Timing, whole_run: bool = True) -> Profile:
    table = timing.table
    sites, index, sizes = describe(table)
    distinct, like = np.unique(sizes, return_inverse=True)
    classes = np.array(list(map(totals.size_class, distinct.tolist())), np.int64)[like]
    notes = {rank: json.loads(record.totals) for rank, record in table.run.records.items() if record.totals}
    has_totals = whole_run and bool(table.whole_from) and notes.keys() >= set(np.unique(table.rank).tolist())
    numbering = _Numbering(sites)
    if has_totals:
        firsts = {rank: note["first"] for rank, note in notes.items()}
        start, end = min(firsts.values()), max(note["until"] for note in notes.values())
        rows = [_noted_rows(rank, note.pop("rows"), note.pop("lines"), numbering) for rank, note in notes.items()]
    else:
        firsts, start, end = {}, timing.start, timing.end
        lines = np.array([numbering.line(site.frame) for site in sites], np.int64)[index]
        operations, operation = np.unique(index * _SIZE_CLASSES + classes + 1, return_inverse=True)
        columns = (table.ended >= start, table.created, table.blocked, table.ended, lines, operation, sizes)
        rows = []
        for rank, own in table.rows_of.items():
            first = max(start, float(table.created[own].min(initial=end)))
            if sums := totals.add_up(totals.Calls(*(column[own] for column in columns)), start, first, OTHER):
                line, after, at = totals.split_key(sums.keys)
                site, size_class = np.divmod(operations[at], _SIZE_CLASSES)
                rows.append(np.column_stack([np.full(len(at), rank), site, line, after, size_class - 1, sums.values]))
                firsts[rank] = first
    lead = np.zeros(table.run.world_size)
    lead[list(firsts)] = np.array(list(firsts.values())) - start
    joined = np.concatenate([np.empty((0, 6 + SHORTEST)), *rows]).T
    rank, site, line, after, size_class = joined[:5].astype(np.int64)
    keys = (rank, site, line, after, size_class)
    profile = Profile(timing, start, end, has_totals, sites, index, numbering.lines, *keys, joined[5:], lead, notes)
    profile.waited = _waiting(profile, classes) * (table.run.world_size > 1)
    _sum_sites(profile)
    return profile


def find_stretches(profile: Profile, without: Sequence[int] = ()) -> Stretches:
    """`without` are ranks to leave out."""
    kept = ~np.isin(profile.rank, without)
    keys, at = np.unique((profile.line * len(profile.lines) + profile.after)[kept], return_inverse=True)
    of_row = np.full(len(kept), -1)
    of_row[kept] = at
    ranks = _count_ranks(at, profile.rank[kept], len(keys), len(profile.lead))
    count, sums, squares = (np.bincount(at, profile.values[c][kept], len(keys)) for c in (GAPS, BETWEEN, SQUARES))
    mean = sums / np.maximum(count, 1)
    deviation = np.sqrt(np.maximum(0, squares / np.maximum(count, 1) - mean**2))
    # Samuelson's inequality: the greatest of n values lies at most sqrt(n - 1) deviations above their mean.
    waiting = count * deviation * np.sqrt(np.maximum(ranks - 1, 0)) / max(1, len(profile.active))
    return Stretches(*np.divmod(keys, len(profile.lines)), of_row, ranks, count, mean, deviation, waiting)


class _Numbering:
    """One number for a line or a call site on all ranks."""

    def __init__(self, sites: list[LineTotals]) -> None:
        self.lines: list[Frame] = [{}]
        self._sites = sites
        self._line_numbers: dict[object, int] = {(None, None): OTHER}
        self._site_numbers = {(site.op, self.line(site.frame)): number for number, site in enumerate(sites)}

    def line(self, frame: Frame) -> int:
        number = self._line_numbers.setdefault((frame.get("filename"), frame.get("line")), len(self.lines))
        self.lines += [frame] * (number == len(self.lines))
        return number

    def site(self, op: str, frame: Frame) -> int:
        number = self._site_numbers.setdefault((op, self.line(frame)), len(self._sites))
        self._sites += [LineTotals(op or "other calls", frame, {})] * (number == len(self._sites))
        return number


def _noted_rows(rank: int, rows: list[Any], frames: list[Frame], numbering: _Numbering) -> Column:
    lines = list(map(numbering.line, frames))
    listed = [[rank, numbering.site(op, frames[at]), lines[at], lines[after], *rest] for at, after, op, *rest in rows]
    return np.array(listed, float).reshape(-1, 6 + SHORTEST)


def _waiting(profile: Profile, classes: Column) -> Column:
    """A rank's time in calls, less what the calls take once all ranks have come.

    The table shows what that is for the calls that it has. Any other is taken to need no longer than its shortest.
    """
    timing, values = profile.timing, profile.values
    seen, count = timing.table.ended >= timing.start, len(profile.rank)
    kinds = np.concatenate([profile.site, profile.site_of_call[seen]]) * _SIZE_CLASSES + 1
    kinds = np.unique(kinds + np.concatenate([profile.size_class, classes[seen]]), return_inverse=True)[1]
    ranks = np.concatenate([profile.rank, timing.table.rank[seen]])
    keys, at = np.unique(kinds * len(profile.lead) + ranks, return_inverse=True)
    calls, inside = (np.bincount(at[:count], values[column], len(keys)) for column in (CALLS, INSIDE))
    made, spent, waited = (
        np.bincount(at[count:], column, len(keys))
        for column in (None, timing.spent[seen], _waiting_within(timing)[seen])
    )
    shortest = np.full(len(keys), np.inf)
    np.fmin.at(shortest, kinds[:count], values[SHORTEST])
    cost = np.where(made > 0, (spent - waited) / np.maximum(made, 1), shortest[keys // len(profile.lead)])
    waited = np.minimum(inside, np.maximum(waited, inside - calls * np.nan_to_num(cost, posinf=0)))
    # That is too much where calls of one size differ in time, so it needs uneven work to bear it out.
    if guessed := waited[made == 0].sum():
        room = profile.unevenness * len(profile.active) - waited[made > 0].sum()
        waited[made == 0] *= np.clip(room / guessed, 0, 1)
    return np.asarray(values[INSIDE] * (waited / np.maximum(inside, 1e-12))[at[:count]])


def _waiting_within(timing: Timing) -> Column:
    """How much of each row's `spent` its rank was waiting. Of calls that overlap, another may have the `waited`."""
    table = timing.table
    # One axis of time for all ranks, one after the other.
    shift = table.rank * (timing.end - timing.start + 1)
    rows = np.flatnonzero(timing.waited > 0)
    if not len(rows):
        return timing.waited
    rows = rows[np.argsort((timing.ready + shift)[rows])]
    ends, lengths = (timing.ready + shift)[rows], timing.waited[rows]
    so_far = np.cumsum(lengths)
    axis = np.column_stack([ends - lengths, ends]).ravel(), np.column_stack([so_far - lengths, so_far]).ravel()
    return np.asarray(np.interp(table.ended + shift, *axis) - np.interp(table.ended + shift - timing.spent, *axis))


def _count_ranks(key: Column, rank: Column, keys: int, world_size: int) -> Column:
    """For each key, how many ranks have a row with it."""
    return np.bincount(np.unique(key * world_size + rank) // world_size, minlength=keys)


def _sum_sites(profile: Profile) -> None:
    values, ranks = profile.values, _count_ranks(profile.site, profile.rank, len(profile.sites), len(profile.lead))
    sums = map(profile.per_site, (values[CALLS], values[BYTES], values[INSIDE], values[BETWEEN], profile.waited))
    for site, count, calls, *rest in zip(profile.sites, *(column.tolist() for column in (ranks, *sums)), strict=True):
        site.ranks, site.calls = count, round(calls)
        site.size, site.spent, site.between, site.waited = rest
