"""An array seen as a flat run of elements, any stretch of which can be read or written."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from refcomm.buffers.dtypes import Array, DType

# Past this many pairs of arrays, copying is cheaper than finding out whether it is needed.
_PAIRS_COMPARED = 4096


class Space(Protocol):
    """Where arrays live: the host, or one GPU."""

    name: str

    def empty(self, count: int, dtype: np.dtype[Any]) -> Array: ...

    def from_host(self, values: Array) -> Array: ...


class _Host:
    name = "cpu"

    def empty(self, count: int, dtype: np.dtype[Any]) -> Array:
        return np.empty(count, dtype)

    def from_host(self, values: Array) -> Array:
        return values


HOST: Space = _Host()


class Flat:
    """To receive, get a `target`, fill it, and `commit` it. Where it can, each hands out the array's own memory."""

    __slots__ = ("dtype", "flat", "size")
    dtype: DType
    size: int
    # All the elements, if they lie in order in memory that a backend can use.
    flat: Array | None
    space: Space = HOST

    def read(self, start: int, stop: int) -> Array:
        if self.flat is not None:
            return self.flat if stop - start == self.size else self.flat[start:stop]
        values = self.target(start, stop)
        self.copy_out(start, values)
        return values

    def target(self, start: int, stop: int) -> Array:
        if self.flat is not None:
            return self.flat if stop - start == self.size else self.flat[start:stop]
        return self.space.empty(stop - start, self.dtype.storage)

    def commit(self, start: int, values: Array) -> None:
        if self.flat is None:
            self.copy_in(start, values)

    def copy_out(self, start: int, values: Array) -> None:
        """Fill `values` with the elements from `start` on."""
        raise NotImplementedError

    def copy_in(self, start: int, values: Array) -> None:
        """Overwrite the elements from `start` on."""
        raise NotImplementedError


class Buffer(Flat):
    """One of the user's arrays. `source` is the object as it was passed."""

    __slots__ = ("array", "key", "source")
    array: Array
    # The dtype, the shape and the GPU if any, which is all that a call's plan depends on.
    key: tuple[Any, ...]
    source: object

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.key[1]
        return shape

    def bounds(self) -> Array:
        """A NumPy array at the same addresses, for questions about memory. Its elements may not be readable."""
        return self.array

    def copy_out(self, start: int, values: Array) -> None:
        if self.flat is not None:
            values[...] = self.flat[start : start + values.size]
            return
        for block, part in paired(self.array, start, values):
            part[...] = block

    def copy_in(self, start: int, values: Array) -> None:
        if self.flat is not None:
            self.flat[start : start + values.size] = values
            return
        for block, part in paired(self.array, start, values):
            block[...] = part


class Chain(Flat):
    """Several arrays of one dtype, end to end."""

    __slots__ = ("parts", "space", "starts")

    def __init__(self, parts: Sequence[Flat]) -> None:
        self.parts = parts
        self.starts = [0, *itertools.accumulate([part.size for part in parts])]
        self.dtype, self.space = parts[0].dtype, parts[0].space
        self.size = self.starts[-1]
        self.flat = None

    def read(self, start: int, stop: int) -> Array:
        part, offset = self._holder(start, stop)
        return super().read(start, stop) if part is None else part.read(offset, offset + stop - start)

    def target(self, start: int, stop: int) -> Array:
        part, offset = self._holder(start, stop)
        return super().target(start, stop) if part is None else part.target(offset, offset + stop - start)

    def commit(self, start: int, values: Array) -> None:
        part, offset = self._holder(start, start + values.size)
        if part is None:
            self.copy_in(start, values)
        else:
            part.commit(offset, values)

    def _holder(self, start: int, stop: int) -> tuple[Flat | None, int]:
        """The one part that holds a stretch, if there is one, and where in it."""
        index = bisect.bisect_right(self.starts, start) - 1
        whole = index < len(self.parts) and stop <= self.starts[index + 1]
        return self.parts[index] if whole else None, start - self.starts[index]

    def copy_out(self, start: int, values: Array) -> None:
        for part, offset, piece in self._spread(start, values):
            part.copy_out(offset, piece)

    def copy_in(self, start: int, values: Array) -> None:
        for part, offset, piece in self._spread(start, values):
            part.copy_in(offset, piece)

    def _spread(self, start: int, values: Array) -> Iterator[tuple[Flat, int, Array]]:
        index, done = bisect.bisect_right(self.starts, start) - 1, 0
        while done < values.size:
            end = self.starts[index + 1] - start
            yield self.parts[index], start + done - self.starts[index], values[done:end]
            index, done = index + 1, end


def wrap(array: Array, dtype: DType, dense: bool = True, source: object = None) -> Buffer:
    # Every call comes through here, and a class with an __init__ takes twice as long to make.
    buffer = Buffer()
    buffer.array, buffer.dtype, buffer.source = array, dtype, source
    buffer.size, buffer.key = array.size, (dtype, array.shape)
    buffer.flat = None if not dense else array if array.ndim == 1 else array.ravel()
    return buffer


def join(parts: Sequence[Flat]) -> Flat:
    return parts[0] if len(parts) == 1 else Chain(parts)


def overlap(inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> bool:
    """Whether an input may lie in an output's memory."""
    return share_memory([buffer.bounds() for buffer in inputs], [buffer.bounds() for buffer in outputs])


def share_memory(inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    if len(inputs) * len(outputs) > _PAIRS_COMPARED:
        return True
    for one in inputs:
        for other in outputs:
            if np.may_share_memory(one, other):
                return True
    return False


def snapshot(buffer: Flat) -> Flat:
    """A copy that later writes to the original do not reach."""
    values = buffer.space.empty(buffer.size, buffer.dtype.storage)
    buffer.copy_out(0, values)
    copy = Chain([wrap(values, buffer.dtype)])
    copy.space, copy.flat = buffer.space, values
    return copy


def paired(array: Array, start: int, values: Array) -> Iterator[tuple[Array, Array]]:
    done = 0
    for block in _blocks(array, start, start + values.size):
        yield block, values[done : done + block.size].reshape(block.shape)
        done += block.size


def _blocks(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Views that cover elements `start` to `stop` in C order: at most two for each axis."""
    if stop - start == array.size:
        yield array
    elif array.ndim == 1:
        yield array[start:stop]
    elif stop > start:
        row = array.size // len(array)
        first, last = -(-start // row), stop // row
        if first > last:
            yield from _blocks(array[last], start - last * row, stop - last * row)
            return
        if start % row:
            yield from _blocks(array[first - 1], start % row, row)
        yield array[first:last]
        if stop % row:
            yield from _blocks(array[last], 0, stop % row)
