"""Choosing a rank's GPU."""

from __future__ import annotations

import os
import sys

from refcomm.buffers import cuda
from refcomm.runtime.world import current

# mpirun's children inherit Slurm's variable, so it comes last.
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def select_gpu() -> int:
    """Make this rank's GPU the current one, for CuPy and for PyTorch if that is imported, and return its index.

    A host's ranks take the visible devices in turn, so `CUDA_VISIBLE_DEVICES` is respected. Call this before
    `init_process_group`, so that MPI and UCC find the device when they start.
    """
    told = next((os.environ[name] for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()), None)
    local_rank = int(told) if told else current.runtime.local_rank if current.runtime else 0
    index = local_rank % cuda.device_count()
    cuda.make_current(index)
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        torch.cuda.set_device(index)
    return index
