"""What an algorithm is asked to do."""

from __future__ import annotations

from typing import NamedTuple

from refcomm.buffers.dtypes import DType
from refcomm.transports.base import Counts


class Task(NamedTuple):
    """Which library calls an algorithm makes depends only on what all ranks have agreed on, so never on `is_flat`."""

    pattern: str
    dtype: DType
    root: int
    # The elements of each rank's share, or in place of the whole array. An all_to_all sends these, and gets `expects`.
    counts: Counts
    expects: Counts = ()
    # Whether shares are separate arrays.
    listed: bool = False
    # Whether only the two ranks of a pair know how much goes between them. Off a root, `counts` repeats the rank's own.
    pairwise: bool = False
    # Whether each side is one dense array on this rank.
    is_flat: bool = True
    # Where a share is several arrays: the elements of each.
    pieces: Counts = ()
