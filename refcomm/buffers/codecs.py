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
from functools import lru_cache
from typing import Any

import numpy as np

from refcomm.buffers.dtypes import BFLOAT16, Array, DType
from refcomm.ops import ReduceOp

_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
_ORDERING = (ReduceOp.MIN, ReduceOp.MAX)
_LOGICAL = {
    **dict.fromkeys((ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR), "BOR"),
    **dict.fromkeys((ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND), "BAND"),
    ReduceOp.BXOR: "BXOR",
}

Convert = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Codec:
    """`encode` returns a new array, and `decode` one of the storage type. Both are None if nothing changes."""

    wire: np.dtype[Any]
    op: str
    encode: Convert | None = None
    decode: Convert | None = None
    divisor: int = 1

    @property
    def is_plain(self) -> bool:
        return self.divisor == 1 and self.decode is None

    def finish(self, values: Array) -> Array:
        """Turn a reduced segment into the result."""
        # The caller's np.seterr must not turn an infinity or a NaN into an exception on one rank.
        with np.errstate(all="ignore"):
            if self.divisor != 1:
                parts = values.view(values.real.dtype)
                parts /= self.divisor
            return values if self.decode is None else self.decode(values)


@lru_cache(maxsize=1024)
def codec_for(dtype: DType, op: ReduceOp, group_size: int) -> Codec:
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
        return Codec(np.dtype(np.uint8), _LOGICAL[op], lambda v: (v.view(np.uint8) != 0).view(np.uint8), _as_bool)
    if op in _ORDERING and kind != "i":
        return _ordered_floats(dtype, op) if kind == "f" else _ordered_unsigned(storage, op)
    name = "SUM" if op is ReduceOp.AVG else op.name
    divisor = group_size if op is ReduceOp.AVG else 1
    if dtype is BFLOAT16:
        return Codec(np.dtype(np.float32), name, from_bfloat16, _to_bfloat16, divisor)
    if storage.itemsize < 4 and name in ("SUM", "PRODUCT"):
        wide = np.dtype(np.float32 if kind == "f" else np.int32)
        return Codec(wide, name, lambda v: v.astype(wide), lambda v: v.astype(storage), divisor)
    return Codec(storage, name, divisor=divisor)


def _as_bool(values: Array) -> Array:
    return values.view(np.bool_)


def from_bfloat16(bits: Array) -> Array:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def _to_bfloat16(values: Array) -> Array:
    """Round to nearest, ties to even."""
    bits = values.view(np.uint32)
    rounded: Array = ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
    rounded[values != values] = 0x7FC0
    return rounded


def _ordered_unsigned(storage: np.dtype[Any], op: ReduceOp) -> Codec:
    wire = np.dtype(f"i{storage.itemsize}")
    sign = wire.type(np.iinfo(wire).min)
    return Codec(wire, op.name, lambda v: v.view(wire) ^ sign, lambda v: (v ^ sign).view(storage))


def _ordered_floats(dtype: DType, op: ReduceOp) -> Codec:
    storage = dtype.storage
    wire = np.dtype(f"i{storage.itemsize}")
    magnitude, shift = wire.type(np.iinfo(wire).max), 8 * wire.itemsize - 1
    infinity = 0x7F80 if dtype is BFLOAT16 else np.array(np.inf, storage).view(wire).item()
    # Both extremes turn back into a NaN.
    winner = magnitude if op is ReduceOp.MAX else ~magnitude

    def flip(bits: Array) -> Array:
        """Negative floats sort backwards as integers, unless their magnitude is inverted."""
        flipped: Array = bits ^ ((bits >> shift) & magnitude)
        return flipped

    def encode(values: Array) -> Array:
        bits = values.view(wire)
        keys = flip(bits)
        keys[(bits & magnitude) > infinity] = winner
        return keys

    return Codec(wire, op.name, encode, lambda keys: flip(keys).view(storage))
