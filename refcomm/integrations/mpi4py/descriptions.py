"""Which bytes an mpi4py buffer argument names, and which bytes its buffer really has."""

from __future__ import annotations

import array
import itertools
import mmap
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from refcomm.buffers.cuda import Gpu
from refcomm.buffers.device import wait_for
from refcomm.buffers.dtypes import Array
from refcomm.buffers.footprints import footprint, is_torch
from refcomm.buffers.views import view
from refcomm.integrations.mpi4py.datatypes import Element, element_in, own_element

# The bytes of a type with gaps are listed one by one, up to this many.
_LISTED_BYTES = 1 << 26
_BY_ADDRESS = (MPI.COMBINER_STRUCT, MPI.COMBINER_HINDEXED, MPI.COMBINER_HINDEXED_BLOCK)


class Piece(NamedTuple):
    """`count` items, from `offset` bytes into the buffer. Without a `datatype`, they are the buffer's own."""

    element: Element
    datatype: Any
    count_: int
    offset: int

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = self.element.bounds or (0, self.element.extent)
        reach = (self.count_ - 1) * self.element.extent
        return self.offset + low + min(0, reach), self.offset + high + max(0, reach)


class Region(NamedTuple):
    """The bytes from address `low` up to `high`, or those of them that are at `offsets`, which are sorted."""

    low: int
    high: int
    offsets: Array | None

    def surely_meets(self, other: Region) -> bool:
        if self.offsets is None:
            return other.offsets is None or other.surely_meets(self)
        if other.offsets is None:
            first, end = self.offsets.searchsorted([other.low - self.low, other.high - self.low])
            return bool(first < end)
        return bool(len(np.intersect1d(self.offsets + self.low, other.offsets + other.low, assume_unique=True)))


class Description:
    """`peers` is how many blocks the call has in this buffer, and `form` is "v" or "w" if each has its own count.

    Raises whatever comes of an argument that mpi4py will refuse, or that is not an array.
    """

    def __init__(self, argument: Any, peers: int = 1, form: str = "") -> None:
        self.buffer, *rest = argument if isinstance(argument, (list, tuple)) else (argument,)
        self.address, self.length, self._is_on_host = _memory(self.buffer)
        self._regions: dict[tuple[int, int, int], Region | None] = {}
        if form == "w":
            self.pieces = _mixed(rest, peers)
            return
        given = rest.pop() if len(rest) > 1 or (rest and isinstance(rest[0], (MPI.Datatype, str))) else None
        datatype = MPI.Datatype.fromcode(given) if isinstance(given, str) else given
        element = own_element(self.buffer) if datatype is None else element_in(datatype)
        if element is None:
            raise TypeError("the buffer has no basic type")
        counts, starts = (*rest, None, None)[:2]
        if len(rest) == 1 and isinstance(counts, tuple if form else (list, tuple)):
            counts, starts = counts
        items = self.length // element.extent if element.extent > 0 else 0
        if form:
            counts, starts = _blocks(counts, starts, items, peers)
        else:
            first = operator.index(starts or 0)
            count = (items - first) // peers if counts is None else counts
            counts, starts = [count] * peers, [first + peer * count for peer in range(peers)]
        self.pieces = [
            Piece(element, datatype, operator.index(count), operator.index(start) * element.extent)
            for count, start in zip(counts, starts, strict=True)
        ]

    def only(self, blocks: Sequence[int]) -> Description:
        # Not `copy.copy`, which imports, and so fails in a finalizer.
        part = object.__new__(Description)
        vars(part).update(vars(self), pieces=[self.pieces[block] for block in blocks if block < len(self.pieces)])
        return part

    @property
    def used(self) -> list[Piece]:
        return [piece for piece in self.pieces if piece.count_ > 0 and piece.element.size]

    @property
    def bounds(self) -> tuple[int, int]:
        """From the start of the buffer."""
        spans = [piece.bounds for piece in self.used] or [(0, 0)]
        return min(low for low, _ in spans), max(high for _, high in spans)

    @property
    def has_addresses(self) -> bool:
        """Whether a datatype places its parts by bytes, which may lead from this array to another."""
        return any(piece.datatype is not None and piece.datatype.combiner in _BY_ADDRESS for piece in self.used)

    def allocation(self) -> tuple[int, int] | None:
        """The bounds of the memory that the buffer is a view of, from the buffer's start. None if unknown."""
        owner = self.buffer
        while (
            base := owner.obj if isinstance(owner, (memoryview, MPI.buffer)) else getattr(owner, "base", None)
        ) is not None:
            owner = base
        if is_torch(owner) and owner.untyped_storage().resizable():
            low, length = owner.untyped_storage().data_ptr(), owner.untyped_storage().nbytes()
        elif isinstance(owner, (bytes, bytearray, array.array, mmap.mmap)):
            low, length, _ = _memory(owner)
        elif isinstance(owner, np.ndarray) and owner.flags.owndata:
            low, length = footprint(owner).low, owner.nbytes
        else:
            return None
        # An empty buffer may point anywhere.
        is_inside = low <= self.address <= self.address + self.length <= low + length
        return (low - self.address, low + length - self.address) if is_inside else None

    def regions(self) -> list[Region]:
        """One for each piece that is used, but for those with gaps that are too large to list."""
        return [region for piece in self.used if (region := self.region(piece))]

    def region(self, piece: Piece) -> Region | None:
        """Kept, since the program may free the datatype of a persistent request."""
        if (key := (id(piece.datatype), piece.count_, piece.offset)) not in self._regions:
            self._regions[key] = self._find_region(piece)
        return self._regions[key]

    def _find_region(self, piece: Piece) -> Region | None:
        low, high = piece.bounds
        if piece.element.size == piece.element.extent and piece.element.bounds is None:
            return Region(self.address + low, self.address + high, None)
        if piece.count_ * piece.element.size > _LISTED_BYTES or piece.datatype is None:
            return None
        starts = np.arange(piece.count_) * piece.element.extent + piece.offset - low
        offsets = np.add.outer(starts, _offsets(piece.datatype)).ravel()
        return Region(self.address + low, self.address + high, np.unique(offsets) if piece.count_ > 1 else offsets)

    def read(self, region: Region) -> Array:
        """A region's bytes as they are now."""
        if self._is_on_host:
            span: Array = np.asarray(MPI.buffer.fromaddress(region.low, region.high - region.low))
        else:
            form, _, producer = view(self.buffer, "buffer", False)
            assert isinstance(form[2], Gpu)
            wait_for([producer])
            span = form[2].fetch(region.low, region.high - region.low)
        return span if region.offsets is None else span[region.offsets]


