"""Time all_reduce against plain in-place mpi4py Allreduce, interleaved in one job.

mpiexec -n 2 --bind-to core python scripts/benchmark.py
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import refcomm as dist

SIZES = {"8 B": 8, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "16 MiB": 1 << 24, "64 MiB": 1 << 26}
comm = MPI.COMM_WORLD


def plain(data, calls):
    for _ in range(calls):
        comm.Allreduce(MPI.IN_PLACE, data, MPI.SUM)


def checked(data, calls):
    for _ in range(calls):
        dist.all_reduce(data)


def seconds_per_call(way, data, calls):
    comm.Barrier()
    began = time.perf_counter()
    way(data, calls)
    return comm.allreduce(time.perf_counter() - began, MPI.MAX) / calls


def resident_kib():
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])


def show(text):
    if comm.rank == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="interleaved rounds for each size")
    parser.add_argument("--memory", type=int, metavar="CALLS", help="also show memory growth over this many calls")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    options = parser.parse_args()
    dist.init_process_group()
    show(f"{MPI.get_vendor()[0]}, {comm.size} ranks, backend {dist.get_backend()}, float32 SUM")
    show(f"{'size':>8} {'mpi4py us':>11} {'refcomm us':>11} {'ratio':>6}  quartiles")
    for name, size in [(name, SIZES[name]) for name in options.sizes]:
        data = np.ones(size // 4, np.float32)
        checked(data, 1)
        if not (data == comm.size).all():
            raise SystemExit(f"wrong values at {name}")
        data[:] = 0
        calls = min(max(int(0.03 / seconds_per_call(plain, data, 5)), 2), 10_000)
        rounds = [[seconds_per_call(way, data, calls) for way in (plain, checked)] for _ in range(options.rounds)]
        base, ours = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
        low, ratio, high = statistics.quantiles([after / before for before, after in rounds])
        show(f"{name:>8} {base:11.1f} {ours:11.1f} {ratio:6.2f}  {low:.2f}-{high:.2f}")
    if options.memory:
        data = np.zeros(2, np.float32)
        checked(data, 10_000)
        before = resident_kib()
        checked(data, options.memory)
        show(f"memory grew by {resident_kib() - before} KiB over {options.memory} calls")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
