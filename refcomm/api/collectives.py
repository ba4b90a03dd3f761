"""The collectives on arrays.

Each returns a `Work` if `async_op` is set and None otherwise, and does nothing on a rank outside `group`.
`src` and `dst` are global ranks; `group_src` and `group_dst` are ranks in the group. A `label` names the call,
and must be the same on all ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcomm import ops
from refcomm.api.dispatch import collective
from refcomm.core.shapes import parse_splits
from refcomm.core.work import Work
from refcomm.ops import ReduceOp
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
    """Overwrite every rank's `tensor` with that of `src`."""
    return collective(ops.BROADCAST, group, tensor, tensor, async_op, label, None, src, group_src)


def all_reduce(
    tensor: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Combine the ranks' `tensor`s element by element, in place: [1, 2] and [10, 20] both become [11, 22]."""
    return collective(ops.ALL_REDUCE, group, tensor, tensor, async_op, label, op)


def all_reduce_coalesced(
    tensors: Sequence[Any],
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """`all_reduce` of several arrays of one dtype, as one call."""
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
    """Like `all_reduce`, but only the `tensor` of `dst` changes."""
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
    """Combine each rank's `tensor` with those of the ranks before it, in place: [1], [2], [3] become [1], [3], [6].

    An `exclusive` scan leaves out the rank's own, and gives [0], [1], [3]: the first rank gets the identity of `op`.
    """
    return collective(ops.EXSCAN if exclusive else ops.SCAN, group, tensor, tensor, async_op, label, op)


def all_gather(
    tensor_list: Sequence[Any],
    tensor: Any,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Fill `tensor_list[i]` with the `tensor` of group rank i. Sizes may differ from rank to rank."""
    return collective(ops.ALL_GATHER, group, tensor, tensor_list, async_op, label)


def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: GroupLike = None, async_op: bool = False, *, label: str | None = None
) -> Work | None:
    """Join the ranks' inputs end to end: [1, 2] and [3, 4] give [1, 2, 3, 4] or [[1, 2], [3, 4]]."""
    return collective(ops.ALL_GATHER_SINGLE, group, input_tensor, output_tensor, async_op, label)


def all_gather_coalesced(
    output_tensor_lists: Sequence[Sequence[Any]],
    input_tensor_list: Sequence[Any],
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Fill `output_tensor_lists[i][j]` with `input_tensor_list[j]` of group rank i, as one call."""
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
    """On `dst` (rank 0 by default), fill `gather_list[i]` with the `tensor` of group rank i. Others pass no list.

    Sizes may differ from rank to rank.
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
    """Fill the `tensor` of group rank i with `scatter_list[i]` of `src` (rank 0 by default). Others pass no list.

    Sizes may differ from rank to rank.
    """
    return collective(ops.SCATTER, group, scatter_list, tensor, async_op, label, None, src, group_src)


def reduce_scatter(
    output: Any,
    input_list: Sequence[Any],
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Combine the ranks' `input_list[i]` into the `output` of group rank i. Sizes may differ from one i to another."""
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
    """Combine the ranks' `input`s and give each rank its share: [1, 2] and [10, 20] give [11] and [22]."""
    return collective(ops.REDUCE_SCATTER_SINGLE, group, input, output, async_op, label, op)


def all_to_all(
    output_tensor_list: Sequence[Any],
    input_tensor_list: Sequence[Any],
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Send `input_tensor_list[j]` of group rank i into `output_tensor_list[i]` of group rank j."""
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
    """`all_to_all` along the first axis, in equal parts by default: [1, 2] and [3, 4] give [1, 3] and [2, 4]."""
    splits = (
        parse_splits(input_split_sizes, "input_split_sizes"),
        parse_splits(output_split_sizes, "output_split_sizes"),
    )
    return collective(ops.ALL_TO_ALL_SINGLE, group, input, output, async_op, label, splits=splits)


def all_gather_into_tensor(
    output_tensor: Any, input_tensor: Any, group: GroupLike = None, async_op: bool = False, *, label: str | None = None
) -> Work | None:
    """The older name of `all_gather_single`."""
    return collective(ops.ALL_GATHER_SINGLE, group, input_tensor, output_tensor, async_op, label)


def reduce_scatter_tensor(
    output: Any,
    input: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """The older name of `reduce_scatter_single`."""
    return collective(ops.REDUCE_SCATTER_SINGLE, group, input, output, async_op, label, op)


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
