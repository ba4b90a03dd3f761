"""The collectives that move arrays without combining them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcomm import ops
from refcomm.api.dispatch import collective
from refcomm.core.shapes import parse_splits
from refcomm.core.work import Work
from refcomm.runtime.world import GroupLike, member


def broadcast(
    tensor: Any,
    src: int | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    label: str | None = None,
) -> Work | None:
    """Overwrite every rank's `tensor` with that of the root.

    Args:
        tensor: The data on the root, and the array to fill on the other ranks.
        src: The root's global rank.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        group_src: The root's rank in the group, in place of `src`.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: Neither or both of `src` and `group_src` are given, or the root is not in the group.
        CollectiveMismatchError: Ranks differ in dtype, shape or root.

    Examples:
        >>> x = np.array([1, 2]) if rank == 0 else np.zeros(2, int)
        >>> dist.broadcast(x, src=0)
        >>> x
        array([1, 2])
    """
    return collective(ops.BROADCAST, group, tensor, tensor, async_op, label, None, src, group_src)


def all_gather(
    tensor_list: Sequence[Any],
    tensor: Any,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Give every rank a copy of each rank's array. Sizes may differ from rank to rank.

    Args:
        tensor_list: One array for each rank. `tensor_list[i]` is filled with the `tensor` of group rank i.
        tensor: This rank's array.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: The list has not one array for each rank, or this rank's own entry does not fit `tensor`.
        CollectiveMismatchError: Ranks differ in dtype, or about the size of a rank's array.

    Examples:
        >>> x = np.array([1]) if rank == 0 else np.array([10, 20])
        >>> parts = [np.empty(1, int), np.empty(2, int)]
        >>> dist.all_gather(parts, x)
        >>> parts
        [array([1]), array([10, 20])]
    """
    return collective(ops.ALL_GATHER, group, tensor, tensor_list, async_op, label)


def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: GroupLike = None, async_op: bool = False, *, label: str | None = None
) -> Work | None:
    """Join the ranks' arrays end to end, in the order of their group ranks, and give every rank the whole.

    Args:
        output_tensor: The array to fill. It may have any shape with as many elements as all the inputs together.
        input_tensor: This rank's array, of the same shape on all ranks.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: The output has the wrong number of elements, or another dtype than the input.
        CollectiveMismatchError: Ranks differ in dtype or in the input's shape.

    Examples:
        >>> whole = np.empty((2, 2), int)
        >>> dist.all_gather_single(whole, np.array([1, 2]) * 10**rank)
        >>> whole
        array([[ 1,  2],
               [10, 20]])
    """
    return collective(ops.ALL_GATHER_SINGLE, group, input_tensor, output_tensor, async_op, label)


def all_gather_into_tensor(
    output_tensor: Any, input_tensor: Any, group: GroupLike = None, async_op: bool = False, *, label: str | None = None
) -> Work | None:
    """The older name of `all_gather_single`, with the same errors.

    Args:
        output_tensor: The array to fill with all ranks' inputs.
        input_tensor: This rank's array.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Examples:
        >>> whole = np.empty(2, int)
        >>> dist.all_gather_into_tensor(whole, np.array([rank + 1]))
        >>> whole
        array([1, 2])
    """
    return collective(ops.ALL_GATHER_SINGLE, group, input_tensor, output_tensor, async_op, label)


