"""A torch.distributed ProcessGroup whose every method is a call on a refcomm group."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import refcomm
from refcomm import ops
from refcomm.api.dispatch import collective
from refcomm.api.movements import joined_rows
from refcomm.api.point_to_point import message
from refcomm.config import seconds
from refcomm.core.group import Group
from refcomm.core.shapes import parse_splits
from refcomm.core.work import Work
from refcomm.integrations.torch.arguments import is_async, limit_of, one, plain, reduction_of, root_of, several
from refcomm.integrations.torch.sparse import all_reduce_sparse
from refcomm.integrations.torch.work import TorchWork
from refcomm.ops import Op, ReduceOp
from refcomm.runtime.world import current

NAME = "refcomm"

Tensors = Sequence[Tensor]


class TorchGroup(dist.ProcessGroup):  # type: ignore[misc]
    """Roots and peers are ranks in the group.

    `bound_device_id` stays unset under `device_id=`: a mesh would take it to mean that the group can be split.
    """

    # The group is its own backend, and PyTorch asks a backend for these.
    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, group: Group, store: dist.Store) -> None:
        super().__init__(group.rank, group.size)
        self._group = group
        # refcomm's own functions accept whatever has this.
        self._refcomm_group = self._on = refcomm.ProcessGroup(group)
        self._store = store
        self._name = self._desc = ""
        self._batch: list[TorchWork] | None = None

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> TorchWork:
        tensor, (how, factor) = one(tensors), reduction_of(opts, op)
        if tensor.is_sparse:
            if factor is not None:
                raise ValueError("op: expected ReduceOp.SUM for a sparse tensor, got PREMUL_SUM")
            all_reduce_sparse(tensor, how, self._on)
        elif factor is not None:
            self._call(ops.ALL_REDUCE, scaled := _scaled(tensor, factor), scaled, False, how)
            tensor.detach().copy_(scaled)
        else:
            return self._work([self._call(ops.ALL_REDUCE, tensor, tensor, is_async(opts), how)], [tensor])
        return self._work([], [tensor])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensors, (how, factor) = several(tensors), reduction_of(opts, None)
        if factor is not None:
            return self._work([call for tensor in tensors for call in self.allreduce(tensor, opts).calls], tensors)
        alike: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            alike.setdefault(tensor.dtype, []).append(tensor)
        calls = [self._call(ops.ALL_REDUCE_COALESCED, part, part, is_async(opts), how) for part in alike.values()]
        return self._work(calls, tensors)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, *, root: int | None = None) -> TorchWork:
        tensor, root, (how, factor) = one(tensors), root_of(opts, root), reduction_of(opts, op)
        if factor is None:
            return self._work([self._call(ops.REDUCE, tensor, tensor, is_async(opts), how, root)], [tensor])
        self._call(ops.REDUCE, scaled := _scaled(tensor, factor), scaled, False, how, root)
        if root == self._group.rank:
            tensor.detach().copy_(scaled)
        return self._work([], [tensor])

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int | None = None) -> TorchWork:
        tensor = one(tensors)
        return self._work(
            [self._call(ops.BROADCAST, tensor, tensor, is_async(opts), None, root_of(opts, root))], [tensor]
        )

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> TorchWork:
        outputs = several(output_tensors)
        return self._work([self._call(ops.ALL_GATHER, one(input_tensors), outputs, is_async(opts))], outputs)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> TorchWork:
        inputs = several(input_list)
        outputs = joined_rows([several(row) for row in output_lists], inputs, self._on)
        return self._work([self._call(ops.ALL_GATHER_COALESCED, inputs, outputs, is_async(opts))], outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        pairs = list(zip(several(inputs), several(outputs), strict=True))
        return self._work([self._call(ops.ALL_GATHER_SINGLE, *pair, is_async(opts)) for pair in pairs], outputs)

    def gather(
        self, output_tensors: Any, input_tensors: Any, opts: Any = None, *, root: int | None = None
    ) -> TorchWork:
        outputs = several(output_tensors)
        call = self._call(ops.GATHER, one(input_tensors), outputs, is_async(opts), None, root_of(opts, root))
        return self._work([call], outputs)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        output, input, root = plain(output), plain(input), root_of(opts, None)
        rows = _rows(output, self._group.size, input.numel()) if root == self._group.rank else []
        return self._work([self._call(ops.GATHER, input, rows, is_async(opts), None, root)], [output])

    def scatter(
        self, output_tensors: Any, input_tensors: Any, opts: Any = None, *, root: int | None = None
    ) -> TorchWork:
        output, inputs = one(output_tensors), several(input_tensors)
        call = self._call(ops.SCATTER, inputs, output, is_async(opts), None, root_of(opts, root))
        return self._work([call], [output])

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None, *, op: Any = None) -> TorchWork:
        output, (how, factor) = one(output_tensors), reduction_of(opts, op)
        inputs = [_scaled(tensor, factor) for tensor in several(input_tensors)]
        return self._work([self._call(ops.REDUCE_SCATTER, inputs, output, is_async(opts), how)], [output])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        how, factor = reduction_of(opts, None)
        pairs = list(zip((_scaled(tensor, factor) for tensor in several(inputs)), several(outputs), strict=True))
        calls = [self._call(ops.REDUCE_SCATTER_SINGLE, *pair, is_async(opts), how) for pair in pairs]
        return self._work(calls, outputs)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> TorchWork:
        outputs = several(output_tensors)
        return self._work([self._call(ops.ALL_TO_ALL, several(input_tensors), outputs, is_async(opts))], outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, opts: Any = None
    ) -> TorchWork:
        splits = (
            parse_splits(input_split_sizes, "input_split_sizes"),
            parse_splits(output_split_sizes, "output_split_sizes"),
        )
        call = self._call(ops.ALL_TO_ALL_SINGLE, plain(input), plain(output), is_async(opts), None, None, splits)
        return self._work([call], [output])

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None, *, timeout: timedelta | None = None) -> TorchWork:
        limit = limit_of(getattr(opts, "timeout", opts) if timeout is None else timeout)
        return self._work([refcomm.barrier(self._on, is_async(opts), None, limit)], [])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        refcomm.monitored_barrier(self._on, timeout, wait_all_ranks)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> TorchWork:
        tensor = one(tensors)
        return self._work([self._message(ops.SEND, tensor, dstRank, tag)], [tensor])

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> TorchWork:
        tensor = one(tensors)
        return self._work([self._message(ops.RECV, tensor, srcRank, tag)], [tensor])

    def recv_anysource(self, tensors: Tensors, tag: int) -> TorchWork:
        return self.recv(tensors, None, tag)

    def _call(
        self, op: Op, send: Any, recv: Any, async_op: bool, how: ReduceOp | None = None, root: int | None = None,
        splits: Any = None,
    ) -> Work | None:  # fmt: skip
        return collective(_by_count(op), self._on, send, recv, async_op, None, how, None, root, splits)

    def _message(self, op: Op, tensor: Tensor, peer: int | None, tag: int) -> Any:
        # PyTorch hands over a batch one member at a time, and a batch may hold a message to this rank itself.
        return message(op, self._on, tensor, None, peer, tag, True, to_self=peer == self._group.rank)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> TorchWork:
        batch, self._batch = self._batch or [], None
        return TorchWork([call for work in batch for call in work.calls], [t for work in batch for t in work.outputs])

    def _work(self, calls: Sequence[Work | None], outputs: Tensors) -> TorchWork:
        work = TorchWork([call for call in calls if call is not None], outputs)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def shutdown(self) -> None:
        # Leaving a subgroup waits for its calls, which a rank on its way out with an exception must not.
        if self._is_live() and (self._group is current.require().world or sys.exc_info()[1] is None):
            refcomm.destroy_process_group(self._on)

    def abort(self) -> None:
        if self._is_live():
            runtime = current.require()
            for group in runtime.groups.copy() if self._group is runtime.world else [self._group]:
                runtime.abort_group(group)
            refcomm.destroy_process_group(self._on)

    def _is_live(self) -> bool:
        return self._group.context is current.runtime and not self._group.counters.closed

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.context.tracker.set_timeout(self._group.counters, seconds(timeout))

    @property
    def _device_types(self) -> list[torch.device]:
        """Checkpoints ask for this. With CUDA in it, PyTorch would look for NCCL's methods on the backend."""
        return [torch.device("cpu")]

    def get_backend(self, device: torch.device) -> TorchGroup:
        return self

    _get_backend = get_backend

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._desc

    def setGroupDesc(self, desc: str) -> None:
        self._desc = desc


@cache
def _by_count(op: Op) -> Op:
    """PyTorch's callers pass any shapes with the right number of elements. refcomm's own calls stay strict."""
    return replace(op, by_count=True)


def _rows(whole: Tensor, size: int, count: int) -> list[Tensor]:
    """A view for each rank's share."""
    if whole.numel() != size * count:
        raise ValueError(
            f"gather_tensor: expected {size * count} elements ({size} ranks x {count} in tensor), "
            f"got {whole.numel()} in shape {list(whole.shape)}"
        )
    if not whole.is_contiguous():
        raise ValueError(f"gather_tensor: expected a contiguous tensor, got one with strides {list(whole.stride())}")
    return list(whole.detach().view(size, count))


def _scaled(tensor: Tensor, factor: float | Tensor | None) -> Tensor:
    if factor is None:
        return tensor
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(f"op: expected a floating-point tensor for PREMUL_SUM, got {tensor.dtype}")
    # A factor with an axis would change the product's dtype or shape.
    scalar = factor.detach().reshape(()) if isinstance(factor, Tensor) else factor
    return (tensor.detach() * scalar).to(tensor.dtype)
