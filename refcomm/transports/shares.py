"""Where each rank's share lies in a flat run of elements."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from refcomm.transports.base import Counts, Share


def shares_of(counts: Counts) -> list[Share]:
    return list(zip(itertools.count(), itertools.accumulate(counts, initial=0), counts, strict=False))


def stretches(shares: Iterable[Share], first: int, length: int) -> list[tuple[int, int, int]]:
    """For each share that reaches beyond `first`: its peer, and the start and stop of up to `length` more elements."""
    return [(peer, at + first, at + min(count, first + length)) for peer, at, count in shares if count > first]