def all_gather_coalesced(
    output_tensor_lists: Sequence[Sequence[Any]],
    input_tensor_list: Sequence[Any],
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Do an `all_gather` of several arrays as one call.

    Args:
        output_tensor_lists: One list for each rank. `output_tensor_lists[i][j]` is filled with `input_tensor_list[j]`
            of group rank i.
        input_tensor_list: This rank's arrays, of one dtype. Their shapes must be the same on all ranks.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set (PyTorch returns a future), and otherwise None.

    Raises:
        ValueError: There is not one output list for each rank, with the inputs' dtype and shapes.
        CollectiveMismatchError: Ranks differ in dtype or shapes.

    Examples:
        >>> inputs = [np.array([1, 2]) * 10**rank, np.array([3]) * 10**rank]
        >>> outputs = [[np.empty(2, int), np.empty(1, int)] for _ in range(2)]
        >>> dist.all_gather_coalesced(outputs, inputs)
        >>> outputs
        [[array([1, 2]), array([3])], [array([10, 20]), array([30])]]
    """
    outputs = joined_rows(output_tensor_lists, input_tensor_list, group)
    return collective(ops.ALL_GATHER_COALESCED, group, input_tensor_list, outputs, async_op, label)


def gather(
    tensor: Any,
    gather_list: Sequence[Any] | None = None,
    dst: int | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    label: str | None = None,
) -> Work | None:
    """Give the root a copy of each rank's array. Sizes may differ from rank to rank.

    Args:
        tensor: This rank's array.
        gather_list: On the root, one array for each rank. `gather_list[i]` is filled with the `tensor` of group rank
            i, and has its shape. The other ranks pass None.
        dst: The root's global rank; by default 0.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        group_dst: The root's rank in the group, in place of `dst`.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: The root has not one array for each rank, its own entry does not fit its `tensor`, or another rank
            passes a list.
        CollectiveMismatchError: Ranks differ in dtype or root, or a rank's `tensor` does not fit the root's entry.

    Examples:
        >>> x = np.array([1]) if rank == 0 else np.array([10, 20])
        >>> parts = [np.empty(1, int), np.empty(2, int)] if rank == 0 else None
        >>> dist.gather(x, parts, dst=0)
        >>> print(parts)
        [array([1]), array([10, 20])]  # rank 0
        None                           # rank 1
    """
    return collective(ops.GATHER, group, tensor, gather_list, async_op, label, None, dst, group_dst)


def scatter(
    tensor: Any,
    scatter_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    label: str | None = None,
) -> Work | None:
    """Give each rank one of the root's arrays. Sizes may differ from rank to rank.

    Args:
        tensor: The array to fill.
        scatter_list: On the root, one array for each rank. `scatter_list[i]` goes to the `tensor` of group rank i, and
            has its shape. The other ranks pass None.
        src: The root's global rank; by default 0.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        group_src: The root's rank in the group, in place of `src`.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: The root has not one array for each rank, its own entry does not fit its `tensor`, or another rank
            passes a list.
        CollectiveMismatchError: Ranks differ in dtype or root, or a rank's `tensor` does not fit the root's entry.

    Examples:
        >>> parts = [np.array([1]), np.array([10, 20])] if rank == 0 else None
        >>> x = np.empty(rank + 1, int)
        >>> dist.scatter(x, parts, src=0)
        >>> x
        array([1])       # rank 0
        array([10, 20])  # rank 1
    """
    return collective(ops.SCATTER, group, scatter_list, tensor, async_op, label, None, src, group_src)


def all_to_all(
    output_tensor_list: Sequence[Any],
    input_tensor_list: Sequence[Any],
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Send a different array to each rank, and receive one from each. Sizes may differ from pair to pair.

    Args:
        output_tensor_list: One array for each rank. Entry i is filled with what group rank i sends to this rank.
        input_tensor_list: One array for each rank. Entry i goes to group rank i.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: A list has not one array for each rank, or the arrays differ in dtype.
        CollectiveMismatchError: Ranks differ in dtype, or one sends another number of elements than its peer expects.

    Examples:
        >>> inputs = [np.array([1]) * 10**rank, np.array([2, 3]) * 10**rank]
        >>> outputs = [np.empty(rank + 1, int) for _ in range(2)]
        >>> dist.all_to_all(outputs, inputs)
        >>> outputs
        [array([1]), array([10])]         # rank 0
        [array([2, 3]), array([20, 30])]  # rank 1
    """
    return collective(ops.ALL_TO_ALL, group, input_tensor_list, output_tensor_list, async_op, label)


def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Split an array along its first axis, send one part to each rank, and join the parts that arrive.

    Args:
        output: The array to fill with the parts from all ranks, in the order of their group ranks.
        input: The array to split. Part i goes to group rank i.
        output_split_sizes: How many rows of `output` come from each rank; by default equally many.
        input_split_sizes: How many rows of `input` go to each rank; by default equally many.
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        label: A name for the call, which must be the same on all ranks.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        ValueError: Split sizes do not add up to an array's rows, or without them, its rows do not divide evenly.
        CollectiveMismatchError: Ranks differ in dtype, or one sends another number of elements than its peer expects.

    Examples:
        >>> x, y = np.array([1, 2, 3, 4]) * 10**rank, np.empty(4, int)
        >>> dist.all_to_all_single(y, x)
        >>> y
        array([ 1,  2, 10, 20])  # rank 0
        array([ 3,  4, 30, 40])  # rank 1
        >>> from_each = [1, 1] if rank == 0 else [3, 3]
        >>> y = np.empty(sum(from_each), int)
        >>> dist.all_to_all_single(y, x, output_split_sizes=from_each, input_split_sizes=[1, 3])
        >>> y
        array([ 1, 10])                  # rank 0
        array([ 2,  3,  4, 20, 30, 40])  # rank 1
    """
    splits = (
        parse_splits(input_split_sizes, "input_split_sizes"),
        parse_splits(output_split_sizes, "output_split_sizes"),
    )
    return collective(ops.ALL_TO_ALL_SINGLE, group, input, output, async_op, label, splits=splits)


def joined_rows(rows: Any, inputs: Any, group: GroupLike) -> list[Any]:
    """The outputs of `all_gather_coalesced`, as one list."""
    name = "output_tensor_lists"
    if (target := member(group)) is None or not isinstance(inputs, (list, tuple)):
        return []
    if not isinstance(rows, (list, tuple)):
        raise TypeError(f"{name}: expected a list of lists of arrays, got {type(rows).__name__}")
    for rank, row in enumerate(rows):
        if not isinstance(row, (list, tuple)):
            raise TypeError(f"{name}[{rank}]: expected a list of arrays, got {type(row).__name__}")
    if (lengths := [*map(len, rows)]) != [len(inputs)] * target.size:
        raise ValueError(f"{name}: expected {target.size} lists of {len(inputs)} arrays, got lists of {lengths}")
    return [array for row in rows for array in row]
