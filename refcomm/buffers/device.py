"""Arrays on a GPU: where each lies, and which stream may still be using it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from refcomm.buffers import cuda, dtypes, foreign
from refcomm.buffers.blocks import Blocks, Elements, Form, Space, View, copy_to, to_read
from refcomm.buffers.cuda import Fence, Gpu
from refcomm.buffers.dtypes import Array, DType
from refcomm.buffers.foreign import Memory

R = TypeVar("R")

# What holds the bits of a dtype that CuPy cannot compute with, by its size.
_CARRIERS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}


@dataclass(slots=True)
class Producer:
    """The owner of a GPU array's view. `ready` passes once the program's earlier work on the array is done."""

    memory: Memory
    ready: Fence | None


def of_torch(tensor: Any, memory: Memory) -> View:
    # PyTorch's own __cuda_array_interface__ does not say which stream it is on.
    gpu = cuda.gpu(tensor.device.index)
    stream = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
    return _wrap(gpu, memory, gpu.fence(stream))


def of_exporter(exporter: Any, name: str) -> View | None:
    """For an array that offers DLPack or __cuda_array_interface__. None if it is not on a GPU."""
    if (index := cuda.index_of(exporter)) is None and (index := foreign.dlpack_gpu(exporter)) is None:
        interface = getattr(exporter, "__cuda_array_interface__", None)
        return None if interface is None else _of_interface(exporter, interface, name)
    # Either protocol speaks of the current stream of the current device, which must be the array's.
    with (gpu := cuda.gpu(index)).selected():
        interface = getattr(exporter, "__cuda_array_interface__", None)
        # An interface before version 3 does not name its stream, and DLPack does.
        if interface is not None and interface["version"] >= 3:
            return _of_interface(exporter, interface, name)
        memory = foreign.of_dlpack(exporter, name, stream=gpu.handshake_stream)
    return _wrap(gpu, memory, gpu.fence(gpu.handshake_stream))


def _of_interface(exporter: Any, interface: dict[str, Any], name: str) -> View:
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
    gpu = cuda.gpu_of(pointer or 0)
    memory = Memory(
        pointer or 0, tuple(interface["shape"]), strides and tuple(strides), dtype, gpu.name, read_only, exporter
    )
    if interface["version"] < 3:
        # Its stream is not known.
        gpu.synchronize()
    stream = interface.get("stream")
    return _wrap(gpu, memory, None if stream is None else gpu.fence(stream), swapped)


def _wrap(gpu: Gpu, memory: Memory, ready: Fence | None, swapped: bool = False) -> View:
    dtype = _carried(memory.dtype)
    # It is at the device's address, so only its layout may be looked at.
    extent = np.asarray(replace(memory, dtype=dtype))
    size, shape, strides, pointer = extent.itemsize, extent.shape, extent.strides, memory.pointer
    reaches = [step * (length - 1) for step, length in zip(strides, shape, strict=True)] if extent.size else []
    low, span = pointer + sum(min(0, reach) for reach in reaches), sum(map(abs, reaches)) + size * bool(extent.size)
    # A GPU faults on an element that is not aligned to its whole size.
    usable = not swapped and not any(offset % size for offset in (pointer, *strides))
    is_dense, storage = not extent.size or (usable and extent.flags.c_contiguous), dtype.storage
    if is_dense:
        shape, strides = (extent.size,), (size,)
    elif not usable:
        # Reading each number's bytes backwards swaps them. A complex number is two.
        unit = size // 2 if dtype.kind == "c" else size
        shape, strides = (*shape, size // unit, unit), (*strides, unit, -1 if swapped else 1)
        pointer, storage = pointer + swapped * (unit - 1), np.dtype(np.uint8)
    array = gpu.view(low, span, pointer, shape, strides, storage, memory.owner)
    data = array if is_dense else Blocks([array], [False], dtype.storage, gpu)
    return (dtype, memory.shape, gpu, is_dense), data, Producer(memory, ready)


def _carried(dtype: DType) -> DType:
    if dtype.kind != "V":
        return dtype
    if dtype.storage.itemsize not in _CARRIERS:
        raise TypeError(f"expected a GPU array with elements of 1, 2, 4, 8 or 16 bytes, got dtype {dtype.name}")
    return dtypes.carried(dtype.name, _CARRIERS[dtype.storage.itemsize])


def on_device(gpu: Gpu, steps: Iterator[R], owners: Iterable[object]) -> Iterator[R | Fence]:
    """Run a call's steps on refcomm's stream: after the program's work, and to the end before it is told."""
    yield from _producers(owners)
    while True:
        with gpu.current():
            request = next(steps, None)
        if request is None:
            break
        yield request
    yield from _results(gpu)


def fetch(elements: Elements, space: Space, owners: Iterable[object] = ()) -> Array:
    """Any elements as a flat host array. On a GPU, this first waits for the program's work on their `owners`."""
    if not isinstance(space, Gpu):
        return to_read(elements)
    wait_for(owners)
    with space.current():
        flat = to_read(elements)
        return space.fetch(space.pointer(flat), flat.nbytes).view(flat.dtype)


def copy_of(form: Form, elements: Elements, owners: Iterable[object]) -> View:
    """A dense copy where the array lives. On a GPU it is queued on refcomm's stream, ahead of any later call's work."""
    dtype, shape, space, _ = form
    wait_for(owners)
    with space.current() if isinstance(space, Gpu) else nullcontext():
        return (dtype, shape, space, True), copy_to(elements, space.empty(elements.size, elements.dtype)), None


def wait_for(owners: Iterable[object]) -> None:
    for fence in _producers(owners):
        fence.wait()


def _producers(owners: Iterable[object]) -> list[Fence]:
    return [owner.ready for owner in owners if isinstance(owner, Producer) and owner.ready]


def _results(gpu: Gpu) -> list[Fence]:
    """A function of its own, so that a test can show what goes wrong without this wait."""
    return [gpu.fence()]
