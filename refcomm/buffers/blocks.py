"""Elements that do not lie in one dense run, because their array is strided or there are several."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from refcomm.buffers import scratch
from refcomm.buffers.dtypes import Array, DType
from refcomm.buffers.footprints import footprint

# Up to this many arrays, asking NumPy about each pair is cheaper than sorting them by address.
_FEW = 8


class Space(Hashable, Protocol):
    """Where arrays live: the host, or one GPU."""

    name: str

    def empty(self, count: int, dtype: np.dtype[Any], /) -> Array: ...

    def from_host(self, values: Array) -> Array: ...


class _Host:
    name = "cpu"
    empty: Any = staticmethod(scratch.empty)

    def from_host(self, values: Array) -> Array:
        return values


HOST: Space = _Host()


class Blocks:
    """The elements of `arrays` end to end, each in C order. Like a flat array, it has a size and can be sliced.

    `flat` says which arrays a transport could take as they are. One that is unaligned on a GPU is given as bytes.
    """

    __slots__ = ("_starts", "arrays", "dtype", "flat", "size", "space")

    def __init__(self, arrays: list[Array], flat: list[bool], dtype: np.dtype[Any], space: Space) -> None:
        self.arrays, self.flat, self.dtype, self.space = arrays, flat, dtype, space
        self._starts = [0]
        for array in arrays:
            self._starts.append(self._starts[-1] + array.nbytes // dtype.itemsize)
        self.size = self._starts[-1]

    def __getitem__(self, stretch: slice) -> Elements:
        """A flat array, if the stretch lies in one."""
        start, stop, starts = stretch.start, min(stretch.stop, self.size), self._starts
        index = bisect.bisect_right(starts, start, hi=len(self.arrays)) - 1
        if self.flat[index] and stop <= starts[index + 1]:
            return self.arrays[index][start - starts[index] : stop - starts[index]]
        arrays: list[Array] = []
        while start < stop:
            array, end = self.arrays[index], min(stop, starts[index + 1])
            width = self.dtype.itemsize // array.itemsize
            arrays += _cover(array, (start - starts[index]) * width, (end - starts[index]) * width)
            index, start = index + 1, end
        return Blocks(arrays, [False] * len(arrays), self.dtype, self.space)

    def copy_to(self, values: Array) -> Array:
        for array, part in self._paired(values):
            part[...] = array
        return values

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        """So that they can be assigned to a host array."""
        return to_read(self)

    def __setitem__(self, everything: object, values: Array) -> None:
        for array, part in self._paired(values):
            array[...] = part

    def _paired(self, values: Array) -> Iterator[tuple[Array, Array]]:
        starts = self._starts
        for index, array in enumerate(self.arrays):
            part = values[starts[index] : starts[index + 1]]
            if not self.flat[index]:
                part = (part if part.itemsize == array.itemsize else part.view(np.uint8)).reshape(array.shape)
            yield array, part


Elements = Array | Blocks
# All that a plan depends on: the dtype, the shape, where the array lives, and whether it is dense.
Form = tuple[DType, tuple[int, ...], Space, bool]
# An array's form, its elements, and whatever else must be kept or told until the call ends.
View = tuple[Form, Elements, object]


def copy_to(elements: Elements, values: Array) -> Array:
    if type(elements) is Blocks:
        return elements.copy_to(values)
    values[...] = elements
    return values


def to_read(elements: Elements) -> Array:
    """The elements as a flat array: their own memory, or else a copy."""
    return elements.copy_to(to_write(elements)) if isinstance(elements, Blocks) else elements


def to_write(elements: Elements) -> Array:
    """A flat array to receive into: their own memory, or else one that is then assigned to `elements[...]`."""
    return elements.space.empty(elements.size, elements.dtype) if isinstance(elements, Blocks) else elements


def arrays_of(elements: Elements) -> list[Array]:
    return elements.arrays if isinstance(elements, Blocks) else [elements]


def may_overlap(arrays: Sequence[Array], others: Sequence[Array] | None, space: Space) -> bool:
    """Whether one of `arrays` may lie in the memory of one of `others`, or without those, of another of its own."""
    if space is HOST and len(arrays) + len(others or ()) <= _FEW:
        pairs = itertools.combinations(arrays, 2) if others is None else itertools.product(arrays, others)
        return any(itertools.starmap(np.may_share_memory, pairs))
    spans = [(*footprint(array)[:2], side) for side, own in enumerate((arrays, others or ())) for array in own]
    reach = [0, 0]
    for low, high, side in sorted(spans):
        if low < reach[0 if others is None else 1 - side]:
            return True
        reach[side] = max(reach[side], high)
    return False


def _cover(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Views that cover elements `start` to `stop` in C order: at most two for each axis."""
    if stop - start == array.size:
        yield array
    elif array.ndim == 1:
        yield array[start:stop]
    elif stop > start:
        row = array.size // len(array)
        first, last = -(-start // row), stop // row
        if first > last:
            yield from _cover(array[last], start - last * row, stop - last * row)
            return
        if start % row:
            yield from _cover(array[first - 1], start % row, row)
        yield array[first:last]
        if stop % row:
            yield from _cover(array[last], 0, stop % row)
