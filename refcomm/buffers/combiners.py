"""How refcomm itself combines ranks' values on the host: by NumPy's rules, and half precision in float32."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomm.buffers import halves, scratch
from refcomm.buffers.dtypes import BFLOAT16, Array, DType
from refcomm.ops import ReduceOp

# A table with a row for each rank, or two rows by themselves.
Rows = Array | tuple[Array, Array]
# Writes the result to its second argument, which may be one of two rows.
Combine = Callable[[Rows, Array], None]

_UFUNCS: dict[str, Any] = {
    **{"SUM": np.add, "AVG": np.add, "PRODUCT": np.multiply, "MIN": np.minimum, "MAX": np.maximum},
    **{"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor},
}
_FLOAT32 = np.dtype(np.float32)


def combiner(dtype: DType, op: ReduceOp, size: int) -> Combine:
    """For the values of `size` ranks of one group, whose calls come one at a time."""
    if halves.is_half(dtype):
        return _of_halves(dtype, op, _plain(_FLOAT32, op, size))
    return _plain(dtype.storage, op, size)


def identity(dtype: DType, op: ReduceOp) -> np.generic:
    """The value that `op` combines with any other to give that other, in the dtype's storage. AVG has none."""
    least: Any
    greatest: Any
    if dtype.kind in "iu":
        least, greatest = np.iinfo(dtype.storage).min, np.iinfo(dtype.storage).max
    else:
        least, greatest = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    all_ones = -1 if dtype.kind == "i" else greatest
    value = {"PRODUCT": 1, "MIN": greatest, "MAX": least, "BAND": all_ones}.get(op.name, 0)
    if dtype is BFLOAT16:
        value = int(np.float32(value).view(np.uint32)) >> 16
    made: np.generic = dtype.storage.type(value)
    return made


def _plain(storage: np.dtype[Any], op: ReduceOp, size: int) -> Combine:
    ufunc, quietly, real = _UFUNCS[op.name], _quiet(), np.empty(0, storage).real.dtype

    def combine(rows: Rows, out: Array) -> None:
        if size == 2:
            quietly(ufunc, rows[0], rows[1], out=out)
        else:
            quietly(ufunc.reduce, rows, 0, storage, out, initial=None)

    def average(rows: Rows, out: Array) -> None:
        combine(rows, out)
        quietly(np.true_divide, parts := out.view(real), size, parts)

    return average if op is ReduceOp.AVG else combine


def _of_halves(dtype: DType, op: ReduceOp, in_float32: Combine) -> Combine:
    def combine(rows: Rows, out: Array) -> None:
        if isinstance(rows, tuple) and halves.combine_pair(dtype, op.name, *rows, out):
            return
        size = len(rows)
        length = min(out.size, halves.BLOCK if isinstance(rows, tuple) else halves.BLOCK // size)
        wide = scratch.empty((size + 1) * length, _FLOAT32)
        with np.errstate(all="ignore"):
            for at in range(0, out.size, length):
                part = out[at : at + length]
                table = wide[: (size + 1) * part.size].reshape(size + 1, part.size)
                if isinstance(rows, tuple):
                    halves.widen(dtype, rows[0][at : at + length], table[0])
                    halves.widen(dtype, rows[1][at : at + length], table[1])
                else:
                    halves.widen(dtype, rows[:, at : at + length], table[:size])
                in_float32(table[:size], table[size])
                halves.narrow(dtype, table[size], part)

    return combine


def _quiet() -> Callable[..., Any]:
    """Calls a ufunc so that an overflow is no warning, nor with the caller's np.seterr an exception."""
    if int(np.__version__.split(".")[0]) >= 2:
        # Far cheaper than errstate.
        (context := contextvars.Context()).run(np.seterr, "ignore")
        return context.run

    def quietly(ufunc: Any, *arguments: Any, **options: Any) -> None:
        with np.errstate(all="ignore"):
            ufunc(*arguments, **options)

    return quietly
