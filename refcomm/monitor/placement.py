"""What a launcher says of a rank before MPI has started, and which other ranks it has started on this host."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from zlib import crc32

from refcomm.records import processes


class Launcher(NamedTuple):
    """The variables in which a launcher gives the rank, the world's size and the host's share, if it does."""

    name: str
    rank: str
    size: str = ""
    local_size: str = ""


_TORCHRUN = Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_PMI = Launcher("a PMI launcher (MPICH's mpiexec, or srun --mpi=pmi2)", "PMI_RANK", "PMI_SIZE")
# The first whose variables are set is the innermost. SLURM_NTASKS is not among them: a batch script sees it too.
_MPI_LAUNCHERS = (
    Launcher("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _PMI._replace(local_size="MPI_LOCALNRANKS"),
    Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_GTIDS"),
)
_LAUNCHERS = (_TORCHRUN, *_MPI_LAUNCHERS, _PMI, Launcher("a PMIx launcher", "PMIX_RANK"))


def mpi_launcher(environ: Mapping[str, str]) -> Launcher | None:
    """The innermost of MPI's launchers that says how many tasks it has started."""
    return next((launcher for launcher in _MPI_LAUNCHERS if environ.get(launcher.size, "").isdecimal()), None)


@dataclass
class Placement:
    """A size is 0 if it is not known. `launcher` is the process that started this host's ranks."""

    rank: int = 0
    size: int = 0
    local_size: int = 0
    variable: str = ""
    launcher: dict[str, Any] | None = None
    # Whether a script or another program lies between the two.
    is_wrapped: bool = True
    # Where no launcher has numbered the ranks: a digest of the address at which they meet.
    meeting: str = ""

    @property
    def job(self) -> str:
        """The same for all ranks of one launch on one host."""
        starter = self.launcher or processes.identity_of(os.getpid())
        # One daemon of Open MPI's can serve several jobs, and torchrun can start one several times.
        launch = os.environ.get("TORCHELASTIC_RESTART_COUNT" if self.is_torchrun else "PMIX_NAMESPACE", "")
        return self.meeting or f"{starter['pid']}-{starter['pid_start']}-{launch[-32:]}"

    @property
    def is_torchrun(self) -> bool:
        return self.variable == _TORCHRUN.rank

    @property
    def is_one_host(self) -> bool:
        return 0 < self.size == self.local_size


def find_placement(environ: Mapping[str, str] = os.environ) -> Placement:
    # Scripts and refcomm's own backend set torchrun's variables too.
    for _, *names in _LAUNCHERS["TORCHELASTIC_RUN_ID" not in environ :]:
        rank, size, local = (environ.get(name, "") if name else "0" for name in names)
        local = str(len(local.split(","))) if local and names[2] == "SLURM_GTIDS" else local
        if rank.isdecimal() and size.isdecimal() and local.isdecimal():
            # Wrappers between the launcher and this process have the variables too.
            pid, own = os.getppid(), {name: environ[name] for name in names if name}
            while pid and all(_variable(pid, name) == own[name] for name in own) and (found := processes.stat(pid)):
                pid = found.parent
            return Placement(int(rank), int(size), int(local), names[0], _launcher(pid), pid != os.getppid())
    return Placement()


def place_by_meeting(rank: int, size: int, address: str, parent: int) -> Placement:
    """For ranks that the program has started itself. `parent` is the process that has, or 0."""
    return Placement(rank, size, launcher=_launcher(parent), is_wrapped=False, meeting=f"{crc32(address.encode()):08x}")


def _launcher(pid: int) -> dict[str, Any] | None:
    found = processes.stat(pid) if pid else None
    return found and {"pid": pid, "pid_start": found.start, "parent": found.parent}


def launched(placement: Placement) -> tuple[dict[int, int], bool]:
    """The live ranks of this host with their process ids, and whether those are certain to be all."""
    if placement.launcher is None or not placement.variable:
        return {}, False
    launcher = placement.launcher["pid"]
    # What cannot be read may be a rank's own container, whose children are not the host's ranks.
    ranks, is_certain = {}, launcher != 1 and bool(processes.read(launcher, "environ"))
    for child in processes.children(launcher):
        if (rank := _variable(child, placement.variable)).isdecimal():
            ranks[int(rank)] = next(filter(is_python, [child, *processes.descendants(child)]), child)
        elif (found := processes.stat(child)) and found.letter != "Z":
            is_certain = False
    return ranks, is_certain and bool(ranks)


def is_python(pid: int) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/exe", "/proc/self/exe")
    except OSError:
        return False


def _variable(pid: int, name: str) -> str:
    return f"\0{processes.read(pid, 'environ')}".partition(f"\0{name}=")[2].partition("\0")[0]
