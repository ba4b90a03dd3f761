"""How each dtype travels in a reduction, so that every library gives NumPy's answer.

Libraries are trusted only with what all of them get right. The rest is converted to something that they
do, and back:

- 8- and 16-bit SUM and PRODUCT go as int32, because Open MPI's vector units saturate instead of wrapping.
- float16 and bfloat16 go as float32 and are rounded once, because most libraries lack or truncate them.
- Float MIN and MAX go as integers of the same order, because a library may drop a NaN.
- Unsigned MIN and MAX go as signed, because some libraries compare them as signed anyway.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from refcomm.buffers import halves
from refcomm.buffers.dtypes import BFLOAT16, Array, DType
from refcomm.ops import ReduceOp

_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
_ORDERING = (ReduceOp.MIN, ReduceOp.MAX)
_LOGICAL = {
    **dict.fromkeys((ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR), "BOR"),
    **dict.fromkeys((ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND), "BAND"),
    ReduceOp.BXOR: "BXOR",
}

# Writes its first argument, converted, to its second.
Convert = Callable[[Array, Array], None]


@dataclass(frozen=True, eq=False)
class Codec:
    """The two conversions are None if nothing changes. `from_wire` may spoil what it is given."""

    wire: np.dtype[Any]
    op: str
    to_wire: Convert | None = None
    from_wire: Convert | None = None
    divisor: int = 1

    def encode(self, values: Array, wire: Array) -> None:
        _by_blocks(self.to_wire or _cast, values, wire)

    def finish(self, wire: Array, out: Array) -> None:
        """Turn a reduced segment into the result. Without a conversion, the two are one array."""
        _by_blocks(self._finish, wire, out)

    def _finish(self, wire: Array, out: Array) -> None:
        if self.divisor != 1:
            parts = wire.view(wire.real.dtype)
            parts /= self.divisor
        if self.from_wire is not None:
            self.from_wire(wire, out)


def _by_blocks(convert: Convert, source: Array, target: Array) -> None:
    """On the host, a conversion's several passes work on what is in the cache."""
    # The caller's np.seterr must not turn an infinity or a NaN into an exception on one rank.
    with np.errstate(all="ignore"):
        if source.size <= halves.BLOCK or type(source) is not np.ndarray:
            convert(source, target)
            return
        for at in range(0, source.size, halves.BLOCK):
            convert(source[at : at + halves.BLOCK], target[at : at + halves.BLOCK])


@lru_cache(maxsize=1024)
def codec_for(dtype: DType, op: ReduceOp, contributors: int) -> Codec:
    kind, storage = dtype.kind, dtype.storage
    if kind == "V":
        raise TypeError(f"ReduceOp.{op.name}: expected a bool, integer, float or complex array, got {dtype.name}")
    kinds, expected = "biufc", ""
    if op is ReduceOp.AVG:
        kinds, expected = "fc", "a float or complex array; use SUM and divide"
    elif op in _BITWISE:
        kinds, expected = "biu", "a bool or integer array"
    elif op in _ORDERING:
        kinds, expected = "biuf", "a real array"
    if kind not in kinds:
        raise ValueError(f"op: ReduceOp.{op.name} is not defined for {dtype.name}; expected {expected}")

    if kind == "b":
        return Codec(np.dtype(np.uint8), _LOGICAL[op], _from_bool, _cast)
    if op in _ORDERING and kind != "i":
        return _ordered_floats(dtype, op) if kind == "f" else _ordered_unsigned(storage, op)
    name = "SUM" if op is ReduceOp.AVG else op.name
    divisor = contributors if op is ReduceOp.AVG else 1
    if halves.is_half(dtype):
        return Codec(np.dtype(np.float32), name, partial(halves.widen, dtype), partial(halves.narrow, dtype), divisor)
    if storage.itemsize < 4 and name in ("SUM", "PRODUCT"):
        return Codec(np.dtype(np.int32), name, _cast, _cast)
    return Codec(storage, name, divisor=divisor)


def _cast(values: Array, out: Array) -> None:
    out[...] = values


def _from_bool(values: Array, wire: Array) -> None:
    wire[...] = values.view(np.uint8) != 0


def _ordered_unsigned(storage: np.dtype[Any], op: ReduceOp) -> Codec:
    wire = np.dtype(f"i{storage.itemsize}")
    sign = wire.type(np.iinfo(wire).min)

    def flip(values: Array, out: Array) -> None:
        bits = out.view(wire)
        bits[...] = values.view(wire)
        bits ^= sign

    return Codec(wire, op.name, flip, flip)


def _ordered_floats(dtype: DType, op: ReduceOp) -> Codec:
    storage = dtype.storage
    wire = np.dtype(f"i{storage.itemsize}")
    magnitude, shift = wire.type(np.iinfo(wire).max), 8 * wire.itemsize - 1
    infinity = 0x7F80 if dtype is BFLOAT16 else np.array(np.inf, storage).view(wire).item()
    # Both extremes turn back into a NaN.
    winner = magnitude if op is ReduceOp.MAX else ~magnitude

    def flip(values: Array, out: Array) -> None:
        """Negative floats sort backwards as integers, unless their magnitude is inverted."""
        bits, flipped = values.view(wire), out.view(wire)
        flipped[...] = bits
        flipped >>= shift
        flipped &= magnitude
        flipped ^= bits

    def encode(values: Array, keys: Array) -> None:
        keys[...] = values.view(wire)
        keys &= magnitude
        is_nan = keys > infinity
        flip(values, keys)
        keys[is_nan] = winner

    return Codec(wire, op.name, encode, flip)
