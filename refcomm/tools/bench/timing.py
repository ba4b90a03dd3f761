"""Times refcomm and its rivals in turn, so that a machine's changing speed affects them alike."""

from __future__ import annotations

import importlib
import platform
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

import refcomm
from refcomm.records.model import Json
from refcomm.runtime import world
from refcomm.tools.bench import libraries, ways
from refcomm.tools.bench.cases import PING_PONG, Case

_ROUND_SECONDS = 0.01
_MOST_CALLS = 10_000
_MAKERS = {"refcomm": libraries.with_refcomm, "mpi4py": libraries.with_mpi4py, "gloo": libraries.with_gloo}


@dataclass(frozen=True)
class Method:
    """`calls` is the number in a round, or None for as many as take about 10 ms."""

    rivals: Sequence[str]
    rounds: int
    calls: int | None
    warm_up: int
    is_async: bool


@contextmanager
def job(rivals: Sequence[str]) -> Iterator[Json]:
    """Start the rivals beside refcomm, and give what the figures depend on. It ends them all."""
    runtime = world.current.require()
    has_torch = libraries.all_have("torch")
    rivals = [name for name in rivals if name != "gloo" or has_torch]
    if "gloo" in rivals:
        libraries.start_gloo(len(set(runtime.hosts)) == 1)
    vendor, version = MPI.get_vendor()
    yield {
        "refcomm": refcomm.__version__,
        "python": platform.python_version(),
        "mpi": f"{vendor} {'.'.join(map(str, version))}",
        "backend": refcomm.get_backend(),
        "check": runtime.settings.check,
        "shared_memory": runtime.settings.shared_memory,
        "ranks": len(runtime.hosts),
        "hosts": len(set(runtime.hosts)),
        "oversubscribed": MPI.COMM_WORLD.allreduce(runtime.progress.oversubscribed, MPI.LOR),
        "compared": rivals,
    }
    if "gloo" in rivals:
        importlib.import_module("torch.distributed").destroy_process_group()
    if refcomm.is_initialized():
        refcomm.destroy_process_group()


def measure(case: Case, method: Method) -> Json:
    """One row of results, the same on every rank. A time is that of the slowest rank, and the median of the rounds."""
    rank = refcomm.get_rank()
    send, recv = case.arrays(rank)
    names = ("refcomm", *method.rivals)
    if case.way:
        made = dict(zip(names, ways.MAKERS[case.way](case, send, recv), strict=False))
    else:
        made = {name: _MAKERS[name](case, send, recv, method.is_async) for name in names}
    usable = {name: loop for name, loop in made.items() if loop is not None}

    def count_wrong() -> int:
        """The arrays are zeros again afterwards, which repeated reductions in place cannot overflow."""
        if send is not None:
            send[:] = case.given(rank, send.size)
        usable["refcomm"](1)
        wrong = 0 if recv is None else case.count_wrong(rank, recv)
        for array in (send, recv):
            if array is not None:
                array.fill(0)
        return wrong

    wrong = count_wrong()
    calls = {}
    for name, loop in usable.items():
        loop(method.warm_up)
        calls[name] = method.calls or min(max(round(_ROUND_SECONDS / _seconds(loop, 2)), 2), _MOST_CALLS)
    times: dict[str, list[float]] = {name: [] for name in usable}
    trips = 2 if case.op is PING_PONG else 1
    for turn in range(method.rounds):
        for name in list(usable)[:: -1 if turn % 2 else 1]:
            times[name].append(1e6 * _seconds(usable[name], calls[name]) / trips)
    # The first call made its plan, and this one finds it.
    wrong += count_wrong()
    own = statistics.median(times["refcomm"])
    return {
        "op": case.name,
        "size": case.size,
        "count": case.count,
        "dtype": case.dtype.name,
        "reduce_op": case.reduce_op and case.reduce_op.name.lower(),
        "time_us": own,
        "algbw_gbps": case.size / own / 1e3,
        "busbw_gbps": case.size / own / 1e3 * case.bus_factor,
        "wrong": MPI.COMM_WORLD.allreduce(wrong),
        "compare": {name: _compared(times["refcomm"], times[name]) for name in usable if name != "refcomm"},
    }


def _seconds(loop: libraries.Loop, calls: int) -> float:
    # Through refcomm, so that a rank that has failed is named instead of awaited.
    refcomm.barrier()
    began = time.perf_counter()
    loop(calls)
    slowest = np.array([time.perf_counter() - began])
    refcomm.all_reduce(slowest, refcomm.ReduceOp.MAX)
    return float(slowest[0]) / calls


def _compared(own: list[float], theirs: list[float]) -> Json:
    low, ratio, high = np.quantile(np.divide(own, theirs), [0.25, 0.5, 0.75]).tolist()
    added = float(np.median(np.subtract(own, theirs)))
    return {"time_us": statistics.median(theirs), "ratio": ratio, "quartiles": [low, high], "added_us": added}
