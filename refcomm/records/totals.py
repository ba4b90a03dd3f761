"""Calls, bytes and time for each line of one rank. The rank adds up its ring before it wraps, and so covers its run.

Ranks do that in finalizers too, where nothing can be imported. So this uses only NumPy's ufuncs and plain methods.
"""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refcomm.ops import PATTERNS
from refcomm.records import layout

Column = NDArray[Any]

# What is added up for a line. Each time that the rank makes a call there, or begins to wait for one, ends a gap.
# Times are seconds: inside the calls, in the gaps, the gaps' squares, the longest gap and the shortest call.
CALLS, BYTES, INSIDE, GAPS, BETWEEN, SQUARES, LONGEST, SHORTEST = range(8)
# The number of a line or an operation that there was no room for, and of the line before the first call.
OTHER = 0
ID_BITS = 20
_BITS = re.compile(r"[a-zA-Z_]+(\d+)(_\w+)?")


class Calls(NamedTuple):
    """Columns of one rank's calls. One that is not new has been counted, and only its waiting goes on."""

    is_new: Column
    created: Column
    blocked: Column
    ended: Column
    line: Column
    operation: Column
    size: Column


class Sums(NamedTuple):
    """A row for each line, line before it, and operation. The latest activity ended at `until`, on line `after`."""

    keys: Column
    values: Column
    until: float
    after: int


def blocked_from(kind: Column, mode: Column, created: Column, waited: Column, ended: Column) -> Column:
    """From when the program waited for each call; `ended` if it never did. `waited` is 0 where an entry has none."""
    blocked = np.where((mode == layout.BLOCKED) | (mode == layout.BOUNDED), created, ended)
    # Polling a message is how a program listens while it works.
    np.copyto(blocked, waited, where=(waited != 0) & ((kind == layout.COLLECTIVE) | (mode != layout.POLLED)))
    return np.asarray(np.minimum(np.maximum(blocked, created), ended))


def count_once(starts: Column, ends: Column, until: float = -math.inf) -> tuple[Column, Column]:
    """For intervals in the order of their starts: each one's length, less what earlier ones have covered.

    Also returns up to when time is covered before each interval and after the last, beginning with `until`.
    """
    covered = np.maximum.accumulate(np.concatenate(((until,), ends)))
    return covered[1:] - np.maximum(starts, covered[:-1]), covered


def add_up(calls: Calls, since: float, until: float, after: int) -> Sums | None:
    """The time before `since` has been counted, and `until` and `after` are those of the last sums."""
    rows, start, end, is_made = _moments(calls, since)
    if not len(rows):
        return None
    inside, covered = count_once(start, end, until)
    lines = np.concatenate(((after,), calls.line[rows]))
    keys = (lines[1:] << ID_BITS | lines[:-1]) << ID_BITS | calls.operation[rows]
    order = keys.argsort(kind="stable")
    keys = keys[order]
    firsts = np.concatenate(((True,), keys[1:] != keys[:-1])).nonzero()[0]

    # A column at a time, since larger arrays would come in fresh pages, which cost more than the sums.
    sums = np.empty((SHORTEST + 1, len(firsts)))
    gaps = np.maximum(start - covered[:-1], 0)[order]
    sums[CALLS] = np.add.reduceat(is_made[order], firsts)
    sums[BYTES] = np.add.reduceat(np.where(is_made, calls.size[rows], 0)[order], firsts)
    sums[GAPS] = np.add.reduceat((is_made | (start > since))[order], firsts)
    sums[BETWEEN] = np.add.reduceat(gaps, firsts)
    sums[INSIDE] = np.add.reduceat(inside[order], firsts)
    sums[SQUARES] = np.add.reduceat(gaps * gaps, firsts)
    sums[LONGEST] = np.maximum.reduceat(gaps, firsts)
    sums[SHORTEST] = np.minimum.reduceat(np.where(is_made, end - start, np.inf)[order], firsts)
    return Sums(keys[firsts], sums.T, float(covered[-1]), int(lines[-1]))


def _moments(calls: Calls, since: float) -> tuple[Column, Column, Column, Column]:
    """Each time that a call was made or waited for, in order: its row, start and end, and whether it was made then."""
    is_new, created, blocked, ended = calls[:4]
    is_async = blocked > created
    made = (is_new & is_async).nonzero()[0]
    awaited = ((is_new & ~is_async) | (ended > np.maximum(blocked, since))).nonzero()[0]
    start = np.concatenate((created[made], blocked[awaited]))
    order = start.argsort(kind="stable")
    rows, start = np.concatenate((made, awaited))[order], start[order]
    return rows, start, np.where(order < len(made), start, ended[rows]), is_new[rows] & (start == created[rows])


def merge(into: Column, values: Column) -> None:
    into[:LONGEST] += values[:LONGEST]
    into[LONGEST], into[SHORTEST] = max(into[LONGEST], values[LONGEST]), min(into[SHORTEST], values[SHORTEST])


def split_key(key: Any) -> tuple[Any, Any, Any]:
    """The line, the line before it, and the operation."""
    mask = (1 << ID_BITS) - 1
    return key >> 2 * ID_BITS, key >> ID_BITS & mask, key & mask


def size_class(size: float) -> int:
    """Calls of one class differ by less than a factor of 4 in size, and so take about as long. -1 if not known."""
    return -1 if math.isnan(size) else int(size).bit_length() // 2


def call_bytes(spec: dict[str, Any], kind: int, group_size: int) -> float:
    """The size of a rank's own part of the data, from a spec's fields; NaN if it is not on record."""
    is_for_each, has_no_data, scatters, item_bytes = _traits(spec.get("op", ""), spec.get("dtype"))
    if (size := spec.get("bytes")) is not None:
        return float(size) * (group_size if is_for_each else 1)
    if (transfers := spec.get("to")) is not None:
        return float(sum(item[3] for item in transfers))
    shapes = spec.get("shape") or spec.get("outputs" if kind == layout.RECV or scatters else "inputs")
    return 0.0 if has_no_data else sum(map(math.prod, shapes)) * item_bytes if shapes else math.nan


@lru_cache(maxsize=256)
def _traits(op: str, dtype: str | None) -> tuple[bool, bool, bool, float]:
    item_bytes = 1 if dtype == "bool" else int(match[1]) / 8 if (match := _BITS.fullmatch(str(dtype))) else math.nan
    return "alltoall" in op.lower(), "barrier" in PATTERNS.get(op, op).lower(), "scatter" in op, item_bytes
