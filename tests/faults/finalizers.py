"""Healthy programs that call from finalizers and signal handlers: finalizers.py NAME GC_THRESHOLD."""

import contextlib
import gc
import sys
import time

import numpy as np
from mpi4py import MPI

import refcomm as dist

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
STEPS = 150
done = []


class Garbage:
    """In a cycle, so that only the collector finalizes it, at whatever step it happens to run."""

    def __init__(self, action):
        self.action, self.itself = action, self

    def __del__(self):
        done.append(self.action())


def waits():
    dist.init_process_group(timeout=60)
    for step in range(STEPS // 3):
        got, total = np.zeros(2), np.full(2000, float(step))
        works = [dist.isend(np.full(2, float(step)), RIGHT), dist.irecv(got, LEFT)]
        Garbage(works[0].wait)
        Garbage(lambda work=works[1], got=got, step=step: work.wait() and got[0] == step)
        work = dist.all_reduce(total, async_op=True)
        Garbage(lambda work=work, total=total, step=step: work.wait() and total[-1] == step * SIZE)
        dist.all_reduce(ones := np.ones(3))
        assert ones[0] == SIZE


def destroys():
    dist.init_process_group(timeout=60)
    for _ in range(STEPS):
        dist.barrier(group := dist.new_group())
        Garbage(lambda group=group: dist.destroy_process_group(group) is None)


def frees():
    for _ in range(STEPS):
        (comm := MPI.COMM_WORLD.Dup()).Barrier()
        Garbage(lambda comm=comm: comm.Free() is None)


def at_every_line():
    """A trace function stands for a handler, and calls refcomm at the nth line of another call."""
    dist.init_process_group(timeout=60)
    (own,) = [group for rank in range(SIZE) if (group := dist.new_group([rank])) and rank == RANK]
    line = 0
    while True:
        line, seen = line + 1, []

        def trace(frame, event, argument, line=line, seen=seen):
            seen.append(event)
            if len(seen) == line:
                dist.all_reduce(inner := np.ones(2), group=own)
                dist.isend(inner, RIGHT, tag=1).wait()
                done.append(bool(dist.dump_trace()["entries"]) and inner[0] == 1)
            return trace

        outer, got = np.ones(2), np.zeros(2)
        sys.settrace(trace)
        dist.all_reduce(outer)
        dist.send(outer, RIGHT)
        dist.recv(got, LEFT)
        sys.settrace(None)
        assert got.tolist() == [SIZE] * 2
        if len(seen) < line:
            dist.send(outer, RIGHT, tag=1)
        dist.recv(got, LEFT, tag=1)
        if line == 3 * STEPS:
            return


def waits_at_every_line():
    """The handler waits for the very calls that it interrupts. It gets their values, or is told that it cannot."""
    dist.init_process_group(timeout=60)
    for line in range(1, 2 * STEPS):
        got, total, seen = np.zeros(2000), np.ones(2000), []
        works = [dist.irecv(got, LEFT), dist.all_reduce(total, async_op=True), dist.isend(np.ones(2000), RIGHT)]

        def wait(works=works, got=got, total=total):
            done.append(all(work.wait() for work in works) and (got[-1], total[-1]) == (1, SIZE))

        def trace(frame, event, argument, line=line, seen=seen, wait=wait):
            seen.append(event)
            if len(seen) == line:
                with contextlib.suppress(dist.DistBackendError):
                    wait()
            return trace

        sys.settrace(trace)
        wait()
        sys.settrace(None)


def turns_the_collector_off():
    dist.init_process_group(timeout=60)
    for _ in range(STEPS):
        gc.enable()
        work = dist.all_reduce(np.ones(200_000, np.float16), async_op=True)
        time.sleep(0.002)
        gc.disable()
        done.append(work.wait() and not gc.isenabled())


class Model:
    """Its last words need its log, which Python finalizes later, and its peers."""

    def __init__(self):
        self.log = Log()

    def __del__(self):
        dist.all_reduce(total := np.ones(1))
        dist.all_gather_object(results := [None] * SIZE, Result())
        self.log.file.write(f"{total[0]:.0f} ranks")
        with open(f"results.{RANK}", "w") as file:
            file.write(str(sum(isinstance(result, Result) for result in results)))


class Result:
    """Pickle finds it by importing its module."""


class Log:
    def __init__(self):
        self.file = open(f"log.{RANK}", "w")  # noqa: SIM115

    def __del__(self):
        dist.barrier()
        self.file.close()


if __name__ == "__main__":
    gc.set_threshold(int(sys.argv[2]))
    if sys.argv[1] == "at_exit":
        dist.init_process_group(timeout=60)
        model = Model()
    else:
        globals()[sys.argv[1]]()
        gc.collect()
        assert len(done) >= STEPS and all(done), done
