"""Chooses the backend of a call, and how its GPU arrays reach it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from refcomm.buffers.codecs import Codec
from refcomm.buffers.cuda import Gpu
from refcomm.errors import DistBackendError
from refcomm.transports.base import Backend, Courier
from refcomm.transports.staging import DeviceBackend

if TYPE_CHECKING:
    from refcomm.transports.team import Team


@dataclass(frozen=True)
class Route:
    """`mpi` carries what goes piece by piece, and the whole call if ranks turn out to have chosen differently."""

    backend: Backend
    mpi: Courier
    # UCC picks its algorithm by the kind of memory, so ranks must agree on it.
    by_ucc_pointer: bool = False


def route(team: Team, gpu: Gpu | None, pattern: str, codec: Codec | None, gpu_transfer: str, checked: bool) -> Route:
    wire, op = (codec.wire, codec.op) if codec else (None, None)
    backend = team.backends["cuda" if gpu else "cpu"]
    if not backend.supports(pattern, wire, op):
        backend = team.mpi
    if gpu is None:
        return Route(backend, team.mpi)
    if backend is team.mpi:
        mpi = mpi_for(team, gpu, gpu_transfer)
        return Route(mpi, mpi)
    if gpu_transfer == "direct" and team.ucc_on_gpu is None:
        raise DistBackendError(
            "REFCOMM_GPU_TRANSFER=direct, but on some rank UCC has no CUDA support, or no GPU was in use when the "
            "group was made. Call refcomm.select_gpu() before init_process_group, or unset the variable"
        )
    # Without the check, a rank cannot know that the others' arrays are on GPUs too.
    aware = team.ucc_on_gpu if gpu_transfer != "staged" and checked else None
    direct = aware is not None and aware.supports(pattern, wire, op)
    on_gpu = cast(Backend, DeviceBackend(aware if direct else backend, gpu, lambda *_: direct))
    return Route(on_gpu, mpi_for(team, gpu, "staged" if gpu_transfer == "staged" else "auto"), direct)


def mpi_for(team: Team, gpu: Gpu | None, gpu_transfer: str) -> Courier:
    if gpu is None:
        return team.mpi
    # It imports mpi4py.MPI, which has been started by now.
    from refcomm.transports import awareness

    aware = awareness.mpi_is_cuda_aware()
    if gpu_transfer == "direct" and aware is False:
        raise DistBackendError(
            "REFCOMM_GPU_TRANSFER=direct, but this MPI says that it is not CUDA-aware, and a device pointer would "
            "crash it. Unset the variable to stage through the host, or use an MPI that was built with CUDA"
        )
    direct = gpu_transfer == "direct" or (gpu_transfer == "auto" and bool(aware))
    return cast(Courier, DeviceBackend(team.mpi, gpu, awareness.aware_mpi_takes if direct else lambda *_: False))
