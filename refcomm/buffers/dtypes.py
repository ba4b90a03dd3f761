"""Element types, named alike whichever library an array comes from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    """`storage` is the native NumPy type that holds the bits. `kind` is NumPy's, or "V" if it only moves."""

    name: str
    storage: np.dtype[Any]
    kind: str


def _numeric(name: str) -> DType:
    return DType(name, np.dtype(name), np.dtype(name).kind)


_NUMERIC_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
NATIVE = {np.dtype(name): _numeric(name) for name in _NUMERIC_NAMES.split()}
BFLOAT16 = DType("bfloat16", np.dtype(np.uint16), "f")
UINT8 = NATIVE[np.dtype(np.uint8)]
_BY_NAME = {dtype.name: dtype for dtype in (*NATIVE.values(), BFLOAT16)}


@lru_cache(maxsize=256)
def named(name: str, itemsize: int) -> DType:
    """The type that PyTorch or DLPack calls `name`, such as "float32" or "float8_e5m2"."""
    return _BY_NAME.get(name) or DType(name, np.dtype(f"V{itemsize}"), "V")


@lru_cache(maxsize=256)
def of_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.type.__module__.startswith("ml_dtypes"):
        return named(dtype.name, dtype.itemsize)
    native = dtype.newbyteorder("=")
    return NATIVE.get(native) or DType(str(native), native, "V")


@lru_cache(maxsize=256)
def carried(name: str, carrier: str) -> DType:
    """A type that only moves, held in a numeric one of its size."""
    return DType(name, np.dtype(carrier), "V")
