"""One rank of a job with a planted cause of slowness: `slow_programs.py NAME [cured]`."""

import gc
import os
import signal
import sys
import time

import numpy as np

import refcomm as dist

NAME, IS_PLANTED = sys.argv[1], "cured" not in sys.argv
# Under `refcomm run`, the same programs use mpi4py.
if "mpi4py" in sys.argv:
    from mpi4py import MPI

    RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
else:
    dist.init_process_group()
    RANK, SIZE = dist.get_rank(), dist.get_world_size()


def reduce(values):
    if "mpi4py" in sys.argv:
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)  # at: Allreduce
    else:
        dist.all_reduce(values)  # at: all_reduce


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def steps(count, work):
    for step in range(count):
        work(step)
        reduce(np.zeros(8))


def balanced():
    steps(200, lambda step: time.sleep(0.01))


def balanced_computing():
    steps(150, lambda step: compute(0.01))


def short():
    steps(20, lambda step: time.sleep(0.001 * ((step + RANK) % 3)))


def straggler():
    steps(30, lambda step: time.sleep(0.02 + 0.08 * IS_PLANTED * (RANK == 1)))


def imbalance():
    steps(32, lambda step: time.sleep(0.02 + 0.12 * IS_PLANTED * (step % SIZE == RANK)))


def garbage_collection():
    junk = [[number] for number in range(1_500_000 * IS_PLANTED)]
    reduce(np.zeros(8))

    def work(step):
        time.sleep(0.005)
        if step % SIZE == RANK and junk:
            gc.collect()

    steps(20, work)


def shared_processor():
    allowed = sorted(os.sched_getaffinity(os.getppid()))
    os.sched_setaffinity(0, [allowed[0 if IS_PLANTED else RANK % len(allowed)]])
    steps(60, lambda step: compute(0.02))


def tiny_calls():
    values = np.zeros(10_000)
    for _ in range(20):
        time.sleep(0.02)
        for part in values.reshape(-1, 1) if IS_PLANTED else [values]:
            reduce(part)


def memory():
    kept = []

    def work(step):
        time.sleep(0.05)
        # Every rank allocates, and all but one let go again.
        kept[len(kept) * (RANK == 1 and IS_PLANTED) :] = [np.ones(1_000_000)]
        if "killed" in sys.argv and (RANK, step) == (1, 59):
            os.kill(os.getpid(), signal.SIGKILL)

    steps(60, work)


def until_released():
    """Rank 1 stays away from when there is a file "hang" until there is a file "go"."""
    is_over = np.zeros(1)
    while not is_over[0]:
        time.sleep(0.01)
        while RANK == 1 and os.path.exists("hang") and not os.path.exists("go"):
            time.sleep(0.01)
        is_over[0] = os.path.exists("go")
        reduce(is_over)


if __name__ == "__main__":
    if NAME != "garbage_collection":
        reduce(np.zeros(8))
    globals()[NAME]()
