"""A group's two communicators and what runs on them, made without a wait that cannot time out."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from refcomm.errors import DistBackendError
from refcomm.transports import checks
from refcomm.transports.base import Backend, Request
from refcomm.transports.communicators import duplicate, share
from refcomm.transports.mpi import MpiBackend
from refcomm.transports.ucc.backend import UccBackend
from refcomm.transports.ucc.context import Ucc


class Team:
    """`control` carries the check and the envelopes of messages; the MPI backend's communicator carries data."""

    def __init__(self, control: MPI.Intracomm, data: MPI.Intracomm, ballot: checks.Ballot) -> None:
        self.control = control
        self.mpi = MpiBackend(data)
        self.ballot = ballot
        self.max_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.backends: dict[str, Backend] = {"cpu": self.mpi, "cuda": self.mpi}
        # The same UCC team for device pointers, if it takes them on every rank.
        self.ucc_on_gpu: Backend | None = None

    def share(self, document: object) -> Generator[Request, None, list[Any]]:
        """Every rank's JSON document, in rank order."""
        return share(self.control, document)

    def post_envelope(self, envelope: bytes, peer: int, tag: int) -> Request:
        return self.control.Isend((envelope, MPI.BYTE), peer, tag)

    def await_envelope(self, room: bytearray, peer: int | None, tag: int) -> MPI.Request:
        return self.control.Irecv((room, MPI.BYTE), MPI.ANY_SOURCE if peer is None else peer, tag)

    def close(self) -> None:
        for backend in dict.fromkeys([*self.backends.values(), self.mpi]):
            backend.close()
        self.control.Free()


def create_team(
    control: MPI.Intracomm, ranks: Sequence[int], backends: dict[str, str], one_host: bool, ucc: Ucc
) -> Generator[Request, None, Team]:
    """Build a group's team around a communicator that it takes over."""
    data = yield from duplicate(control)
    ballot = (yield from _shared_ballot(control)) if one_host else None
    team = Team(control, data, ballot or checks.MessageBallot(control))
    if "ucc" in backends.values():
        try:
            backend = UccBackend((yield from ucc.new_team(control, ranks)))
        except DistBackendError:
            team.close()
            raise
        if backend.team.context.knows_gpu:
            team.ucc_on_gpu = UccBackend(backend.team, "cuda")
        team.backends |= {device: backend for device, name in backends.items() if name == "ucc"}
    return team


def _shared_ballot(comm: MPI.Intracomm) -> Generator[Request, None, checks.Ballot | None]:
    size, rank = comm.Get_size(), comm.Get_rank()
    if size > checks.MAX_SHARED_RANKS:
        return None
    name = checks.new_shared_name()
    created = rank == 0 and checks.create_shared(name, size)
    try:
        proposal = bytearray(name.encode())
        yield comm.Ibcast(proposal, 0)
        ballot = checks.open_shared(proposal.decode(), size, rank)
        # Containers on one host may each have a /dev/shm of their own.
        usable = np.array([ballot is not None], np.int32)
        yield comm.Iallreduce(MPI.IN_PLACE, usable, MPI.MIN)
    finally:
        if created:
            checks.remove_shared(name)
    return ballot if usable[0] else None
