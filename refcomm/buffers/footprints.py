"""Which bytes a NumPy, PyTorch or CuPy array occupies, found out without reading its data or importing a library."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

# Deciding whether two strided views meet is NP-complete.
_OVERLAP_EFFORT = 10_000


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class Footprint(NamedTuple):
    """The bytes that an array occupies, all of which lie from `low` up to `high`. `strides` is None if dense."""

    low: int
    high: int
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    itemsize: int

    def surely_meets(self, other: Footprint) -> bool:
        return self.meets(other, if_unsure=False)

    def meets(self, other: Footprint, if_unsure: bool = True) -> bool:
        if self.low >= other.high or other.low >= self.high:
            return False
        if self.strides is None and other.strides is None:
            return True
        # Two columns of a grid lie within each other's bounds, and one may be sent while the other is received.
        try:
            return bool(np.shares_memory(_Phantom(self).array, _Phantom(other).array, _OVERLAP_EFFORT))  # type: ignore[arg-type]
        except RuntimeError:
            return if_unsure


class _Phantom:
    """Gives an ndarray at a footprint's address, which may be on a device and is never read."""

    def __init__(self, place: Footprint) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (place.pointer, True),
            "shape": place.shape,
            "strides": place.strides,
            "typestr": f"|V{place.itemsize}",
        }

    @property
    def array(self) -> Any:
        return np.asarray(self)


_NOWHERE = Footprint(0, 0, 0, (), None, 0)


def footprint(array: Any) -> Footprint:
    if isinstance(array, np.generic):
        return _NOWHERE
    if is_torch(array):
        if not _is_strided(array):
            return _NOWHERE
        pointer, shape, itemsize = array.data_ptr(), tuple(array.shape), array.element_size()
        strides = None if array.is_contiguous() else tuple(step * itemsize for step in array.stride())
    else:
        interface = array.__array_interface__ if isinstance(array, np.ndarray) else array.__cuda_array_interface__
        pointer, shape, strides = interface["data"][0], interface["shape"], interface.get("strides")
        itemsize = array.dtype.itemsize
    if 0 in shape:
        return _NOWHERE
    low, high = pointer, pointer + itemsize
    if strides is None:
        high = pointer + array.nbytes
    else:
        for length, step in zip(shape, strides, strict=True):
            low, high = low + min(0, step * (length - 1)), high + max(0, step * (length - 1))
    return Footprint(low, high, pointer, shape, strides, itemsize)


def _is_strided(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
