"""The one seam to CUDA: every call to CuPy is here, and CuPy is imported only when a GPU is first needed."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from refcomm.buffers.dtypes import Array
from refcomm.errors import DistBackendError

_INSTALL = "`pip install 'cupy-cuda13x[ctk]'`, or cupy-cuda12x for CUDA 12"
_NOT_READY = 600
_gpus: dict[int, Gpu] = {}


@cache
def _cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DistBackendError(
            f"arrays on a GPU need CuPy, which cannot be imported ({error}); install it with {_INSTALL}"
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


def gpu(index: int) -> Gpu:
    return _gpus.get(index) or _gpus.setdefault(index, Gpu(index))


def index_of(array: Any) -> int | None:
    """The device of a CuPy array, which would ask CUDA, and so make a context, if it were asked through DLPack."""
    is_cupys = isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return int(array.device.id) if is_cupys else None


def gpu_of(pointer: int) -> Gpu:
    """An empty array has no pointer, and counts as on the current device."""
    cuda = _cupy().cuda
    # On a thread without a context, the question would make one on device 0.
    lender = None if cuda.driver.ctxGetCurrent() else next(iter(_gpus.copy().values()), None)
    with lender.selected() if lender else contextlib.nullcontext():
        return gpu(cuda.runtime.pointerGetAttributes(pointer).device if pointer else cuda.runtime.getDevice())


def make_current(index: int) -> None:
    gpu(index)
    _cupy().cuda.runtime.setDevice(index)


class Fence:
    """A point in a stream's work. It is a request, so a call can wait for it without blocking."""

    def __init__(self, gpu: Gpu, event: Any, spare_events: list[Any]) -> None:
        self._gpu, self._event, self._spare_events = gpu, event, spare_events

    def Test(self) -> bool:
        runtime = _cupy().cuda.runtime
        with self._gpu.selected():
            status = runtime.eventQuery(self._event.ptr)
        # Not `Event.done`, which takes a failed GPU for a busy one.
        if status != _NOT_READY:
            runtime.check_status(status)
        return not status

    def wait(self) -> None:
        with self._gpu.selected():
            self._event.synchronize()

    def __del__(self) -> None:
        # Destroying an event needs a context too, and this can run on any thread.
        self._spare_events.append(self._event)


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
        # All are held here, or one whose fence is collected in a cycle would be destroyed with it.
        self._events: list[Any] = []
        self._spare_events: list[Any] = []
        before = cupy.cuda.driver.ctxGetCurrent()
        try:
            cupy.cuda.runtime.setDevice(index)
            self._stream = cupy.cuda.Stream(non_blocking=True)
            # DLPack producers make this one wait for them, which must not hold up other calls' copies.
            self._handshake = cupy.cuda.Stream(non_blocking=True)
            self._context = cupy.cuda.driver.ctxGetCurrent()
        finally:
            cupy.cuda.driver.ctxSetCurrent(before)
        self._require_compiler()

    def _require_compiler(self) -> None:
        """CuPy compiles a kernel when it is first needed, which may be after half of a collective has been sent."""
        with self.current():
            trial = self.empty(1, np.dtype(np.int32))
            try:
                trial ^= trial
            except Exception as error:
                raise DistBackendError(
                    f"arrays on a GPU need CuPy to compile kernels, and it cannot ({error}); "
                    f"install it with its compiler: {_INSTALL}"
                ) from error

    @property
    def handshake_stream(self) -> int:
        return int(self._handshake.ptr)

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """CUDA's calls inside go to this device, on whichever thread.

        `with Device()` would go back by setting the device. For a thread that had none, that makes a context on GPU 0.
        """
        driver = self._cupy.cuda.driver
        before = driver.ctxGetCurrent()
        try:
            driver.ctxSetCurrent(self._context)
            yield
        finally:
            # Such a thread is on device 0 anyway, and CuPy, having seen that context on it once, never sets it again.
            if before or self._index:
                driver.ctxSetCurrent(before)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Array operations inside go to this device and refcomm's stream.

        `with stream` would go back to the stream of the enclosing `with`, and forget one that was set with `use()`.
        """
        with self.selected():
            before = self._cupy.cuda.get_current_stream()
            try:
                self._stream.use()
                yield
            finally:
                before.use()

    def fence(self, stream: int | None = None) -> Fence:
        """After what has been queued so far on `stream`, or on refcomm's own."""
        cuda = self._cupy.cuda
        with self.selected():
            try:
                event = self._spare_events.pop()
            except IndexError:
                self._events.append(event := cuda.Event(disable_timing=True))
            cuda.runtime.eventRecord(event.ptr, self._stream.ptr if stream is None else stream)
        return Fence(self, event, self._spare_events)

    def synchronize(self) -> None:
        with self.selected():
            self._cupy.cuda.runtime.deviceSynchronize()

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
        with self.selected():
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
            with self.selected():
                self._cupy.cuda.runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)
