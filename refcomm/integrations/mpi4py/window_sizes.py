"""Tells each rank of a window how much memory the others have put in it.

They go as messages of refcomm's own. A collective would hang if a compiled library made the window on some rank.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from mpi4py import MPI

from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.transports.patching import original

# Each rank sends to every other.
_MAX_RANKS = 1024
_TAG = 1


class Exposed(NamedTuple):
    size: int
    unit: int
    # The basic type of the array, if the window is made of one.
    dtype: str | None


class WindowSizes:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._send, self._probe = original(MPI.Comm, "isend"), original(MPI.Comm, "improbe")
        self._receive, self._test = original(MPI.Comm, "recv"), original(MPI.Request, "Test")
        self._sending: list[Any] = []
        self._sent: Counter[int] = Counter()
        self._received = 0
        # By the window's name, and the global rank.
        self._known: dict[str, dict[int, Exposed]] = defaultdict(dict)

    def announce(self, parent: Communicator, name: str, own: Exposed) -> None:
        """Before the window is made, so that this has arrived by the time that anyone can use it."""
        self._sending = [request for request in self._sending if not self._test(request)]
        for peer in parent.peers if len(parent.peers) <= _MAX_RANKS else ():
            self._sending.append(self._send(self._comm, (name, self._comm.rank, *own), peer, _TAG))
            self._sent[peer] += 1
        self._collect()

    def find(self, name: str, rank: int) -> Exposed | None:
        if rank not in self._known[name]:
            self._collect()
        return self._known[name].get(rank)

    def forget(self, name: str) -> None:
        self._collect()
        self._known.pop(name, None)

    def close(self) -> None:
        """Every rank calls this, since MPI does not let a message be left."""
        due = sum(self._comm.alltoall([self._sent[peer] for peer in range(self._comm.size)]))
        for _ in range(due - self._received):
            self._receive(self._comm, None, MPI.ANY_SOURCE, _TAG)
        MPI.Request.Waitall(self._sending)

    def _collect(self) -> None:
        # A probe that finds nothing also drives MPI's progress, so a second one may.
        while message := self._probe(self._comm, MPI.ANY_SOURCE, _TAG) or self._probe(self._comm, MPI.ANY_SOURCE, _TAG):
            name, rank, *exposed = message.recv()
            self._known[name][rank] = Exposed(*exposed)
            self._received += 1
