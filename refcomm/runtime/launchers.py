"""Reads and clears what launchers put in a process's environment.

It also finds a split world: several processes were started as ranks, and MPI sees each of them alone.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refcomm.errors import DistBackendError
from refcomm.monitor.placement import mpi_launcher
from refcomm.records.processes import children

_SIBLINGS_PATIENCE = 10
# A launcher's children inherit the variables of the scheduler that it runs under, so schedulers come last.
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",  # MPICH, Intel MPI
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MVP_COMM_WORLD_LOCAL_RANK",  # MVAPICH 3
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",  # Cray
    "JSM_NAMESPACE_LOCAL_RANK",  # jsrun
    "FLUX_TASK_LOCAL_ID",
    "LOCAL_RANK",
    "SLURM_LOCALID",
)
# What makes a process a rank of a job, and what tells a launcher of a scheduler's hosts. A user's tuning is neither.
_OF_A_LAUNCH = re.compile(
    "(PMIX?|PRTE|OMPI)_(?!MCA_|ALLOW_)|OMPI_MCA_(ess|orte_|pmix)|HYDI_|MPI_LOCAL|MPIR_CVAR_CH3_INTERFACE"
    "|PALS_|ALPS_APP_|JSM_|SLURM_(STEP|PROCID|LOCALID|GTIDS|CPU_BIND)"
)
_OF_AN_ALLOCATION = re.compile(
    "(SLURM|PBS|LSB)_|FLUX_(URI|JOB_|TASK_|KVS_|PMI_)|PE_HOSTFILE|HYDRA_(HOST_FILE|BOOTSTRAP|LAUNCHER)|I_MPI_HYDRA_"
)


def without_launch(environ: Mapping[str, str], keeps_allocation: bool = False) -> dict[str, str]:
    """For a process that is to start MPI by itself, or a job of its own."""
    kept = {name: value for name, value in environ.items() if not _OF_A_LAUNCH.match(name)}
    return {name: value for name, value in kept.items() if keeps_allocation or not _OF_AN_ALLOCATION.match(name)}


def leave_launch(keeps_allocation: bool = False) -> None:
    for name in os.environ.keys() - without_launch(os.environ, keeps_allocation).keys():
        del os.environ[name]


def local_rank(environ: Mapping[str, str]) -> int | None:
    """This process's number among the ranks of its host, if its launcher has said."""
    # torchrun is the innermost launcher wherever it is used. Without it, a script may have set its variable for all.
    for name in ("LOCAL_RANK",) if "TORCHELASTIC_RUN_ID" in environ else _LOCAL_RANKS:
        if environ.get(name, "").isdecimal():
            # A batch script has SLURM_LOCALID=0 too, and passes it on to whatever it starts.
            is_inherited = (name, environ[name]) == ("SLURM_LOCALID", "0") and "SLURM_STEP_NUM_TASKS" not in environ
            return None if is_inherited else int(environ[name])
    return None


def refuse_split_world(comm: Any = None, rank: Any = -1, world_size: Any = -1) -> None:
    """For a process that has started MPI. One that asks for COMM_SELF or a world of one is alone on purpose."""
    mpi = sys.modules["mpi4py.MPI"]
    if mpi.COMM_WORLD.Get_size() > 1 or world_size == 1 or (isinstance(comm, mpi.Comm) and comm == mpi.COMM_SELF):
        return
    vendor = mpi.get_vendor()[0]
    problem = split_world_problem(vendor, os.environ)
    if problem is None and any(
        isinstance(given, int) and given > least for given, least in ((world_size, 1), (rank, 0))
    ):
        spawner = "torch.multiprocessing.spawn" if _spawned_as() is not None else "its parent or its launcher"
        asked = f"world_size={world_size}" if world_size > 1 else f"rank={rank}"
        problem = _advice(f"the program asks for {asked}, and {spawner} started it without MPI", vendor, world_size)
    elif problem is None and (index := _spawned_as()) is not None:
        if index:
            problem = _advice("torch.multiprocessing.spawn started several workers", vendor)
        elif _has_siblings():
            # The first worker is not told how many there are. If they are several, the others' error ends it.
            time.sleep(_SIBLINGS_PATIENCE)
    if problem:
        raise DistBackendError(problem)


def split_world_problem(vendor: str, environ: Mapping[str, str]) -> str | None:
    """For a process that MPI says is alone: what went wrong, if its launcher started several."""
    # PyTorch's launchers come first, since one of MPI's may have started a single one of them.
    if (size := environ.get("WORLD_SIZE", "")).isdecimal() and int(size) > 1 and "RANK" in environ:
        starter = "torchrun" if "TORCHELASTIC_RUN_ID" in environ else "a launcher such as torchrun or accelerate"
        return _advice(f"{starter} started {size} processes (WORLD_SIZE={size})", vendor, int(size))
    if (launcher := mpi_launcher(environ)) is None or int(tasks := environ[launcher.size]) < 2:
        return None
    if "SLURM_STEP_NUM_TASKS" in environ and launcher.size != "OMPI_COMM_WORLD_SIZE":
        option = "pmix" if vendor == "Open MPI" else "pmi2"
        fix = f"srun's --mpi does not suit this MPI; try `srun --mpi={option}`"
    else:
        fix = "the launcher is not from the MPI that mpi4py loaded; use the mpirun that came with that one"
    return (
        f"{launcher.name} started {tasks} tasks ({launcher.size}={tasks}), but {vendor} sees a world of one, "
        f"so each task would run alone.\n  Likely cause: {fix}."
    )


def _advice(what: str, vendor: str, size: int = -1) -> str:
    return (
        f"{what}, but {vendor} sees a world of one, so each process would run alone.\n"
        f"  Start the ranks with MPI's launcher instead: `mpiexec -n {size if size > 1 else 'N'} python PROGRAM`, or "
        "srun. A process that is meant to be alone can pass world_size=1."
    )


def _spawned_as() -> int | None:
    """This worker's number, if torch.multiprocessing.spawn has started it."""
    spawn = sys.modules.get("torch.multiprocessing.spawn")
    process = spawn and sys.modules["multiprocessing"].current_process()
    return process._args[1] if spawn and getattr(process, "_target", None) is spawn._wrap else None  # type: ignore[union-attr]


def _has_siblings() -> bool:
    """Whether the parent has other children that were started in the same way."""
    endings = []
    for pid in {os.getpid(), *children(os.getppid())}:
        with contextlib.suppress(OSError):
            endings.append((pid == os.getpid(), Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[-2:]))
    return any((True, ending) in endings for is_own, ending in endings if not is_own)
