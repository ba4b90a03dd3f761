"""How a group learns that its ranks agree: each casts a vote, and all see the sum.

A vote is the call's fingerprint plus its balance, so the sum is the group's size times the fingerprint exactly
when all agree. With its vote a rank says whether it is willing to block inside the library.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from mpi4py import MPI

from refcomm.analysis.agreement import MODULUS
from refcomm.buffers.dtypes import Array

# Given the call's input, which it puts in the round's seat if there are any.
Voter = Callable[[Any], object]
Seats = Sequence[Array]

# Beyond this, reading every rank's vote costs more than a tree of messages.
MAX_SHARED_RANKS = 256
_SHARED_FOLDER = "/dev/shm"
# Room for all ranks' values, after each row of votes.
_TABLE_BYTES = 4096
_GLANCES = range(100)


class Ballot(Protocol):
    """One round at a time. `agreed` and `blocking` hold once `Test` has returned True."""

    agreed: bool
    blocking: bool
    # The latest round, modulo 4.
    round: int

    def cast(self, fingerprint: int, balance: int, blocking: bool) -> None: ...

    def Test(self) -> bool: ...

    def voter(self, fingerprint: int, balance: int, blocking: bool, seats: Seats) -> Voter:
        """A function that votes. It may return True if all cast the same vote within moments; if not, use `Test`."""

    def tables(self, dtype: np.dtype[Any], count: int) -> list[Array] | None:
        """If there is room, a table for even rounds and one for odd, where each rank can put a row before it votes."""

    def withdraw(self) -> None:
        """Take back an open vote, where that is possible, so that a late rank does not pass on it."""


class MessageBallot:
    """One small Iallreduce."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._size = comm.Get_size()
        self._tally = array.array("Q", [0, 0])
        self._request = MPI.REQUEST_NULL
        self._expected = self.round = 0
        self.agreed = self.blocking = False

    def cast(self, fingerprint: int, balance: int, blocking: bool) -> None:
        self._tally[0], self._tally[1] = fingerprint + balance, not blocking
        self._expected = fingerprint * self._size
        self._request = self._comm.Iallreduce(MPI.IN_PLACE, [self._tally, MPI.UINT64_T], MPI.SUM)

    def Test(self) -> bool:
        if not self._request.Test():
            return False
        self.agreed = (self._tally[0] - self._expected) % MODULUS == 0
        self.blocking = not self._tally[1]
        return True

    def voter(self, fingerprint: int, balance: int, blocking: bool, seats: Seats) -> Voter:
        return lambda data: self.cast(fingerprint, balance, blocking)

    def tables(self, dtype: np.dtype[Any], count: int) -> None:
        return None

    def withdraw(self) -> None:
        pass


class SharedBallot:
    """For a group on one host: a word for each rank in shared memory.

    A word holds the vote, the blocking bit and a phase bit, so a single store publishes it on any processor.
    No rank gets more than one round ahead of another, so two rows used in turn are enough, and the phase
    tells this round's words from those of the round before last.
    """

    def __init__(self, memory: memoryview, size: int, rank: int) -> None:
        halves = memory[: len(memory) // 2], memory[len(memory) // 2 :]
        self._size = size
        self._rows = [half[: 8 * size].cast("Q") for half in halves]
        self._rooms = [half[_row_bytes(size) :] for half in halves]
        self._row = self._rows[0]
        self._rank = rank
        # Starts at phase 1, because fresh memory is at phase 0.
        self.round = 1
        self._word = self._fingerprint = 0
        self._open = False
        self.agreed = self.blocking = False

    def cast(self, fingerprint: int, balance: int, blocking: bool) -> None:
        self.round = turn = (self.round + 1) & 3
        self._fingerprint = fingerprint
        self._open = True
        self._row = row = self._rows[turn & 1]
        row[self._rank] = self._word = (fingerprint + balance) % MODULUS << 2 | blocking << 1 | turn >> 1

    def Test(self) -> bool:
        words, own = self._row.tolist(), self._word
        if words.count(own) == self._size:
            self.agreed = own >> 2 == self._fingerprint
            self.blocking = own & 2 == 2
        else:
            total, blocking = 0, 2
            for word in words:
                if (word ^ own) & 1:
                    return False
                total += word >> 2
                blocking &= word
            self.agreed = (total - self._size * self._fingerprint) % MODULUS == 0
            self.blocking = blocking == 2
        self._open = False
        return True

    def voter(self, fingerprint: int, balance: int, blocking: bool, seats: Seats) -> Voter:
        rank, size, neighbour = self._rank, self._size, self._rank - 1
        # Words with a balance differ even if all is well, and a oversubscribed rank should not keep the processor.
        glances, body = _GLANCES if blocking and not balance else (), (fingerprint + balance) % MODULUS << 1 | blocking
        is_pair = size == 2 and not balance
        # For each round: the next one, and its row, word and seat.
        rounds = [(n, self._rows[n & 1], body << 1 | n >> 1, seats[n & 1] if seats else None) for n in (1, 2, 3, 0)]

        def vote(data: Any) -> bool:
            self.round, row, word, seat = rounds[self.round]
            if seat is not None:
                seat[...] = data
            row[rank] = word
            if is_pair and row[neighbour] == word:
                return True
            for _ in glances:
                if row[neighbour] == word and (is_pair or row.tolist().count(word) == size):
                    return True
            self._row, self._word, self._fingerprint, self._open = row, word, fingerprint, True
            return False

        return vote

    def tables(self, dtype: np.dtype[Any], count: int) -> list[Array] | None:
        size = self._size
        if size * count * dtype.itemsize > _TABLE_BYTES:
            return None
        return [np.frombuffer(room, dtype, size * count).reshape(size, count) for room in self._rooms]

    def withdraw(self) -> None:
        if self._open:
            self._row[self._rank] = self._word ^ 1


def _row_bytes(size: int) -> int:
    """A table is aligned for any dtype, and that of two ranks starts in the cache line of their votes."""
    return -(-size // 2) * 16


def _shared_bytes(size: int) -> int:
    return 2 * 64 * -(-(_row_bytes(size) + _TABLE_BYTES) // 64)


def new_shared_name() -> str:
    return f"{_SHARED_FOLDER}/refcomm-{os.urandom(12).hex()}"


def create_shared(name: str, size: int) -> bool:
    try:
        descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        return False
    try:
        os.posix_fallocate(descriptor, 0, _shared_bytes(size))
    except OSError:
        os.unlink(name)
        return False
    finally:
        os.close(descriptor)
    return True


def remove_shared(name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name)


def open_shared(name: str, size: int, rank: int) -> SharedBallot | None:
    """Map the votes, if this rank can see them. The mmap module would hold a descriptor for every group."""
    try:
        descriptor = os.open(name, os.O_RDWR)
    except OSError:
        return None
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_ssize_t
    length = ctypes.c_size_t(_shared_bytes(size))
    address = libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    os.close(descriptor)
    if address == -1:
        return None
    memory = (ctypes.c_char * length.value).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return SharedBallot(memoryview(memory).cast("B"), size, rank)
