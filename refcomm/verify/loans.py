"""The `buffers` check: a pending call has its arrays on loan, and nothing else may write them or read its results."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from refcomm.analysis.finding import Finding
from refcomm.buffers.dtypes import Array
from refcomm.records.frames import place
from refcomm.verify.calls import Subject

# A prime, so that rows of an array seldom line up with those of the sum.
_COLUMNS = 2003


class Extent(Protocol):
    """Some of the bytes from `low` up to `high`."""

    @property
    def low(self) -> int: ...

    @property
    def high(self) -> int: ...

    def surely_meets(self, other: Any) -> bool: ...


class Use:
    """What one call reads and writes."""

    def __init__(self, call: Subject, reads: Sequence[Extent] = (), writes: Sequence[Extent] = ()) -> None:
        self.call, self.reads, self.writes = call, reads, writes
        self._low, self._high = _bounds([*reads, *writes])
        self._first_written, self._end_written = _bounds(writes)

    def overlap(self, pending: Iterable[Use]) -> Finding | None:
        low, high, first, end = self._low, self._high, self._first_written, self._end_written
        near = [
            other
            for other in pending
            if (first < other._high and other._low < end) or (low < other._end_written and other._first_written < high)
        ]
        for other in near:
            for own, theirs, verbs in (
                (self.writes, other.writes, ("writes to", "writes to")),
                (self.writes, other.reads, ("writes to", "reads")),
                (self.reads, other.writes, ("reads", "writes to")),
            ):
                if meet(own, theirs):
                    where = f"its pending {other.call.op} from {place(other.call.site.frame)}"
                    return self.call.misuse("overlap", f"{verbs[0]} memory that {where} {verbs[1]}")
        return None


class Seal:
    """Tells whether values are still as they were."""

    def __init__(self, call: Subject, read: Callable[[], Iterable[Array]]) -> None:
        self._call, self._read = call, read
        self._sums = list(map(checksum, read()))

    def broken(self) -> Finding | None:
        if list(map(checksum, self._read())) == self._sums:
            return None
        return self._call.misuse("modified", "had its buffer changed while it was pending; wait for the call first")


class Loan:
    """The buffers of a pending call, under a check. `loans` has all that are open."""

    def __init__(
        self, loans: dict[Loan, Use], use: Use, checks: list[Callable[[], object]], buffers: object,
        on_truncation: Callable[[], object] = tuple,
    ) -> None:  # fmt: skip
        # The buffers are kept, so that no other array comes to lie at their address.
        self._loans, self._checks, self._buffers = loans, checks, buffers
        self.on_truncation = on_truncation
        loans[self] = use

    def let_go(self) -> None:
        """Other calls may use the buffers from now on."""
        self._loans.pop(self, None)

    def end(self, is_complete: bool = True) -> None:
        self.let_go()
        checks, self._checks, self._buffers = self._checks, [], None
        for check in checks if is_complete else ():
            check()


def meet(own: Sequence[Extent], theirs: Sequence[Extent]) -> bool:
    return any(
        one.low < other.high and other.low < one.high and one.surely_meets(other) for one in own for other in theirs
    )


def _bounds(parts: Sequence[Extent]) -> tuple[int, int]:
    return min((part.low for part in parts), default=0), max((part.high for part in parts), default=0)


def checksum(values: Array) -> int:
    """Of a flat, dense array. A CRC of it all would take longer than sending it, so columns are summed first."""
    octets = values.view(np.uint8)
    # Flipping the signs of an even number of floats would leave their sum as it was.
    rows = (len(octets) // (8 * _COLUMNS) - 1) | 1
    if rows < 1:
        return zlib.crc32(octets.data)
    table = octets[: 8 * _COLUMNS * rows].view(np.uint64).reshape(rows, _COLUMNS)
    return zlib.crc32(octets[table.nbytes :].data, zlib.crc32(np.add.reduce(table, 0)))
