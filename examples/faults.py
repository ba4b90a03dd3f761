"""Three mistakes, and what refcomm says about each.

mpiexec -n 4 python examples/faults.py mismatch|barrier|hang
"""

import sys
import time

import numpy as np

import refcomm as dist


def load_shard(seconds):
    time.sleep(seconds)


def mismatch():
    rows = 100 if rank == 2 else 200
    dist.all_reduce(np.ones((rows, 8), np.float32))


def barrier():
    load_shard(3 if rank == 0 else 0)
    dist.monitored_barrier(timeout=1)


def hang():
    load_shard(3600 if rank == 3 else 0)
    dist.all_reduce(np.ones(1024, np.float32))


dist.init_process_group()
rank = dist.get_rank()
{"mismatch": mismatch, "barrier": barrier, "hang": hang}[sys.argv[1]]()
