"""Plain mpi4py programs that give wrong numbers, and what only looks like one: programs.py NAME."""

import array
import gc
import sys
import time
import weakref

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
last = rank == size - 1


def total(value):
    comm.Allreduce(MPI.IN_PLACE, values := np.array([value]))  # at: helper
    return values[0]


def swapped_once_in_a_long_run():
    loss, count = np.ones(1), np.ones(1)
    for step in range(8000):
        if last and step == 3000:
            comm.Allreduce(count.copy(), count, MPI.MAX)  # at: early
        comm.Allreduce(loss.copy(), loss, MPI.MAX)  # at: loss
        if not (last and step == 3000):
            comm.Allreduce(count.copy(), count, MPI.MAX)


def swapped_callers():
    if last:
        total(1.0)  # at: caller
    total(2.0)
    if not last:
        total(1.0)


def skipped_long_ago():
    for step in range(6000):
        if not (last and step == 10):
            comm.allreduce(1)  # at: skipped
        comm.allreduce(2)  # at: next


def declared_double():
    comm.Allreduce(MPI.IN_PLACE, [np.array([-1, 4]), MPI.DOUBLE])  # at: declared


def fortran_block():
    comm.Allgather(np.ones((2, 3), order="F"), np.zeros((2 * size, 3)))  # at: block


def fortran_on_the_root():
    comm.Bcast(np.ones((2, 3), order="C" if rank else "F"))  # at: root


def fortran_message():
    if rank == 0:
        comm.Send(np.ones((2, 3), order="F"), 1)  # at: message
    elif rank == 1:
        comm.Recv(np.ones((2, 3)), 0)


def reads_past_the_allocation():
    for count in (2, 4, 5):
        comm.Sendrecv([np.ones(4), count, MPI.DOUBLE], rank, recvbuf=np.zeros(8))  # at: reads


def writes_past_the_view():
    comm.Gatherv(np.ones(6), [np.zeros(6 * size)[:8], [6] * size, MPI.DOUBLE])  # at: view


def writes_past_the_allocation():
    memory = np.zeros(6 * size)
    for start in (0, 1):
        comm.Gatherv(np.ones(6), [memory[start:][:8], [6] * size, MPI.DOUBLE])  # at: allocation


def receives(count, blocks):
    room = [np.zeros(4), 1000, MPI.DOUBLE]
    if rank == 0:
        comm.Send(np.ones(count), 1)
    elif rank == 1:
        comm.Recv(room, 0) if blocks else MPI.Request.Waitall([comm.Irecv(room, 0)])  # at: room
        assert room[0].all()


def offers_too_much_room():
    receives(4, blocks=False)


def receives_too_much():
    # Open MPI writes a message of over 4 KiB whole before it says that it was too long.
    receives(100, blocks=True)


def receives_too_much_later():
    receives(100, blocks=False)


def puts_past_the_window():
    window = MPI.Win.Create(np.zeros(8 if rank == 0 else 4), 8, comm=comm)
    window.Fence()
    for start in range(3) if rank == 0 else ():
        window.Put(np.ones(3), 1, start)  # at: put
    window.Fence()


def puts_another_type():
    window = MPI.Win.Create(np.zeros(4), 8, comm=comm)
    window.Fence()
    if rank == 0:
        window.Accumulate(np.ones(4, int), 1)  # at: accumulate
    window.Fence()
    window.Free()


def changes_a_persistent_send():
    values = np.ones(4)
    request = comm.Send_init(values, 1) if rank == 0 else comm.Recv_init(values, 0)  # at: persistent
    for step in range(3 * (rank < 2)):
        request.Start()
        values += rank == 0 and step == 2
        request.Wait()
        values += 1


def changes_a_sent_column():
    grid, column = np.ones((4, 4)), MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
    if rank == 0:
        requests = [comm.Isend([grid, (1, 0), column], 1) for _ in range(2)]  # at: column
        grid[3, 0] = 2
        MPI.Request.Waitall(requests)
    for _ in range(2 * (rank == 1)):
        comm.Recv(np.zeros(4), 0)


def shifts_in_one_array():
    values = np.ones(9)
    comm.Sendrecv(values[:-1], rank, recvbuf=values[1:] if last else np.zeros(8))  # at: shift


def two_arrays_by_their_addresses():
    one, other = np.ones(2), np.full(2, rank)
    offsets = [0, MPI.Get_address(other) - MPI.Get_address(one)]
    both = MPI.Datatype.Create_struct([2, 2], offsets, [MPI.DOUBLE, MPI.INT64_T]).Commit()
    comm.Bcast([one, 1, both])  # at: addresses
    assert not other.any()


def nan_in_a_matrix():
    for step in range(5):
        values = np.ones((3, 4))
        values[2, 1] = np.nan if last and step == 3 else 1
        comm.Iallreduce(MPI.IN_PLACE, values).Wait()  # at: nan


def nan_in_an_object():
    comm.allreduce(float("nan") if last else 1.0)  # at: object


def overflow():
    comm.Reduce(np.full(2, 3e38, np.float32), np.zeros(2, np.float32))  # at: overflow


def dropped_requests():
    """Their buffers live for as long as MPI needs them, and no longer."""
    buffers = []

    def filled(value):
        buffers.append(weakref.ref(values := np.full(50_000, float(value))))
        return values

    result, gate = np.zeros(50_000), comm.Dup()
    if rank == 0:
        comm.Isend(filled(1), 1)
        comm.Isend(filled(2), 1).Free()
        comm.isend(np.full(50_000, 3.0), 1)
        request = comm.Iallreduce(filled(4), result)
        gc.collect()
        litter = [np.full(50_000, -1.0) for _ in range(8)]
        assert all(buffer() is not None for buffer in buffers) and litter
    gate.Barrier()
    if rank == 1:
        for value in (1, 2):
            comm.Recv(result, 0)
            assert set(result) == {value}
        assert set(comm.recv(source=0)) == {3}
    (comm.Iallreduce(np.zeros(50_000), result) if rank else request).Wait()
    assert set(result) == {4}
    while any(buffer() is not None for buffer in buffers):
        time.sleep(0.01)
        comm.Isend(b"", rank, 9).Wait(comm.Recv(bytearray(), rank, 9))


