"""Turns whatever the user passed into a Buffer, or says why it is not an array."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomm.buffers import dtypes, foreign
from refcomm.buffers.buffer import Buffer, wrap
from refcomm.buffers.dtypes import NATIVE, Array, DType

_ndarray = np.ndarray


def adopt(value: Any, name: str, writable: bool) -> Buffer:
    """`name` is the argument's, for errors."""
    if type(value) is _ndarray and value.flags.carray:
        dtype = NATIVE.get(value.dtype)
        if dtype is not None:
            return wrap(value, dtype, True, value)
    array, dtype = _view(value, name, writable)
    flags = array.flags
    if writable and not flags.writeable:
        raise ValueError(f"{name}: expected an array that can be written, got a read-only {type(value).__name__}")
    if writable and not flags.c_contiguous and _repeats_elements(array):
        raise ValueError(f"{name}: expected an array that can be written, got one whose elements share memory")
    return wrap(array, dtype, flags.c_contiguous and flags.aligned and array.dtype == dtype.storage, value)


def adopt_all(values: object, name: str, writable: bool) -> list[Buffer]:
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name}: expected a list of arrays, got {type(values).__name__}")
    return [adopt(value, f"{name}[{index}]", writable) for index, value in enumerate(values)]


def sources(buffers: Sequence[Buffer]) -> list[Any]:
    return [buffer.source for buffer in buffers]


def _view(value: Any, name: str, writable: bool) -> tuple[Array, DType]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _view_memory(foreign.of_torch(value, name, writable), name)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name}: expected a plain array, got a masked one, whose mask would be lost; pass .filled()")
    if isinstance(value, np.generic):
        if writable:
            raise TypeError(f"{name}: expected an array that can be written, got a NumPy scalar; use np.array(x)")
        array = np.asarray(value)
    elif isinstance(value, np.ndarray):
        array = np.asarray(value)
    elif hasattr(value, "__cuda_array_interface__"):
        raise TypeError(f"{name}: expected an array in host memory, got a {type(value).__name__} on a GPU")
    else:
        try:
            array = np.asarray(memoryview(value))
        except (BufferError, TypeError, ValueError):
            if hasattr(value, "__dlpack__"):
                return _view_memory(foreign.of_dlpack(value, name), name)
            raise TypeError(
                f"{name}: expected an array (NumPy, PyTorch, buffer protocol or DLPack), got {type(value).__name__}"
            ) from None
    if array.dtype.hasobject or not array.itemsize:
        raise TypeError(f"{name}: expected elements of a fixed size, got dtype {array.dtype}; use the object calls")
    dtype = dtypes.of_numpy(array.dtype)
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        swapped = dtype.storage if array.dtype.isnative else dtype.storage.newbyteorder()
        array = array.view(swapped)
    return array, dtype


def _view_memory(memory: foreign.Memory, name: str) -> tuple[Array, DType]:
    if memory.device != "cpu":
        raise TypeError(f"{name}: expected an array in host memory, got one on {memory.device}")
    return np.asarray(memory), memory.dtype


def _repeats_elements(array: Array) -> bool:
    """Whether the strides crowd more elements into a span than it holds, as a broadcast view's do."""
    span = array.itemsize
    count = array.itemsize
    for step, length in sorted((abs(step), length) for step, length in zip(array.strides, array.shape, strict=True)):
        span, count = span + step * (length - 1), count * length
        if count > span:
            return True
    return False
