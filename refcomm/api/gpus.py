"""Choosing a rank's GPU."""

from __future__ import annotations

import os
import sys

from refcomm.buffers import cuda
from refcomm.monitor.placement import find_placement
from refcomm.runtime import launchers
from refcomm.runtime.world import current
from refcomm.tracker.log import say

_has_guessed = False


def select_gpu() -> int:
    """Make this rank's GPU the current one, for CuPy and also for PyTorch if that is imported.

    A host's ranks take the visible devices in turn, so `CUDA_VISIBLE_DEVICES` is respected. Call this before
    `init_process_group`, so that MPI and UCC find the device when they start. If the launcher does not say which of
    its host's ranks this is, it takes device 0, with a warning if there are other ranks and other devices.

    Returns:
        The device's index.

    Raises:
        DistBackendError: CuPy cannot be imported, or finds no device.

    Examples:
        With two GPUs:

        >>> dist.select_gpu()
        0  # rank 0
        1  # rank 1
    """
    global _has_guessed
    count, local_rank = cuda.device_count(), launchers.local_rank(os.environ)
    if local_rank is None and current.runtime:
        local_rank = current.runtime.local_rank
    _has_guessed = local_rank is None and count > 1
    warn_if_gpu_was_guessed()
    index = (local_rank or 0) % count
    cuda.make_current(index)
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        torch.cuda.set_device(index)
    return index


def warn_if_gpu_was_guessed() -> None:
    """Once it shows that the process is not alone, which may be only when MPI has started."""
    global _has_guessed
    if _has_guessed and (current.runtime.local_rank if current.runtime else _has_peers()):
        _has_guessed = False
        say(
            f"warning: select_gpu() has taken GPU 0 of {cuda.device_count()}, as other ranks of this host may have, "
            "because the launcher does not say which of them this is. Set LOCAL_RANK for each rank, or call "
            "select_gpu() after init_process_group()."
        )


def _has_peers() -> bool:
    mpi, placement = sys.modules.get("mpi4py.MPI"), find_placement()
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        return bool(mpi.COMM_WORLD.Get_size() > 1)
    return placement.size > 1 or placement.rank > 0
