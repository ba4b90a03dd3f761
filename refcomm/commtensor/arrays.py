"""What NumPy, PyTorch and CuPy arrays have in common, found out without reading their data or importing a library."""

from __future__ import annotations

from typing import Any

import numpy as np

from refcomm.buffers.footprints import footprint, is_torch


def is_array(value: object) -> bool:
    """NumPy's scalars count, since they are what its reductions return."""
    return (
        isinstance(value, (np.ndarray, np.generic))
        or is_torch(value)
        or hasattr(type(value), "__cuda_array_interface__")
    )


def form(array: Any) -> str:
    """Such as `float32[2, 3]`. A torch dtype's name says that it is one."""
    return f"{array.dtype}{list(array.shape)}"


def clone(array: Any) -> Any:
    if is_torch(array):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array.copy(order="K") if isinstance(array, np.ndarray) else array.copy()


def same_values(one: Any, other: Any) -> bool:
    """NaN is the same as NaN."""
    if form(one) != form(other):
        return False
    if is_torch(one):
        return bool(((one == other) | (one.isnan() & other.isnan())).all())
    return bool(one.tobytes() == other.tobytes())


def is_view(result: Any, source: Any) -> bool:
    """Whether an operation on `source` gave `result` without copying."""
    if isinstance(result, np.ndarray) and isinstance(source, np.ndarray):
        base = result.base
        return (
            result is source
            or base is source
            or (base is not None and (base is source.base or np.may_share_memory(result, source)))
        )
    if isinstance(result, np.generic):
        return False
    if result is source or getattr(result, "_base", None) is source:
        return True
    if not is_array(result):
        return False
    if is_torch(result) and is_torch(source) and result._base is not None and result._base is source._base:
        return True
    return footprint(result).meets(footprint(source))
