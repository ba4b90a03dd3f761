"""A strict stand-in for the part of CuPy that refcomm uses, for machines without a GPU.

Its pointers are not valid on the host, its arrays refuse to be read there, fresh memory holds rubbish, and a
stream runs its work only when something waits for it. So a missing wait gives wrong values every time.
It has two devices. It follows CuPy and CUDA in which calls make a context, in how the current stream and device are
restored, in needing a compiler for kernels, and in flushing subnormal float32 values.
"""

import collections
import ctypes
import functools
import sys
import threading
import types
import weakref

import numpy as np


class _Thread(threading.local):
    def __init__(self):
        # `device` is None while the thread has no context.
        self.device, self.streams, self.entered = None, {}, collections.defaultdict(list)
        self.has_launched_on = set()


_FIRST_CONTEXT = 1000
_lock, _thread = threading.RLock(), _Thread()
_streams, _events = {}, weakref.WeakValueDictionary()
# The bounds of its allocations.
_second_device = {}
# The devices on which this process has made a context.
contexts = set()
has_compiler = True
# The status of a GPU that has failed.
failure = 0
statistics = collections.Counter()
# Added to real addresses. Setting it to 0 lets a real MPI play one that is CUDA-aware.
offset = 1 << 55


def _at(address, shape, strides, dtype, owner):
    interface = {"version": 3, "data": (address or 64, False), "shape": shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def _touch():
    """As in CUDA's runtime, a call that needs a context makes one on the current device, which at first is 0."""
    setDevice(getDevice())
    return _thread.device


def getDeviceCount():
    return 2


def getDevice():
    return _thread.device or 0


def setDevice(device):
    assert device in (0, 1)
    contexts.add(device)
    _thread.device = device


def ctxGetCurrent():
    return 0 if _thread.device is None else _FIRST_CONTEXT + _thread.device


def ctxSetCurrent(ctx):
    _thread.device = ctx - _FIRST_CONTEXT if ctx else None
    assert not ctx or _thread.device in contexts


def deviceSynchronize():
    statistics["device synchronizations"] += 1
    device = _touch()
    for stream in list(_streams.values()):
        if stream.device_id == device:
            stream.synchronize()


def pointerGetAttributes(ptr):
    _touch()
    on_second = any(low <= ptr - offset < high for low, high in _second_device.copy().items())
    return types.SimpleNamespace(device=int(on_second))


def stream_at(pointer):
    """0 and 1 both name the current device's default stream."""
    stream = _streams[-1 - _touch() if pointer in (0, 1) else pointer]
    assert stream.device_id == _touch(), "the stream is not of the current device"
    return stream


def get_current_stream(device_id=-1):
    device = getDevice() if device_id == -1 else device_id
    return _thread.streams.get(device) or _streams[-1 - device]


class Stream:
    def __init__(self, null=False, ptds=False, non_blocking=False):
        self._create(100 + len(_streams), _touch())

    def _create(self, key, device):
        self.ptr, self.device_id = max(key, 0), device
        self.queue, self.queued, self.ran = collections.deque(), 0, 0
        _streams[key] = self

    def use(self):
        assert self.device_id == getDevice(), "the stream is not of the current device"
        _thread.streams[self.device_id] = self
        return self

    def __enter__(self):
        _thread.entered[self.device_id].append(self)
        return self.use()

    def __exit__(self, *_):
        """As in CuPy, this goes back to the enclosing `with`, and not to a stream that was set with `use()`."""
        entered = _thread.entered[self.device_id]
        entered.pop()
        _thread.streams[self.device_id] = entered[-1] if entered else None

    def add(self, work):
        with _lock:
            self.queue.append(work)
            self.queued += 1

    def run_until(self, count):
        with _lock, np.errstate(all="ignore"):
            while self.ran < count:
                self.ran += 1
                self.queue.popleft()()

    def synchronize(self):
        self.run_until(self.queued)

    def record(self):
        event = Event()
        eventRecord(event.ptr, self.ptr)
        return event

    def wait_event(self, event):
        self.add(functools.partial(event.stream.run_until, event.position))


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr, self.device = id(self), _touch()
        _events[self.ptr] = self

    def __del__(self, is_finalizing=sys.is_finalizing):
        if not is_finalizing():
            _touch()

    def synchronize(self):
        _touch()
        self.stream.run_until(self.position)


def eventRecord(event, stream):
    event = _events[event]
    event.stream, event.asked = stream_at(stream), False
    assert event.device == event.stream.device_id, "the event is not of the stream's device"
    event.position = event.stream.queued


def eventQuery(event):
    """Asking once is not waiting."""
    _touch()
    if (event := _events[event]).asked:
        event.synchronize()
    event.asked = True
    # Another thread may be in the middle of the last piece of work, which already counts as run.
    with _lock:
        return failure or (0 if event.stream.ran >= event.position else 600)


def check_status(status):
    if status:
        raise RuntimeError(f"CUDA error {status}")


class Device:
    def __init__(self, device=None):
        self.id = getDevice() if device is None else device

    def __enter__(self):
        self._before = getDevice()
        return self.use()

    def __exit__(self, *_):
        """As in CuPy, this sets the earlier device even if the thread had never used it."""
        setDevice(self._before)

    def use(self):
        setDevice(self.id)
        return self

    def synchronize(self):
        with Device(self.id):
            deviceSynchronize()


def memcpyAsync(dst, src, size, kind, stream):
    target, source = (dst - offset, src) if kind == 1 else (dst, src - offset)
    assert max(target, source) < 1 << 50, "a pointer is not of the kind that the copy says"
    statistics["uploads" if kind == 1 else "downloads"] += 1
    # As in CUDA, memory that is freed stays out of use until the stream has passed this point.
    held = _last_arrays.copy()
    stream_at(stream).add(lambda: held is None or ctypes.memmove(target, source, size))


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self.owner = ptr, size, owner
        self.device_id = pointerGetAttributes(ptr).device if device_id < 0 else device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class PinnedMemory:
    def __init__(self, size, flags=0):
        _touch()
        self.size = size
        statistics["pinned bytes"] += size

    def __del__(self):
        statistics["pinned bytes"] -= self.size


class PinnedMemoryPointer(bytearray):
    def __init__(self, mem, offset):
        super().__init__(mem.size)
        self.mem = mem


_last_arrays = collections.deque(maxlen=1)


def _plain(value):
    assert not (isinstance(value, np.ndarray) and value.ndim), "a host array was given to a GPU operation"
    return value.memory if isinstance(value, ndarray) else value


def _over(memory, device):
    array = ndarray.__new__(ndarray)
    array.memory, array.device = memory, device
    return array


def _launch(work, *operands):
    """A kernel."""
    if not has_compiler:
        raise RuntimeError('Failure finding "libnvrtc.so"')
    # As in CuPy, only a thread's first kernel on a device makes sure of a context.
    if getDevice() not in _thread.has_launched_on:
        _thread.has_launched_on.add(_touch())
    assert ctxGetCurrent(), "a kernel was launched without a context"
    if any(one.device.id != getDevice() for one in operands if isinstance(one, ndarray)):
        raise ValueError("the array is not on the current device")
    get_current_stream().add(work)


def _flushed(values):
    """CuPy compiles with -ftz=true."""
    if getattr(values, "dtype", None) != np.float32:
        return values
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), values), values)


