"""The collectives on arrays.

Each returns a `Work` if `async_op` is set and None otherwise, and does nothing on a rank outside `group`.
`src` and `dst` are global ranks; `group_src` and `group_dst` are ranks in the group. A `label` names the call,
and must be the same on all ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcomm import ops
from refcomm.api import dispatch
from refcomm.buffers.adopt import adopt, adopt_all, adopt_root_list
from refcomm.core.plan import parse_splits
from refcomm.core.work import Work
from refcomm.ops import ReduceOp
from refcomm.runtime.world import GroupLike, member, resolve_rank
from refcomm.shortcuts.lookup import repeat, repeat_listed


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
    if (target := member(group)) is None:
        return None
    root = resolve_rank(target, "src", src, group_src)
    if not async_op and repeat(target, ops.BROADCAST, tensor, tensor, label, None, root):
        return None
    if dispatch.needed(tensor):
        return dispatch.work(ops.BROADCAST, broadcast, locals())
    data = (adopt(tensor, "tensor", target.rank != root),)
    return target.collective(ops.BROADCAST, data, data, async_op, label, None, root)


def all_reduce(
    tensor: Any,
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Combine the ranks' `tensor`s element by element, in place: [1, 2] and [10, 20] both become [11, 22]."""
    if (target := member(group)) is None:
        return None
    if not async_op and repeat(target, ops.ALL_REDUCE, tensor, tensor, label, op, None):
        return None
    if dispatch.needed(tensor):
        return dispatch.work(ops.ALL_REDUCE, all_reduce, locals())
    data = (adopt(tensor, "tensor", True),)
    return target.collective(ops.ALL_REDUCE, data, data, async_op, label, op)


