"""The one seam to CUDA: every call to CuPy is here, and CuPy is imported only when a GPU is first needed."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from refcomm.buffers.dtypes import Array
from refcomm.errors import DistBackendError


@cache
def _cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DistBackendError(
            f"arrays on a GPU need CuPy, which cannot be imported ({error}); "
            "install the build for your CUDA, as in `pip install cupy-cuda13x`"
        ) from error
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("no device is visible")
    except RuntimeError as error:
        raise DistBackendError(
            f"arrays on a GPU need a usable CUDA runtime, and CuPy finds none ({error}); "
            "check the driver and CUDA_VISIBLE_DEVICES"
        ) from error
    return cupy


def device_count() -> int:
    return int(_cupy().cuda.runtime.getDeviceCount())


def device_of(pointer: int) -> int:
    """An empty array has no pointer, and counts as on the current device."""
    runtime = _cupy().cuda.runtime
    return int(runtime.pointerGetAttributes(pointer).device if pointer else runtime.getDevice())


def make_current(index: int) -> None:
    device = _cupy().cuda.Device(index)
    device.use()
    # The first call that needs the device's context makes it.
    device.synchronize()


class Fence:
    """A point in a stream's work. It is a request, so a call can wait for it without blocking."""

    def __init__(self, stream: int) -> None:
        cuda = _cupy().cuda
        self._event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(self._event.ptr, stream)

    def Test(self) -> bool:
        return bool(self._event.done)

    def wait(self) -> None:
        self._event.synchronize()


class Pinned:
    """Page-locked host memory."""

    def __init__(self, size: int) -> None:
        cuda = _cupy().cuda
        self.octets: Array = np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0), np.uint8, size)


class Gpu:
    """One device, with the stream on which refcomm packs, converts and copies."""

    def __init__(self, index: int) -> None:
        self._cupy = cupy = _cupy()
        self.name = f"cuda:{index}"
        self._index = index
        with cupy.cuda.Device(index):
            self._stream = cupy.cuda.Stream(non_blocking=True)
            # DLPack producers make this one wait for them, which must not hold up other calls' copies.
            self._handshake = cupy.cuda.Stream(non_blocking=True)

    @property
    def handshake_stream(self) -> int:
        return int(self._handshake.ptr)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Array operations inside go to this device and refcomm's stream, on whichever thread."""
        # A new thread starts on device 0, and going back there would make a context on a GPU that is not this rank's.
        if threading.current_thread().name.startswith("refcomm-"):
            self._cupy.cuda.Device(self._index).use()
        with self._cupy.cuda.Device(self._index), self._stream:
            yield

    def fence(self, stream: int | None = None) -> Fence:
        """After what has been queued so far on `stream`, or on refcomm's own."""
        with self._cupy.cuda.Device(self._index):
            return Fence(self._stream.ptr if stream is None else stream)

    def synchronize(self) -> None:
        self._cupy.cuda.Device(self._index).synchronize()

    def view(
        self,
        low: int,
        span: int,
        pointer: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype[Any],
        owner: object,
    ) -> Array:
        """A CuPy array on another's memory, which takes up `span` bytes from `low`."""
        cuda = self._cupy.cuda
        with cuda.Device(self._index):
            memory = cuda.MemoryPointer(cuda.UnownedMemory(low, span, owner, self._index), pointer - low)
            array: Array = self._cupy.ndarray(shape, dtype, memory, strides)
        return array

    def empty(self, count: int, dtype: np.dtype[Any]) -> Array:
        """Needs `current`."""
        array: Array = self._cupy.empty(count, dtype)
        return array

    def from_host(self, values: Array) -> Array:
        """Needs `current`. For a few bytes that are not worth staging."""
        array = self.empty(values.size, values.dtype)
        self.upload(values, array)
        self.fence().wait()
        return array

    def fetch(self, pointer: int, size: int) -> Array:
        """Some bytes as a host array, once refcomm's stream has come to them."""
        host = np.empty(size, np.uint8)
        self._copy(host.ctypes.data, pointer, size, self._cupy.cuda.runtime.memcpyDeviceToHost)
        self.fence().wait()
        return host

    def pointer(self, array: Any) -> int:
        return int(array.data.ptr)

    def download(self, array: Array, host: Array) -> None:
        """Queue a copy of a dense array to the host."""
        self._copy(host.ctypes.data, self.pointer(array), array.nbytes, self._cupy.cuda.runtime.memcpyDeviceToHost)

    def upload(self, host: Array, array: Array) -> None:
        self._copy(self.pointer(array), host.ctypes.data, array.nbytes, self._cupy.cuda.runtime.memcpyHostToDevice)

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        if size:
            with self._cupy.cuda.Device(self._index):
                self._cupy.cuda.runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