def _operator(ufunc, reflected=False, in_place=False):
    def apply(self, other):
        operands = (self.memory, _plain(other))[:: -1 if reflected else 1]
        samples = (np.zeros(1, one.dtype) if isinstance(one, np.ndarray) else one for one in operands)
        with np.errstate(all="ignore"):
            result = self if in_place else empty(self.shape, ufunc(*samples).dtype)
        _launch(lambda: np.copyto(result.memory, _flushed(ufunc(*map(_flushed, operands)))), self, other)
        return result

    return apply


class ndarray:
    __array_ufunc__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        dtype = np.dtype(dtype)
        assert dtype.kind in "biufc" and dtype.isnative, f"CuPy has no {dtype}"
        self.memory = _at(memptr.ptr and memptr.ptr - offset, shape, strides, dtype, memptr)
        self.device = Device(memptr.mem.device_id)
        if self.size:
            assert not any(step % dtype.itemsize for step in (memptr.ptr, *self.memory.strides)), "misaligned"
            reach = [step * (length - 1) for step, length in zip(self.memory.strides, shape, strict=True)]
            low, high = (memptr.ptr + sum(pick(0, step) for step in reach) for pick in (min, max))
            assert memptr.mem.ptr <= low and high + dtype.itemsize <= memptr.mem.ptr + memptr.mem.size

    def __array__(self, *_, **__):
        raise TypeError("a GPU array was read on the host")

    def __bool__(self):
        return bool(self.__array__())

    def __len__(self):
        return len(self.memory)

    shape, strides, dtype, size, ndim, itemsize, nbytes = (
        property(lambda self, name=name: getattr(self.memory, name))
        for name in ("shape", "strides", "dtype", "size", "ndim", "itemsize", "nbytes")
    )
    real = property(lambda self: _over(self.memory.real, self.device))

    @property
    def data(self):
        _last_arrays.append(self.memory)
        return types.SimpleNamespace(ptr=self.memory.ctypes.data + offset)

    @property
    def __cuda_array_interface__(self):
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        return {"version": 3, "data": (self.data.ptr, False), "stream": get_current_stream().ptr or 1, **layout}

    def __dlpack_device__(self):
        _touch()
        return 2, self.device.id

    def __getitem__(self, key):
        return _over(self.memory[key], self.device)

    def __setitem__(self, key, value):
        _launch(functools.partial(self.memory.__setitem__, _plain(key), _plain(value)), self, key, value)

    def view(self, dtype=None):
        return _over(self.memory.view(dtype), self.device)

    def reshape(self, shape):
        assert self.memory.flags.c_contiguous
        return _over(self.memory.reshape(shape), self.device)

    def astype(self, dtype):
        result = empty(self.shape, dtype)
        _launch(lambda: np.copyto(result.memory, self.memory, "unsafe"), self)
        return result

    def get(self):
        get_current_stream(self.device.id).synchronize()
        return self.memory.copy()

    def set(self, arr):
        get_current_stream(self.device.id).add(functools.partial(np.copyto, self.memory, arr.copy()))

    __add__, __radd__ = _operator(np.add), _operator(np.add, reflected=True)
    __rshift__, __gt__, __ne__ = map(_operator, (np.right_shift, np.greater, np.not_equal))
    __iadd__, __itruediv__, __iand__, __ixor__, __ilshift__, __irshift__ = (
        _operator(ufunc, in_place=True)
        for ufunc in (np.add, np.true_divide, np.bitwise_and, np.bitwise_xor, np.left_shift, np.right_shift)
    )


def empty(shape, dtype=float):
    assert np.dtype(dtype).kind in "biufc"
    memory = np.empty(shape, dtype)
    memory.reshape(-1).view(np.uint8)[:] = 0x5A
    if _touch() == 1:
        _second_device[memory.ctypes.data] = memory.ctypes.data + max(memory.nbytes, 1)
        weakref.finalize(memory, _second_device.pop, memory.ctypes.data, None).atexit = False
    return _over(memory, Device())


def asarray(a):
    """The copy of a host array is only queued, like a kernel that has yet to run."""
    if interface := getattr(a, "__cuda_array_interface__", None):
        memory = UnownedMemory(interface["data"][0], 1 << 40, a)
        return ndarray(interface["shape"], interface["typestr"], MemoryPointer(memory, 0), interface["strides"])
    array = empty(a.shape, a.dtype)
    array.set(a)
    return array


def install():
    """Become what `import cupy` gives."""
    module = sys.modules[__name__]
    module.cuda = module.runtime = module.driver = sys.modules["cupy"] = module


memcpyHostToDevice, memcpyDeviceToHost = 1, 2
for _device in (0, 1):
    Stream.__new__(Stream)._create(-1 - _device, _device)
