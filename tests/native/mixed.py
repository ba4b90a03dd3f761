"""Makes every tracked call, through C on some ranks and through mpi4py on the others: `mixed.py FORM`.

FORM is "plain" or "large". The C calls go through ctypes, with the types that the MPI's own header has.
"""

import ctypes
import sys
import time

import numpy as np
from mpi4py import MPI

from refcomm.integrations.native.functions import FUNCTIONS

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
left, right = (rank - 1) % size, (rank + 1) % size
library = ctypes.PyDLL(MPI.__file__)
IN_C = rank % 2 == 0
LARGE = sys.argv[1] == "large" and hasattr(library, "MPI_Bcast_c")
Handle = ctypes.c_int if MPI._sizeof(world) == 4 else ctypes.c_void_p
HANDLES = np.dtype(Handle)
IGNORE = int(Handle is ctypes.c_int)
INT, SUM, INFO = MPI.INT, MPI.SUM, MPI.INFO_NULL


def out(target):
    """The address of an mpi4py object's handle."""
    return MPI._addressof(target)


def c(name, *arguments):
    def convert(value):
        return ctypes.c_long(
            value.__array_interface__["data"][0]
            if isinstance(value, np.ndarray)
            else int(getattr(value, "handle", value))
        )

    assert name in FUNCTIONS, name
    symbol = f"MPI_{name}_c" if LARGE and hasattr(library, f"MPI_{name}_c") else f"MPI_{name}"
    assert getattr(library, symbol)(*map(convert, arguments)) == 0, name


def ints(*values):
    return np.array(values, np.int32)


def counts(values):
    return np.array(values, np.int64 if LARGE else np.int32)


def vector(sizes):
    """A buffer as C takes it, and as mpi4py does."""
    data, starts = np.arange(sum(sizes) + 1, dtype=np.int32), np.cumsum([0, *sizes[:-1]]).tolist()
    return (data, counts(sizes), counts(starts), INT), [data, list(sizes), starts, INT]


def block(count, parts=1):
    data = np.arange(count * parts, dtype=np.int32)
    return (data, count, INT), data


def mixed_types(sizes, is_among_neighbours=False):
    data, starts = np.zeros(sum(sizes) + 1, np.int32), (4 * np.cumsum([0, *sizes[:-1]])).tolist()
    places = np.array(starts, np.int64) if is_among_neighbours else counts(starts)
    types = np.array([INT.handle] * len(sizes), np.uint64).astype(HANDLES)
    return (data, counts(sizes), places, types), [data, list(sizes), starts, [INT] * len(sizes)]


