"""A group's two communicators and what runs on them, made without a wait that cannot time out."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

from mpi4py import MPI

from refcomm.config import Settings
from refcomm.errors import DistBackendError
from refcomm.transports.base import Check, Request, Steps, Transport, TransportError
from refcomm.transports.communicators import create_communicator, duplicate, share
from refcomm.transports.mpi import MpiCheck, MpiTransport
from refcomm.transports.shared_memory.neighbours import LARGE_SLOTS, SMALL_SLOTS, Neighbours, join
from refcomm.transports.two_level import TwoLevels
from refcomm.transports.ucc.context import Ucc
from refcomm.transports.ucc.transport import UccTransport

# With fewer on the average host, one Iallreduce among all ranks was as fast over TCP.
RANKS_FOR_TWO_LEVEL_CHECK = 8


class Team:
    """`control` carries the check and the headers of messages; the MPI transport's communicator carries data."""

    # For those that cannot import MPI before it has started.
    ERRORS = (MPI.Exception, TransportError)
    ANY_SOURCE, PROC_NULL, BYTE = MPI.ANY_SOURCE, MPI.PROC_NULL, MPI.BYTE

    def __init__(self, control: MPI.Intracomm, data: MPI.Intracomm, one_host: bool) -> None:
        self.control = control
        self.rank, self.size = control.Get_rank(), control.Get_size()
        self.mpi = MpiTransport(data)
        self.one_host = one_host
        self.check: Check = MpiCheck(control)
        # The ranks on this host, if they have shared memory. On one rank, why the system has refused it.
        self.neighbours: Neighbours | None = None
        self.refusal: str | None = None
        self.two_levels: TwoLevels | None = None
        self.max_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.transports: dict[str, Transport] = {"cpu": self.mpi, "cuda": self.mpi}
        # The same UCC team for device pointers, if it takes them on every rank.
        self.ucc_on_gpu: Transport | None = None

    def share(self, document: object) -> Generator[Request, None, list[Any]]:
        """Every rank's JSON document, in rank order."""
        return share(self.control, document)

    def share_memory(self, hosts: Sequence[str], carries_data: bool) -> Steps:
        if self.one_host:
            most = LARGE_SLOTS if carries_data and self.size > 1 else SMALL_SLOTS
            self.neighbours, self.refusal = yield from join(self.control, hosts, SMALL_SLOTS, most)
            self.check = self.neighbours or self.check
        elif carries_data and len(distinct := dict.fromkeys(hosts)) < self.size:
            self.neighbours, self.refusal = yield from join(self.control, hosts, LARGE_SLOTS, LARGE_SLOTS)
            if self.neighbours is not None:
                leads = self.neighbours.rank == 0
                leaders = create_communicator(self.control, [*map(hosts.index, distinct)], 0) if leads else None
                self.two_levels = TwoLevels(self.neighbours, leaders)
                if self.size >= RANKS_FOR_TWO_LEVEL_CHECK * len(distinct):
                    self.check = self.two_levels

    def release_memory(self) -> None:
        """Once no collective is pending. Messages do not need it."""
        neighbours, self.neighbours = self.neighbours, None
        if neighbours is not None:
            neighbours.close()

    def close(self) -> None:
        self.release_memory()
        for part in filter(None, dict.fromkeys([*self.transports.values(), self.mpi, self.two_levels])):
            part.close()
        self.control.Free()


def create_team(
    control: MPI.Intracomm,
    ranks: Sequence[int],
    backends: dict[str, str],
    hosts: Sequence[str],
    settings: Settings,
    ucc: Ucc,
) -> Generator[Request, None, Team]:
    """Build a group's team around a communicator that it takes over. `hosts` are by global rank."""
    data = yield from duplicate(control)
    hosts, looks_at_hosts = [hosts[rank] for rank in ranks], settings.topology == "auto"
    team = Team(control, data, looks_at_hosts and len(set(hosts)) == 1)
    if looks_at_hosts:
        yield from team.share_memory(hosts, settings.shared_memory and settings.check and backends["cpu"] == "mpi")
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
