"""Time all_reduce of a CuPy array against staging it by hand around mpi4py, interleaved in one job."""

import argparse
import statistics
import time

import cupy
import numpy as np

import refcomm as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--brief", action="store_true", help="only the sizes up to 1 MiB")
sizes = (8, 1 << 16, 1 << 20, 1 << 24, 1 << 26)[: 3 if parser.parse_args().brief else None]

# Importing this starts MPI, which should find the GPU chosen.
dist.select_gpu()
from mpi4py import MPI  # noqa: E402

comm = MPI.COMM_WORLD


def by_hand(data):
    host = data.get()
    comm.Allreduce(MPI.IN_PLACE, host)
    data.set(host)
    cupy.cuda.get_current_stream().synchronize()


def seconds_per_call(way, data, calls):
    comm.Barrier()
    began = time.perf_counter()
    for _ in range(calls):
        way(data)
    return comm.allreduce(time.perf_counter() - began, MPI.MAX) / calls


dist.init_process_group()
for size in sizes:
    data = cupy.asarray(np.ones(size // 4, np.float32))
    dist.all_reduce(data)
    assert (data.get() == comm.size).all()
    data[...] = 0
    calls = max(2, min(200, (1 << 26) // size))
    rounds = [[seconds_per_call(way, data, calls) for way in (by_hand, dist.all_reduce)] for _ in range(7)]
    hand, ours = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
    if comm.rank == 0:
        print(f"{size:>9} B: by hand {hand:9.1f} us, refcomm {ours:9.1f} us, ratio {ours / hand:.2f}", flush=True)