def collectives():
    ring = world.Create_dist_graph_adjacent([left], [right])
    uneven, pairs = [1 + peer for peer in range(size)], [(rank + peer) % 3 for peer in range(size)]
    # What MPI ignores on a rank is garbage there.
    garbage = ((8, 8, 8, 8), None)
    one, zero = ((1,), 1), ((0,), 0)
    cases = [
        ("Barrier",),
        ("Bcast", block(3), one),
        ("Gather", block(2), block(2, size) if rank == 1 else (garbage[0][:3], None), one),
        ("Gather", block(2) if rank else ((MPI.IN_PLACE, 8, 8), MPI.IN_PLACE), block(2, size), zero),
        ("Gatherv", block(1 + rank), garbage if rank else vector(uneven), zero),
        ("Scatter", block(2, size), block(2), zero),
        ("Scatterv", garbage if rank else vector(uneven), block(1 + rank), zero),
        ("Allgather", block(2), block(2, size)),
        ("Allgatherv", block(1 + rank), vector(uneven)),
        ("Allgatherv", ((MPI.IN_PLACE, 0, MPI.DATATYPE_NULL), MPI.IN_PLACE), vector(uneven)),
        ("Alltoall", block(2, size), block(2, size)),
        ("Alltoallv", vector(pairs), vector(pairs)),
        ("Alltoallw", mixed_types(pairs), mixed_types(pairs)),
        ("Neighbor_allgather", block(2), block(2)),
        ("Neighbor_alltoall", block(2), block(2)),
        ("Neighbor_allgatherv", block(1 + rank), vector([1 + left])),
        ("Neighbor_alltoallv", vector([1 + rank]), vector([1 + left])),
        ("Neighbor_alltoallw", mixed_types([1 + rank], True), mixed_types([1 + left], True)),
    ]
    data, room = np.ones(sum(uneven) * 2, np.int32), np.ones(2, np.int32)
    operands = [((data, room, 2, INT), data[:2]), ((), room), ((SUM,), SUM)]
    cases += [("Reduce", *operands, one), *((name, *operands) for name in ("Allreduce", "Scan", "Exscan"))]
    cases.append(("Reduce_scatter_block", (operands[0][0], data[: 2 * size]), *operands[1:]))
    share = np.ones(1 + rank, np.int32)
    cases.append(
        (
            "Reduce_scatter",
            ((data, share), data[: sum(uneven)]),
            ((), share),
            ((counts(uneven), INT), uneven),
            operands[2],
        )
    )

    for name, *arguments in cases:
        comm = ring if name.startswith("Neighbor") else world
        in_c, in_python = [value for pair in arguments for value in pair[0]], [pair[1] for pair in arguments]
        later, request, persistent = f"I{name.lower()}", MPI.Request(), MPI.Prequest()
        if IN_C:
            c(name, *in_c, comm)
            c(later, *in_c, comm, out(request))
            c("Wait", out(request), IGNORE)
            c(f"{name}_init", *in_c, comm, INFO, out(persistent))
            c("Start", out(persistent))
            c("Waitall", 1, out(persistent), IGNORE)
            c("Request_free", out(persistent))
        else:
            getattr(comm, name)(*in_python)
            getattr(comm, later)(*in_python).Wait()
            (persistent := getattr(comm, f"{name}_init")(*in_python)).Start()
            persistent.Wait()
            persistent.Free()


