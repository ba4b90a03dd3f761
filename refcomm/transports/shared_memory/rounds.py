"""The one way in which a host's ranks exchange anything: each fills its slots, posts a word, and awaits all words.

Each pair of ranks has two slots, and swaps them at every round that carries data. So a rank holds one slot for each
peer: it reads what that peer has left there, and then writes its own values in the same place. Nobody else touches a
slot that a rank holds. Writing to cache lines that it has just read is three times as fast where cores share no cache.
"""

from __future__ import annotations

import _thread
import os
from collections.abc import Generator
from typing import Any

import numpy as np

from refcomm.analysis.agreement import MODULUS
from refcomm.buffers.dtypes import Array
from refcomm.transports.base import Request

# Two cache lines, since processors fetch them in pairs.
_LINE = 128
_POLLS, _ONE_POLL = range(100), range(1)
# Whether other processors may see a rank's loads and stores out of order.
WEAKLY_ORDERED = os.uname().machine != "x86_64"


def fence() -> None:
    """Python has no fence. A release and then an acquire of one lock keeps all order but that of a store and a load."""
    lock = _thread.allocate_lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def bytes_for(size: int, room: int) -> int:
    """The memory for `size` ranks, each of which holds about `room` bytes of slots."""
    return size * _LINE + size * size * (_slot_bytes(size, room) + _LINE)


def _slot_bytes(size: int, room: int) -> int:
    return max(1, room // size // _LINE) * _LINE


class Rounds:
    """A word holds a fingerprint, a blocking bit and a phase bit, so one store publishes it, and a round is a `Check`.

    No rank gets more than one round ahead of another, so two words used in turn are enough, and the phase tells this
    round's words from those of the round before last.
    """

    def __init__(self, memory: memoryview, size: int, rank: int, room: int) -> None:
        self.size, self.rank, self.slot_bytes = size, rank, _slot_bytes(size, room)
        self._neighbour, self._is_pair = rank - 1, size == 2
        words = memory[: size * _LINE].cast("Q")
        self._rows = [words[turn :: _LINE // 8] for turn in (0, 1)]
        # The gap keeps a column of slots from falling into one set of the cache.
        self._memory, step = np.frombuffer(memory[size * _LINE :], np.uint8), self.slot_bytes + _LINE
        # The slots form a square, of which this rank holds a row and a column in turn: the offset and step of each.
        self._held = (rank * size * step, step), (rank * step, size * step)
        self.side = 0
        # The latest round, modulo 4. It starts at phase 1, because fresh memory is at phase 0.
        self.round = 1
        # After each round: the next, its row, and the low bits of a word by whether its rank may block.
        self._next = [(turn, self._rows[turn & 1], (turn >> 1, turn >> 1 | 2)) for turn in (1, 2, 3, 0)]
        self._may_withdraw = False

    def slots(self, dtype: np.dtype[Any], count: int) -> list[Array]:
        """By `side`, the first `count` elements of the slots that this rank holds, with a row for each rank."""
        shape, memory = (self.size, count), self._memory
        return [np.ndarray(shape, dtype, memory, at, (step, dtype.itemsize)) for at, step in self._held]

    def post(self, fingerprint: int, balance: int, may_block: bool) -> bool:
        if WEAKLY_ORDERED:
            fence()
        self.round, row, phase = self._next[self.round]
        if balance:
            # The words differ even if all is well.
            row[self.rank] = (fingerprint + balance) % MODULUS << 2 | phase[may_block]
        else:
            row[self.rank] = word = fingerprint << 2 | phase[may_block]
            # A rank that may not block should not keep the processor.
            for _ in _POLLS if may_block else _ONE_POLL:
                if row[self._neighbour] == word and (self._is_pair or row.tolist().count(word) == self.size):
                    if WEAKLY_ORDERED:
                        fence()
                    return True
        self._may_withdraw = True
        return False

    def Test(self) -> bool:
        phase = self.round >> 1
        for word in self._rows[self.round & 1].tolist():
            if word & 1 != phase:
                return False
        if WEAKLY_ORDERED:
            fence()
        return True

    def swap(self, blocking: bool) -> bool:
        """A round that only hands the slots over. If this is False, wait for `Test`."""
        # Polling many words would take the processor from ranks that share it.
        has_passed = self.post(0, 0, blocking and self._is_pair)
        self._may_withdraw = False
        self.side ^= 1
        return has_passed

    def take_over(self) -> int:
        """Swap the slots after a check that has passed, and return the new `side`. One that fails swaps none."""
        self.side = side = self.side ^ 1
        return side

    def tally(self) -> Generator[Request, None, tuple[int, bool]]:
        yield self
        total, blocking = 0, 2
        for word in self._rows[self.round & 1].tolist():
            total += word >> 2
            blocking &= word
        self._may_withdraw = False
        return total % MODULUS, blocking == 2

    def withdraw(self) -> None:
        if self._may_withdraw:
            self._rows[self.round & 1][self.rank] ^= 1
            self._may_withdraw = False
