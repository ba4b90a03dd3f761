"""A correct mpi4py program that uses what MPI allows to differ. It prints all that it can observe."""

import array
import atexit
import os
import pickle
import sys

import mpi4py

seen = {"argv": sys.argv, "path": sys.path, "name": __name__, "numpy loaded": "numpy" in sys.modules}
seen["environment"] = {name: os.environ[name] for name in os.environ if name == "PYTHONPATH" or "REFCOMM" in name}
mpi4py.rc.initialize = False
mpi4py.rc.finalize = True
atexit.register(lambda: report())

import numpy as np  # noqa: E402
from mpi4py import MPI  # noqa: E402

seen["started"] = MPI.Is_initialized()
seen["level"] = MPI.Init_thread(getattr(MPI, sys.argv[1]))

from mpi4py.util import pkl5  # noqa: E402

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
left, right = (rank - 1) % size, (rank + 1) % size


def report():
    everything = comm.gather(seen)
    if rank == 0:
        print(*everything, sep="\n")


def case(function):
    seen[function.__name__] = repr(function())


def error_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except MPI.Exception as error:
        return error.Get_error_class()
    except Exception as error:
        return type(error).__name__


@case
def objects():
    cart = comm.Create_cart([size])
    return (
        pickle.loads(pickle.dumps(comm)) is comm,
        type(comm),
        type(cart),
        isinstance(cart, MPI.Intracomm),
        cart.free(),
    )


@case
def equal_signatures():
    data = np.arange(8.0) * (rank == 0)
    strided = MPI.DOUBLE.Create_vector(4, 1, 2).Commit()
    comm.Bcast([[data, 1, strided], data[:4], [data, 32, MPI.BYTE]][rank % 3])
    record = np.dtype([("a", "i4"), ("b", "f8")], align=True)
    pair = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.INT, MPI.DOUBLE]).Commit()
    twice = MPI.Datatype.Create_struct([1] * 4, [0, 8, 16, 24], [MPI.INT32_T, MPI.DOUBLE] * 2).Commit()
    records = np.ones(2, record)
    comm.Bcast([records, 1, twice] if rank else [records, pair])
    comm.Bcast(array.array("q", [1, 2]) if rank else [np.array([1, 2]), MPI.LONG])
    comm.Bcast(np.zeros(0, "f4" if rank else "i8"))
    return data, records, strided.Free(), pair.Free(), twice.Free()


@case
def ignored_arguments():
    table = np.full(size, rank)
    comm.Gather(MPI.IN_PLACE if rank == 1 else np.array([rank]), table if rank == 1 else np.zeros(7, "f4"), root=1)
    comm.Reduce(MPI.IN_PLACE if rank == 0 else table, table if rank == 0 else None, op=MPI.MAX)
    comm.Scatter(table if rank == 0 else "unused", MPI.IN_PLACE if rank == 0 else np.zeros(1, int))
    comm.barrier() if rank else comm.Barrier()
    return table


@case
def statuses_of_persistent_requests():
    pair = [comm.Send_init(np.ones(2), rank, 7), comm.Recv_init(np.zeros(2), rank, MPI.ANY_TAG)]
    MPI.Prequest.Startall(pair)
    MPI.Request.Waitall(pair, statuses := [])
    MPI.Prequest.Startall(pair)
    order = sorted(MPI.Request.Waitany(pair) for _ in pair)
    for request in pair:
        request.Free()
    return order, statuses[1].tag, statuses[1].Get_count()


@case
def vectors():
    counts = np.arange(size)
    own, table = np.full(rank, rank, "i4") if rank else np.array([]), np.zeros(counts.sum(), "i4")
    comm.Gatherv(own, [table, counts], 2)
    comm.Allgatherv(MPI.IN_PLACE, [table, (counts, None), MPI.INT])
    comm.Scatterv([table, list(counts)], MPI.IN_PLACE if rank == 2 else own, root=2)
    received = np.zeros(size * rank, "i4")
    comm.Ialltoallv([table, counts], [received, rank]).Wait()
    types = [MPI.INT64_T if (rank + peer) % 2 else MPI.DOUBLE for peer in range(size)]
    layout = ([1] * size, range(0, 8 * size, 8))
    comm.Alltoallw([bytes(8 * size), layout, types], [bytearray(8 * size), *layout, types])
    comm.Reduce_scatter(table, part := np.zeros(rank, "i4"), counts)
    comm.Reduce_scatter_block(MPI.IN_PLACE, np.ones(2 * size))
    return table, received, part


