"""The ways of calling that a plain loop over one call does not show. Importing this starts MPI."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count, cycle, islice
from typing import Any

import numpy as np
from mpi4py import MPI

import refcomm
from refcomm.tools.bench.cases import NEW_SIZES, Case
from refcomm.tools.bench.libraries import Loop, with_mpi4py, with_refcomm, with_torch_api
from refcomm.tracker.sites import count_as_program

# As refcomm and as plain mpi4py make it.
Pair = tuple[Loop, Loop | None]

count_as_program(__file__)


def _plain(case: Case, send: Any, recv: Any, is_async: bool = False) -> Pair:
    return with_refcomm(case, send, recv, is_async), with_mpi4py(case, send, recv, is_async)


def _async_wait(case: Case, send: Any, recv: Any) -> Pair:
    return _plain(case, send, recv, is_async=True)


def _torch_tensor(case: Case, send: Any, recv: Any) -> Pair:
    """MPI gets float32 of as many bytes, whatever the tensor's dtype."""
    import torch

    tensor = torch.from_numpy(recv.view(np.uint8)).view(getattr(torch, case.dtype.name))
    floats = np.zeros(max(1, recv.nbytes // 4), np.float32)
    theirs = with_mpi4py(replace(case, dtype=floats.dtype), floats, floats, False)
    return with_torch_api(refcomm, lambda array: tensor, case, send, recv, False), theirs


def _new_label(case: Case, send: Any, recv: Any) -> Pair:
    steps = count()

    def own(times: int) -> None:
        for step in islice(steps, times):
            refcomm.all_reduce(recv, label=f"step {step}")

    return own, with_mpi4py(case, send, recv, False)


def _halo_exchange(case: Case, send: Any, recv: Any) -> Pair:
    comm = MPI.COMM_WORLD
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size

    def own(times: int) -> None:
        for _ in range(times):
            batch = [refcomm.P2POp(refcomm.isend, send, right), refcomm.P2POp(refcomm.irecv, recv, left)]
            for work in refcomm.batch_isend_irecv(batch):
                work.wait()

    def theirs(times: int) -> None:
        for _ in range(times):
            MPI.Request.Waitall([comm.Isend(send, right), comm.Irecv(recv, left)])

    return own, theirs


def _new_size(case: Case, send: Any, recv: Any) -> Pair:
    def looped(broadcast: Callable[..., Any]) -> Loop:
        lengths = cycle(range(case.count - NEW_SIZES, case.count))

        def loop(times: int) -> None:
            for length in islice(lengths, times - 1 if times else 0):
                broadcast(recv[:length], case.root)
            # The last is whole, so that every element can be checked.
            broadcast(recv, case.root)

        return loop

    return looped(refcomm.broadcast), looped(MPI.COMM_WORLD.Bcast)


def _all_gather_object(case: Case, send: Any, recv: Any) -> Pair:
    def own(times: int) -> None:
        given, gathered = {"data": send.tobytes()}, [{"data": send.tobytes()}] * case.ranks
        for _ in range(times):
            refcomm.all_gather_object(gathered, given)
        recv[:] = np.frombuffer(b"".join(item["data"] for item in gathered), recv.dtype)

    def theirs(times: int) -> None:
        given, comm = {"data": send.tobytes()}, MPI.COMM_WORLD
        for _ in range(times):
            comm.allgather(given)

    return own, theirs


MAKERS: dict[str, Callable[[Case, Any, Any], Pair]] = {
    "repeated_sum": _plain,
    "float_max": _plain,
    "torch_tensor": _torch_tensor,
    "torch_bfloat16": _torch_tensor,
    "torch_float16": _torch_tensor,
    "async_wait": _async_wait,
    "new_label": _new_label,
    "halo_exchange": _halo_exchange,
    "ping_pong": _plain,
    "new_size": _new_size,
    "all_gather_object": _all_gather_object,
}
