"""Start-up: the ranks find each other, compare their settings, and agree on a run and a clock."""

from __future__ import annotations

import os
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from mpi4py import MPI

from refcomm.clock import Clock
from refcomm.config import Settings, backends_by_device
from refcomm.core.progress import keep_for_ever
from refcomm.errors import DistBackendError, DistTimeoutError
from refcomm.records.model import Json
from refcomm.runtime.identity import identify, introduce, read_clocks, warn_of_unrecorded
from refcomm.transports.base import Request
from refcomm.transports.communicators import duplicate, share
from refcomm.transports.team import Team, create_team
from refcomm.transports.ucc.binding import UccError
from refcomm.transports.ucc.context import Ucc
from refcomm.watchdog.link import link

T = TypeVar("T")
_LONGEST_STEP, _MONITORS_LEAD = 0.3, 1.5


@dataclass
class Launch:
    identity: Json
    hosts: list[str]
    # The ranks of each host monitor, folded.
    monitors: list[str]
    team: Team
    ucc: Ucc
    # One communicator for the watchdogs, and one from which groups are made.
    watchdogs: MPI.Intracomm
    parent: MPI.Intracomm
    threaded: bool
    # More ranks on this host than processors for them.
    oversubscribed: bool
    settings: Settings

    def gather_losses(self, problem: str | None) -> list[int]:
        """Warn once of ranks that cannot write records, and return those that lack THREAD_MULTIPLE."""
        losses = _drive(share(self.watchdogs, [problem, self.threaded]), self.settings, self.identity["rank"])
        warn_of_unrecorded(self.identity["rank"], [lack for lack, _ in losses])
        return [rank for rank, (_, threaded) in enumerate(losses) if not threaded]


def launch(comm: Any, settings: Settings, rank: int, world_size: int) -> Launch:
    """`rank` and `world_size` are what the caller believes, or -1."""
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm: expected an mpi4py intracommunicator, got {type(comm).__name__}")
    if comm == MPI.COMM_NULL:
        raise ValueError("comm: expected a communicator that this rank is a member of, got COMM_NULL")
    for name, given, actual in (("rank", rank, comm.Get_rank()), ("world_size", world_size, comm.Get_size())):
        if given not in (-1, None, actual):
            raise ValueError(
                f"{name}: expected {actual}, which is what MPI says, got {given!r}; "
                "launch as many ranks as the program expects, and take the rank from MPI"
            )
    try:
        return _drive(_meet(comm, settings), settings, comm.Get_rank())
    except (MPI.Exception, UccError) as error:
        raise DistBackendError(f"init_process_group failed: {error}") from error


def _drive(steps: Generator[Request, None, T], settings: Settings, rank: int) -> T:
    """The host monitor says who is late, so it is given a moment to speak first."""
    clock = Clock(_LONGEST_STEP)
    try:
        while True:
            request, since = next(steps), clock.now()
            while not request.Test():
                if (now := clock.now()) > settings.timeout + _MONITORS_LEAD:
                    keep_for_ever(steps)
                    raise DistTimeoutError(
                        f"init_process_group on rank {rank} has waited {now:.0f} s for other ranks to call it"
                    )
                if now - since < 0.02:
                    os.sched_yield()
                else:
                    time.sleep(0.001)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


def _meet(parent: MPI.Intracomm, settings: Settings) -> Generator[Request, None, Launch]:
    watchdogs = yield from duplicate(parent)
    rank, backends = watchdogs.Get_rank(), backends_by_device(settings.backend)
    processors = f"{sum(1 << cpu for cpu in os.sched_getaffinity(0)):x}"
    everyone = yield from share(watchdogs, introduce(rank, settings) | {"cpus": processors})
    clocks = yield from share(watchdogs, read_clocks())
    identity, monitors = identify(rank, everyone, clocks, settings)

    hosts = [peer["host"] for peer in everyone]
    neighbours = [peer for peer, name in enumerate(hosts) if name == hosts[rank]]
    usable = 0
    for peer in neighbours:
        usable |= int(everyone[peer]["cpus"], 16)
    parent = yield from duplicate(watchdogs)
    control = yield from duplicate(watchdogs)
    ucc = Ucc(settings.ucc_library)
    team = yield from create_team(control, range(len(hosts)), backends, hosts, settings, ucc)
    threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
    oversubscribed = len(neighbours) > usable.bit_count()
    link.set_status(has_met=True, was_in_the_world=len(hosts) == MPI.COMM_WORLD.Get_size())
    return Launch(identity, hosts, monitors, team, ucc, watchdogs, parent, threaded, oversubscribed, settings)