def messages():
    """Here every rank uses C, and the counters show at the end whether each message was counted once."""
    data, room, flag, index, indices = ints(7), ints(0, 0), ints(0), ints(0), ints(0, 0)
    requests, statuses = np.zeros(2, HANDLES), np.zeros(16, np.int32)
    MPI.Attach_buffer(bytearray(4096))

    def until(name, *arguments, done):
        while c(name, *arguments) or not done():
            pass

    def all_are_null():
        return all(int(handle) == Handle(MPI.REQUEST_NULL.handle).value for handle in requests)

    completions = {
        "Waitall": (2, requests, statuses),
        "Waitany": (2, requests, index, statuses),
        "Waitsome": (2, requests, index, indices, statuses),
        "Testall": (2, requests, flag, statuses),
        "Testany": (2, requests, index, flag, statuses),
        "Testsome": (2, requests, index, indices, statuses),
    }
    for (name, arguments), send in zip(completions.items(), ("Isend", "Issend", "Ibsend") * 2, strict=True):
        c(send, data, 1, INT, right, 3, world, requests)
        c("Irecv", room, 2, INT, MPI.ANY_SOURCE, MPI.ANY_TAG, world, requests[1:])
        until(name, *arguments, done=all_are_null)
    for send in ("Send", "Ssend", "Bsend", "Rsend"):
        request = world.Irecv(room, left, 4)
        world.Barrier()
        c(send, data, 1, INT, right, 4, world)
        until("Request_get_status", request, flag, IGNORE, done=flag.item)
        until("Test", out(request), flag, IGNORE, done=flag.item)
    c("Send_init", data, 1, INT, right, 5, world, requests)
    c("Recv_init", room, 1, INT, left, 5, world, requests[1:])
    statuses = np.zeros((2, MPI._sizeof(MPI.Status) // 4), np.int32)
    for wanted in (IGNORE, statuses):
        c("Startall", 2, requests)
        c("Waitall", 2, requests, wanted)
    assert 5 in statuses[1], "the tag"
    c("Request_free", requests)
    c("Request_free", requests[1:])
    c("Sendrecv", data, 1, INT, right, 6, room, 2, INT, left, MPI.ANY_TAG, world, statuses)
    c("Sendrecv", data, 1, INT, MPI.PROC_NULL, 6, room, 2, INT, MPI.PROC_NULL, 6, world, IGNORE)
    c("Sendrecv_replace", data, 1, INT, right, 7, left, 7, world, IGNORE)
    c("Isendrecv", data, 1, INT, right, 8, room, 1, INT, left, 8, world, requests)
    c("Wait", requests, IGNORE)
    c("Isendrecv_replace", data, 1, INT, right, 8, left, 8, world, requests)
    c("Wait", requests, IGNORE)
    for _ in range(3):
        world.Bsend(data, right, 9)
    message = MPI.Message()
    until("Iprobe", left, 9, world, flag, IGNORE, done=flag.item)
    c("Probe", left, 9, world, IGNORE)
    c("Recv", room, 1, INT, MPI.ANY_SOURCE, 9, world, statuses)
    c("Mprobe", MPI.ANY_SOURCE, 9, world, out(message), statuses)
    message.Recv(room)
    until("Improbe", left, 9, world, flag, out(message), IGNORE, done=flag.item)
    message.Recv(room)
    c("Irecv", room, 1, INT, left, 10, world, requests)
    c("Cancel", requests)
    c("Wait", requests, statuses)
    c("Buffer_detach", np.zeros(1, np.int64), np.zeros(1, np.int64))


def communicators():
    def make(name, arguments, in_python, kind=MPI.Intracomm):
        made = kind()
        c(name, *arguments, out(made)) if IN_C else (made := in_python())
        if made:
            made.Barrier()
        return made

    everyone, odd, line = world.Get_group(), rank % 2, (ints(*range(1, size + 1)), ints(*range(1, size), 0))
    unweighted = int(MPI.UNWEIGHTED)
    cart = make("Cart_create", (world, 1, ints(size), ints(1), 0), lambda: world.Create_cart([size], [1]), MPI.Cartcomm)
    half = make("Comm_split", (world, rank < 2, 0), lambda: world.Split(rank < 2))
    other = 2 * (rank < 2)
    inter = make(
        "Intercomm_create", (half, 0, world, other, 1), lambda: half.Create_intercomm(0, world, other, 1), MPI.Intercomm
    )
    made = [
        make("Comm_dup", (world,), world.Dup),
        make("Comm_dup_with_info", (world, INFO), lambda: world.Dup(INFO)),
        make("Comm_create", (world, everyone.Excl([0])), lambda: world.Create(everyone.Excl([0]))),
        make("Comm_create_group", (world, everyone, 4), lambda: world.Create_group(everyone, 4)),
        make(
            "Comm_split_type",
            (world, MPI.COMM_TYPE_SHARED, odd, INFO),
            lambda: world.Split_type(MPI.COMM_TYPE_SHARED, odd),
        ),
        make("Cart_sub", (cart, ints(1)), lambda: cart.Sub([1])),
        make("Graph_create", (world, size, *line, 0), lambda: world.Create_graph(*(part.tolist() for part in line))),
        make(
            "Dist_graph_create",
            (world, 1, ints(rank), ints(1), ints(right), unweighted, INFO, 0),
            lambda: world.Create_dist_graph([rank], [1], [right]),
        ),
        make(
            "Dist_graph_create_adjacent",
            (world, 1, ints(left), unweighted, 1, ints(right), unweighted, INFO, 0),
            lambda: world.Create_dist_graph_adjacent([left], [right]),
        ),
        make("Intercomm_merge", (inter, rank < 2), lambda: inter.Merge(rank < 2)),
    ]
    later, request = MPI.Intracomm(), MPI.Request()
    if IN_C:
        c("Comm_idup", world, out(later), out(request))
    else:
        later, request = world.Idup()
    request.Wait()
    later.Barrier()
    for comm in filter(None, (*made, later, inter, half, cart)):
        c("Comm_free", out(comm)) if rank < 2 else comm.Free()


def windows():
    memory, window, flag, base = np.zeros(4), MPI.Win(), ints(0), np.zeros(1, np.int64)
    sources, targets = (world.Get_group().Incl([peer]) for peer in (left, right))

    def call(method, *arguments, in_c=None):
        c(f"Win_{method.lower()}", *in_c or arguments, window) if IN_C else getattr(window, method)(*arguments)

    for name, arguments, in_python in (
        ("Win_allocate_shared", (32, 8, INFO, world, base), lambda: MPI.Win.Allocate_shared(32, 8, INFO, world)),
        ("Win_create_dynamic", (INFO, world), lambda: MPI.Win.Create_dynamic(comm=world)),
        ("Win_create", (memory, 32, 8, INFO, world), lambda: MPI.Win.Create(memory, comm=world)),
        ("Win_allocate", (32, 8, INFO, world, base), lambda: MPI.Win.Allocate(32, 8, comm=world)),
    ):
        if window:
            c("Win_free", out(window)) if IN_C else window.Free()
        c(name, *arguments, out(window)) if IN_C else (window := in_python())
        call("Fence", MPI.MODE_NOSUCCEED)
    for tests in (False, True):
        call("Post", sources, 0)
        call("Start", targets, 0)
        window.Put(memory, right)
        call("Complete")
        while tests and not (c("Win_test", window, flag) or flag[0] if IN_C else window.Test()):
            pass
        if not tests:
            call("Wait")
    world.Barrier()
    call("Lock", 0, MPI.LOCK_EXCLUSIVE, 0, in_c=(MPI.LOCK_EXCLUSIVE, 0, 0))
    call("Flush", 0)
    call("Flush_local", 0)
    call("Unlock", 0)
    call("Lock_all", 0)
    call("Flush_all")
    call("Flush_local_all")
    call("Unlock_all")
    c("Win_free", out(window)) if IN_C else window.Free()


def files():
    file, request, data, mode = MPI.File(), MPI.Request(), ints(rank), MPI.MODE_CREATE | MPI.MODE_RDWR
    c("File_open", world, np.frombuffer(b"data\0", "u1"), mode, INFO, out(file)) if IN_C else (
        file := MPI.File.Open(world, "data", mode)
    )

    def call(method, in_c, *arguments):
        c(f"File_{method.lower()}", file, *in_c) if IN_C else getattr(file, method)(*arguments)

    call("Set_size", [64], 64)
    call("Preallocate", [64], 64)
    call("Set_atomicity", [0], False)
    call("Set_view", [0, INT, INT, np.frombuffer(b"native\0", "u1"), INFO], 0, INT, INT)
    for verb in ("Write", "Read"):
        call("Seek_shared", [0, MPI.SEEK_SET], 0, MPI.SEEK_SET)
        for form, offset in (("all", []), ("at_all", [rank]), ("ordered", [])):
            call(f"{verb}_{form}", [*offset, data, 1, INT, IGNORE], *offset, data)
            call(f"{verb}_{form}_begin", [*offset, data, 1, INT], *offset, data)
            call(f"{verb}_{form}_end", [data, IGNORE], data)
            if form != "ordered" and IN_C:
                c(f"File_i{verb.lower()}_{form}", file, *offset, data, 1, INT, out(request))
                c("Waitall", 1, out(request), IGNORE)
            elif form != "ordered":
                MPI.Request.Waitall([getattr(file, f"I{verb.lower()}_{form}")(*offset, data)])
        call("Sync", [])
    # As PnetCDF does on a rank that has nothing to write.
    file.Write_all(data[:0]) if rank == 0 else file.Write_at_all(rank, data)
    c("File_close", out(file)) if IN_C else file.Close()


# As in a finalizer, where nothing can be imported.
loaded = sys.modules.copy(), sys.meta_path
sys.modules.clear()
sys.meta_path = None
for part in (collectives, messages, communicators, windows, files):
    part()
    world.Barrier()
# Long enough for the watchdogs to be asked for their records.
time.sleep(2.5 * (rank == 0))
world.Barrier()
sys.modules.update(loaded[0])
sys.meta_path = loaded[1]
if rank == 0:
    print("done")
