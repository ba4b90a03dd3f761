"""A small all_reduce on one host, whose values ride with the check's votes and so need no call of the library."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomm.algorithms.transfer import Buffers
from refcomm.buffers.buffer import Buffer
from refcomm.buffers.codecs import Codec
from refcomm.buffers.dtypes import Array
from refcomm.transports.base import Direct, Steps

if TYPE_CHECKING:
    from refcomm.transports.checks import Ballot

# Other processors may show a rank's vote before the values that it stored first, and Python has no fence.
# Before NumPy 2, floating-point errors cannot be silenced for one call at a bearable cost.
_POSSIBLE = os.uname().machine == "x86_64" and int(np.__version__.split(".")[0]) >= 2
# MIN and MAX come for integers only, and np.minimum does not take its output by position.
_UFUNCS: dict[str, Any] = {
    **{"SUM": np.add, "PRODUCT": np.multiply, "MIN": np.fmin, "MAX": np.fmax},
    **{"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor},
}


class Ride:
    """Every rank combines the same table in the same order, so all get the same bits."""

    def __init__(self, ballot: Ballot, codec: Codec, rank: int, tables: list[Array]) -> None:
        self._ballot, self._codec, self._rank, self._tables = ballot, codec, rank, tables
        # An overflow must not become a warning, or with the caller's np.seterr an exception.
        self._quiet = contextvars.Context()
        self._quiet.run(np.seterr, "ignore")

    @classmethod
    def offer(cls, ballot: Ballot, codec: Codec, rank: int, count: int) -> Ride | None:
        tables = ballot.tables(codec.wire, count) if _POSSIBLE and count and codec.encode is None else None
        return cls(ballot, codec, rank, tables) if tables else None

    def board(self, data: Buffer) -> None:
        """To be called just before the vote is cast."""
        data.copy_out(0, self._tables[~self._ballot.round & 1][self._rank])

    def all_reduce(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        data = outputs[0]
        values = data.target(0, data.size)
        self._combiner(self._tables[self._ballot.round & 1])(values)
        data.commit(0, self._codec.finish(values))
        yield from ()

    def seats(self, shape: tuple[int, ...]) -> list[Array]:
        """This rank's row of each table, for a voter to fill."""
        return [table[self._rank].reshape(shape) for table in self._tables]

    def bind(self, shape: tuple[int, ...]) -> Direct:
        """The same as `all_reduce` up to the division of an average, for dense arrays."""
        ballot = self._ballot
        combiners = [self._combiner(table.reshape(len(table), *shape)) for table in self._tables] * 2

        def combine(send: Array, recv: Array) -> None:
            combiners[ballot.round](recv)

        return combine

    def _combiner(self, table: Array) -> Callable[[Array], object]:
        """Takes the array for the result."""
        ufunc = _UFUNCS[self._codec.op]
        if len(table) == 2:
            return partial(self._quiet.run, ufunc, table[0, ...], table[1, ...])
        return partial(self._quiet.run, ufunc.reduce, table, 0, table.dtype)
