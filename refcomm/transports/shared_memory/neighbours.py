"""Gives the ranks of a group on each host their shared memory, on all hosts or on none, within a budget."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Sequence

import numpy as np
from mpi4py import MPI

from refcomm.transports.base import Request
from refcomm.transports.shared_memory.rounds import Rounds, bytes_for
from refcomm.transports.shared_memory.segment import Segment

# Beyond this, reading every rank's word costs more than a tree of messages.
_MOST_RANKS = 256
# The bytes of slots that a rank holds in a group: for reductions of any size, and for small calls only.
LARGE_SLOTS, SMALL_SLOTS = 1 << 20, 4096
# How many of a rank's groups may have each. Later ones have the next smaller, or nothing.
_MOST_GROUPS = {LARGE_SLOTS: 16, SMALL_SLOTS: 112}
_groups: Counter[int] = Counter()


class Neighbours(Rounds):
    def __init__(self, segment: Segment, size: int, rank: int, room: int) -> None:
        super().__init__(segment.memory, size, rank, room)
        self._segment, self._room, self.has_large_slots = segment, room, room == LARGE_SLOTS
        _groups[room] += 1

    def close(self) -> None:
        _groups[self._room] -= 1
        self._segment.release()


def join(
    comm: MPI.Intracomm, hosts: Sequence[str], least: int, most: int
) -> Generator[Request, None, tuple[Neighbours | None, str | None]]:
    """With `least` to `most` bytes of slots for each rank. If the system refuses, one rank is told why."""
    rank, size = comm.Get_rank(), comm.Get_size()
    if max(Counter(hosts).values()) > _MOST_RANKS:
        return None, None
    left = [room for room, limit in _MOST_GROUPS.items() if _groups[room] < limit and room <= most]
    offer = np.array([LARGE_SLOTS in left, SMALL_SLOTS in left], np.int32)
    yield comm.Iallreduce(MPI.IN_PLACE, offer, MPI.MIN)
    if (room := LARGE_SLOTS if offer[0] else SMALL_SLOTS if offer[1] else 0) < least:
        return None, None

    local = [peer for peer, host in enumerate(hosts) if host == hosts[rank]]
    length, segment, problem = bytes_for(len(local), room), None, None
    own, names = np.array([-1, 0], np.int64), np.empty((size, 2), np.int64)
    try:
        if rank == local[0]:
            own[:] = (segment := Segment(length)).name
    except OSError as error:
        problem = str(error)
    yield comm.Iallgather(own, names)
    try:
        if rank != local[0] and names[local[0], 0] >= 0:
            segment = Segment(length, tuple(names[local[0]].tolist()))
    except OSError as error:
        problem = str(error)
    first_to_fail = np.array([rank if problem else size], np.int32)
    yield comm.Iallreduce(MPI.IN_PLACE, first_to_fail, MPI.MIN)
    if segment is None or first_to_fail[0] < size:
        return None, problem if first_to_fail[0] == rank else None
    return Neighbours(segment, len(local), local.index(rank), room), None
