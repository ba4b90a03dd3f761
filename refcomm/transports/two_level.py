"""A group on several hosts: each host's ranks meet in shared memory, and only its first, the leader, uses MPI."""

from __future__ import annotations

from collections.abc import Generator

from mpi4py import MPI

from refcomm.transports.base import Request
from refcomm.transports.mpi import MpiCheck, MpiTransport
from refcomm.transports.shared_memory.rounds import Rounds


class TwoLevels:
    """It can also be the group's `Check`. `leaders` is None on the other ranks."""

    def __init__(self, local: Rounds, leaders: MPI.Intracomm | None) -> None:
        self.local = local
        self.leaders = None if leaders is None else MpiTransport(leaders)
        self._across = None if leaders is None else MpiCheck(leaders)

    def post(self, fingerprint: int, balance: int, may_block: bool) -> bool:
        self.local.post(fingerprint, balance, may_block)
        return False

    def tally(self) -> Generator[Request, None, tuple[int, bool]]:
        total, blocking = yield from self.local.tally()
        if self._across is None:
            total = 0
        else:
            self._across.post(total, 0, blocking)
            total, blocking = yield from self._across.tally()
        # The others add nothing to what their leader posts.
        self.local.post(0, total, blocking)
        return (yield from self.local.tally())

    def withdraw(self) -> None:
        self.local.withdraw()

    def close(self) -> None:
        if self.leaders is not None:
            self.leaders.close()
