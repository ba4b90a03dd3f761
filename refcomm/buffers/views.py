"""The view of whatever the user passed, or why it is not an array. Each type of array has one adapter."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from refcomm.buffers import device, dtypes, foreign, halves
from refcomm.buffers.blocks import HOST, Blocks, Form, View, arrays_of
from refcomm.buffers.dtypes import NATIVE, Array, DType

_ndarray = np.ndarray
_FOR_A_NUMBER = "reduce a number with x = refcomm.all_reduce_value(x), or else pass np.array(x)"


class Wrapper:
    """An array that is its own adapter, because it has to hear of the calls on it."""

    __slots__ = ()

    def _view(self, name: str, writable: bool) -> View:
        raise NotImplementedError


class WrapperOwner:
    """The owner in a wrapper's view. `inner` is that in the view of the array inside."""

    __slots__ = ("inner",)
    inner: object

    def on_started(self, call: Any) -> None:
        """The call has returned to the program, and may still be pending."""
        raise NotImplementedError


def view(value: Any, name: str, writable: bool) -> View:
    """`name` is the argument's, for errors."""
    if type(value) is _ndarray and value.flags.carray and (dtype := NATIVE.get(value.dtype)) is not None:
        return (dtype, value.shape, HOST, True), value if value.ndim == 1 else value.ravel(), None
    kind: type = type(value)
    return _adapter(kind)(value, name, writable)


@lru_cache(maxsize=1024)
def _adapter(kind: type) -> Callable[[Any, str, bool], View]:
    if issubclass(kind, Wrapper):
        return kind._view
    if not issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _view_anything
    halves.use_torch(sys.modules["torch"])
    return _view_tensor


def view_list(values: Any, name: str, writable: bool) -> tuple[tuple[Form, ...], Any, object]:
    """As `view`, but with a form for each array. The elements are None for an empty list."""
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name}: expected a list of arrays, got {type(values).__name__}")
    forms: list[Form] = []
    arrays: list[Array] = []
    flat, owners = [], []
    for value, item_name in zip(values, _item_names(name, len(values)), strict=True):
        form, elements, owner = view(value, item_name, writable)
        forms.append(form)
        arrays += arrays_of(elements)
        flat.append(form[3])
        owners.append(owner)
    if len(forms) < 2:
        return tuple(forms), elements if forms else None, owners
    return tuple(forms), Blocks(arrays, flat, form[0].storage, form[2]), owners


@lru_cache(maxsize=64)
def _item_names(name: str, count: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(count)]


def owners_in(owner: object) -> Iterator[object]:
    """Those of all the arrays in a view, or in a list of views."""
    if isinstance(owner, (list, tuple)):
        for item in filter(None, owner):
            yield from owners_in(item)
    elif owner is not None:
        yield owner
        if isinstance(owner, WrapperOwner):
            yield from owners_in(owner.inner)


def _view_tensor(tensor: Any, name: str, writable: bool) -> View:
    try:
        if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            found = _dense_at(tensor.data_ptr(), tensor.dtype, tensor.shape)
            if found is not None:
                # A tensor's .data can be replaced while a call is pending, so hold the storage itself.
                return found[0], found[1], tensor.untyped_storage()
    except RuntimeError:
        # Sparse and nested tensors refuse these questions, and get their proper error below.
        pass
    memory = foreign.of_torch(tensor, name, writable)
    if memory.device.startswith("cuda"):
        return _checked(device.of_torch(tensor, memory), name, writable, tensor)
    return _of_memory(memory, name, writable, tensor)


@lru_cache(maxsize=1024)
def _dense_at(pointer: int, torch_dtype: Any, shape: tuple[int, ...]) -> tuple[Form, Array] | None:
    """The array keeps nothing alive, so it is right for whichever tensor lies there now."""
    dtype = dtypes.named(str(torch_dtype).removeprefix("torch."), torch_dtype.itemsize)
    if not pointer or dtype.kind == "V" or pointer % torch_dtype.itemsize:
        return None
    array = np.asarray(foreign.Memory(pointer, tuple(shape), None, dtype, "cpu", False, None))
    return (dtype, array.shape, HOST, True), array.ravel()


def _view_anything(value: Any, name: str, writable: bool) -> View:
    if isinstance(value, np.generic) and writable:
        raise TypeError(f"{name}: expected an array that can be written, got a NumPy scalar; {_FOR_A_NUMBER}")
    if isinstance(value, (np.ndarray, np.generic)):
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name}: expected a plain array, got a masked one, whose mask would be lost")
        return _of_numpy(np.asarray(value), name, writable, value)
    if (on_gpu := device.of_exporter(value, name)) is not None:
        return _checked(on_gpu, name, writable, value)
    try:
        array = np.asarray(memoryview(value))
    except (BufferError, TypeError, ValueError):
        if hasattr(value, "__dlpack__"):
            return _of_memory(foreign.of_dlpack(value, name), name, writable, value)
        expected = "an array (NumPy, CuPy, PyTorch, buffer protocol or DLPack)"
        hint = f"; {_FOR_A_NUMBER}" if isinstance(value, (int, float, complex)) else ""
        raise TypeError(f"{name}: expected {expected}, got {type(value).__name__}{hint}") from None
    return _of_numpy(array, name, writable, value)


def _of_numpy(array: Array, name: str, writable: bool, source: object) -> View:
    if array.dtype.hasobject or not array.itemsize:
        raise TypeError(f"{name}: expected elements of a fixed size, got dtype {array.dtype}; use the object calls")
    dtype = dtypes.of_numpy(array.dtype)
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        array = array.view(dtype.storage if array.dtype.isnative else dtype.storage.newbyteorder())
    return _of_host(array, dtype, name, writable, source)


def _of_memory(memory: foreign.Memory, name: str, writable: bool, source: object) -> View:
    if memory.device != "cpu":
        raise TypeError(f"{name}: expected an array in host or CUDA memory, got one on {memory.device}")
    return _of_host(np.asarray(memory), memory.dtype, name, writable, source)


def _of_host(array: Array, dtype: DType, name: str, writable: bool, source: object) -> View:
    if writable:
        _expect_writable(array, name, source)
    is_dense = array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype.storage
    elements = array.ravel() if is_dense else Blocks([array], [False], dtype.storage, HOST)
    return (dtype, array.shape, HOST, is_dense), elements, None


def _checked(made: View, name: str, writable: bool, source: object) -> View:
    if writable and isinstance(producer := made[2], device.Producer):
        _expect_writable(np.asarray(producer.memory), name, source)
    return made


def _expect_writable(array: Array, name: str, source: object) -> None:
    if not array.flags.writeable:
        raise ValueError(f"{name}: expected an array that can be written, got a read-only {type(source).__name__}")
    if array.flags.c_contiguous:
        return
    # The strides of a broadcast view crowd more elements into a span than it holds.
    span = count = array.itemsize
    for step, length in sorted((abs(step), length) for step, length in zip(array.strides, array.shape, strict=True)):
        span, count = span + step * (length - 1), count * length
        if count > span:
            raise ValueError(f"{name}: expected an array that can be written, got one whose elements share memory")
