"""What ranks tell each other as a run begins, and what each makes of it. MPI or PyTorch's store carries it."""

from __future__ import annotations

import os
import socket
import time
from collections import defaultdict

from refcomm._version import __version__
from refcomm.config import Settings, must_agree
from refcomm.errors import DistBackendError
from refcomm.ranks import fold, name_ranks
from refcomm.records import processes
from refcomm.records.control_folder import ControlFolder
from refcomm.records.folder import new_run_id
from refcomm.records.model import Json
from refcomm.tracker.log import say
from refcomm.watchdog.link import link


def introduce(rank: int, settings: Settings) -> Json:
    agreed = {"the version of refcomm": __version__, **must_agree(settings)}
    own = {"host": socket.gethostname(), "monitor": link.name, "agreed": agreed}
    if rank == 0:
        own["run_id"] = new_run_id(tag=ControlFolder(settings.control).tag if settings.control else "")
    return own


def read_clocks() -> list[int]:
    """All ranks leave an exchange at about the same moment, so clocks that are read then are tied together."""
    return [time.monotonic_ns(), time.time_ns()]


def identify(rank: int, everyone: list[Json], clocks: list[list[int]], settings: Settings) -> tuple[Json, list[str]]:
    """The head of this rank's record, and the ranks of each host monitor, folded."""
    _require_agreement([peer["agreed"] for peer in everyone])
    host = everyone[rank]["host"]
    # One host has one clock, so its ranks share an epoch. Containers may share a name and not the clock.
    epoch, start_time = min(
        clock
        for clock, peer in zip(clocks, everyone, strict=True)
        if peer["host"] == host and abs(clock[0] - clocks[rank][0]) < 5e9
    )
    monitors = defaultdict(list)
    for peer, about in enumerate(everyone):
        monitors[about["monitor"]].append(peer)
    identity = {
        "rank": rank,
        "world_size": len(everyone),
        "run_id": everyone[0]["run_id"],
        "host": host[:200],
        **processes.identity_of(os.getpid()),
        "monitor": monitors[link.name][0],
        "epoch": epoch,
        "start_time": start_time,
        "backend": settings.backend,
        "check": settings.check,
        "suspects": settings.suspects,
        "refcomm": __version__,
    }
    return identity, list(map(fold, monitors.values()))


def warn_of_unrecorded(rank: int, problems: list[str | None]) -> None:
    """The first of the ranks that cannot write records speaks for them all."""
    unrecorded = [peer for peer, problem in enumerate(problems) if problem]
    if unrecorded[:1] == [rank]:
        say(
            f"warning: {name_ranks(unrecorded)} {problems[rank]}. The job goes on, but "
            "`refcomm analyze` will have nothing to read. Set REFCOMM_DIR to a folder with room."
        )


def _require_agreement(views: list[Json]) -> None:
    for name in views[0]:
        camps = defaultdict(list)
        for rank, view in enumerate(views):
            camps[view.get(name)].append(rank)
        if len(camps) > 1:
            sizes = sorted(map(len, camps.values()))
            minority = [rank for ranks in camps.values() if len(ranks) < sizes[-1] for rank in ranks]
            sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in camps.items())
            raise DistBackendError(
                f"{name} must be the same on all ranks, but is {sides}", minority if sizes[-1] > sizes[-2] else ()
            )
