"""Errors that one rank makes alone: in an argument, in the life of a handle, or with a buffer that MPI is using."""

import numpy as np
from mpi4py import MPI


def invalid_buffer(comm, faulty):
    """CorrBench ArgError Buffer; MBI InvalidBuffer."""
    if comm.rank == 0:
        comm.Send([None if faulty else np.ones(4), 4, MPI.DOUBLE], 1)  # at: invalid_buffer
    else:
        comm.Recv(np.zeros(4), 0)


def negative_count(comm, faulty):
    """CorrBench ArgError Count."""
    if comm.rank == 0:
        comm.Send([np.ones(4), -4 if faulty else 4, MPI.DOUBLE], 1)  # at: negative_count
    else:
        comm.Recv(np.zeros(4), 0)


def count_exceeds_buffer(comm, faulty):
    """CorrBench ArgError Count."""
    if comm.rank == 0:
        comm.Send([np.ones(4 if faulty else 8), 8, MPI.DOUBLE], 1)  # at: count_exceeds_buffer
    else:
        comm.Recv(np.zeros(8), 0)


def invalid_rank(comm, faulty):
    """CorrBench ArgError Rank; MBI InvalidSrcDest."""
    if comm.rank == 0:
        comm.Send(np.ones(4), comm.size if faulty else 1)  # at: invalid_rank
    else:
        comm.Recv(np.zeros(4), 0)


def invalid_root(comm, faulty):
    """CorrBench ArgError Root; MBI InvalidRoot."""
    comm.Bcast(np.ones(4), comm.size if faulty else 0)  # at: invalid_root


def invalid_tag(comm, faulty):
    """CorrBench ArgError Tag; MBI InvalidTag."""
    if comm.rank == 0:
        comm.Send(np.ones(4), 1, -5 if faulty else 5)  # at: invalid_tag
    else:
        comm.Recv(np.zeros(4), 0)


def invalid_communicator(comm, faulty):
    """CorrBench ArgError Communicator; MBI InvalidCommunicator."""
    (MPI.COMM_NULL if faulty else comm).Bcast(np.ones(4), 0)  # at: invalid_communicator


def invalid_datatype(comm, faulty):
    """CorrBench ArgError Type; MBI InvalidDatatype."""
    comm.Bcast([np.ones(4), 4, MPI.DATATYPE_NULL if faulty else MPI.DOUBLE], 0)  # at: invalid_datatype


def invalid_op(comm, faulty):
    """CorrBench ArgError Op; MBI InvalidOperator."""
    comm.Reduce(np.ones(4), np.zeros(4), MPI.REPLACE if faulty else MPI.SUM, 0)  # at: invalid_op


def invalid_constructor_argument(comm, faulty):
    """CorrBench ArgError TypeVector, TypeContiguous, TypeCreateStruct, WinCreate; MBI InvalidOtherArg."""
    grid = comm.Create_cart([-2 if faulty else 2, 1])  # at: invalid_constructor_argument
    grid.Free()


def datatype_unlike_buffer(comm, faulty):
    """CorrBench ArgError Type; MBI ActualDatatype."""
    comm.Bcast([np.ones(4, np.int64 if faulty else np.float64), MPI.DOUBLE], 0)  # at: datatype_unlike_buffer


def wrong_datatype_layout(comm, faulty):
    """CorrBench ArgError Stride, Displacements.

    The stride is in elements where it should be in bytes, so the items overlap.
    """
    matrix = np.ones((4, 4))
    column = MPI.DOUBLE.Create_hvector(4, 1, 4 if faulty else matrix.strides[0]).Commit()
    comm.Bcast([matrix, 1, column], 0)  # at: wrong_datatype_layout
    column.Free()


def uncommitted_datatype(comm, faulty):
    """CorrBench MisplacedCall TypeCommit."""
    row = MPI.DOUBLE.Create_contiguous(4)
    if not faulty:
        row.Commit()
    comm.Bcast([np.ones(4), 1, row], 0)  # at: uncommitted_datatype
    row.Free()


def missing_wait(comm, faulty):
    """CorrBench MissingCall Wait, IBcast; MBI MissingWait."""
    data = np.ones(4)
    if comm.rank == 0:
        request = comm.Isend(data, 1)  # at: missing_wait
        if not faulty:
            request.Wait()
    else:
        comm.Recv(data, 0)
    comm.Barrier()  # The buffer must outlive the send, or that would be a second fault.


def missing_start(comm, faulty):
    """MBI MissingStart."""
    if comm.rank == 0:
        request = comm.Send_init(np.ones(4), 1)  # at: missing_start
        if not faulty:
            request.Start()
        request.Wait()
        request.Free()
    else:
        comm.Recv(np.zeros(4), 0)


def request_leak(comm, faulty):
    """MBI RequestLeak."""
    if comm.rank == 0:
        request = comm.Send_init(np.ones(4), 1)  # at: request_leak
        request.Start()
        request.Wait()
        if not faulty:
            request.Free()
    else:
        comm.Recv(np.zeros(4), 0)


def communicator_leak(comm, faulty):
    """MBI CommunicatorLeak."""
    copy = comm.Dup()  # at: communicator_leak
    if not faulty:
        copy.Free()


def datatype_leak(comm, faulty):
    """MBI DatatypeLeak, TypeLeak."""
    row = MPI.DOUBLE.Create_contiguous(4).Commit()  # at: datatype_leak
    if not faulty:
        row.Free()


def group_leak(comm, faulty):
    """MBI GroupLeak."""
    group = comm.Get_group()  # at: group_leak
    if not faulty:
        group.Free()


def op_leak(comm, faulty):
    """MBI OperatorLeak."""
    keep_last = MPI.Op.Create(lambda *_: None)  # at: op_leak
    if not faulty:
        keep_last.Free()


def send_buffer_written(comm, faulty):
    """CorrBench MisplacedCall Wait; MBI LocalConcurrency."""
    data = np.ones(4)
    if comm.rank == 0:
        request = comm.Isend(data, 1)  # at: send_buffer_written
        if faulty:
            data[0] = 7
        request.Wait()
    else:
        comm.Recv(data, 0)


def receive_buffer_written(comm, faulty):
    """MBI LocalConcurrency."""
    data = np.ones(4)
    if comm.rank == 0:
        request = comm.Irecv(data, 1)  # at: receive_buffer_written
        if faulty:
            data[0] = 7
        request.Wait()
    else:
        comm.Send(data, 0)


def collective_buffer_written(comm, faulty):
    """MBI LocalConcurrency."""
    data = np.ones(4)
    request = comm.Iallreduce(data, np.zeros(4))  # at: collective_buffer_written
    if faulty:
        data[0] = 7
    request.Wait()


def overlapping_receives(comm, faulty):
    """CorrBench ArgMismatch buffer-overlap."""
    data = np.ones(8)
    if comm.rank == 0:
        first = comm.Irecv(data[:4], 1)
        second = comm.Irecv(data[2:6] if faulty else data[4:], 1)  # at: overlapping_receives
        MPI.Request.Waitall([first, second])
    else:
        comm.Send(data[:4], 0)
        comm.Send(data[4:], 0)
