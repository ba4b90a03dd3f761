"""The same case as refcomm, plain mpi4py and gloo make it. Importing this starts MPI."""

from __future__ import annotations

import importlib.util
import inspect
import os
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import numpy as np
from mpi4py import MPI

import refcomm
from refcomm import ops
from refcomm.buffers.dtypes import NATIVE, Array
from refcomm.ops import ReduceOp
from refcomm.tools.bench.cases import PING_PONG, Case
from refcomm.tracker.sites import count_as_program

# Makes the call that many times.
Loop = Callable[[int], None]
_Invocation = tuple[Callable[..., Any], tuple[Any, ...]]

_MPI_OPS = {ReduceOp.SUM: MPI.SUM, ReduceOp.PRODUCT: MPI.PROD, ReduceOp.MIN: MPI.MIN, ReduceOp.MAX: MPI.MAX}

count_as_program(__file__)


def with_refcomm(case: Case, send: Array | None, recv: Array | None, is_async: bool) -> Loop:
    return with_torch_api(refcomm, lambda array: array, case, send, recv, is_async)


def with_gloo(case: Case, send: Array | None, recv: Array | None, is_async: bool) -> Loop | None:
    """None for what gloo lacks, or has in some versions of PyTorch only."""
    import torch

    lacking = case.dtype.name in ("int16", "uint16", "uint32", "uint64") or case.dtype not in NATIVE
    coalesced = case.op in (ops.ALL_REDUCE_COALESCED, ops.ALL_GATHER_COALESCED)
    known = case.op is PING_PONG or hasattr(torch.distributed, case.op.name)
    if lacking or coalesced or not known or case.reduce_op is ReduceOp.AVG or case.op is ops.ALL_TO_ALL:
        return None
    return with_torch_api(torch.distributed, torch.from_numpy, case, send, recv, is_async)


def all_have(package: str) -> bool:
    """All ranks must take the same turns."""
    return bool(MPI.COMM_WORLD.allreduce(importlib.util.find_spec(package) is not None, MPI.LAND))


def start_gloo(one_host: bool) -> None:
    import torch.distributed

    import refcomm.torch  # noqa: F401

    if one_host:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method="mpi://")


def with_mpi4py(case: Case, send: Array | None, recv: Array | None, is_async: bool) -> Loop | None:
    """One buffer where refcomm takes a list, and in place where refcomm is. None for what MPI may lack."""
    if case.dtype not in NATIVE or case.dtype == np.float16 or case.reduce_op is ReduceOp.AVG:
        return None
    comm, root, how = MPI.COMM_WORLD, case.root, _MPI_OPS[case.reduce_op or ReduceOp.SUM]
    if case.op is PING_PONG:
        out, back = (comm.Isend, comm.Irecv) if is_async else (comm.Send, comm.Recv)
        return _ping_pong(case, out, back, send, "Wait" if is_async else None)
    name, *arguments = {
        "all_reduce": ("Allreduce", MPI.IN_PLACE, recv, how),
        "broadcast": ("Bcast", recv, root),
        "reduce": ("Reduce", *((MPI.IN_PLACE, recv) if comm.rank == root else (send, None)), how, root),
        "all_gather": ("Allgather", send, recv),
        "gather": ("Gather", send, recv, root),
        "scatter": ("Scatter", send, recv, root),
        "reduce_scatter": ("Reduce_scatter_block", send, recv, how),
        "all_to_all": ("Alltoall", send, recv),
        "barrier": ("Barrier",),
    }[case.op.pattern]
    is_async &= case.op is not ops.MONITORED_BARRIER
    function = getattr(comm, f"I{str(name).lower()}" if is_async else str(name))
    return _looped([(function, tuple(arguments))], "Wait" if is_async else None)


def with_torch_api(
    api: Any, convert: Callable[[Array], Any], case: Case, send: Array | None, recv: Array | None, is_async: bool
) -> Loop:
    op = case.op
    if op is PING_PONG:
        out, back = (api.isend, api.irecv) if is_async else (api.send, api.recv)
        return _ping_pong(case, out, back, None if send is None else convert(send), "wait" if is_async else None)

    def argument(name: str, array: Array | None) -> Any:
        if array is None:
            return None
        if name == "output_tensor_lists":
            return [argument("tensors", share) for share in np.split(array, case.ranks)]
        if ops.names_a_list(name) and op.listed:
            return [convert(share) for share in np.split(array, case.ranks)]
        return [convert(half) for half in np.array_split(array, 2)] if ops.names_a_list(name) else convert(array)

    function = getattr(api, op.name)
    signature = inspect.signature(function)
    offered = {op.reads: argument(op.reads, send), op.writes: argument(op.writes, recv)}
    offered |= {"op": getattr(api.ReduceOp, (case.reduce_op or ReduceOp.SUM).name), "async_op": is_async}
    offered |= {"src": case.root, "dst": case.root}
    bound = signature.bind(**{name: value for name, value in offered.items() if name in signature.parameters})
    bound.apply_defaults()
    return _looped([(function, bound.args)], "wait" if is_async and "async_op" in signature.parameters else None)


def _ping_pong(case: Case, out: Callable[..., Any], back: Callable[..., Any], data: Any, wait: str | None) -> Loop:
    """Each even rank plays with the next. The last of an odd number sits out."""
    rank = MPI.COMM_WORLD.rank
    calls: list[_Invocation] = [(out, (data, rank ^ 1)), (back, (data, rank ^ 1))]
    return _looped([] if rank ^ 1 >= case.ranks else calls[::-1] if rank % 2 else calls, wait)


def _looped(calls: list[_Invocation], wait: str | None) -> Loop:
    """Nothing stands between the loop and the call, since a wrapper's time would flatter every ratio."""

    def blocking(times: int) -> None:
        for function, arguments in islice(cycle(calls), times * len(calls)):
            function(*arguments)

    def waited(times: int) -> None:
        for function, arguments in islice(cycle(calls), times * len(calls)):
            getattr(function(*arguments), wait or "")()

    return waited if wait else blocking
