"""Chooses the backend of a call, and how its GPU arrays reach it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from refcomm.backends.base import Backend, Courier
from refcomm.backends.staging import DeviceBackend
from refcomm.buffers.codecs import Codec
from refcomm.buffers.cuda import Gpu
from refcomm.errors import DistBackendError

if TYPE_CHECKING:
    from refcomm.backends.fabric import Fabric


@dataclass(frozen=True)
class Route:
    """`mpi` carries what goes piece by piece, and the whole call if ranks turn out to have chosen differently."""

    backend: Backend
    mpi: Courier
    # UCC picks its algorithm by the kind of memory, so ranks must agree on it.
    by_ucc_pointer: bool = False


def route(
    fabric: Fabric, gpu: Gpu | None, pattern: str, codec: Codec | None, gpu_transfer: str, checked: bool
) -> Route:
    wire, op = (codec.wire, codec.op) if codec else (None, None)
    backend = fabric.backends["cuda" if gpu else "cpu"]
    if not backend.supports(pattern, wire, op):
        backend = fabric.mpi
    if gpu is None:
        return Route(backend, fabric.mpi)
    if backend is fabric.mpi:
        mpi = mpi_for(fabric, gpu, gpu_transfer)
        return Route(mpi, mpi)
    if gpu_transfer == "direct" and fabric.ucc_on_gpu is None:
        raise DistBackendError(
            "REFCOMM_GPU_TRANSFER=direct, but on some rank UCC has no CUDA support, or no GPU was in use when the "
            "group was made. Call refcomm.select_gpu() before init_process_group, or unset the variable"
        )
    # Without the check, a rank cannot know that the others' arrays are on GPUs too.
    aware = fabric.ucc_on_gpu if gpu_transfer != "staged" and checked else None
    direct = aware is not None and aware.supports(pattern, wire, op)
    on_gpu = cast(Backend, DeviceBackend(aware if direct else backend, gpu, lambda *_: direct))
    return Route(on_gpu, mpi_for(fabric, gpu, "staged" if gpu_transfer == "staged" else "auto"), direct)


def mpi_for(fabric: Fabric, gpu: Gpu | None, gpu_transfer: str) -> Courier:
    if gpu is None:
        return fabric.mpi
    # It imports mpi4py.MPI, which has been started by now.
    from refcomm.backends import awareness

    aware = awareness.mpi_is_cuda_aware()
    if gpu_transfer == "direct" and aware is False:
        raise DistBackendError(
            "REFCOMM_GPU_TRANSFER=direct, but this MPI says that it is not CUDA-aware, and a device pointer would "
            "crash it. Unset the variable to stage through the host, or use an MPI that was built with CUDA"
        )
    direct = gpu_transfer == "direct" or (gpu_transfer == "auto" and bool(aware))
    return cast(Courier, DeviceBackend(fabric.mpi, gpu, awareness.aware_mpi_takes if direct else lambda *_: False))
