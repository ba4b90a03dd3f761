"""A group on one host: the check as a word for each rank, and the eager all_reduce, whose values lie beside them."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from refcomm.analysis.agreement import MODULUS
from refcomm.buffers.dtypes import Array
from refcomm.transports.base import Request, Start

# Beyond this, reading every rank's word costs more than a tree of messages.
MAX_SHARED_RANKS = 256
_SHARED_FOLDER = "/dev/shm"
# Room for all ranks' slots, after each row of words.
_TABLE_BYTES = 4096
_GLANCES, _ONE_GLANCE = range(100), range(1)
# Other processors may show a rank's word before the values that it stored first, and Python has no fence.
# Before NumPy 2, floating-point errors cannot be silenced for one call at a bearable cost.
_CAN_BE_EAGER = os.uname().machine == "x86_64" and int(np.__version__.split(".")[0]) >= 2
_UFUNCS: dict[str, Any] = {
    **{"SUM": np.add, "PRODUCT": np.multiply, "MIN": np.minimum, "MAX": np.maximum},
    **{"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor},
}


class SharedMemory:
    """A word holds the fingerprint, the blocking bit and a phase bit, so one store publishes it on any processor.

    No rank gets more than one round ahead of another, so two rows used in turn are enough, and the phase
    tells this round's words from those of the round before last.
    """

    def __init__(self, memory: memoryview, size: int, rank: int) -> None:
        halves = memory[: len(memory) // 2], memory[len(memory) // 2 :]
        self._size, self._rank, self._neighbour, self._is_pair = size, rank, rank - 1, size == 2
        self._rows = [half[: 8 * size].cast("Q") for half in halves]
        self._tables = [half[_row_bytes(size) :] for half in halves]
        # The latest round, modulo 4. It starts at phase 1, because fresh memory is at phase 0.
        self.round = 1
        # After each round: the next, its row, and the low bits of a word by whether its rank may block.
        self._next = [(turn, self._rows[turn & 1], (turn >> 1, turn >> 1 | 2)) for turn in (1, 2, 3, 0)]
        # The fingerprint of a round whose outcome is not known yet.
        self._open: int | None = None
        # An overflow must not become a warning, or with the caller's np.seterr an exception.
        self._quiet = contextvars.Context()
        if _CAN_BE_EAGER:
            self._quiet.run(np.seterr, "ignore")
        self.request: Request = self

    def post(self, fingerprint: int, balance: int, may_block: bool) -> bool:
        self.round, row, phase = self._next[self.round]
        if balance:
            # The words differ even if all is well.
            row[self._rank] = (fingerprint + balance) % MODULUS << 2 | phase[may_block]
        else:
            row[self._rank] = word = fingerprint << 2 | phase[may_block]
            if self._is_pair and row[self._neighbour] == word:
                return True
            # A rank that may not block should not keep the processor.
            for _ in _GLANCES if may_block else _ONE_GLANCE:
                if row[self._neighbour] == word and (self._is_pair or row.tolist().count(word) == self._size):
                    return True
        self._open = fingerprint
        return False

    def Test(self) -> bool:
        phase = self.round >> 1
        for word in self._rows[self.round & 1].tolist():  # noqa: SIM110
            if word & 1 != phase:
                return False
        return True

    def outcome(self) -> tuple[bool, bool]:
        total, blocking = -self._size * (self._open or 0), 2
        for word in self._rows[self.round & 1].tolist():
            total += word >> 2
            blocking &= word
        self._open = None
        return total % MODULUS == 0, blocking == 2

    def withdraw(self) -> None:
        if self._open is not None:
            self._rows[self.round & 1][self._rank] ^= 1
            self._open = None

    def bind_eager(self, dtype: np.dtype[Any], op: str, count: int) -> tuple[list[Array], Start] | None:
        """If there is room: by `round`, the slot to fill before `post`, and the all_reduce that follows the check.

        Every rank combines the same table in the same order, so all get the same bits.
        """
        size, ufunc = self._size, _UFUNCS[op]
        quietly: Any = self._quiet.run
        if not _CAN_BE_EAGER or not 0 < size * count * dtype.itemsize <= _TABLE_BYTES:
            return None
        tables = [np.ndarray((size, count), dtype, table) for table in self._tables]
        # Both are indexed by the latest round.
        slots = [table[self._rank] for table in tables[::-1]] * 2
        # For two ranks, one call on the two rows is faster than a reduction.
        combine = ufunc if size == 2 else partial(ufunc.reduce, dtype=dtype)
        operands = [(table[0], table[1]) if size == 2 else (table, 0) for table in tables] * 2

        def start(send: Array, recv: Array, blocking: bool) -> Iterable[Request]:
            first, second = operands[self.round]
            quietly(combine, first, second, out=recv)
            return ()

        return slots, start


def _row_bytes(size: int) -> int:
    """A table is aligned for any dtype, and that of two ranks starts in the cache line of their words."""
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


def open_shared(name: str, size: int, rank: int) -> SharedMemory | None:
    """Map the memory, if this rank can see them. The mmap module would hold a descriptor for every group."""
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
    return SharedMemory(memoryview(memory).cast("B"), size, rank)
