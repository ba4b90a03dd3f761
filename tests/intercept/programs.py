"""Plain mpi4py programs with a fault in each, or with what only looks like one: programs.py NAME."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
last = rank == size - 1


def until_released():
    # On one line, so that a stack names that line whenever it is taken.
    while not os.access("go", os.F_OK): time.sleep(0.02)  # noqa: E701  # fmt: skip  # at: late


def through_c(name, *arguments, keep_the_gil=False):
    """Call MPI as a C library does. The arguments that are mpi4py objects go as handles."""
    library = (ctypes.PyDLL if keep_the_gil else ctypes.CDLL)(MPI.__file__)
    handle = ctypes.c_void_p if MPI._sizeof(comm) == 8 else ctypes.c_int
    return getattr(library, name)(*(handle(a.handle) if hasattr(a, "handle") else a for a in arguments))  # at: in C


def unlike_calls():
    if last:
        time.sleep(0.2)
        comm.Alltoallv([np.zeros(size), [1] * size], [np.zeros(size), [1] * size])  # at: long
    else:
        comm.Barrier()  # at: short


def silent_mismatches():
    """Each on a communicator of its own, which is freed, and all long gone from the ring by the end."""
    groups = [comm.Dup() for _ in range(3)]
    for step in range(10_200):
        odd = last and step == 10_150
        groups[0].Allreduce(MPI.IN_PLACE, np.zeros(4, "i4" if odd else "f4"))  # at: dtype
    groups[1].Iallreduce(MPI.IN_PLACE, data := np.zeros(4), MPI.MAX if rank == 0 else MPI.SUM).Wait()  # at: op
    groups[2].Bcast(data, root=rank if last else 0)  # at: root
    for group in groups:
        group.Free()
    for _ in range(50):
        comm.Barrier()


def silent_counts():
    one, two = comm.Dup(), comm.Dup()
    counts = [2, 3] if rank == 0 else None
    one.Gatherv(np.zeros(2), [np.zeros(5), counts] if counts else None)  # at: gatherv
    two.Allgather(np.zeros(2, "i4"), np.zeros(4, "f4"))  # at: own buffers
    if rank == 0:
        comm.Send(np.zeros(2), 1)
        comm.Send(np.zeros(2, "i8"), 1)  # at: send int
    else:
        comm.Recv(np.zeros(2), 0)
        comm.Irecv(np.zeros(2)).Wait()  # at: receive float


def unequal_counts():
    comm.Allreduce(MPI.IN_PLACE, np.zeros(100 if last else 200))  # at: count
    open(f"passed.{rank}", "w").close()


def mismatch_and_then_a_hang():
    comm.Allreduce(MPI.IN_PLACE, np.zeros(1), MPI.MAX if last else MPI.SUM)  # at: converged
    if not last:
        comm.Barrier()


def hidden_collective():
    if rank == 0:
        comm.gather("checkpoint")  # at: checkpoint
    comm.allreduce(1)  # at: first allreduce


def another_root():
    comm.Bcast(np.zeros(1), root=1 if last else 0)  # at: other root
    for _ in range(20):
        MPI.COMM_SELF.Barrier()


def uneven_input():
    for _ in range(5 if last else 6):
        comm.allreduce(1)  # at: loop


def one_raises():
    if rank == 0:
        raise KeyError("no such shard")  # at: raise
    comm.bcast(None)


def one_finalizes():
    if last:
        MPI.Finalize()
    else:
        comm.allreduce(1)


def one_exits_with_a_status():
    if last:
        with contextlib.suppress(SystemExit):
            sys.exit(3)
        sys.exit(5)  # at: exit
    comm.Barrier()


def one_aborts():
    if rank == 1:
        time.sleep(0.2)
        try:
            {}["shard"]  # at: lookup
        except KeyError:
            comm.Abort(7)  # at: abort
    elif rank == 2:
        until_released()
    comm.Barrier()


def mismatch_and_then_a_hard_exit():
    comm.Allreduce(MPI.IN_PLACE, np.zeros(1), MPI.MAX if last else MPI.SUM)
    MPI.Finalize()
    os._exit(0)


def collective_on_a_worker():
    if not last:
        threading.Thread(target=until_released, daemon=True).start()
        ThreadPoolExecutor().submit(comm.Barrier).result()  # at: submit


def cycle_of_workers():
    def listen():
        comm.recv(source=1 - rank)  # at: listen

    if last:
        ThreadPoolExecutor().submit(listen).result()
    else:
        (thread := threading.Thread(target=listen)).start()
        thread.join()


def late_in_a_subgroup():
    pair = comm.Create_cart([2, size // 2]).Sub([False, True])
    if last:
        until_released()
    pair.allreduce(1)  # at: pair
    comm.Barrier()


def one_is_stopped():
    comm.Barrier()  # at: before the stop
    if last:
        os.kill(os.getpid(), signal.SIGSTOP)
    comm.Barrier()


def one_crashes():
    if last:
        time.sleep(0.3)
        ctypes.string_at(0)
    comm.Barrier()


def ring_of_waits():
    """Each rank waits for the next in another way."""
    following, data = (rank + 1) % size, np.zeros(1 << 17)
    if rank == 0:
        from mpi4py.util import pkl5

        pkl5.Intracomm(comm).recv(source=following, tag=0)  # at: pkl5
    elif rank == 1:
        MPI.Request.Waitall([comm.isend(1, 3, tag=5), comm.Irecv(data, following)])  # at: waitall
    elif rank == 2:
        requests = [comm.Recv_init(data, following, tag) for tag in (1, 2)]  # at: persistent
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitany(requests)  # at: waitany
    else:
        comm.Sendrecv(data, following, 7, np.zeros(1), MPI.PROC_NULL)  # at: sendrecv


def groups_in_other_orders():
    groups = [MPI.Intracomm(comm.Split(0)), comm.Create_group(comm.group)]
    for group in groups[:: -1 if last else 1]:
        group.allreduce(1)  # at: order


def wrong_tag():
    if rank == 0:
        comm.ssend(1, 1, tag=1)  # at: tag one
    else:
        comm.recv(source=0, tag=2)  # at: tag two


def both_send_first():
    """With pkl5, after objects in several parts have passed through its matched probe."""
    from mpi4py.util import pkl5

    large = pkl5.Intracomm(comm)
    if last:
        assert [large.mprobe().recv() is None for _ in range(2)] == [True, False]
    else:
        large.send(None, 1)
        large.isend([np.zeros(2), np.ones(2)], 1).wait()
    (large if last else comm).send([np.zeros(2), np.ones(2)], 1 - rank, tag=1)  # at: small send
    comm.recv()


def both_poll():
    request = comm.irecv(source=1 - rank)
    while not request.test()[0]:
        time.sleep(0.01)


def fence_against_barrier():
    window = MPI.Win.Allocate(8, comm=comm)
    if last:
        window.Fence()  # at: fence
    comm.Barrier()


def lock_is_kept(for_ever=True):
    window = MPI.Win.Allocate(8, comm=comm)
    if rank == 0:
        window.Lock(1)  # at: lock
        window.Get(np.zeros(1), 1)
        window.Flush(1)
    comm.Barrier()
    if rank == 0 and not for_ever:
        until_released()
        window.Unlock(1)
    if rank == 1:
        window.Lock_all()
        window.Get(np.zeros(1), 1)
        window.Unlock_all()
    comm.Barrier()


def lock_is_held_for_long():
    lock_is_kept(for_ever=False)


def one_never_completes():
    window, everyone = MPI.Win.Allocate(8, comm=comm), comm.Get_group()
    if rank == 0:
        window.Post(everyone.Excl([0]))
        window.Wait()  # at: exposed
    else:
        window.Start(everyone.Incl([0]))
        if not last:
            window.Complete()
    comm.Barrier()


def one_skips_a_write():
    file = MPI.File.Open(comm, "rows", MPI.MODE_CREATE | MPI.MODE_WRONLY)
    if not last:
        file.Write_at_all(80 * rank, np.ones(10))  # at: write
    file.Close()


def barrier_against_an_untracked_call():
    if last:
        (request := comm.Precv_init(np.zeros(2), 2, 0, 0)).Start()
        request.Wait()  # at: partition
    comm.Barrier()


def all_hold_the_gil():
    through_c("MPI_Probe", MPI.ANY_SOURCE, 3, comm, ctypes.create_string_buffer(64), keep_the_gil=True)


def broadcasts_too_much(goes_on=False):
    other = comm.Dup()
    comm.Bcast(np.ones(8 if last else 4), root=size - 1)
    if goes_on:
        other.Barrier()


def broadcasts_too_much_and_goes_on():
    broadcasts_too_much(goes_on=True)


def loose_ends():
    for _ in range(3):
        comm.isend(1, 1 - rank)  # at: dropped
    for _ in range(3 - rank):
        comm.recv()


def finalizes_over_unreceived_messages():
    for tag in (4, 4, 5):
        comm.send(1, 1 - rank, tag)  # at: unreceived at the end
    MPI.Finalize()


class SlowToPickle:
    def __reduce__(self):
        time.sleep(1.8)
        return int, ()


class Farewell:
    def __init__(self, word, inner=None):
        self.word, self.inner = word, inner

    def __del__(self):
        comm.ssend(self.word, 0)  # at: farewell


def farewell_steps():
    try:
        yield
    finally:
        comm.ssend("generator", 0)


def last_words():
    """The last rank sends only as Python shuts down."""
    global kept, steps
    if last:
        kept = Farewell("outer", Farewell("inner"))
        next(steps := farewell_steps())
        atexit.register(comm.ssend, "late handler", 0)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    else:
        print([comm.recv(source=1) for _ in range(5)])


def words_never_said():
    """Python never finalizes what a daemon thread holds, so the plain program hangs."""
    if last:
        holder = threading.Thread(target=threading.Event().wait, daemon=True)
        holder.held = Farewell("held")
        holder.start()
    else:
        comm.recv(source=1)  # at: never said


def last_words_unheard():
    global kept
    if last:
        kept = Farewell("unheard")


def looks_like_faults():
    """Each part lasts long enough for a verdict, if there were to be one."""
    other = 1 - rank
    # A cycle of sends, but both are still pickling.
    comm.send(SlowToPickle(), other)
    assert comm.recv() == 0
    # One rank makes a collective through C, and so numbers the rest differently.
    mixed = comm.Dup()
    if last:
        through_c("MPI_Barrier", mixed)
        time.sleep(1.8)
    else:
        mixed.Barrier()
    mixed.Allreduce(MPI.IN_PLACE, np.zeros(1))
    # The send is complete though its receiver waits for something else; and one of the two will do.
    if rank == 0:
        threading.Thread(target=comm.recv, kwargs={"source": 1, "tag": 9}).start()
        done = MPI.Grequest.Start()
        threading.Timer(1.8, done.Complete).start()
        never = comm.irecv(source=1, tag=8)
        assert MPI.Request.Waitany([never, done]) == 1
        never.Cancel()
        never.Wait()
        threading.Timer(1.8, comm.send, (1, 0, 4)).start()
        comm.send(None, 1)
        # The other rank has finished by now.
        assert comm.recv(tag=4) == 1
    else:
        comm.recv(source=0)
        comm.send(None, 0, 9)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
