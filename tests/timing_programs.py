"""One rank of the program that is named, for test_timing.py."""

import sys
import threading
import time

import numpy as np

import refcomm as dist


def training():
    dist.init_process_group()
    half, _ = dist.new_subgroups(dist.get_world_size() // 2)
    values = np.ones(256, np.float32)
    for _ in range(12):
        time.sleep(0.25 if dist.get_rank() == 21 else 0.01)
        dist.all_reduce(values, group=half)
        time.sleep(0.01)
        dist.all_reduce(values)


def overlapping():
    dist.init_process_group()
    listener = threading.Thread(target=lambda: dist.recv(np.empty(1), tag=1), name="listener")
    listener.start()
    # The others' calls stay open until this rank comes.
    time.sleep(0.3 * (dist.get_rank() == 0))
    works = [dist.all_reduce(np.ones(8), async_op=True) for _ in range(3)]
    works.append(dist.isend(np.ones(1), (dist.get_rank() + 1) % 3, tag=1))
    for work in works:
        work.wait()
    listener.join()


def unchanged():
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    rank, values = comm.rank, np.ones(4)
    for step in range(20):
        time.sleep(0.1 if rank == 2 else 0.001)
        if rank:
            comm.send(step, 0, tag=step % 3)
        for source in range(1, 3) if not rank else ():
            comm.probe(source=source)
            comm.recv(source=source)
        MPI.Request.Waitall([comm.Irecv(np.empty(4), (rank - 1) % 3, tag=7), comm.Isend(values, (rank + 1) % 3, tag=7)])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
