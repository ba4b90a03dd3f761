"""What `refcomm bench` does not time: many groups, many pending calls, memory, start-up, and the examples' steps.

mpiexec -n 2 --bind-to core python scripts/benchmark_costs.py [PART ...]
"""

import argparse
import dataclasses
import itertools
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
comm.Barrier()
began = time.perf_counter()
import refcomm as dist  # noqa: E402
from refcomm.runtime.world import current  # noqa: E402

imported = time.perf_counter()
dist.init_process_group()
started = time.perf_counter()

ROUNDS = 21
data = np.zeros(2, np.float32)


def show(text):
    if comm.rank == 0:
        print(text, flush=True)


def seconds(way, calls):
    comm.Barrier()
    began = time.perf_counter()
    way(calls)
    return comm.allreduce(time.perf_counter() - began, MPI.MAX) / calls


def compare(name, way, base, calls=2000):
    """Both in turn, since only a ratio within one run means anything."""
    rounds = [(seconds(way, calls), seconds(base, calls)) for _ in range(ROUNDS + 1)][1:]
    ours, theirs = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
    low, ratio, high = statistics.quantiles([one / other for one, other in rounds])
    show(f"{name:58} {ours:8.2f} us against {theirs:8.2f}: {ratio:6.3f} ({low:.3f}-{high:.3f})")


def plain(calls):
    for _ in range(calls):
        comm.Allreduce(MPI.IN_PLACE, data, MPI.SUM)


def polled(calls):
    for _ in range(calls):
        request = comm.Iallreduce(MPI.IN_PLACE, data, MPI.SUM)
        while not request.Test():
            pass


def on(groups):
    def way(calls):
        for group in itertools.islice(itertools.cycle(groups), calls):
            dist.all_reduce(data, group=group)

    return way


def in_windows(pending):
    arrays = [data.copy() for _ in range(pending)]

    def way(calls):
        for _ in range(calls // pending):
            for work in [dist.all_reduce(array, async_op=True) for array in arrays]:
                work.wait()

    return way


def status_kib(name):
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])


def part_start():
    show(f"after NumPy and MPI: import {1e3 * (imported - began):.0f} ms, start-up {1e3 * (started - imported):.0f} ms")


def part_polled():
    compare("8 B all_reduce, against a polled Iallreduce", on([None]), polled)


def part_groups():
    compare("8 B all_reduce with 1 group, against mpi4py", on([None]), plain)
    groups = [dist.new_group() for _ in range(499)]
    compare("  with 500 groups", on([None]), plain)
    compare("  on each of 500 groups in turn", on([None, *groups]), plain)
    for group in groups:
        dist.destroy_process_group(group)


def part_pending():
    compare("async all_reduce, 1,000 at a time against 1 at a time", in_windows(1000), in_windows(1))
    for count in (1, 1000):
        works = [dist.irecv(data.copy(), (comm.rank - 1) % comm.size, tag=tag) for tag in range(count)]
        compare(f"8 B all_reduce with {count} receives pending, against mpi4py", on([None]), plain, 5000)
        comm.Barrier()
        works += [dist.isend(data, (comm.rank + 1) % comm.size, tag=tag) for tag in range(count)]
        for work in works:
            work.wait()


def part_memory():
    on([None])(10_000)
    before = status_kib("VmRSS")
    on([None])(1_000_000)
    show(f"memory grew by {status_kib('VmRSS') - before} KiB over a million calls")
    for name, make in {
        "float32": lambda count: np.ones(count // 4, np.float32),
        "float16": lambda count: np.ones(count // 2, np.float16),
        "strided float32": lambda count: np.ones(count // 2, np.float32)[::2],
    }.items():
        peaks = []
        for mebibytes in (64, 512):
            array = make(mebibytes << 20)
            Path("/proc/self/clear_refs").write_text("5")
            before = status_kib("VmRSS")
            dist.all_reduce(array)
            peaks.append(f"{(status_kib('VmHWM') - before) >> 10} MiB for {mebibytes} MiB")
        show(f"scratch memory of an all_reduce of {name}: {', '.join(peaks)}")


def part_numpy():
    """The step of examples/train.py, as it is and with more rows."""
    for rows, calls in ((4000, 500), (400_000, 10)):
        inputs = np.random.default_rng(0).normal(size=(rows // comm.size, 20))

        def training(combine, inputs=inputs, rows=rows):
            def way(steps):
                weights = np.zeros(20)
                for _ in range(steps):
                    gradient = inputs.T @ (1 / (1 + np.exp(-inputs @ weights)) - 1)
                    combine(gradient)
                    weights -= gradient / rows

            return way

        ours = training(lambda gradient: dist.all_reduce(gradient))
        theirs = training(lambda gradient: comm.Allreduce(MPI.IN_PLACE, gradient, MPI.SUM))
        compare(f"NumPy step on {rows} rows, against mpi4py", ours, theirs, calls)


def part_totals():
    """Adding up the ring, against calls for which that is put off."""
    tracker, lengths = current.runtime.tracker, itertools.count()

    def loop(call, adds_up):
        def way(calls):
            tracker.add_up = (
                tracker.add_up if adds_up else lambda: vars(tracker).update(_calls_due=1 << 60) or time.monotonic_ns()
            )
            tracker.add_up()
            for _ in range(calls):
                call()
            del tracker.add_up

        return way

    large = np.zeros(16384, np.float32)
    for name, call in {
        "8 B all_reduce": lambda: dist.all_reduce(data),
        "64 KiB all_reduce": lambda: dist.all_reduce(large),
        "broadcast of new sizes": lambda: dist.broadcast(large[: 1 + next(lengths) % 5000], 0),
    }.items():
        compare(f"{name}, against one without totals", loop(call, True), loop(call, False), 6000)


class Untracked:
    """A tracker that numbers calls, and writes nothing."""

    words = memoryview(bytearray(1024)).cast("q")
    thread = 0

    def begin(self, call, counters, signature, site, mode):
        call.seq = counters.collectives = counters.collectives + 1
        call.words, call.base, call.is_open = self.words, 0, False
        call.counters, call.signature, call.site = counters, signature, site

    def _nothing(self, *arguments):
        return 0

    def find_site(self, depth):
        return self

    start = end = _nothing


def part_ddp():
    """The step of examples/ddp.py."""
    import torch

    import refcomm.torch  # noqa: F401

    torch.distributed.init_process_group("refcomm", init_method="mpi://")
    points, labels = torch.randn(1024 // comm.size, 2), torch.randint(2, (1024 // comm.size,))

    def training(stripped):
        group = torch.distributed.new_group()
        if stripped:
            inner = group._group
            inner.planner._settings = dataclasses.replace(inner.context.settings, check=False)
            inner._tracker = Untracked()
        layers = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
        model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

        def way(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(points), labels).backward()
                optimizer.step()

        return way

    compare("DDP step, against one with no tracker and no check", training(False), training(True), 100)


PARTS = {name.removeprefix("part_"): part for name, part in globals().copy().items() if name.startswith("part_")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    for name in parser.parse_args().parts or PARTS:
        PARTS.get(name, lambda name=name: sys.exit(f"no such part: {name}"))()