def _memory(buffer: Any) -> tuple[int, int, bool]:
    """The address, the length in bytes, and whether it is the host's."""
    if buffer is None or buffer is MPI.BOTTOM or buffer is MPI.IN_PLACE:
        raise TypeError("there is no buffer")
    if is_torch(buffer) or hasattr(buffer, "__cuda_array_interface__"):
        place = footprint(buffer)
        return place.low, place.high - place.low, getattr(buffer, "is_cpu", False)
    # Not the constructor, which would take a GPU's memory from DLPack.
    memory = MPI.buffer.frombuffer(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer), readonly=True)
    return memory.address, memory.nbytes, True


def _blocks(counts: Any, starts: Any, items: int, peers: int) -> tuple[Sequence[int], Sequence[int]]:
    if counts is None:
        counts = [items // peers + (peer < items % peers) for peer in range(peers)]
    elif not hasattr(counts, "__len__"):
        counts = [counts] * peers
    if starts is None:
        starts = [0, *itertools.accumulate(map(operator.index, counts))][:-1]
    elif not hasattr(starts, "__len__"):
        starts = [peer * starts for peer in range(peers)]
    return counts, starts


def _mixed(rest: list[Any], peers: int) -> list[Piece]:
    *rest, datatypes = rest
    counts, offsets = rest[0] if len(rest) == 1 else rest or (None, None)
    counts, offsets = [1] * peers if counts is None else counts, [0] * peers if offsets is None else offsets
    return [
        Piece(element_in(datatype), datatype, operator.index(count), operator.index(offset))
        for datatype, count, offset in zip(datatypes, counts, offsets, strict=True)
    ]


@cache
def _keyval() -> int:
    return MPI.Datatype.Create_keyval()


def _offsets(datatype: MPI.Datatype) -> Array:
    """Those of the bytes of one item, found by unpacking ones into zeros."""
    known: Any = None if datatype.is_predefined else datatype.Get_attr(_keyval())
    if known is None:
        low, span = datatype.Get_true_extent()
        marks, shifted = np.zeros(span, np.uint8), datatype.Create_hindexed([1], [-low])
        whole = shifted.Create_resized(0, span).Commit()
        whole.Unpack(np.ones(datatype.size, np.uint8), 0, marks, MPI.COMM_SELF)
        whole.Free()
        shifted.Free()
        known = marks.nonzero()[0] + low
        if not datatype.is_predefined:
            datatype.Set_attr(_keyval(), known)
    offsets: Array = known
    return offsets
