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
from collections.abc import Callable
from functools import partial
from typing import Protocol

from mpi4py import MPI

from refcomm.analysis.agreement import MODULUS

# Beyond this, reading every rank's vote costs more than a tree of messages.
MAX_SHARED_RANKS = 256
_SHARED_FOLDER = "/dev/shm"
_GLANCES = range(100)


class Ballot(Protocol):
    """One round at a time. `agreed` and `blocking` hold once `Test` has returned True."""

    agreed: bool
    blocking: bool

    def cast(self, fingerprint: int, balance: int, blocking: bool) -> None: ...

    def Test(self) -> bool: ...

    def voter(self, fingerprint: int, balance: int, blocking: bool) -> Callable[[], object]:
        """A function that votes. It may return True if all cast the same vote within moments; if not, use `Test`."""

    def withdraw(self) -> None:
        """Take back an open vote, where that is possible, so that a late rank does not pass on it."""


class MessageBallot:
    """One small Iallreduce."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._size = comm.Get_size()
        self._tally = array.array("Q", [0, 0])
        self._request = MPI.REQUEST_NULL
        self._expected = 0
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

    def voter(self, fingerprint: int, balance: int, blocking: bool) -> Callable[[], object]:
        return partial(self.cast, fingerprint, balance, blocking)

    def withdraw(self) -> None:
        pass


class SharedBallot:
    """For a group on one host: a word for each rank in shared memory.

    A word holds the vote, the blocking bit and a phase bit, so a single store publishes it on any processor.
    No rank gets more than one round ahead of another, so two rows used in turn are enough, and the phase
    tells this round's words from those of the round before last.
    """

    def __init__(self, words: memoryview, rank: int) -> None:
        self._size = size = len(words) // 2
        self._rows = (words[:size], words[size:])
        self._row = self._rows[0]
        self._rank = rank
        # Starts at phase 1, because fresh memory is at phase 0.
        self._round = 1
        self._word = self._fingerprint = 0
        self._open = False
        self.agreed = self.blocking = False

    def cast(self, fingerprint: int, balance: int, blocking: bool) -> None:
        self._round = turn = (self._round + 1) & 3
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
            for word in words:
                if (word ^ own) & 1:
                    return False
            self.agreed = (sum([word >> 2 for word in words]) - self._size * self._fingerprint) % MODULUS == 0
            self.blocking = all(word & 2 for word in words)
        self._open = False
        return True

    def voter(self, fingerprint: int, balance: int, blocking: bool) -> Callable[[], object]:
        if balance or not blocking:
            return partial(self.cast, fingerprint, balance, blocking)
        rank, size, neighbour = self._rank, self._size, self._rank - 1
        # For each round: the next one, and its row and word.
        rounds = [(turn, self._rows[turn & 1], fingerprint << 2 | 2 | turn >> 1) for turn in (1, 2, 3, 0)]

        def vote() -> bool:
            self._round, row, word = rounds[self._round]
            row[rank] = word
            if size == 2 and row[neighbour] == word:
                return True
            for _ in _GLANCES:
                if row[neighbour] == word and (size == 2 or row.tolist().count(word) == size):
                    return True
            self._row, self._word, self._fingerprint, self._open = row, word, fingerprint, True
            return False

        return vote

    def withdraw(self) -> None:
        if self._open:
            self._row[self._rank] = self._word ^ 1


def new_shared_name() -> str:
    return f"{_SHARED_FOLDER}/refcomm-{os.urandom(12).hex()}"


def create_shared(name: str, size: int) -> bool:
    try:
        descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        return False
    try:
        os.posix_fallocate(descriptor, 0, 16 * size)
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
    length = ctypes.c_size_t(16 * size)
    address = libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    os.close(descriptor)
    if address == -1:
        return None
    memory = (ctypes.c_char * length.value).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return SharedBallot(memoryview(memory).cast("B").cast("Q"), rank)
