"""Arithmetic on float16 and bfloat16, a block at a time. NumPy's is slow, so PyTorch's is used where it is at hand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from refcomm.buffers.dtypes import BFLOAT16, Array, DType

# Up to this many elements, PyTorch starts no threads, and a float32 copy stays in the cache.
BLOCK = 32768
# For fewer, making tensors costs more than it saves.
TORCH_FROM = 1024
_TORCH_NAMES = {"SUM": "add", "PRODUCT": "mul", "MIN": "minimum", "MAX": "maximum"}
_torch: Any = None


def use_torch(module: Any) -> None:
    """For when a tensor has been seen. Until then, another thread may be in the middle of importing PyTorch."""
    global _torch
    _torch = module


def is_half(dtype: DType) -> bool:
    return dtype.kind == "f" and dtype.storage.itemsize == 2


def widen(dtype: DType, values: Array, wide: Array) -> None:
    if _is_for_torch(values):
        with _unobserved():
            _torch.from_numpy(wide).copy_(_tensor(values, dtype))
    elif dtype is BFLOAT16:
        bits = wide.view(np.uint32)
        bits[...] = values
        bits <<= 16
    else:
        wide[...] = values


def narrow(dtype: DType, wide: Array, values: Array) -> None:
    """Round to nearest, ties to even. `wide` is spoilt. A NaN is left to NumPy, so all ranks give it the same bits."""
    if _is_for_torch(wide) and not np.isnan(wide.max()):
        with _unobserved():
            _tensor(values, dtype).copy_(_torch.from_numpy(wide))
    elif dtype is BFLOAT16:
        is_nan, bits = wide != wide, wide.view(np.uint32)
        carry = bits >> 16
        carry &= 1
        carry += 0x7FFF
        bits += carry
        bits >>= 16
        values[...] = bits
        values[is_nan] = 0x7FC0
    else:
        values[...] = wide
        values[wide != wide] = np.nan


def combine_pair(dtype: DType, op: str, first: Array, second: Array, out: Array) -> bool:
    """False if PyTorch is not at hand. It computes in float32 and rounds once, so two values need no wide copy."""
    if not _is_for_torch(out) or op not in _TORCH_NAMES:
        return False
    function, kind, tensor = getattr(_torch, _TORCH_NAMES[op]), getattr(_torch, dtype.name), _torch.frombuffer
    first, second = _writable(first), _writable(second)
    length = BLOCK if _torch.get_num_threads() > 1 else out.size
    with _unobserved():
        for at in range(0, out.size, length):
            block = slice(at, at + length)
            one, other = tensor(first[block], dtype=kind), tensor(second[block], dtype=kind)
            result = one if out is first else other if out is second else tensor(out[block], dtype=kind)
            function(one, other, out=result)
    return True


def _is_for_torch(values: Array) -> bool:
    if _torch is None or values.size < TORCH_FROM or type(values) is not np.ndarray:
        return False
    # These would capture or rewrite the operations, and cannot be switched off as modes can.
    return not (_torch._C._are_functorch_transforms_active() or _torch.jit.is_tracing())


def _writable(values: Array) -> Array:
    """PyTorch warns of any other."""
    return values if values.flags.writeable else values.copy()


def _tensor(values: Array, dtype: DType) -> Any:
    return _torch.from_numpy(_writable(values).view(np.int16)).view(getattr(_torch, dtype.name))


@contextmanager
def _unobserved() -> Iterator[None]:
    """The program's modes, such as a FLOP counter or a tracer, must neither see nor change these operations."""
    with _torch._C.DisableTorchFunction(), _torch._C._DisableTorchDispatch():
        yield
