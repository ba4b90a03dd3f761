"""Time what `refcomm run` adds to a call, against mpi4py's own methods, interleaved in one job.

mpiexec -n 1 python -m refcomm run scripts/benchmark_run.py

With one rank no call waits, so the difference is the tracking alone. With more, it is as a program feels it.
"""

import itertools
import statistics
import time
import types

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
# For calls that are all different, whose comparison would otherwise be timed with the next case.
apart = comm.Dup()
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
data, room = np.zeros(2, np.float32), np.zeros(2, np.float32)
ROUNDS, LOOPS = 21, 5000
tags, sizes = itertools.cycle(range(32_768)), itertools.cycle(range(5000))


def methods(tracked):
    def find(cls, name):
        method = getattr(cls, name)
        if not hasattr(method, "__wrapped__"):
            raise SystemExit("start this under `python -m refcomm run`")
        if tracked:
            return method
        return types.MethodType(method.__wrapped__, cls) if isinstance(method, types.MethodType) else method.__wrapped__

    return find


def barrier(find, loops):
    call = find(MPI.Comm, "Barrier")
    for _ in loops:
        call(comm)


def allreduce(find, loops):
    call = find(MPI.Comm, "Allreduce")
    for _ in loops:
        call(comm, data, room)


def bcast_object(find, loops):
    call = find(MPI.Comm, "bcast")
    for _ in loops:
        call(comm, 1, root=0)


def bcast_with_type(find, loops):
    call = find(MPI.Comm, "Bcast")
    for _ in loops:
        call(comm, [data, MPI.FLOAT])


def send_recv(find, loops):
    send, recv = find(MPI.Comm, "Send"), find(MPI.Comm, "Recv")
    for _ in loops:
        send(comm, data, right)
        recv(comm, room, left, 0)


def send_recv_any_tag(find, loops):
    send, recv = find(MPI.Comm, "Send"), find(MPI.Comm, "Recv")
    for _ in loops:
        send(comm, data, right)
        recv(comm, room, left)


def send_recv_new_tag(find, loops):
    send, recv = find(MPI.Comm, "Send"), find(MPI.Comm, "Recv")
    for _, tag in zip(loops, tags, strict=False):
        send(comm, data, right, tag)
        recv(comm, room, left, tag)


def bcast_new_size(find, loops):
    call, octets = find(MPI.Comm, "Bcast"), np.zeros(5000, np.uint8)
    for _, size in zip(loops, sizes, strict=False):
        call(apart, octets[:size])


def iallreduce_wait(find, loops):
    call, wait = find(MPI.Comm, "Iallreduce"), find(MPI.Request, "Wait")
    for _ in loops:
        wait(call(comm, data, room))


def isend_irecv_waitall(find, loops):
    send, recv, wait = find(MPI.Comm, "Isend"), find(MPI.Comm, "Irecv"), find(MPI.Request, "Waitall")
    for _ in loops:
        wait([recv(comm, room, left, 0), send(comm, data, right)])


def isend_irecv_wait(find, loops):
    send, recv, wait = find(MPI.Comm, "Isend"), find(MPI.Comm, "Irecv"), find(MPI.Request, "Wait")
    for _ in loops:
        receiving, sending = recv(comm, room, left, 0), send(comm, data, right)
        wait(receiving)
        wait(sending)


def sendrecv(find, loops):
    call = find(MPI.Comm, "Sendrecv")
    for _ in loops:
        call(comm, data, right, 0, room, left, 0)


CASES = {
    "Barrier": (barrier, 1),
    "Allreduce": (allreduce, 1),
    "Bcast, with a datatype": (bcast_with_type, 1),
    "bcast": (bcast_object, 1),
    "Send, Recv": (send_recv, 2),
    "Send, Recv of any tag": (send_recv_any_tag, 2),
    "Irecv, Isend, Wait, Wait": (isend_irecv_wait, 4),
    "Irecv, Isend, Waitall": (isend_irecv_waitall, 3),
    "Iallreduce, Wait": (iallreduce_wait, 2),
    "Sendrecv": (sendrecv, 1),
    "Send, Recv, a new tag": (send_recv_new_tag, 2),
    "Bcast, a new size": (bcast_new_size, 1),
}


def microseconds(case, calls, tracked):
    comm.Barrier()
    began = time.perf_counter()
    case(methods(tracked), range(LOOPS))
    return 1e6 * (time.perf_counter() - began) / LOOPS / calls


def main():
    lines = [f"{MPI.get_vendor()[0]}, {comm.size} rank(s), 8 bytes, microseconds a call, best round"]
    lines.append(f"{'':26}{'mpi4py':>8}{'tracked':>9}{'added':>7}{'ratio':>7}{'added, median':>15}")
    # Each round has every case, so that a slow spell of the machine falls on all alike.
    times = [[[microseconds(*case, way) for way in (False, True)] for case in CASES.values()] for _ in range(ROUNDS)]
    for name, rounds in zip(CASES, zip(*times, strict=True), strict=True):
        plain, ours = map(min, zip(*rounds, strict=True))
        typical = statistics.median(after - before for before, after in rounds)
        lines.append(f"{name:26}{plain:8.2f}{ours:9.2f}{ours - plain:7.2f}{ours / plain:7.1f}{typical:15.2f}")
    if comm.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
