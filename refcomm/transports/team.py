"""A group's two communicators and what runs on them, made without a wait that cannot time out."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from refcomm.errors import DistBackendError
from refcomm.transports import shared_memory
from refcomm.transports.base import Check, Request, Transport, TransportError
from refcomm.transports.communicators import duplicate, share
from refcomm.transports.mpi import MpiCheck, MpiTransport
from refcomm.transports.shared_memory import SharedMemory
from refcomm.transports.ucc.context import Ucc
from refcomm.transports.ucc.transport import UccTransport


class Team:
    """`control` carries the check and the headers of messages; the MPI transport's communicator carries data."""

    # For those that cannot import MPI before it has started.
    ERRORS = (MPI.Exception, TransportError)
    ANY_SOURCE, BYTE = MPI.ANY_SOURCE, MPI.BYTE

    def __init__(self, control: MPI.Intracomm, data: MPI.Intracomm, shared: SharedMemory | None) -> None:
        self.control = control
        self.rank, self.size = control.Get_rank(), control.Get_size()
        self.mpi = MpiTransport(data)
        self.shared = shared
        self.check: Check = shared or MpiCheck(control)
        self.max_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.transports: dict[str, Transport] = {"cpu": self.mpi, "cuda": self.mpi}
        # The same UCC team for device pointers, if it takes them on every rank.
        self.ucc_on_gpu: Transport | None = None

    def share(self, document: object) -> Generator[Request, None, list[Any]]:
        """Every rank's JSON document, in rank order."""
        return share(self.control, document)

    def close(self) -> None:
        for transport in dict.fromkeys([*self.transports.values(), self.mpi]):
            transport.close()
        self.control.Free()


def create_team(
    control: MPI.Intracomm, ranks: Sequence[int], backends: dict[str, str], one_host: bool, ucc: Ucc
) -> Generator[Request, None, Team]:
    """Build a group's team around a communicator that it takes over."""
    data = yield from duplicate(control)
    team = Team(control, data, (yield from _share_memory(control)) if one_host else None)
    if "ucc" in backends.values():
        try:
            transport = UccTransport((yield from ucc.new_team(control, ranks)))
        except DistBackendError:
            team.close()
            raise
        if transport.team.context.knows_gpu:
            team.ucc_on_gpu = UccTransport(transport.team, "cuda")
        team.transports |= {device: transport for device, name in backends.items() if name == "ucc"}
    return team


def _share_memory(comm: MPI.Intracomm) -> Generator[Request, None, SharedMemory | None]:
    size, rank = comm.Get_size(), comm.Get_rank()
    if size > shared_memory.MAX_SHARED_RANKS:
        return None
    name = shared_memory.new_shared_name()
    created = rank == 0 and shared_memory.create_shared(name, size)
    try:
        proposal = bytearray(name.encode())
        yield comm.Ibcast(proposal, 0)
        memory = shared_memory.open_shared(proposal.decode(), size, rank)
        # Containers on one host may each have a /dev/shm of their own.
        usable = np.array([memory is not None], np.int32)
        yield comm.Iallreduce(MPI.IN_PLACE, usable, MPI.MIN)
    finally:
        if created:
            shared_memory.remove_shared(name)
    return memory if usable[0] else None
