"""Finds the memory behind PyTorch tensors and DLPack exporters, without copying it."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

from refcomm.buffers import dtypes
from refcomm.buffers.dtypes import DType

_HOST_DEVICES = (1, 3, 11)  # CPU, and memory pinned by CUDA or ROCm
_CUDA_DEVICES = (2, 13)
_READ_ONLY, _COPIED = 1, 2
_TYPE_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_EIGHT_BIT_FLOATS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_BYTE_TYPES = {6: "bool"} | {7 + index: f"float8_{name}" for index, name in enumerate(_EIGHT_BIT_FLOATS)}


@dataclass(slots=True)
class Memory:
    """Where an array's elements lie. `strides` are in bytes, or None for C order. `owner` keeps them alive."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: DType
    device: str
    read_only: bool
    owner: object

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # An empty array may have a null pointer, which NumPy refuses.
        data = (self.pointer or 64, self.read_only)
        return {
            "version": 3,
            "data": data,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.storage.str,
        }


def of_torch(tensor: Any, name: str, writable: bool) -> Memory:
    # Tensor.numpy() would do, but it leaves the storage unable to be resized.
    if str(tensor.layout) != "torch.strided" or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name}: expected a dense tensor, got a sparse, nested or quantized one")
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise ValueError(f"{name}: expected a tensor that can be written, got a lazily conjugated or negated view")
        tensor = tensor.detach().resolve_conj().resolve_neg()
    pointer, size = tensor.data_ptr(), tensor.element_size()
    if not pointer and tensor.numel():
        raise ValueError(
            f"{name}: expected a tensor that has memory, got a {type(tensor).__name__} on {tensor.device} without"
        )
    strides = None if tensor.is_contiguous() else tuple(step * size for step in tensor.stride())
    dtype = dtypes.named(str(tensor.dtype).removeprefix("torch."), size)
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    # A tensor's .data can be replaced while a call is pending, so hold the storage itself.
    return Memory(pointer, tuple(tensor.shape), strides, dtype, device, False, tensor.untyped_storage())


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dlpack_gpu(exporter: Any) -> int | None:
    """The index of the CUDA device that an exporter's memory is on, if any."""
    kind, index = exporter.__dlpack_device__() if hasattr(exporter, "__dlpack_device__") else (1, 0)
    return int(index) if kind in _CUDA_DEVICES else None


def of_dlpack(exporter: Any, name: str, **options: int) -> Memory:
    """numpy.from_dlpack knows no bfloat16, and makes what older exporters offer read-only."""
    try:
        try:
            capsule = exporter.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = exporter.__dlpack__(**options)
    except BufferError as error:
        raise TypeError(f"{name}: the array refused to be exported through DLPack: {error}") from error
    kind = _capsule_name(capsule)
    address, flags = _capsule_pointer(capsule, kind), 0
    if kind == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor = _Tensor.from_address(address)
    family = _TYPE_FAMILIES.get(tensor.code)
    type_name = f"{family}{tensor.bits}" if family else _BYTE_TYPES.get(tensor.code)
    if type_name is None or tensor.lanes != 1 or tensor.bits % 8:
        raise TypeError(f"{name}: expected whole-byte elements, got DLPack type {tensor.code} of {tensor.bits} bits")
    size = tensor.bits // 8
    strides = tuple(step * size for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    family = "cuda" if tensor.device_type in _CUDA_DEVICES else f"DLPack device {tensor.device_type}"
    device = "cpu" if tensor.device_type in _HOST_DEVICES else f"{family}:{tensor.device_id}"
    pointer = (tensor.data or 0) + tensor.byte_offset
    # The capsule is left unconsumed, so it releases the memory when it is itself collected.
    read_only = bool(flags & (_READ_ONLY | _COPIED))
    shape = tuple(tensor.shape[: tensor.ndim])
    return Memory(pointer, shape, strides, dtypes.named(type_name, size), device, read_only, capsule)