def all_reduce_coalesced(
    tensors: Sequence[Any],
    op: ReduceOp = ReduceOp.SUM,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """`all_reduce` of several arrays of one dtype, as one call."""
    if (target := member(group)) is None:
        return None
    if not async_op and repeat_listed(target, ops.ALL_REDUCE_COALESCED, tensors, tensors, label, op, None):
        return None
    if dispatch.needed(tensors):
        return dispatch.work(ops.ALL_REDUCE_COALESCED, all_reduce_coalesced, locals())
    data = adopt_all([tensors] if hasattr(tensors, "shape") else tensors, "tensors", True)
    return target.collective(ops.ALL_REDUCE_COALESCED, data, data, async_op, label, op)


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
    if (target := member(group)) is None:
        return None
    root = resolve_rank(target, "dst", dst, group_dst)
    if not async_op and repeat(target, ops.REDUCE, tensor, tensor, label, op, root):
        return None
    if dispatch.needed(tensor):
        return dispatch.work(ops.REDUCE, reduce, locals())
    data = (adopt(tensor, "tensor", target.rank == root),)
    return target.collective(ops.REDUCE, data, data, async_op, label, op, root)


def all_gather(
    tensor_list: Sequence[Any],
    tensor: Any,
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Fill `tensor_list[i]` with the `tensor` of group rank i. Sizes may differ from rank to rank."""
    if (target := member(group)) is None:
        return None
    if not async_op and repeat_listed(target, ops.ALL_GATHER, tensor, tensor_list, label, None, None):
        return None
    if dispatch.needed(tensor, tensor_list):
        return dispatch.work(ops.ALL_GATHER, all_gather, locals())
    outputs = adopt_all(tensor_list, "tensor_list", True)
    return target.collective(ops.ALL_GATHER, (adopt(tensor, "tensor", False),), outputs, async_op, label)


def all_gather_single(
    output_tensor: Any, input_tensor: Any, group: GroupLike = None, async_op: bool = False, *, label: str | None = None
) -> Work | None:
    """Join the ranks' inputs end to end: [1, 2] and [3, 4] give [1, 2, 3, 4] or [[1, 2], [3, 4]]."""
    if (target := member(group)) is None:
        return None
    if not async_op and repeat(target, ops.ALL_GATHER_SINGLE, input_tensor, output_tensor, label, None, None):
        return None
    if dispatch.needed(input_tensor, output_tensor):
        return dispatch.work(ops.ALL_GATHER_SINGLE, all_gather_single, locals())
    inputs, outputs = (adopt(input_tensor, "input_tensor", False),), (adopt(output_tensor, "output_tensor", True),)
    return target.collective(ops.ALL_GATHER_SINGLE, inputs, outputs, async_op, label)


def all_gather_coalesced(
    output_tensor_lists: Sequence[Sequence[Any]],
    input_tensor_list: Sequence[Any],
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Fill `output_tensor_lists[i][j]` with `input_tensor_list[j]` of group rank i, as one call."""
    if (target := member(group)) is None:
        return None
    cells = None if async_op else _cells(output_tensor_lists, target.size, input_tensor_list)
    if cells and repeat_listed(target, ops.ALL_GATHER_COALESCED, input_tensor_list, cells, label, None, None):
        return None
    if dispatch.needed(input_tensor_list, output_tensor_lists):
        return dispatch.work(ops.ALL_GATHER_COALESCED, all_gather_coalesced, locals())
    inputs, name = adopt_all(input_tensor_list, "input_tensor_list", False), "output_tensor_lists"
    if not isinstance(output_tensor_lists, (list, tuple)):
        raise TypeError(f"{name}: expected a list of lists of arrays, got {type(output_tensor_lists).__name__}")
    rows = [adopt_all(row, f"{name}[{rank}]", True) for rank, row in enumerate(output_tensor_lists)]
    if (lengths := [len(row) for row in rows]) != [len(inputs)] * target.size:
        raise ValueError(f"{name}: expected {target.size} lists of {len(inputs)} arrays, got lists of {lengths}")
    outputs = [buffer for row in rows for buffer in row]
    return target.collective(ops.ALL_GATHER_COALESCED, inputs, outputs, async_op, label)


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
    """On `dst` (rank 0 by default), fill `gather_list[i]` with the `tensor` of group rank i. Others pass no list."""
    if (target := member(group)) is None:
        return None
    root = resolve_rank(target, "dst", dst, group_dst, default=0)
    if not async_op and repeat_listed(target, ops.GATHER, tensor, gather_list, label, None, root):
        return None
    if dispatch.needed(tensor, gather_list):
        return dispatch.work(ops.GATHER, gather, locals())
    outputs = adopt_root_list(gather_list, "gather_list", target.rank == root, True)
    return target.collective(ops.GATHER, (adopt(tensor, "tensor", False),), outputs, async_op, label, None, root)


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
    """Fill the `tensor` of group rank i with `scatter_list[i]` of `src` (rank 0 by default). Others pass no list."""
    if (target := member(group)) is None:
        return None
    root = resolve_rank(target, "src", src, group_src, default=0)
    if not async_op and repeat_listed(target, ops.SCATTER, scatter_list, tensor, label, None, root):
        return None
    if dispatch.needed(scatter_list, tensor):
        return dispatch.work(ops.SCATTER, scatter, locals())
    inputs = adopt_root_list(scatter_list, "scatter_list", target.rank == root, False)
    return target.collective(ops.SCATTER, inputs, (adopt(tensor, "tensor", True),), async_op, label, None, root)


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
    if (target := member(group)) is None:
        return None
    if not async_op and repeat_listed(target, ops.REDUCE_SCATTER, input_list, output, label, op, None):
        return None
    if dispatch.needed(input_list, output):
        return dispatch.work(ops.REDUCE_SCATTER, reduce_scatter, locals())
    inputs = adopt_all(input_list, "input_list", False)
    return target.collective(ops.REDUCE_SCATTER, inputs, (adopt(output, "output", True),), async_op, label, op)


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
    if (target := member(group)) is None:
        return None
    if not async_op and repeat(target, ops.REDUCE_SCATTER_SINGLE, input, output, label, op, None):
        return None
    if dispatch.needed(input, output):
        return dispatch.work(ops.REDUCE_SCATTER_SINGLE, reduce_scatter_single, locals())
    inputs, outputs = (adopt(input, "input", False),), (adopt(output, "output", True),)
    return target.collective(ops.REDUCE_SCATTER_SINGLE, inputs, outputs, async_op, label, op)


def all_to_all(
    output_tensor_list: Sequence[Any],
    input_tensor_list: Sequence[Any],
    group: GroupLike = None,
    async_op: bool = False,
    *,
    label: str | None = None,
) -> Work | None:
    """Send `input_tensor_list[j]` of group rank i into `output_tensor_list[i]` of group rank j."""
    if (target := member(group)) is None:
        return None
    if not async_op and repeat_listed(target, ops.ALL_TO_ALL, input_tensor_list, output_tensor_list, label, None, None):
        return None
    if dispatch.needed(input_tensor_list, output_tensor_list):
        return dispatch.work(ops.ALL_TO_ALL, all_to_all, locals())
    inputs = adopt_all(input_tensor_list, "input_tensor_list", False)
    outputs = adopt_all(output_tensor_list, "output_tensor_list", True)
    return target.collective(ops.ALL_TO_ALL, inputs, outputs, async_op, label)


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
    if (target := member(group)) is None:
        return None
    even = input_split_sizes is None and output_split_sizes is None
    if even and not async_op and repeat(target, ops.ALL_TO_ALL_SINGLE, input, output, label, None, None):
        return None
    splits = (
        parse_splits(input_split_sizes, "input_split_sizes"),
        parse_splits(output_split_sizes, "output_split_sizes"),
    )
    if dispatch.needed(input, output):
        return dispatch.work(ops.ALL_TO_ALL_SINGLE, all_to_all_single, locals())
    inputs, outputs = (adopt(input, "input", False),), (adopt(output, "output", True),)
    return target.collective(ops.ALL_TO_ALL_SINGLE, inputs, outputs, async_op, label, None, None, splits)


def all_gather_into_tensor(
    output_tensor: Any, input_tensor: Any, group: GroupLike = None, async_op: bool = False, *, label: str | None = None
) -> Work | None:
    """The older name of `all_gather_single`."""
    target, what = member(group), ops.ALL_GATHER_SINGLE
    if target and not async_op and repeat(target, what, input_tensor, output_tensor, label, None, None):
        return None
    return all_gather_single(output_tensor, input_tensor, group, async_op, label=label)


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
    target = member(group)
    if target and not async_op and repeat(target, ops.REDUCE_SCATTER_SINGLE, input, output, label, op, None):
        return None
    return reduce_scatter_single(output, input, op, group, async_op, label=label)


def _cells(rows: Any, height: int, model: Any) -> list[Any] | None:
    """The items of a list of `height` lists, if each is as long as `model`."""
    if type(rows) is not list or type(model) is not list or len(rows) != height:
        return None
    cells: list[Any] = []
    for row in rows:
        if type(row) is not list or len(row) != len(model):
            return None
        cells += row
    return cells
