"""Reductions that return a number."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomm import ops
from refcomm.api.dispatch import collective, refuse_in_trace
from refcomm.buffers import exact
from refcomm.buffers.blocks import Form
from refcomm.buffers.device import fetch
from refcomm.buffers.dtypes import Array
from refcomm.buffers.views import owners_in, view
from refcomm.core.group import Group
from refcomm.ops import Op, ReduceOp
from refcomm.runtime.world import GroupLike, member

_INT64 = np.dtype(np.int64)


def all_reduce_value(
    value: Any, op: ReduceOp = ReduceOp.SUM, group: GroupLike = None, *, label: str | None = None
) -> Any:
    """Combine one number from each rank, and return the result on every rank.

    The rules for dtypes are those of `all_reduce`, so the `SUM` of bools is their OR. A Python int must fit an int64,
    but its sum or product never wraps.

    Args:
        value: A Python or NumPy number.
        op: How to combine the values.
        group: The group; by default the world.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A number of the same type as `value`, or None on a rank outside the group.

    Raises:
        TypeError: `value` is not a number.
        ValueError: An int does not fit an int64, or `op` is not defined for the type.
        CollectiveMismatchError: Ranks differ in `op` or in the type, as when one has an int and another a float.

    Examples:
        >>> dist.all_reduce_value(rank + 1)
        3
        >>> dist.all_reduce_value(0.5 if rank == 0 else 0.25, dist.ReduceOp.MIN)
        0.25
    """
    if (target := member(group)) is None:
        return None
    refuse_in_trace(ops.ALL_REDUCE_VALUE)
    array, is_numpy = _as_array(value), isinstance(value, (np.generic, np.ndarray))
    if array.dtype == _INT64 and (op is ReduceOp.SUM or op is ReduceOp.PRODUCT):
        whole = _without_overflow(target, array, op, label)
        if not is_numpy:
            return whole
        array.view(np.uint64)[...] = whole % (1 << 64)
    else:
        collective(ops.ALL_REDUCE_VALUE, group, array, array, False, label, op)
    return array[()] if is_numpy else array.item()


def exact_sum(array: Any, group: GroupLike = None, *, label: str | None = None) -> Any:
    """Add up all elements of all ranks' arrays without rounding, and round the total once.

    The result is what `math.fsum` gives for all the elements together, however they are divided among the ranks. A
    NaN, or infinities of both signs, give NaN. Infinities of one sign give that infinity. Where `math.fsum` raises on
    overflow, this gives the right sum if a float can hold it, and otherwise an infinity.

    The ranks make one reduction of 552 bytes. A GPU array is first copied to the host.

    Args:
        array: This rank's elements, in any shape. It is float32 on all ranks, or float64 on all.
        group: The group; by default the world.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        The sum as a Python float, or None on a rank outside the group.

    Raises:
        TypeError: The array has another dtype.
        CollectiveMismatchError: Some ranks have float32 and others float64.

    Examples:
        >>> x = np.array([1e100, 1.0]) if rank == 0 else np.array([-1e100])
        >>> dist.exact_sum(x)
        1.0
        >>> dist.all_reduce_value(float(x.sum()))
        0.0
    """
    if (target := member(group)) is None:
        return None
    refuse_in_trace(ops.EXACT_SUM)
    form, elements, owner = view(np.array(array) if isinstance(array, float) else array, "array", False)
    if form[0].name not in ("float32", "float64"):
        raise TypeError(
            f"array: expected float32 or float64, got {form[0].name}; convert it, or for integers, whose sums are "
            "exact in any order, use all_reduce_value"
        )
    summary = exact.summarize(values := fetch(elements, form[2], owners_in(owner)))
    _add_up(target, ops.EXACT_SUM, form, ReduceOp.SUM, summary, values, label, exact.round_off)
    return float(summary[0])


def _as_array(value: Any) -> Array:
    if isinstance(value, int) and not isinstance(value, bool):
        if not -(1 << 63) <= value < 1 << 63:
            raise ValueError(f"value: expected an int that fits an int64, got one of {value.bit_length()} bits")
        return np.array(value, _INT64)
    if isinstance(value, (bool, float, complex, np.generic)):
        return np.array(value)
    if type(value) is np.ndarray and not value.ndim:
        return _as_array(value[()])
    raise TypeError(
        f"value: expected a Python or NumPy number, got {type(value).__name__}; "
        "reduce an array in place with refcomm.all_reduce, or pass its item()"
    )


def _without_overflow(group: Group, array: Array, op: ReduceOp, label: str | None) -> int:
    """A sum goes as two halves, which leave room for carries. For a product, each rank fills in its own factor."""
    if op is ReduceOp.SUM:
        summary = np.array(divmod(array.item(), 1 << 32), _INT64)
    else:
        summary = np.zeros(group.size, _INT64)
        summary[group.rank] = array
    form, values, _ = view(array, "value", False)
    _add_up(group, ops.ALL_REDUCE_VALUE, form, op, summary, values, label)
    parts: list[int] = summary.tolist()
    return (parts[0] << 32) + parts[1] if op is ReduceOp.SUM else math.prod(parts)


def _add_up(
    group: Group, op: Op, form: Form, reduce_op: ReduceOp, summary: Array, values: Any, label: str | None,
    finish: Callable[[Array], None] | None = None,
) -> None:  # fmt: skip
    if (plan := group.plans.get(key := (op, form, reduce_op))) is None:
        plan = group.planner.keep(key, group.planner.on_summary(op, form, reduce_op, summary, finish))
    group.run(plan, summary, values, None, False, label)
