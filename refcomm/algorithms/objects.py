"""Collectives on pickles, whose sizes are not known beforehand: first the sizes, then the bytes."""

from __future__ import annotations

import itertools
from functools import lru_cache

import numpy as np

from refcomm.algorithms.movements import bind_movement
from refcomm.algorithms.routing import Route
from refcomm.algorithms.task import Task
from refcomm.buffers.dtypes import UINT8
from refcomm.ops import ROOTED_SHARES
from refcomm.transports.base import Arguments, Start, Steps

_INT64 = np.dtype(np.int64)


def bind_pickles(route: Route, pattern: str, root: int) -> Start:
    """It is given a list of this rank's pickles, and one to which it adds those that come."""
    rank, from_root = route.team.rank, pattern in ("broadcast", "scatter")
    share_sizes = route.bind(Arguments("broadcast" if from_root else "all_gather", _INT64, None, root))
    shares = 1 if pattern == "broadcast" else route.team.size
    # Whose bytes this rank gets.
    due = {"broadcast": slice(rank != root), "gather": slice(shares * (rank == root)), "scatter": slice(rank, rank + 1)}
    own = due.get(pattern, slice(shares))

    @lru_cache(maxsize=16)
    def mover(sizes: tuple[int, ...]) -> Start:
        return bind_movement(route, Task(pattern, UINT8, root, sizes, pairwise=pattern in ROOTED_SHARES))

    def run(pickles: list[bytes], received: list[memoryview], blocking: bool) -> Steps:
        given = np.array([*map(len, pickles)], _INT64) if pickles else None
        sizes = given if from_root and given is not None else np.empty(shares, _INT64)
        yield from share_sizes(given, None if sizes is given else sizes, blocking)
        counts = tuple(sizes.tolist())
        send = np.frombuffer(b"".join(pickles), np.uint8) if pickles else None
        recv = np.empty(sum(counts[own]), np.uint8) if counts[own] else None
        yield from mover(counts)(send, recv, blocking)
        if recv is not None:
            whole = recv.data
            for start, stop in itertools.pairwise(itertools.accumulate(counts[own], initial=0)):
                received.append(whole[start:stop])

    return run
