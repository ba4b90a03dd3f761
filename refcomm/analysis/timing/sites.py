"""The call sites of a table, and who came last at each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from refcomm.analysis.timing.lateness import Timing
from refcomm.analysis.timing.table import CallTable, Column
from refcomm.ops import ROOTED_SHARES
from refcomm.records import layout
from refcomm.records.model import Json
from refcomm.records.totals import call_bytes


@dataclass
class LineTotals:
    """One operation at one line. Times and bytes are sums over all ranks."""

    op: str
    frame: Json
    labels: dict[str, None]
    calls: int = 0
    ranks: int = 0
    spent: float = 0.0
    waited: float = 0.0
    # The time since the call before.
    between: float = 0.0
    # NaN where the size of some call is not on record.
    size: float = 0.0
    # The rank that was most often the last to come, how often, and out of how many times that anybody waited.
    last: tuple[int, int, int] | None = None
    # Ranks that were waited for in vain.
    absent: set[int] = field(default_factory=set)


def note_lateness(timing: Timing, sites: list[LineTotals], index: Column, awaited: Mapping[int, Sequence[int]]) -> None:
    """`index` gives each row's site, and `awaited` the ranks that unfinished calls waited for, by row."""
    table, count, size = timing.table, len(sites), timing.table.run.world_size
    rows = np.flatnonzero(table.ended >= timing.start)
    # However many ranks waited for one call, it came last once.
    rows = rows[timing.cause[rows] >= 0]
    at, causes = np.divmod(np.unique(index[rows] * len(table) + timing.cause[rows]), max(1, len(table)))
    totals = np.bincount(at, minlength=count).tolist()
    pairs, which, times = np.unique(at * size + table.rank[causes], return_inverse=True, return_counts=True)
    lateness = np.bincount(which, timing.late[causes], len(pairs))
    for times_last, _, pair in sorted(zip(times.tolist(), lateness.tolist(), pairs.tolist(), strict=True)):
        sites[pair // size].last = (pair % size, times_last, totals[pair // size])
    for row in awaited:
        sites[index[row]].waited += timing.spent[row] - timing.waited[row]
    for (number, _), absent in {(index[row], id(absent)): absent for row, absent in awaited.items()}.items():
        sites[number].absent.update(absent)


def describe(table: CallTable) -> tuple[list[LineTotals], Column, Column]:
    """The sites, and each row's site and bytes. A collective with an agreed shape is read once for all ranks."""
    sites: dict[tuple[str, object, object], tuple[int, LineTotals]] = {}
    agreed: dict[tuple[int, int], tuple[str, object, float]] = {}
    index, sizes = np.zeros(len(table), np.int64), np.zeros(len(table))
    for rank, rows in table.rows_of.items():
        specs, lines = (np.unique(table.raw(rank, name), return_inverse=True)[1] for name in ("spec", "site"))
        keys = (table.group[rows].astype(np.int64) * len(specs) + specs) * len(specs) + lines
        _, firsts, like = np.unique(keys, return_index=True, return_inverse=True)
        frames: dict[int, Json] = {}
        found = []
        for first in firsts.tolist():
            row, line = rows.start + first, int(lines[first])
            key = int(table.group[row]), int(table.fingerprint[row])
            if (what := agreed.get(key)) is None or line not in frames:
                call = table.call(row)
                what = call.op, call.spec.label, call_bytes(vars(call.spec), call.kind, len(table.groups[key[0]].ranks))
                frames[line] = call.site
                if call.kind == layout.COLLECTIVE and call.spec.shape is not None and call.op not in ROOTED_SHARES:
                    agreed[key] = what
            (op, label, size), frame = what, frames[line]
            place = op, frame.get("filename"), frame.get("line")
            if place not in sites:
                sites[place] = len(sites), LineTotals(op, frame, {})
            number, site = sites[place]
            if label is not None:
                site.labels[str(label)] = None
            found.append((number, size))
        if found:
            index[rows], sizes[rows] = np.array(found)[like].T
    return [site for _, site in sites.values()], index, sizes
