"""Tells memory that keeps growing from memory that has settled, has jumped once, or comes and goes."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

from refcomm.analysis import wording
from refcomm.records import usage
from refcomm.records.model import Record

# The least that counts: in bytes, and as a share of where it began.
_LEAST_BYTES, _LEAST_SHARE = 100e6, 0.1
_PARTS = 5
# A program may begin to leak late in its run.
_LATEST_SHARES = (1.0, 0.5, 0.25)


class Growth(NamedTuple):
    first: int
    last: int
    seconds: float

    @property
    def text(self) -> str:
        return (
            f"memory grew steadily from {self.first / 1e6:.0f} to {self.last / 1e6:.0f} MB in "
            f"{wording.duration(self.seconds)}"
        )


def memory_of(record: Record, start: float = 0.0, end: float = math.inf) -> list[tuple[float, int]]:
    """Seconds since the run's start, and bytes."""
    samples = usage.unpack(record.usage.get("samples", ""))
    return [(sample.time / 1e9, sample.memory) for sample in samples if start <= sample.time / 1e9 <= end]


def growth_before_death(record: Record) -> Growth | None:
    """A rank that is out of memory may stall for a while before it is killed."""
    last_call = max((call.created / 1e9 for call in record.calls), default=0.0)
    return find_growth(memory_of(record)) or find_growth(memory_of(record, end=last_call))


def find_growth(samples: list[tuple[float, int]]) -> Growth | None:
    """The least that the rank held must rise from each part of the time to the next, by a third of an even share."""
    for share in _LATEST_SHARES:
        latest = [one for one in samples if one[0] >= samples[-1][0] - share * (samples[-1][0] - samples[0][0])]
        if len(latest) < _PARTS:
            break
        (began, first), (ended, last) = latest[0], latest[-1]
        lows = [math.inf] * _PARTS
        for time, memory in latest:
            part = min(_PARTS - 1, int(_PARTS * (time - began) / (ended - began)))
            lows[part] = min(lows[part], memory)
        rise = lows[-1] - lows[0]
        is_steady = all(after - before >= rise / (_PARTS - 1) / 3 for before, after in pairwise(lows))
        if is_steady and rise >= max(_LEAST_BYTES, _LEAST_SHARE * first):
            return Growth(first, last, ended - began)
    return None
