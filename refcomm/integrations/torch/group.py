"""A torch.distributed ProcessGroup whose every method is a call on a refcomm group."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

import refcomm
from refcomm import ops
from refcomm.buffers.adopt import adopt
from refcomm.config import seconds
from refcomm.core.group import Group
from refcomm.core.work import Work
from refcomm.integrations.torch.arguments import is_async, limit_of, one, plain, reduction_of, root_of, several
from refcomm.integrations.torch.inner_loop import repeat_all_reduce
from refcomm.integrations.torch.sparse import all_reduce_sparse
from refcomm.integrations.torch.work import TorchWork
from refcomm.runtime.world import current

NAME = "refcomm"

Tensors = Sequence[Tensor]


class TorchGroup(dist.ProcessGroup):  # type: ignore[misc]
    """Roots and peers are ranks in the group."""

    def __init__(self, group: Group, store: dist.Store) -> None:
        super().__init__(group.rank, group.size)
        group.setting = replace(group.setting, by_count=True)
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
            refcomm.all_reduce(scaled := _scaled(tensor, factor), how, self._on)
            tensor.detach().copy_(scaled)
        elif is_async(opts) or not repeat_all_reduce(self._group, tensor, how):
            return self._work([refcomm.all_reduce(tensor, how, self._on, is_async(opts))], [tensor])
        return self._work([], [tensor])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        tensors, (how, factor) = several(tensors), reduction_of(opts, None)
        if factor is not None:
            return self._work([call for tensor in tensors for call in self.allreduce(tensor, opts).calls], tensors)
        alike: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            alike.setdefault(tensor.dtype, []).append(tensor)
        calls = [refcomm.all_reduce_coalesced(part, how, self._on, is_async(opts)) for part in alike.values()]
        return self._work(calls, tensors)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, *, root: int | None = None) -> TorchWork:
        tensor, root, (how, factor) = one(tensors), root_of(opts, root), reduction_of(opts, op)
        if factor is None:
            return self._work([refcomm.reduce(tensor, None, how, self._on, is_async(opts), root)], [tensor])
        refcomm.reduce(scaled := _scaled(tensor, factor), None, how, self._on, False, root)
        if root == self._group.rank:
            tensor.detach().copy_(scaled)
        return self._work([], [tensor])

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int | None = None) -> TorchWork:
        tensor = one(tensors)
        return self._work([refcomm.broadcast(tensor, None, self._on, is_async(opts), root_of(opts, root))], [tensor])

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> TorchWork:
        outputs = several(output_tensors)
        return self._work([refcomm.all_gather(outputs, one(input_tensors), self._on, is_async(opts))], outputs)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> TorchWork:
        rows = [several(row) for row in output_lists]
        call = refcomm.all_gather_coalesced(rows, several(input_list), self._on, is_async(opts))
        return self._work([call], [tensor for row in rows for tensor in row])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        pairs = list(zip(several(outputs), several(inputs), strict=True))
        return self._work([refcomm.all_gather_single(*pair, self._on, is_async(opts)) for pair in pairs], outputs)

    def gather(
        self, output_tensors: Any, input_tensors: Any, opts: Any = None, *, root: int | None = None
    ) -> TorchWork:
        outputs = several(output_tensors)
        call = refcomm.gather(one(input_tensors), outputs or None, None, self._on, is_async(opts), root_of(opts, root))
        return self._work([call], outputs)

    def scatter(
        self, output_tensors: Any, input_tensors: Any, opts: Any = None, *, root: int | None = None
    ) -> TorchWork:
        output, inputs = one(output_tensors), several(input_tensors) or None
        call = refcomm.scatter(output, inputs, None, self._on, is_async(opts), root_of(opts, root))
        return self._work([call], [output])

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None, *, op: Any = None) -> TorchWork:
        output, (how, factor) = one(output_tensors), reduction_of(opts, op)
        inputs = [_scaled(tensor, factor) for tensor in several(input_tensors)]
        return self._work([refcomm.reduce_scatter(output, inputs, how, self._on, is_async(opts))], [output])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        how, factor = reduction_of(opts, None)
        pairs = list(zip(several(outputs), (_scaled(tensor, factor) for tensor in several(inputs)), strict=True))
        calls = [refcomm.reduce_scatter_single(*pair, how, self._on, is_async(opts)) for pair in pairs]
        return self._work(calls, outputs)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> TorchWork:
        outputs = several(output_tensors)
        return self._work([refcomm.all_to_all(outputs, several(input_tensors), self._on, is_async(opts))], outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, opts: Any = None
    ) -> TorchWork:
        call = refcomm.all_to_all_single(
            plain(output), plain(input), output_split_sizes, input_split_sizes, self._on, is_async(opts)
        )
        return self._work([call], [output])

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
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
        return self._work([self._message(refcomm.isend, tensor, dstRank, tag)], [tensor])

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> TorchWork:
        tensor = one(tensors)
        return self._work([self._message(refcomm.irecv, tensor, srcRank, tag)], [tensor])

    def recv_anysource(self, tensors: Tensors, tag: int) -> TorchWork:
        return self.recv(tensors, None, tag)

    def _message(self, post: Any, tensor: Tensor, peer: int | None, tag: int) -> Work | None:
        if peer != self._group.rank:
            return post(tensor, None, self._on, tag, peer)  # type: ignore[no-any-return]
        # PyTorch hands over a batch one member at a time, and a batch may hold a message to this rank itself.
        return _message_to_self(self._group, post is refcomm.isend, tensor, tag)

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
        group, error = self._group, sys.exc_info()[1]
        if group.runtime is not current.runtime or group.counters.closed:
            return
        # Leaving a subgroup waits for its calls, which a rank on its way out with an exception must not.
        if group is group.runtime.world or error is None:
            refcomm.destroy_process_group(self._on)

    abort = shutdown

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.counters.timeout = seconds(timeout)

    @property
    def _device_types(self) -> list[torch.device]:
        """Checkpoints ask for this. With CUDA in it, PyTorch would look for NCCL's methods on the backend."""
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        return self if device in self._device_types else super()._get_backend(device)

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


def _message_to_self(group: Group, is_send: bool, tensor: Tensor, tag: int) -> Work | None:
    data = adopt(tensor, "tensor", not is_send)
    if is_send:
        return group.send(group.message_plan(ops.SEND, data), data, group.rank, tag, True)
    work = group.receive(group.message_plan(ops.RECV, data), lambda _: data, (data,), group.rank, tag, True)
    return cast(Work, work)


def _scaled(tensor: Tensor, factor: float | Tensor | None) -> Tensor:
    if factor is None:
        return tensor
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(f"op: expected a floating-point tensor for PREMUL_SUM, got {tensor.dtype}")
    # A factor with an axis would change the product's dtype or shape.
    scalar = factor.detach().reshape(()) if isinstance(factor, Tensor) else factor
    return (tensor.detach() * scalar).to(tensor.dtype)
