"""Errors between ranks: arguments that disagree, and calls that are missing or out of order."""

import time

import numpy as np
from mpi4py import MPI


def tag_mismatch(comm, faulty):
    """CorrBench ArgMismatch Tag; MBI TagMatching."""
    if comm.rank == 0:
        comm.Send(np.ones(4), 1, 5)
    else:
        comm.Recv(np.zeros(4), 0, 6 if faulty else 5)  # at: tag_mismatch


def communicator_mismatch(comm, faulty):
    """CorrBench ArgMismatch Communicator; MBI CommunicatorMatching."""
    copy = comm.Dup()
    if comm.rank == 0:
        copy.Send(np.ones(4), 1)
    else:
        (comm if faulty else copy).Recv(np.zeros(4), 0)  # at: communicator_mismatch
    copy.Free()


def message_type_mismatch(comm, faulty):
    """CorrBench ArgMismatch Type; MBI DatatypeMatching."""
    if comm.rank == 0:
        comm.Send(np.ones(4), 1)
    else:
        comm.Recv(np.zeros(4, np.int64 if faulty else np.float64), 0)  # at: message_type_mismatch


def derived_type_mismatch(comm, faulty):
    """CorrBench ArgMismatch Type, of user types.

    The two structs have one size and the same fields, in another order.
    """
    fields = [("id", np.int64, MPI.INT64_T), ("mass", np.float64, MPI.DOUBLE)]
    if faulty and comm.rank == 1:
        fields.reverse()
    data = np.ones(4, [field[:2] for field in fields])
    record = MPI.Datatype.Create_struct([1, 1], [0, 8], [field[2] for field in fields]).Commit()
    if comm.rank == 0:
        comm.Send([data, record], 1)
    else:
        comm.Recv([data, record], 0)  # at: derived_type_mismatch
    record.Free()


def message_too_long(comm, faulty):
    """CorrBench ArgError Count."""
    if comm.rank == 0:
        comm.Send(np.ones(8), 1)
    else:
        comm.Recv(np.zeros(4 if faulty else 8), 0)  # at: message_too_long


def collective_type_mismatch(comm, faulty):
    """CorrBench ArgMismatch Gather Type; MBI DatatypeMatching."""
    dtype = np.int64 if faulty and comm.rank == 1 else np.float64
    comm.Gather(np.ones(4, dtype), np.zeros(8), 0)  # at: collective_type_mismatch


def collective_count_mismatch(comm, faulty):
    """CorrBench ArgMismatch Reduce Count."""
    count = 2 if faulty and comm.rank == 1 else 4
    comm.Reduce(np.ones(count), np.zeros(count), MPI.SUM, 0)  # at: collective_count_mismatch


def op_mismatch(comm, faulty):
    """CorrBench ArgMismatch Op; MBI OperatorMatching."""
    comm.Reduce(np.ones(4), np.zeros(4), MPI.MAX if faulty and comm.rank == 1 else MPI.SUM, 0)  # at: op_mismatch


def root_mismatch(comm, faulty):
    """CorrBench ArgMismatch root; MBI RootMatching."""
    comm.Reduce(np.ones(4), np.zeros(4), MPI.SUM, comm.rank if faulty else 0)  # at: root_mismatch


def both_receive_first(comm, faulty):
    """CorrBench MisplacedCall Recv-Deadlock; MBI CallMatching."""
    peer, receives_first = 1 - comm.rank, faulty or comm.rank == 0
    if receives_first:
        comm.Recv(np.zeros(4), peer)  # at: both_receive_first
    comm.Send(np.ones(4), peer)
    if not receives_first:
        comm.Recv(np.zeros(4), peer)


def both_send_first(comm, faulty):
    """CorrBench MisplacedCall Recv-Deadlock; MBI BufferingHazard."""
    peer, sends_first = 1 - comm.rank, faulty or comm.rank == 0
    if sends_first:
        comm.Send(np.ones(4), peer)  # at: both_send_first
    comm.Recv(np.zeros(4), peer)
    if not sends_first:
        comm.Send(np.ones(4), peer)


def collectives_out_of_order(comm, faulty):
    """CorrBench MisplacedCall Barrier-Deadlock, WinFence; MBI CallMatching."""
    swapped = faulty and comm.rank == 1
    if swapped:
        comm.Barrier()  # at: collectives_out_of_order
    comm.Bcast(np.ones(4), 0)
    if not swapped:
        comm.Barrier()


def collective_against_message(comm, faulty):
    """CorrBench MisplacedCall Barrier-Deadlock; MBI CallMatching."""
    if comm.rank == 1 and faulty:
        comm.Recv(np.zeros(4), 0)  # at: collective_against_message
    comm.Barrier()
    if comm.rank == 0:
        comm.Send(np.ones(4), 1)
    elif not faulty:
        comm.Recv(np.zeros(4), 0)


def missing_send(comm, faulty):
    """CorrBench MissingCall Send; MBI CallMatching."""
    if comm.rank == 1:
        comm.Recv(np.zeros(4), 0)  # at: missing_send
    elif not faulty:
        comm.Send(np.ones(4), 1)


def missing_receive(comm, faulty):
    """CorrBench MissingCall Recv; MBI CallMatching."""
    if comm.rank == 0:
        comm.Send(np.ones(4), 1)  # at: missing_receive
    elif not faulty:
        comm.Recv(np.zeros(4), 0)


def missing_collective(comm, faulty):
    """CorrBench MissingCall Gather, Reduce, WinCreate; MBI CallMatching."""
    if comm.rank == 0 or not faulty:
        comm.Gather(np.ones(4), np.zeros(8), 0)  # at: missing_collective


def message_race(comm, faulty):
    """MBI MessageRace.

    The wildcard could take the message that the second receive needs. Rank 2 is late so that it does not, because the
    unlucky order is a plain missing send.
    """
    if comm.rank == 0:
        comm.Recv(np.zeros(4), MPI.ANY_SOURCE if faulty else 1)  # at: message_race
        comm.Recv(np.zeros(4), 2)
    else:
        time.sleep(0.5 if comm.rank == 2 else 0)
        comm.Send(np.ones(4), 0)