def requests_that_leave_mpi4pys_sight():
    class Copy(MPI.Request):
        pass

    other = comm.Dup()
    if rank == 0:
        other.Isend(np.ones(50_000), 1).Free()
        request = other.Send_init(np.full(50_000, 2.0), 1)
        request.Start()
        request.Free()
        del request
        assert [np.zeros(50_000) for _ in range(4)]
    comm.Barrier()
    for value in (1, 2) if rank == 1 else ():
        other.Recv(values := np.zeros(50_000), 0)
        assert set(values) == {value}
    other.Disconnect()
    file = MPI.File.Open(MPI.COMM_SELF, f"file{rank}", MPI.MODE_CREATE | MPI.MODE_RDWR)
    for _ in range(3):
        Copy(file.Iwrite_at(0, np.ones(4))).Wait()
        time.sleep(0.01)
    file.Close()


def reads_too_much_of_a_file():
    file = MPI.File.Open(MPI.COMM_SELF, __file__)
    file.Read_at(0, [np.zeros(4), 400 if last else 4, MPI.DOUBLE])  # at: file


def nan_in_a_persistent_collective():
    request = comm.Allreduce_init(values := np.ones(2), np.zeros(2))  # at: init
    for _ in range(3):
        request.Start()
        request.Wait()
        values[1] = np.nan if last else 1


def fixed_roles():
    for root in [*range(size)] * 2:
        if rank == root:
            comm.bcast(1, root)
            comm.Barrier()
        else:
            comm.bcast(None, root)
            comm.Barrier()
    sides = comm.Split(rank % 2).Create_intercomm(0, comm, 1 - rank % 2)
    for side in range(2):
        if side == rank % 2:
            sides.allgather(rank)
        else:
            sides.allgather(None)
    for _ in range(3):
        if rank == 0:
            comm.allreduce(0)
        else:
            comm.allreduce(rank)
        comm.allreduce(rank)


def look_alikes():
    right, left = (rank + 1) % size, (rank - 1) % size
    # A view as a pointer, receives that interleave, and a column that changes beside those that are under way.
    grid, column = np.full((4, 4), float(rank)), MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
    requests = [comm.Irecv([grid[0, at:], 1, column], left) for at in (0, 1)]
    requests += [comm.Isend([grid[0, 2:], 1, column], right) for _ in range(2)]
    grid[:, 3] = np.nan
    MPI.Request.Waitall(requests)
    assert grid[:, :3].tolist() == [[left, left, rank]] * 4
    comm.Bcast([np.ones(9)[1:2], 8, MPI.DOUBLE])
    # Bytes, a complex number as two reals, a transposed block, and counts that MPI ignores off the root.
    comm.Bcast([np.full(2, np.nan), MPI.BYTE])
    comm.Bcast([bytearray(16), MPI.DOUBLE])
    comm.Allreduce(MPI.IN_PLACE, [np.ones(2, complex), MPI.DOUBLE])
    comm.Allgather(np.ones((2, 3), order="F"), np.zeros((size, 3, 2)))
    comm.Gatherv(np.ones(2), [np.zeros(2 * size if rank == 0 else 1), [2] * size, MPI.DOUBLE])
    # Garbage that is only written, and an infinity as the start of a search.
    comm.Bcast(np.full(3, np.nan if rank else 1.0))
    whole = np.full(size, np.nan)
    whole[rank] = 1
    comm.Allgather(MPI.IN_PLACE, whole)
    comm.Allreduce(MPI.IN_PLACE, np.array([np.inf]), MPI.MIN)
    assert comm.allreduce(-np.inf, MPI.MAX) < 0
    comm.Sendrecv([array.array("d"), 0, MPI.DOUBLE], right, recvbuf=[array.array("d"), 0, MPI.DOUBLE])
    comm.Ireduce_scatter_block(MPI.IN_PLACE, np.ones(2 * size)).Wait()
    comm.Sendrecv_replace(whole, right, source=left)
    comm.Send([np.full(1, np.nan), 9, MPI.DOUBLE], MPI.PROC_NULL)
    whole[:] = [np.nan, *range(1, size)]
    comm.Scatter(whole, np.zeros(1) if rank else MPI.IN_PLACE)
    # One helper for two transpositions, an empty message of another type, and a datatype that is freed early.
    for shape in ((2, 3), (3, 2)):
        comm.Sendrecv(np.ones(shape, order="F"), right, 1, np.ones(shape[::-1]), left)
    pair = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.DOUBLE, MPI.INT]).Commit()
    comm.Sendrecv(np.zeros(0, "i4"), right, 2, [bytearray(16), pair], left)
    request = comm.Send_init([np.ones(16), 1, column], right)
    column.Free()
    request.Start()
    arrival = comm.Irecv(row := np.zeros(4), left)
    while not arrival.Get_status():
        pass
    comm.Bcast(row)
    MPI.Request.Waitall([request, arrival])
    request.Free()
    # A buffer is the program's again after a flush.
    window, value = MPI.Win.Allocate(32, 8, comm=comm), np.zeros(1)
    window.Lock_all()
    for start in range(4):
        window.Put(value, right, start)
        window.Flush(right)
        value += 1
    window.Unlock_all()
    window.Free()


globals()[sys.argv[1]]()
print("ran to the end")
