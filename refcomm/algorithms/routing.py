"""Chooses the transport of a call, and how its GPU arrays reach it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from refcomm.buffers.blocks import Space
from refcomm.buffers.codecs import Codec
from refcomm.buffers.combiners import Combine, combiner
from refcomm.buffers.cuda import Gpu
from refcomm.buffers.dtypes import DType
from refcomm.config import Settings
from refcomm.errors import DistBackendError
from refcomm.ops import ReduceOp, contributors
from refcomm.transports.base import Arguments, Start, Transport
from refcomm.transports.staging import staged

if TYPE_CHECKING:
    from refcomm.transports.team import Team

# Whether a library takes device pointers for a pattern, given whether the call blocks.
TakesPointers = Callable[[str, bool], bool]


class Route:
    """MPI carries what goes piece by piece, whichever `transport` carries the rest."""

    def __init__(
        self, team: Team, settings: Settings, space: Space, pattern: str, codec: Codec | None, on_mpi: bool
    ) -> None:
        """`on_mpi` is for a call whose ranks have turned out to choose differently."""
        self.team, self.space = team, space
        self.contributors = contributors(pattern, team.rank, team.size)
        self.gpu = space if isinstance(space, Gpu) else None
        wire, op = (codec.wire, codec.op) if codec else (None, None)
        self.transport: Transport = team.transports["cuda" if self.gpu else "cpu"]
        is_meant_for_mpi = self.transport is team.mpi and not on_mpi
        if on_mpi or not self.transport.supports(pattern, wire, op):
            self.transport = team.mpi
        self.is_mpi = self.transport is team.mpi
        # Only the check can tell a rank that no other has chosen otherwise, as one with GPU arrays does.
        self.may_share = settings.shared_memory and settings.check and not (on_mpi or self.gpu)
        self.may_share &= team.transports["cpu"] is team.mpi
        # UCC picks its algorithm by the kind of memory, so ranks must agree on it.
        self.by_ucc_pointer = False
        # A binding knows no size, so one serves many plans.
        self._bound: dict[Arguments, Start] = {}
        self._combine: Combine | None = None
        if self.gpu is None:
            return
        how = settings.gpu_transfer
        self._mpi_takes = _mpi_takes("auto" if how == "direct" and not is_meant_for_mpi else how)
        if self.is_mpi:
            return
        if how == "direct" and team.ucc_on_gpu is None:
            raise DistBackendError(
                "REFCOMM_GPU_TRANSFER=direct, but on some rank UCC has no CUDA support, or no GPU was in use when the "
                "group was made. Call refcomm.select_gpu() before init_process_group, or unset the variable"
            )
        # Without the check, a rank cannot know that the others' arrays are on GPUs too.
        if how != "staged" and settings.check and team.ucc_on_gpu and team.ucc_on_gpu.supports(pattern, wire, op):
            self.transport, self.by_ucc_pointer = team.ucc_on_gpu, True

    def bind(self, arguments: Arguments) -> Start:
        if arguments.is_uneven:
            return self._bind(arguments)
        return self._bound.get(arguments) or self._bound.setdefault(arguments, self._bind(arguments))

    def _bind(self, arguments: Arguments) -> Start:
        start = self.transport.bind(arguments)
        if self.gpu is None:
            return start
        takes = partial(self._mpi_takes, arguments.pattern) if self.is_mpi else lambda _: self.by_ucc_pointer
        return staged(start, self.gpu, takes)

    def combiner(self, dtype: DType, op: ReduceOp) -> Combine:
        """A route serves one dtype and one reduction."""
        self._combine = self._combine or combiner(dtype, op, self.contributors)
        return self._combine

    def messages(self, start: Start) -> Start:
        """For what the MPI transport has bound as messages."""
        return start if self.gpu is None else staged(start, self.gpu, partial(self._mpi_takes, "message"))


def _mpi_takes(gpu_transfer: str) -> TakesPointers:
    # It imports mpi4py.MPI, which has been started by now.
    from refcomm.transports import awareness

    aware = awareness.mpi_is_cuda_aware()
    if gpu_transfer == "direct" and aware is False:
        raise DistBackendError(
            "REFCOMM_GPU_TRANSFER=direct, but this MPI says that it is not CUDA-aware, and a device pointer would "
            "crash it. Unset the variable to stage through the host, or use an MPI that was built with CUDA"
        )
    direct = gpu_transfer == "direct" or (gpu_transfer == "auto" and bool(aware))
    return awareness.aware_mpi_takes if direct else lambda pattern, blocking: False
