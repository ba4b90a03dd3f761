"""The collectives that combine the ranks' arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcomm import ops
from refcomm.api.dispatch import collective
from refcomm.core.work import Work
from refcomm.ops import ReduceOp
from refcomm.runtime.world import GroupLike


def all_reduce(
    tensor: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Combine the ranks' arrays element by element, and give every rank the result.

    Args:
        tensor: This rank's values, which the result replaces.
        op: How to combine the values.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: `op` is not defined for the dtype.
        CollectiveMismatchError: Ranks differ in dtype, shape or `op`.

    Examples:
        >>> x = np.array([1, 2]) * 10**rank
        >>> x
        array([1, 2])    # rank 0
        array([10, 20])  # rank 1
        >>> dist.all_reduce(x)
        >>> x
        array([11, 22])
    """
    return collective(ops.ALL_REDUCE, group, tensor, tensor, async_op, label, op)


def all_reduce_coalesced(
    tensors: Sequence[Any],
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Do an `all_reduce` of several arrays as one call.

    An array may appear twice, as tied weights do, or overlap another. Each element is reduced once.

    Args:
        tensors: Arrays of one dtype and any shapes, which the results replace.
        op: How to combine the values.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set (PyTorch returns a future), and otherwise None.

    Raises:
        ValueError: The list is empty, its arrays differ in dtype, or `op` is not defined for that dtype.
        CollectiveMismatchError: Ranks differ in dtype, shapes or `op`.

    Examples:
        >>> weights, bias = np.array([1, 2]) * 10**rank, np.array([3]) * 10**rank
        >>> dist.all_reduce_coalesced([weights, bias])
        >>> weights, bias
        (array([11, 22]), array([33]))
    """
    tensors = [tensors] if hasattr(tensors, "shape") else tensors
    return collective(ops.ALL_REDUCE_COALESCED, group, tensors, tensors, async_op, label, op)


def reduce(
    tensor: Any,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    label: str | None = None,
) -> Work | None:
    """Combine the ranks' arrays element by element, and give the root the result.

    Args:
        tensor: This rank's values. The result replaces them on the root only.
        dst: The root's global rank.
        op: How to combine the values.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        group_dst: The root's rank in the group, in place of `dst`.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: Neither or both of `dst` and `group_dst` are given, the root is not in the group, or `op` is not
            defined for the dtype.
        CollectiveMismatchError: Ranks differ in dtype, shape, root or `op`.

    Examples:
        >>> x = np.array([1, 2]) * 10**rank
        >>> dist.reduce(x, dst=0)
        >>> x
        array([11, 22])  # rank 0
        array([10, 20])  # rank 1
    """
    return collective(ops.REDUCE, group, tensor, tensor, async_op, label, op, dst, group_dst)


def scan(
    tensor: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    exclusive: bool = False,
    label: str | None = None,
) -> Work | None:
    """Combine each rank's array with those of the ranks before it in the group: a prefix reduction.

    With `AVG`, a rank gets the mean over those ranks. An exclusive scan gives the first rank the identity of `op`: 0
    for `SUM`, `BOR` and `BXOR`, 1 for `PRODUCT`, and all bits set for `BAND`. For `MIN` it is the dtype's greatest
    value and for `MAX` its least, which for floats are infinities.

    Args:
        tensor: This rank's values, which the result replaces.
        op: How to combine the values.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        exclusive: Leave out the rank's own values. Records and errors then name the call `exscan`.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: `op` is not defined for the dtype, or is `AVG` in an exclusive scan, where it has no identity.
        CollectiveMismatchError: Ranks differ in dtype, shape, `op` or `exclusive`.

    Examples:
        On 4 ranks:

        >>> through, before = np.array([rank + 1]), np.array([rank + 1])
        >>> dist.scan(through)
        >>> dist.scan(before, exclusive=True)
        >>> through, before
        (array([1]), array([0]))   # rank 0
        (array([3]), array([1]))   # rank 1
        (array([6]), array([3]))   # rank 2
        (array([10]), array([6]))  # rank 3
    """
    return collective(ops.EXSCAN if exclusive else ops.SCAN, group, tensor, tensor, async_op, label, op)


def reduce_scatter(
    output: Any,
    input_list: Sequence[Any],
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Combine the ranks' lists of arrays, and give each rank one array of the result.

    Args:
        output: The array to fill. Group rank i gets the reduction of all ranks' `input_list[i]`.
        input_list: One array for each rank. Sizes may differ within the list, but not from one rank's list to another.
        op: How to combine the values.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: The list has not one array for each rank, this rank's own entry does not fit `output`, or `op` is
            not defined for the dtype.
        CollectiveMismatchError: Ranks differ in dtype, sizes or `op`.

    Examples:
        >>> inputs = [np.array([1]) * 10**rank, np.array([2, 3]) * 10**rank]
        >>> share = np.empty(rank + 1, int)
        >>> dist.reduce_scatter(share, inputs)
        >>> share
        array([11])      # rank 0
        array([22, 33])  # rank 1
    """
    return collective(ops.REDUCE_SCATTER, group, input_list, output, async_op, label, op)


def reduce_scatter_single(
    output: Any,
    input: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Combine the ranks' arrays element by element, and give each rank an equal part of the result.

    Args:
        output: The array to fill. Group rank i gets part i.
        input: This rank's values. It may have any shape with as many elements as all the outputs together.
        op: How to combine the values.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: The input has the wrong number of elements or another dtype than the output, or `op` is not defined
            for the dtype.
        CollectiveMismatchError: Ranks differ in dtype, in the output's shape or in `op`.

    Examples:
        >>> share = np.empty(2, int)
        >>> dist.reduce_scatter_single(share, np.array([1, 2, 3, 4]) * 10**rank)
        >>> share
        array([11, 22])  # rank 0
        array([33, 44])  # rank 1
    """
    return collective(ops.REDUCE_SCATTER_SINGLE, group, input, output, async_op, label, op)


def reduce_scatter_tensor(
    output: Any,
    input: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """The older name of `reduce_scatter_single`, with the same errors.

    Args:
        output: The array to fill with this rank's part of the result.
        input: This rank's values.
        op: How to combine the values.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Examples:
        >>> share = np.empty(1, int)
        >>> dist.reduce_scatter_tensor(share, np.array([1, 2]) * 10**rank)
        >>> share
        array([11])  # rank 0
        array([22])  # rank 1
    """
    return collective(ops.REDUCE_SCATTER_SINGLE, group, input, output, async_op, label, op)
