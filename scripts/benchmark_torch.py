"""Time all_reduce and a DDP step on the refcomm backend against gloo, interleaved in one job.

mpiexec -n 2 python scripts/benchmark_torch.py
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import refcomm.torch  # noqa: F401

SIZES = {"1 KiB": 1 << 10, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "64 MiB": 1 << 26}
WIDTHS = (64, 1024)


def all_reduce(size, group):
    data = torch.ones(size // 4)
    dist.all_reduce(data, group=group)
    if not (data == dist.get_world_size()).all():
        raise SystemExit(f"wrong values at {size} bytes")
    data.zero_()
    return lambda: dist.all_reduce(data, group=group)


def ddp_step(width, group):
    layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    model = nn.parallel.DistributedDataParallel(layers, process_group=group)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(16, width)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def seconds_per_call(way, calls):
    dist.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        way()
    slowest = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item() / calls


def show(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="interleaved rounds for each case")
    options = parser.parse_args()
    dist.init_process_group("refcomm", init_method="mpi://")
    groups = dist.new_group(backend="gloo"), dist.group.WORLD
    cases = {f"all_reduce {name}": (all_reduce, size) for name, size in SIZES.items()}
    cases |= {f"DDP step, 8 x Linear({width})": (ddp_step, width) for width in WIDTHS}
    show(f"{'':28} {'gloo us':>10} {'refcomm us':>11} {'speed-up':>9}  quartiles")
    for name, (make, size) in cases.items():
        ways = [make(size, group) for group in groups]
        calls = [max(int(0.1 / min(seconds_per_call(way, 2), seconds_per_call(way, 2))), 2) for way in ways]
        rounds = [list(map(seconds_per_call, ways, calls)) for _ in range(options.rounds)]
        gloo, ours = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
        low, ratio, high = statistics.quantiles([theirs / own for theirs, own in rounds])
        show(f"{name:28} {gloo:10.1f} {ours:11.1f} {ratio:9.2f}  {low:.2f}-{high:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
