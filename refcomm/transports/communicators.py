"""Making communicators and exchanging documents on them, in steps that can be given up on."""

from __future__ import annotations

import json
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from refcomm.transports.base import Arguments, Request, Steps
from refcomm.transports.mpi import MpiTransport


def duplicate(comm: MPI.Intracomm) -> Generator[Request, None, MPI.Intracomm]:
    copy, request = comm.Idup()
    yield request
    # A subclass of the user's stays behind, and errors become exceptions whatever the parent's handler is.
    copy = MPI.Intracomm(copy)
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy


def create_communicator(parent: MPI.Intracomm, ranks: Sequence[int], tag: int) -> MPI.Intracomm:
    """A communicator of some of `parent`'s ranks. This blocks, so all of them must be known to be here."""
    everyone = parent.Get_group()
    members = everyone.Incl(list(ranks))
    try:
        return parent.Create_group(members, tag)
    finally:
        members.Free()
        everyone.Free()


def ranks_in(parent: MPI.Intracomm, comm: object) -> tuple[int, ...]:
    """The ranks that `comm`'s members have in `parent`, in `comm`'s order. COMM_NULL has no members."""
    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        return ()
    if not isinstance(comm, MPI.Comm) or comm.Is_inter():
        raise TypeError(f"comm: expected an mpi4py intracommunicator, got {type(comm).__name__}")
    members, everyone = comm.Get_group(), parent.Get_group()
    try:
        ranks = tuple(members.Translate_ranks(None, everyone))
    finally:
        members.Free()
        everyone.Free()
    if MPI.UNDEFINED in ranks:
        raise ValueError(
            "comm: expected only ranks of the communicator that init_process_group was given, "
            f"got {ranks.count(MPI.UNDEFINED)} others"
        )
    return ranks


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
    yield from MpiTransport(comm).bind(Arguments("all_gather", own.dtype, recv_counts=sizes.tolist()))(
        own, everyone, False
    )
    return [json.loads(part.tobytes()) for part in np.split(everyone, np.cumsum(sizes)[:-1])]
