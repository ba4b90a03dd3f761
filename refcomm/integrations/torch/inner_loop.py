"""Takes the synchronous all_reduce of a dense host tensor through the shortcut that NumPy arrays have."""

from __future__ import annotations

from functools import lru_cache
from sys import _getframe
from typing import Any

import numpy as np
import torch

from refcomm import ops
from refcomm.buffers.adopt import adopt
from refcomm.buffers.dtypes import NATIVE, Array
from refcomm.buffers.foreign import Memory
from refcomm.core.group import Group
from refcomm.core.plan import Plan
from refcomm.core.progress import keep_for_ever
from refcomm.ops import ReduceOp
from refcomm.shortcuts import collectives, lookup

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in NATIVE.values()}


def repeat_all_reduce(group: Group, tensor: torch.Tensor, op: ReduceOp) -> bool:
    """Run the call and return True, or do nothing and return False."""
    dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and tensor.is_contiguous()
    if not (dense and group.watchdog.threaded) or tensor.is_neg() or tensor.is_conj():
        return False
    dtype, shape = tensor.dtype, tensor.shape
    array = _view(tensor.data_ptr(), dtype, shape)
    if array is None:
        return False
    key = (dtype, shape, op)
    plan: Plan | None = group.cached(key)
    if plan is None:
        data = (adopt(array, "tensor", True),)
        group.remember(key, group.plan(ops.ALL_REDUCE, data, data, None, op, None, None))
        return False
    site = group.tracker.prepare(group.counters, plan, _getframe(2)).site
    shortcut: Any = group.shortcuts.get((plan, site))
    if shortcut is None:
        made = collectives.build(group, ops.ALL_REDUCE, None, op, None, _getframe(2), array, array)
        shortcut = lookup.keep(group, (plan, site), made)
    try:
        return bool(shortcut(array, array))
    except BaseException:
        # The view does not own the memory, and a call that was given up may still write to it.
        if group.counters.failure is not None or group.busy:
            keep_for_ever(tensor.untyped_storage())
        raise


@lru_cache(maxsize=lookup.KEPT)
def _view(pointer: int, dtype: torch.dtype, shape: torch.Size) -> Array | None:
    """It keeps nothing alive, so it is right for whichever tensor lies there now."""
    if not pointer or dtype not in _DTYPES or pointer % dtype.itemsize:
        return None
    return np.asarray(Memory(pointer, tuple(shape), None, _DTYPES[dtype], "cpu", False, None))
