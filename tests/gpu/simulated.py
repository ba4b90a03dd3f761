"""A strict stand-in for the part of CuPy that refcomm uses, for machines without a GPU.

Its pointers are not valid on the host, its arrays refuse to be read there, fresh memory holds rubbish, and a
stream runs its work only when something waits for it. So a missing wait gives wrong values every time.
"""

import collections
import ctypes
import sys
import threading
import types

import numpy as np

_lock = threading.RLock()
_current = threading.local()
_streams, _events = {}, {}
statistics = collections.Counter()
# Added to real addresses. Setting it to 0 lets a real MPI play one that is CUDA-aware.
offset = 1 << 55


def _at(address, shape, strides, dtype, owner):
    interface = {"version": 3, "data": (address or 64, False), "shape": shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def _stack():
    return _current.__dict__.setdefault("streams", [_streams[0]])


class Stream:
    def __init__(self, null=False, ptds=False, non_blocking=False):
        self.ptr = 0 if null else 100 + len(_streams)
        self.queue, self.queued, self.ran = collections.deque(), 0, 0
        _streams[self.ptr] = self

    def __enter__(self):
        _stack().append(self)
        return self

    def __exit__(self, *_):
        _stack().pop()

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
        self.add(event.synchronize)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr, self.asked = id(self), False
        _events[self.ptr] = self

    @property
    def done(self):
        """Asking once is not waiting."""
        if self.asked:
            self.synchronize()
        self.asked = True
        return self.stream.ran >= self.position

    def synchronize(self):
        self.stream.run_until(self.position)


def eventRecord(event, stream):
    event = _events.pop(event)
    event.stream = _streams[0 if stream == 1 else stream]
    event.position = event.stream.queued


class Device:
    selected = 0

    def __init__(self, device=None):
        assert device in (0, 1)
        self.id = device

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def use(self):
        Device.selected = self.id

    def synchronize(self):
        statistics["device synchronizations"] += 1
        for stream in list(_streams.values()):
            stream.synchronize()


def memcpyAsync(dst, src, size, kind, stream):
    target, source = (dst - offset, src) if kind == 1 else (dst, src - offset)
    assert max(target, source) < 1 << 50, "a pointer is not of the kind that the copy says"
    statistics["uploads" if kind == 1 else "downloads"] += 1
    # As in CUDA, memory that is freed stays out of use until the stream has passed this point.
    held = _last_arrays.copy()
    _streams[stream].add(lambda: held is None or ctypes.memmove(target, source, size))


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self.owner = ptr, size, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class PinnedMemory:
    def __init__(self, size, flags=0):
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


def _over(memory):
    array = ndarray.__new__(ndarray)
    array.memory = memory
    return array


def _launch(work):
    _stack()[-1].add(work)


def _operator(ufunc, reflected=False, in_place=False):
    def apply(self, other):
        operands = (self.memory, _plain(other))[:: -1 if reflected else 1]
        samples = (np.zeros(1, one.dtype) if isinstance(one, np.ndarray) else one for one in operands)
        with np.errstate(all="ignore"):
            result = self if in_place else empty(self.shape, ufunc(*samples).dtype)
        _launch(lambda: ufunc(*operands, out=result.memory))
        return result

    return apply


class ndarray:
    __array_ufunc__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        dtype = np.dtype(dtype)
        assert dtype.kind in "biufc" and dtype.isnative, f"CuPy has no {dtype}"
        self.memory = _at(memptr.ptr and memptr.ptr - offset, shape, strides, dtype, memptr)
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
    real = property(lambda self: _over(self.memory.real))

    @property
    def data(self):
        _last_arrays.append(self.memory)
        return types.SimpleNamespace(ptr=self.memory.ctypes.data + offset)

    @property
    def __cuda_array_interface__(self):
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        return {"version": 3, "data": (self.data.ptr, False), "stream": _stack()[-1].ptr or 1, **layout}

    def __getitem__(self, key):
        return _over(self.memory[key])

    def __setitem__(self, key, value):
        key, value = _plain(key), _plain(value)
        _launch(lambda: self.memory.__setitem__(key, value))

    def view(self, dtype=None):
        return _over(self.memory.view(dtype))

    def reshape(self, shape):
        assert self.memory.flags.c_contiguous
        return _over(self.memory.reshape(shape))

    def astype(self, dtype):
        result = empty(self.shape, dtype)
        _launch(lambda: np.copyto(result.memory, self.memory, "unsafe"))
        return result

    def get(self):
        _stack()[-1].synchronize()
        return self.memory.copy()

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
    return _over(memory)


def asarray(host):
    """The copy is only queued, like a kernel that has yet to run."""
    array, content = empty(host.shape, host.dtype), host.copy()
    _launch(lambda: np.copyto(array.memory, content))
    return array


def get_current_stream():
    return _stack()[-1]


def stream_at(pointer):
    return _streams[pointer]


def getDeviceCount():
    return 2


def getDevice():
    return 0


def pointerGetAttributes(ptr):
    return types.SimpleNamespace(device=0)


def install():
    """Become what `import cupy` gives."""
    module = sys.modules[__name__]
    module.cuda = module.runtime = sys.modules["cupy"] = module


memcpyHostToDevice, memcpyDeviceToHost = 1, 2
Stream(null=True)
