"""Time gradient reduction with CommTensor against the blocking form, and what wrapping adds to an array operation.

OPENBLAS_NUM_THREADS=1 mpiexec -n 2 python scripts/benchmark_overlap.py
"""

import argparse
import importlib
import os
import statistics
import time
import timeit

import numpy as np
from mpi4py import MPI

import refcomm as dist

comm = MPI.COMM_WORLD
OPERATIONS = ["t + 1", "t * t", "a + t", "xp.sqrt(t)", "xp.add(t, t, out=t)", "t.sum()", "xp.sum(t)", "t[0]", "t[1:]"]
OPERATIONS += ["t[0] = 1", "t.reshape(2, 4)", "t.shape", "xp.concatenate([t, t])", "np.asarray(t)"]


def blocking(gradients, compute):
    for gradient in gradients:
        compute()
        dist.all_reduce(gradient)
    return [gradient[-1] for gradient in gradients]


def overlapped(gradients, compute):
    tensors = [dist.CommTensor(gradient) for gradient in gradients]
    for tensor in tensors:
        compute()
        dist.all_reduce(tensor, async_op=True)
    return [tensor[-1] for tensor in tensors]


def seconds(way, gradients, compute):
    for gradient in gradients:
        gradient.fill(1)
    comm.Barrier()
    began = time.perf_counter()
    last = way(gradients, compute)
    taken = time.perf_counter() - began
    if last != [comm.size] * len(gradients):
        raise SystemExit(f"wrong values from {way.__name__}")
    return comm.allreduce(taken, MPI.MAX)


def show(text):
    if comm.rank == 0:
        print(text, flush=True)


def compare_overlap(options):
    gradients = [np.ones(options.mib << 18, np.float32) for _ in range(options.layers)]
    reduction = statistics.median(seconds(blocking, gradients, lambda: None) for _ in range(5)) / options.layers
    layer = options.compute * reduction
    matrix = np.ones((384, 384), np.float32)
    products = max(1, round(layer / comm.allreduce(min(timeit.repeat(lambda: matrix @ matrix, number=1)), MPI.MAX)))
    computations = {
        # A host that waits for an accelerator or a disk leaves its processor free.
        "idle host": lambda: time.sleep(layer),
        "matmul": lambda: [matrix @ matrix for _ in range(products)],
    }
    show(f"{options.layers} layers of {options.mib} MiB: reduce {1e3 * reduction:.1f} ms, compute {1e3 * layer:.1f} ms")
    show(f"{'computation':>12} {'blocking ms':>12} {'overlapped ms':>14} {'ratio':>6}  quartiles")
    for name, compute in computations.items():
        rounds = [[seconds(way, gradients, compute) for way in (blocking, overlapped)] for _ in range(options.rounds)]
        base, ours = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        low, ratio, high = statistics.quantiles([after / before for before, after in rounds])
        show(f"{name:>12} {base:12.1f} {ours:14.1f} {ratio:6.2f}  {low:.2f}-{high:.2f}")


def added_microseconds(statement, library):
    names = {"np": np, "xp": library, "a": library.zeros(8)}
    timers = [
        timeit.Timer(statement, globals=names | {"t": t}) for t in (dist.CommTensor(library.zeros(8)), names["a"])
    ]
    wrapped, plain = map(min, zip(*([timer.timeit(500) for timer in timers] for _ in range(40)), strict=True))
    return (wrapped - plain) * 2e3


def compare_wrapping(library):
    """Rank 0 measures, first with nothing pending and then with a receive that rank 1 holds back."""
    if comm.rank == 0:
        idle = [added_microseconds(statement, library) for statement in OPERATIONS]
        dist.irecv(token := dist.CommTensor(np.zeros(1)), 1)
        show(f"{'added by wrapping, us':>24} {'no call':>8} {'another call pending':>21}")
        for statement, alone in zip(OPERATIONS, idle, strict=True):
            show(f"{statement:>24} {alone:8.2f} {added_microseconds(statement, library):21.2f}")
    dist.barrier()
    if comm.rank == 1:
        dist.send(np.ones(1), 0)
    if comm.rank == 0 and token[0] != 1:
        raise SystemExit("wrong value received")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--mib", type=int, default=16, help="size of each layer's gradient")
    parser.add_argument("--compute", type=float, default=2, help="a layer's computation, in blocking reductions")
    parser.add_argument("--library", choices=["numpy", "torch"], default="numpy", help="whose operations are wrapped")
    parser.add_argument("--rounds", type=int, default=11, help="interleaved rounds; 0 times only the wrapping")
    options = parser.parse_args()
    if comm.size < 2:
        raise SystemExit("run this on at least 2 ranks")
    dist.init_process_group()
    show(f"{MPI.get_vendor()[0]}, {comm.size} ranks on {len(os.sched_getaffinity(0))} processors")
    if options.rounds:
        compare_overlap(options)
    compare_wrapping(importlib.import_module(options.library))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
