"""A group's two communicators and what runs on them, made without a wait that cannot time out."""

from __future__ import annotations

import json
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from refcomm.backends import ballots
from refcomm.backends.base import Backend, Request, Steps
from refcomm.backends.mpi import MpiBackend, all_gather_unevenly
from refcomm.errors import DistBackendError


class Fabric:
    """`control` carries the check and the envelopes of messages; the MPI backend's communicator carries data."""

    def __init__(self, control: MPI.Intracomm, data: MPI.Intracomm, ballot: ballots.Ballot) -> None:
        self.control = control
        self.mpi = MpiBackend(data)
        self.ballot = ballot
        self.max_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.backends: dict[str, Backend] = {"cpu": self.mpi, "cuda": self.mpi}

    def share(self, document: object) -> Generator[Request, None, list[Any]]:
        """Every rank's JSON document, in rank order."""
        return share(self.control, document)

    def post_envelope(self, envelope: bytes, peer: int, tag: int) -> Request:
        return self.control.Isend(envelope, peer, tag)

    def await_envelope(self, room: bytearray, peer: int | None, tag: int) -> MPI.Request:
        return self.control.Irecv(room, MPI.ANY_SOURCE if peer is None else peer, tag)

    def close(self) -> None:
        for backend in {self.mpi, *self.backends.values()}:
            backend.close()
        self.control.Free()


def duplicate(comm: MPI.Intracomm) -> Generator[Request, None, MPI.Intracomm]:
    copy, request = comm.Idup()
    yield request
    # A subclass of the user's stays behind, and errors become exceptions whatever the parent's handler is.
    copy = MPI.Intracomm(copy)
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy


def carve(parent: MPI.Intracomm, ranks: Sequence[int], tag: int) -> MPI.Intracomm:
    """A communicator of some of `parent`'s ranks. This blocks, so all of them must be known to be here."""
    everyone = parent.Get_group()
    members = everyone.Incl(list(ranks))
    try:
        return parent.Create_group(members, tag)
    finally:
        members.Free()
        everyone.Free()


def meet(comm: MPI.Intracomm, ranks: Sequence[int], tag: int) -> Steps:
    """A barrier among ranks that share no communicator yet."""
    own, distance = ranks.index(comm.Get_rank()), 1
    while distance < len(ranks):
        sent = comm.Isend(b"", ranks[(own + distance) % len(ranks)], tag)
        yield comm.Irecv(bytearray(), ranks[own - distance], tag)
        yield sent
        distance *= 2


def share(comm: MPI.Intracomm, document: object) -> Generator[Request, None, list[Any]]:
    own = np.frombuffer(json.dumps(document).encode(), np.uint8)
    own_size, sizes = np.array([len(own)]), np.empty(comm.Get_size(), np.int64)
    yield comm.Iallgather(own_size, sizes)
    everyone = np.empty(sizes.sum(), np.uint8)
    yield all_gather_unevenly(comm, own, everyone, sizes.tolist())
    return [json.loads(part.tobytes()) for part in np.split(everyone, np.cumsum(sizes)[:-1])]


def weave(control: MPI.Intracomm, backends: dict[str, str], one_host: bool) -> Generator[Request, None, Fabric]:
    """Build a group's fabric around a communicator that it takes over."""
    data = yield from duplicate(control)
    ballot = (yield from _shared_ballot(control)) if one_host else None
    fabric = Fabric(control, data, ballot or ballots.MessageBallot(control))
    if "ucc" in backends.values():
        raise DistBackendError('this version of refcomm has no UCC backend; use backend="mpi"')
    return fabric


def _shared_ballot(comm: MPI.Intracomm) -> Generator[Request, None, ballots.Ballot | None]:
    size, rank = comm.Get_size(), comm.Get_rank()
    if size > ballots.MAX_SHARED_RANKS:
        return None
    name = ballots.new_shared_name()
    created = rank == 0 and ballots.create_shared(name, size)
    try:
        proposal = bytearray(name.encode())
        yield comm.Ibcast(proposal, 0)
        ballot = ballots.open_shared(proposal.decode(), size, rank)
        # Containers on one host may each have a /dev/shm of their own.
        usable = np.array([ballot is not None], np.int32)
        yield comm.Iallreduce(MPI.IN_PLACE, usable, MPI.MIN)
    finally:
        if created:
            ballots.remove_shared(name)
    return ballot if usable[0] else None
