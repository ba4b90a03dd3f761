"""Turns whatever the user passed into a Buffer, or says why it is not an array."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from refcomm.buffers import device, dtypes, foreign
from refcomm.buffers.buffer import Buffer, wrap
from refcomm.buffers.dtypes import NATIVE, Array, DType

_ndarray = np.ndarray


def adopt(value: Any, name: str, writable: bool) -> Buffer:
    """`name` is the argument's, for errors."""
    if type(value) is _ndarray and value.flags.carray:
        dtype = NATIVE.get(value.dtype)
        if dtype is not None:
            return wrap(value, dtype, True, value)
    buffer = _buffer(value, name, writable)
    bounds = buffer.bounds()
    if writable and not bounds.flags.writeable:
        raise ValueError(f"{name}: expected an array that can be written, got a read-only {type(value).__name__}")
    if writable and not bounds.flags.c_contiguous and _repeats_elements(bounds):
        raise ValueError(f"{name}: expected an array that can be written, got one whose elements share memory")
    return buffer


def adopt_all(values: object, name: str, writable: bool) -> list[Buffer]:
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name}: expected a list of arrays, got {type(values).__name__}")
    return [adopt(value, f"{name}[{index}]", writable) for index, value in enumerate(values)]


def adopt_root_list(arrays: Any, name: str, is_root: bool, writable: bool) -> list[Buffer]:
    buffers = [] if arrays is None else adopt_all(arrays, name, writable)
    if is_root and not buffers:
        raise ValueError(f"{name}: expected one array for each rank on the root, got {arrays!r}")
    if buffers and not is_root:
        raise ValueError(f"{name}: expected None on a rank that is not the root, got {len(buffers)} arrays")
    return buffers


def _buffer(value: Any, name: str, writable: bool) -> Buffer:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        memory = foreign.of_torch(value, name, writable)
        return device.of_torch(value, memory) if memory.device.startswith("cuda") else _of_memory(memory, name, value)
    if isinstance(value, np.generic) and writable:
        raise TypeError(f"{name}: expected an array that can be written, got a NumPy scalar; use np.array(x)")
    if isinstance(value, (np.ndarray, np.generic)):
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name}: expected a plain array, got a masked one, whose mask would be lost")
        return _of_numpy(np.asarray(value), name, value)
    has_dlpack = hasattr(value, "__dlpack__")
    # An interface before version 3 does not name its stream, and DLPack does.
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None and (interface["version"] >= 3 or not has_dlpack):
        return device.of_interface(value, interface, name)
    if has_dlpack and (index := foreign.dlpack_gpu(value)) is not None:
        return device.of_dlpack(value, index, name)
    try:
        array = np.asarray(memoryview(value))
    except (BufferError, TypeError, ValueError):
        if has_dlpack:
            return _of_memory(foreign.of_dlpack(value, name), name, value)
        expected = "an array (NumPy, CuPy, PyTorch, buffer protocol or DLPack)"
        raise TypeError(f"{name}: expected {expected}, got {type(value).__name__}") from None
    return _of_numpy(array, name, value)


def _of_numpy(array: Array, name: str, source: object) -> Buffer:
    if array.dtype.hasobject or not array.itemsize:
        raise TypeError(f"{name}: expected elements of a fixed size, got dtype {array.dtype}; use the object calls")
    dtype = dtypes.of_numpy(array.dtype)
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        array = array.view(dtype.storage if array.dtype.isnative else dtype.storage.newbyteorder())
    return _of_host(array, dtype, source)


def _of_memory(memory: foreign.Memory, name: str, source: object) -> Buffer:
    if memory.device != "cpu":
        raise TypeError(f"{name}: expected an array in host or CUDA memory, got one on {memory.device}")
    return _of_host(np.asarray(memory), memory.dtype, source)


def _of_host(array: Array, dtype: DType, source: object) -> Buffer:
    return wrap(array, dtype, array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype.storage, source)


def _repeats_elements(array: Array) -> bool:
    """Whether the strides crowd more elements into a span than it holds, as a broadcast view's do."""
    span = array.itemsize
    count = array.itemsize
    for step, length in sorted((abs(step), length) for step, length in zip(array.strides, array.shape, strict=True)):
        span, count = span + step * (length - 1), count * length
        if count > span:
            return True
    return False
