"""A bounded pool of pinned host memory, through which GPU arrays are staged."""

from __future__ import annotations

import threading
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
    """What does not fit gets ordinary memory, which CUDA copies more slowly: waiting for room could deadlock."""

    def __init__(self) -> None:
        self.pinned_bytes = 0
        self._lock = threading.RLock()
        self._free: dict[int, list[Pinned]] = defaultdict(list)
        # Leases that a queued copy has yet to read.
        self._draining: list[tuple[Fence, Lease]] = []

    def lease(self, size: int) -> Lease:
        rounded = max(_SMALLEST, 1 << (size - 1).bit_length())
        with self._lock:
            self.reclaim()
            if not self._free[rounded]:
                if rounded > _LARGEST or not self._make_room(rounded):
                    return Lease(np.empty(size, np.uint8), None)
                self._free[rounded].append(Pinned(rounded))
                self.pinned_bytes += rounded
            block = self._free[rounded].pop()
        return Lease(block.octets[:size], block)

    def give_back(self, lease: Lease, after: Fence | None = None) -> None:
        with self._lock:
            if after is not None:
                self._draining.append((after, lease))
            elif lease.block is not None:
                self._free[lease.block.octets.size].append(lease.block)

    def reclaim(self) -> None:
        with self._lock:
            draining, self._draining = self._draining, []
            for fence, lease in draining:
                self.give_back(lease, None if _has_drained(fence) else fence)

    def _make_room(self, size: int) -> bool:
        for blocks in self._free.values():
            while blocks and self.pinned_bytes + size > POOL_BYTES:
                self.pinned_bytes -= blocks.pop().octets.size
        return self.pinned_bytes + size <= POOL_BYTES


def _has_drained(fence: Fence) -> bool:
    return fence.Test()


pool = Pool()
