"""A bounded pool of pinned host memory, through which GPU arrays are staged."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from refcomm.buffers.cuda import Fence, Pinned
from refcomm.buffers.dtypes import Array

POOL_BYTES = 256 << 20
_SMALLEST, _LARGEST = 64 << 10, 32 << 20


class Lease:
    """`octets` may be used until the lease is given back."""

    __slots__ = ("block", "octets")

    def __init__(self, octets: Array, block: Pinned | None) -> None:
        self.octets, self.block = octets, block


class Pool:
    """What does not fit gets ordinary memory, which CUDA copies more slowly: waiting for room could deadlock.

    It takes no lock, under which a finalizer could wait. A block is taken from a list right after the test for one.
    """

    def __init__(self) -> None:
        self.pinned_bytes = 0
        self._free: dict[int, list[Pinned]] = defaultdict(list)
        # Leases that a queued copy has yet to read.
        self._draining: list[tuple[Fence, Lease]] = []

    def lease(self, size: int) -> Lease:
        rounded = max(_SMALLEST, 1 << (size - 1).bit_length())
        self._reclaim()
        if free := self._free[rounded]:
            block = free.pop()
        elif rounded <= _LARGEST and self._make_room(rounded):
            self.pinned_bytes += rounded
            block = Pinned(rounded)
        else:
            return Lease(np.empty(size, np.uint8), None)
        return Lease(block.octets[:size], block)

    def give_back(self, lease: Lease, after: Fence | None = None) -> None:
        if after is not None:
            self._draining.append((after, lease))
        elif lease.block is not None:
            self._free[lease.block.octets.size].append(lease.block)

    def _reclaim(self) -> None:
        fresh: list[tuple[Fence, Lease]] = []
        draining, self._draining = self._draining, fresh
        for fence, lease in draining:
            self.give_back(lease, None if _has_drained(fence) else fence)

    def _make_room(self, size: int) -> bool:
        for blocks in self._free.copy().values():
            while blocks and self.pinned_bytes + size > POOL_BYTES:
                freed = blocks.pop().octets.size
                self.pinned_bytes -= freed
        return self.pinned_bytes + size <= POOL_BYTES


def _has_drained(fence: Fence) -> bool:
    """A function of its own, so that a test can show what goes wrong without this wait."""
    return fence.Test()


pool = Pool()
