"""What each check of REFCOMM_VERIFY adds to a float32 all_reduce. The checks take turns within one job.

mpiexec -n 2 --bind-to core python scripts/benchmark_verify.py
"""

import dataclasses
import statistics
import time

import numpy as np
from mpi4py import MPI

import refcomm as dist
from refcomm.runtime.world import current

ROUNDS, CALLS = 31, 100
# Between two comparisons of a DDP model, once it is under way.
STEPS = 50


def group_with(*checks):
    runtime = current.require()
    runtime.settings = dataclasses.replace(runtime.settings, verify=frozenset(checks))
    return dist.new_group()


def seconds(name, group, values, async_op):
    dist.barrier()
    began = time.perf_counter()
    for step in range(CALLS):
        work = dist.all_reduce(values, group=group, async_op=async_op)
        if async_op:
            work.wait()
        if name == "replicas" and step % STEPS == 0:
            dist.assert_replicated(values, group)
    return MPI.COMM_WORLD.allreduce(time.perf_counter() - began, MPI.MAX) / CALLS


dist.init_process_group()
groups = {"off": group_with()} | {name: group_with(name) for name in ("lines", "buffers", "finite", "replicas")}
for size, async_op in ((1 << 20, False), (1 << 20, True), (8, False)):
    values, times = np.zeros(size // 4, np.float32), {name: [] for name in groups}
    for turn in range(ROUNDS):
        for name in list(groups)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(name, groups[name], values, async_op))
    plain = times.pop("off")
    added = (f"{name} {np.median(np.divide(own, plain)) - 1:+.2f}" for name, own in times.items())
    if dist.get_rank() == 0:
        print(f"{size} B{', async' * async_op}: {1e6 * statistics.median(plain):.1f} us; added: {', '.join(added)}")
