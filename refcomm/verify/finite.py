"""The `finite` check: finds NaNs and infinities by their bits, which is quick and the same for every width."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from refcomm.analysis import wording
from refcomm.analysis.finding import Finding
from refcomm.buffers.dtypes import Array
from refcomm.ranks import name_ranks
from refcomm.records.frames import file_and_line, place
from refcomm.records.model import Json
from refcomm.verify import pytorch
from refcomm.verify.calls import Subject

# For each dtype: the bytes of one real number in it, and the bits of its exponent.
FLOATS = {
    **{"float16": (2, 5), "bfloat16": (2, 8), "float32": (4, 8), "float64": (8, 11)},
    **{"complex64": (4, 8), "complex128": (8, 11)},
}
# An op of the user's may be Python's own `min`.
_ORDERING = ("MIN", "MAX", "MINLOC", "MAXLOC", "user-defined")
_SUMS, _PRODUCTS = ("SUM", "AVG"), ("PRODUCT", "PROD", "PREMUL_SUM")


class Scan(NamedTuple):
    """`first` is the index of the first element that is at fault, and `what` that element."""

    may_overflow: bool = False
    first: int | None = None
    what: str = ""
    faults: int = 0


def scan(values: Array, dtype: str, reduce_op: str | None = None, ranks: int = 1) -> Scan:
    """`values` are flat and dense, in any type that holds the bits. An infinity is a fair start for a MIN or a MAX."""
    if dtype not in FLOATS or not values.size:
        return Scan()
    # One pass clears most arrays. For wider types, BLAS would start threads.
    if dtype == "float32" and math.isfinite(np.vdot(floats := values.view(np.float32), floats)):
        return Scan(reduce_op in _PRODUCTS)
    signed, unsigned, magnitude, infinity, one_power = _format(dtype)
    # The largest positive and the largest negative number.
    largest: Callable[[Array], int] = np.maximum.reduce
    peak = max(int(largest(values.view(signed))), int(largest(bits := values.view(unsigned))) & magnitude)
    least_at_fault = infinity + (reduce_op in _ORDERING)
    if peak < least_at_fault:
        is_large = peak + math.ceil(math.log2(ranks) + 1) * one_power >= infinity
        return Scan(reduce_op in _PRODUCTS or (reduce_op in _SUMS and is_large))
    at_fault = np.flatnonzero(bits & unsigned.type(magnitude) >= least_at_fault)
    first, parts = int(bits[at_fault[0]]), 2 if dtype.startswith("complex") else 1
    what = "a NaN" if first & magnitude > infinity else "an infinity"
    return Scan(False, int(at_fault[0]) // parts, what, len(np.unique(at_fault // 2) if parts == 2 else at_fault))


def can_overflow(reduce_op: str | None) -> bool:
    return reduce_op in (*_SUMS, *_PRODUCTS)


def must_scan_result(call: Subject, reduce_op: str | None, has_large_values: bool) -> bool:
    """Where the ranks do not compare what they have found. Only in an all_reduce does every rank get every sum."""
    return has_large_values or (can_overflow(reduce_op) and "allreduce" not in call.op.lower().replace("_", ""))


@lru_cache(maxsize=len(FLOATS))
def _format(dtype: str) -> tuple[np.dtype[np.integer], np.dtype[np.integer], int, int, int]:
    size, exponent = FLOATS[dtype]
    magnitude, one_power = (1 << 8 * size - 1) - 1, 1 << 8 * size - 1 - exponent
    return np.dtype(f"i{size}"), np.dtype(f"u{size}"), magnitude, magnitude + 1 - one_power, one_power


def element_text(found: Scan, shapes: Sequence[Sequence[int]]) -> str:
    """As in "a NaN at element [5, 5] of array 2". `shapes` are those of the arrays that lie end to end."""
    index, of = found.first or 0, ""
    at = str(index)
    for number, shape in enumerate(shapes):
        if index < math.prod(shape):
            at = str(list(map(int, np.unravel_index(index, shape)))) if len(shape) > 1 else str(index)
            of = f" of array {number}" * (len(shapes) > 1)
            break
        index -= math.prod(shape)
    return f"{found.what} at element {at}{of}" + f", and {found.faults - 1} more" * (found.faults > 1)


def contribution(call: Subject, found: Scan, shapes: Sequence[Sequence[int]]) -> Json:
    """What a rank has to say of its own values."""
    return {"element": element_text(found, shapes), "site": call.site.frame, "gradients": pytorch.nonfinite_gradients()}


def brought(call: Subject, contributions: Mapping[int, Json]) -> Finding:
    culprits = sorted(contributions)
    texts = {rank: f"{own['element']}, at {place(own['site'])}" for rank, own in contributions.items()}
    gradients = {rank: own["gradients"] for rank, own in contributions.items() if own["gradients"]}
    head = f"{name_ranks(culprits)} brought a value that is not finite to {call.name}."
    message = "\n".join([head, *wording.folded_lines(texts), *wording.folded_lines(gradients)])
    where = {str(rank): file_and_line(contributions[rank]["site"]) for rank in culprits[:64]}
    return call.finding("nonfinite", culprits, message, where)


def overflowed(call: Subject, results: Mapping[int, Json]) -> Finding:
    """No rank is to blame."""
    texts = {rank: f"its result has {own['element']}, at {place(own['site'])}" for rank, own in results.items()}
    head = f"{call.name} overflowed, though every rank's values were finite."
    where = {str(rank): file_and_line(results[rank]["site"]) for rank in list(results)[:64]}
    message = "\n".join([head, *wording.folded_lines(texts)])
    return call.finding("nonfinite", [], message, where)


def judge_alone(call: Subject, found: Scan, shapes: Sequence[Sequence[int]], is_result: bool = False) -> Finding | None:
    """Where the ranks do not compare what they have found."""
    if found.first is None or pytorch.expects_overflow():
        return None
    return (overflowed if is_result else brought)(call, {call.rank: contribution(call, found, shapes)})
