"""Time a step of a halo-exchange solver and of a bfloat16 DDP job on refcomm, plain mpi4py and gloo, in turn.

mpiexec -n 2 --bind-to core python scripts/benchmark_steps.py
"""

import statistics

import numpy as np
import torch
import torch.distributed as dist
from benchmark_torch import seconds_per_call, show
from mpi4py import MPI
from torch import nn

import refcomm
import refcomm.torch

ROUNDS = 11
COMM = MPI.COMM_WORLD
UP, DOWN = (COMM.rank - 1) % COMM.size, (COMM.rank + 1) % COMM.size


def exchange_with_mpi4py(grid, residual):
    sends = [COMM.Isend(grid[1], UP, 0), COMM.Isend(grid[-2], DOWN, 1)]
    MPI.Request.Waitall([*sends, COMM.Irecv(grid[-1], DOWN, 0), COMM.Irecv(grid[0], UP, 1)])
    COMM.Allreduce(MPI.IN_PLACE, residual, MPI.MAX)


def exchange_with(api, wrap, group=None):
    def exchange(grid, residual):
        parts = [(api.isend, 1, UP, 0), (api.isend, -2, DOWN, 1), (api.irecv, -1, DOWN, 0), (api.irecv, 0, UP, 1)]
        batch = [api.P2POp(op, wrap(grid[row]), peer, group, tag) for op, row, peer, tag in parts]
        for work in api.batch_isend_irecv(batch):
            work.wait()
        api.all_reduce(wrap(residual), api.ReduceOp.MAX, group)

    return exchange


def solver(rows, columns, exchange):
    """Jacobi's iteration on a ring of strips. Returns the step, and its grid."""
    grid, residual = np.random.default_rng(COMM.rank).random((rows + 2, columns)), np.zeros(1)
    new, change = np.empty((2, rows, columns - 2))

    def step():
        exchange(grid, residual)
        np.add(grid[:-2, 1:-1], grid[2:, 1:-1], out=new)
        np.add(new, np.add(grid[1:-1, :-2], grid[1:-1, 2:], out=change), out=new)
        np.multiply(new, 0.25, out=new)
        residual[0] = np.subtract(new, grid[1:-1, 1:-1], out=change).max()
        grid[1:-1, 1:-1] = new

    return step, grid


def average_with_mpi4py(state, bucket):
    """MPI has no bfloat16, so the bucket goes as float32."""
    wide = bucket.buffer().float()
    COMM.Allreduce(MPI.IN_PLACE, wide.numpy())
    future = torch.futures.Future()
    future.set_result(bucket.buffer().copy_(wide.div_(COMM.size)))
    return future


def training(width, group, hook=None):
    layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(8))).bfloat16()
    model = nn.parallel.DistributedDataParallel(layers, process_group=group)
    if hook:
        model.register_comm_hook(None, hook)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(16, width).bfloat16()

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def reductions(gloo):
    """Unlike `refcomm bench`, this writes the array before each call, so the root cannot have it in its cache."""
    data = np.zeros(1 << 18, np.float32)
    sides = (MPI.IN_PLACE, data) if COMM.rank == 0 else (data, None)
    calls = (
        lambda: refcomm.reduce(data, 0),
        lambda: COMM.Reduce(*sides),
        lambda: dist.reduce(torch.from_numpy(data), 0, group=gloo),
    )
    return [lambda call=call: (data.fill(1), call()) for call in calls]


def compare(name, ways):
    calls = [max(int(0.1 / min(seconds_per_call(way, 2), seconds_per_call(way, 2))), 2) for way in ways]
    rounds = [list(map(seconds_per_call, ways, calls)) for _ in range(ROUNDS)]
    times = [1e6 * statistics.median(column) for column in zip(*rounds, strict=True)]
    ratios = [statistics.median(row[0] / row[other] for row in rounds) for other in (1, 2)]
    show(f"{name:32}" + "".join(f"{time:11.0f}" for time in times) + "".join(f"{ratio:11.2f}" for ratio in ratios))


def main():
    dist.init_process_group("refcomm", init_method="mpi://")
    gloo = dist.new_group(backend="gloo")
    show(" " * 32 + "".join(f"{name:>11}" for name in ("refcomm us", "mpi4py us", "gloo us", "/ mpi4py", "/ gloo")))
    exchanges = exchange_with(refcomm, np.asarray), exchange_with_mpi4py, exchange_with(dist, torch.from_numpy, gloo)
    for rows, columns in ((128, 256), (1024, 2048)):
        steps, grids = zip(*(solver(rows, columns, exchange) for exchange in exchanges), strict=True)
        for step in steps * 3:
            step()
        if not all(np.array_equal(grids[0], grid) for grid in grids):
            raise SystemExit("the three solvers disagree")
        compare(f"solver, {rows} x {columns} a rank", steps)
    for width in (256, 1024):
        ways = training(width, None), training(width, None, average_with_mpi4py), training(width, gloo)
        compare(f"bfloat16 DDP, 8 x Linear({width})", ways)
    # A model that is the last owner of a gloo group frees it with the GIL held, which can deadlock with gloo's threads.
    del ways
    compare("fill and reduce 1 MiB", reductions(gloo))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
