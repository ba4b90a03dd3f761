"""Arrays on a GPU: where each lies, and which stream may still be using it."""

from __future__ import annotations

import sys
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refcomm.buffers import cuda, dtypes, foreign
from refcomm.buffers.buffer import Buffer, paired
from refcomm.buffers.cuda import Fence, Gpu
from refcomm.buffers.dtypes import Array, DType
from refcomm.buffers.foreign import Memory

R = TypeVar("R")

# What holds the bits of a dtype that CuPy cannot compute with, by its size.
_CARRIERS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}


class DeviceBuffer(Buffer):
    """`array` and `flat` are CuPy arrays. `ready` passes once the program's earlier work on the array is done.

    An array that is unaligned or in another byte order is viewed as bytes, `width` to an element.
    """

    __slots__ = ("extent", "ready", "space", "width")
    extent: Array
    space: Gpu
    ready: Fence | None
    width: int

    def bounds(self) -> Array:
        return self.extent

    def copy_out(self, start: int, values: Array) -> None:
        if self.width == 1:
            super().copy_out(start, values)
            return
        for block, part in paired(self.array, start * self.width, values.view(np.uint8)):
            part[...] = block

    def copy_in(self, start: int, values: Array) -> None:
        if self.width == 1:
            super().copy_in(start, values)
            return
        for block, part in paired(self.array, start * self.width, values.view(np.uint8)):
            block[...] = part


def of_torch(tensor: Any, memory: Memory) -> DeviceBuffer:
    # PyTorch's own __cuda_array_interface__ does not say which stream it is on.
    gpu = cuda.gpu(tensor.device.index)
    stream = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
    return _wrap(gpu, memory, gpu.fence(stream), tensor)


def of_dlpack(exporter: Any, index: int, name: str) -> DeviceBuffer:
    gpu = cuda.gpu(index)
    memory = foreign.of_dlpack(exporter, name, stream=gpu.handshake_stream)
    return _wrap(gpu, memory, gpu.fence(gpu.handshake_stream), exporter)


def of_interface(exporter: Any, interface: dict[str, Any], name: str) -> DeviceBuffer:
    if interface.get("mask") is not None:
        raise TypeError(f"{name}: expected a plain array, got a masked one, whose mask would be lost")
    if interface.get("stream") == 0:
        raise ValueError(f"{name}: expected a stream other than 0 in __cuda_array_interface__, where 0 is not allowed")
    # The typestr of bfloat16 says only that it is two bytes.
    own = getattr(exporter, "dtype", None)
    declared = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
    dtype = dtypes.of_numpy(declared)
    swapped = declared != declared.newbyteorder("=")
    if declared.hasobject or (swapped and declared.kind not in "iufcmM"):
        raise TypeError(f"{name}: expected a dtype that a GPU array can hold, got {declared}")
    (pointer, read_only), strides = interface["data"], interface.get("strides")
    gpu = cuda.gpu(cuda.device_of(pointer or 0))
    memory = Memory(
        pointer or 0, tuple(interface["shape"]), strides and tuple(strides), dtype, gpu.name, read_only, exporter
    )
    if interface["version"] < 3:
        # Its stream is not known.
        gpu.synchronize()
    stream = interface.get("stream")
    return _wrap(gpu, memory, None if stream is None else gpu.fence(stream), exporter, swapped)


def _wrap(gpu: Gpu, memory: Memory, ready: Fence | None, source: object, swapped: bool = False) -> DeviceBuffer:
    dtype = _carried(memory.dtype)
    buffer = DeviceBuffer()
    buffer.space, buffer.ready, buffer.source, buffer.dtype, buffer.width = gpu, ready, source, dtype, 1
    buffer.extent = extent = np.asarray(replace(memory, dtype=dtype))
    buffer.size, buffer.key = extent.size, (dtype, memory.shape, gpu)
    size, shape, strides, pointer = extent.itemsize, extent.shape, extent.strides, memory.pointer
    reaches = [step * (length - 1) for step, length in zip(strides, shape, strict=True)] if extent.size else []
    low, span = pointer + sum(min(0, reach) for reach in reaches), sum(map(abs, reaches)) + size * bool(extent.size)
    # A GPU faults on an element that is not aligned to its whole size.
    aligned = not any(offset % size for offset in (pointer, *strides))
    if not extent.size or (aligned and not swapped and extent.flags.c_contiguous):
        buffer.array = buffer.flat = gpu.view(low, span, pointer, (extent.size,), (size,), dtype.storage, memory.owner)
    elif aligned and not swapped:
        buffer.array, buffer.flat = gpu.view(low, span, pointer, shape, strides, dtype.storage, memory.owner), None
    else:
        # Reading each number's bytes backwards swaps them. A complex number is two.
        unit = size // 2 if dtype.kind == "c" else size
        shape, strides = (*shape, size // unit, unit), (*strides, unit, -1 if swapped else 1)
        buffer.array = gpu.view(
            low, span, pointer + swapped * (unit - 1), shape, strides, np.dtype(np.uint8), memory.owner
        )
        buffer.flat, buffer.width = None, size
    return buffer


def _carried(dtype: DType) -> DType:
    if dtype.kind != "V":
        return dtype
    if dtype.storage.itemsize not in _CARRIERS:
        raise TypeError(f"expected a GPU array with elements of 1, 2, 4, 8 or 16 bytes, got dtype {dtype.name}")
    return dtypes.carried(dtype.name, _CARRIERS[dtype.storage.itemsize])


def on_device(gpu: Gpu, steps: Generator[R, None, None], buffers: Sequence[Buffer]) -> Generator[R | Fence, None, None]:
    """Run a call's steps on refcomm's stream: after the program's work, and to the end before it is told."""
    yield from _producers(buffers)
    while True:
        with gpu.current():
            request = next(steps, None)
        if request is None:
            break
        yield request
    yield from _results(gpu)


def _producers(buffers: Sequence[Buffer]) -> list[Fence]:
    return [buffer.ready for buffer in buffers if isinstance(buffer, DeviceBuffer) and buffer.ready]


def _results(gpu: Gpu) -> list[Fence]:
    return [gpu.fence()]