@case
def neighbours():
    line, around = comm.Create_cart([size], [False]), np.full(4, -1)
    line.Neighbor_allgather(np.full(2, rank), around)
    chain = comm.Create_dist_graph_adjacent([left], [right])
    chain.Neighbor_alltoallv(np.zeros(rank + 1), np.zeros(left + 1))
    return around, line.neighbor_alltoall([rank, -rank]), line.Free(), chain.Free()


@case
def persistent_in_any_order():
    if MPI.get_vendor()[0] == "Intel MPI":
        return "hangs, also without refcomm"
    one, two = np.ones(1), np.full(1, rank)
    try:
        requests = [comm.Allreduce_init(MPI.IN_PLACE, one), comm.Bcast_init(two, 1)]
    except NotImplementedError:
        return "needs MPI 4"
    for _ in range(2):
        MPI.Prequest.Startall(requests[:: -1 if rank else 1])
        MPI.Request.Waitall(requests)
    return one, two, [request.Free() for request in requests]


@case
def requests():
    results = [comm.sendrecv(rank, left, source=right)]
    for finish in ("waitall", "waitany", "waitsome", "testall", "testany", "testsome"):
        pending = [comm.irecv(tag=3), comm.isend(obj=finish, dest=np.int64(right), tag=3), MPI.REQUEST_NULL]
        while any(pending):
            getattr(MPI.Request, finish)(pending)
        comm.Barrier()
    sends = [comm.Isend(np.zeros(1, kind), right) for kind in ("i4", "f8")]
    first, second = comm.Irecv(np.zeros(9, "i4"), left), comm.Irecv(np.zeros(9), left)
    MPI.Request.Waitall([second, MPI.Request(first), *sends], statuses := [])
    results.append([status.Get_count() for status in statuses[:2]])
    unwanted = comm.Irecv(bytearray(1), tag=99)
    unwanted.Cancel()
    unwanted.Wait(status := MPI.Status())
    sent = comm.isend(rank, right, 6)
    return results, status.Is_cancelled(), comm.probe(tag=6), comm.mprobe(tag=6).recv(), sent.wait()


@case
def derived_communicators():
    half = comm.Split(rank % 2)
    bridge = half.Create_intercomm(0, comm, 1 - rank % 2)
    value = bridge.bcast(rank, (MPI.ROOT if half.rank == 0 else MPI.PROC_NULL) if rank % 2 == 0 else 0)
    copy, request = bridge.Merge(rank % 2).Idup()
    request.Wait()
    for _ in range(100):
        comm.Split(rank if rank else MPI.UNDEFINED).free()
    large = pkl5.Intracomm(copy)
    return value, bridge.allreduce(rank), large.allgather(rank), large.bcast(rank), copy.scan(1), copy.Free()


@case
def errors_on_one_rank():
    """Under --check, where a refused call has already been compared, on every rank."""
    errors = (rank if sys.argv[1] == "THREAD_MULTIPLE" else 0) or [
        error_of(comm.Allreduce, 1, 2),
        error_of(comm.Bcast, np.zeros(1), root=size),
        error_of(comm.Send, np.zeros(1), size),
        error_of(comm.send, lambda: 0, right),
        error_of(comm.Recv),
        error_of(comm.Barrier, 1),
        error_of(MPI.Request.Waitall, [1]),
    ]
    return errors, comm.allreduce(rank)


# These have no Python caller.
atexit.register(comm.Barrier)
atexit.register(comm.Dup)
atexit.register(comm.sendrecv, rank, right)
atexit.register(comm.recv)
atexit.register(comm.send, rank, right)
sys.exit(int(sys.argv[2]))
