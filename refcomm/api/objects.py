"""Calls on Python objects, which travel as pickles over MPI. Unpickling runs code, so trust every rank."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomm import ops
from refcomm.algorithms.objects import bind_pickles
from refcomm.api.dispatch import refuse_in_trace
from refcomm.api.point_to_point import find_peer
from refcomm.core.call import Call
from refcomm.core.group import Group
from refcomm.core.point_to_point import NO_PEER
from refcomm.ops import Op
from refcomm.runtime.world import GroupLike, member, resolve_rank


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: GroupLike = None,
    device: Any = None,
    group_src: int | None = None,
    *,
    label: str | None = None,
) -> None:
    """Replace the contents of every rank's list with those of the root's list.

    Args:
        object_list: The objects on the root. On the other ranks, a list of any length to fill.
        src: The root's global rank; by default 0.
        group: The group; by default the world.
        device: Accepted as in PyTorch, and has no effect.
        group_src: The root's rank in the group, in place of `src`.
        label: A name for the call, which must be the same on all ranks.

    Raises:
        TypeError: `object_list` is not a list, or on the root, an object cannot be pickled.
        CollectiveMismatchError: Ranks name different roots.

    Examples:
        >>> objects = [{"steps": 100}, "adam"] if rank == 0 else []
        >>> dist.broadcast_object_list(objects, src=0)
        >>> objects
        [{'steps': 100}, 'adam']
    """
    if (target := member(group)) is None:
        return
    root = resolve_rank(target, "src", src, group_src, default=0)
    _expect_list(object_list, "object_list")
    sent = [_pickled(object_list, "object_list")] if target.rank == root else []
    received = _move(target, ops.BROADCAST_OBJECT_LIST, sent, root, label)
    if received:
        object_list[:] = pickle.loads(received[0])


def all_gather_object(object_list: list[Any], obj: Any, group: GroupLike = None, *, label: str | None = None) -> None:
    """Give every rank a copy of each rank's object.

    Args:
        object_list: A list with one item for each rank. Item i is replaced by the `obj` of group rank i.
        obj: This rank's object.
        group: The group; by default the world.
        label: A name for the call, which must be the same on all ranks.

    Raises:
        TypeError: `obj` cannot be pickled.
        ValueError: The list has not one item for each rank.

    Examples:
        >>> objects = [None, None]
        >>> dist.all_gather_object(objects, {"rank": rank})
        >>> objects
        [{'rank': 0}, {'rank': 1}]
    """
    if (target := member(group)) is None:
        return
    _expect_list(object_list, "object_list", target.size)
    received = _move(target, ops.ALL_GATHER_OBJECT, [_pickled(obj, "obj")], None, label)
    object_list[:] = map(pickle.loads, received)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: GroupLike = None,
    group_dst: int | None = None,
    *,
    label: str | None = None,
) -> None:
    """Give the root a copy of each rank's object.

    Args:
        obj: This rank's object.
        object_gather_list: On the root, a list with one item for each rank. Item i is replaced by the `obj` of group
            rank i. The other ranks pass None.
        dst: The root's global rank; by default 0.
        group: The group; by default the world.
        group_dst: The root's rank in the group, in place of `dst`.
        label: A name for the call, which must be the same on all ranks.

    Raises:
        TypeError: `obj` cannot be pickled.
        ValueError: The root's list has not one item for each rank, or another rank passes a list.
        CollectiveMismatchError: Ranks name different roots.

    Examples:
        >>> objects = [None, None] if rank == 0 else None
        >>> dist.gather_object({"rank": rank}, objects, dst=0)
        >>> print(objects)
        [{'rank': 0}, {'rank': 1}]  # rank 0
        None                        # rank 1
    """
    if (target := member(group)) is None:
        return
    root = resolve_rank(target, "dst", dst, group_dst, default=0)
    is_root = target.rank == root
    if is_root:
        _expect_list(object_gather_list, "object_gather_list", target.size)
    elif object_gather_list:
        raise ValueError("object_gather_list: expected None on a rank that is not the root, got a list")
    received = _move(target, ops.GATHER_OBJECT, [_pickled(obj, "obj")], root, label)
    if object_gather_list:
        object_gather_list[:] = map(pickle.loads, received)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: GroupLike = None,
    group_src: int | None = None,
    *,
    label: str | None = None,
) -> None:
    """Give each rank one of the root's objects.

    Args:
        scatter_object_output_list: A list whose first item is replaced by this rank's object.
        scatter_object_input_list: On the root, one object for each rank. Item i goes to group rank i. On the other
            ranks it is ignored.
        src: The root's global rank; by default 0.
        group: The group; by default the world.
        group_src: The root's rank in the group, in place of `src`.
        label: A name for the call, which must be the same on all ranks.

    Raises:
        TypeError: On the root, an object cannot be pickled.
        ValueError: The output list is empty, or the root has not one object for each rank.
        CollectiveMismatchError: Ranks name different roots.

    Examples:
        >>> own = [None]
        >>> dist.scatter_object_list(own, ["a.csv", "b.csv"] if rank == 0 else None, src=0)
        >>> own
        ['a.csv']  # rank 0
        ['b.csv']  # rank 1
    """
    if (target := member(group)) is None:
        return
    root, name = resolve_rank(target, "src", src, group_src, default=0), "scatter_object_input_list"
    _expect_list(scatter_object_output_list, "scatter_object_output_list")
    if not scatter_object_output_list:
        raise ValueError("scatter_object_output_list: expected a list of at least one item, got an empty one")
    sent = []
    if target.rank == root:
        items = (
            list(scatter_object_input_list)
            if isinstance(scatter_object_input_list, tuple)
            else scatter_object_input_list
        )
        sent = [_pickled(item, f"{name}[{index}]") for index, item in enumerate(_expect_list(items, name, target.size))]
    received = _move(target, ops.SCATTER_OBJECT_LIST, sent, root, label)
    scatter_object_output_list[0] = pickle.loads(received[0])


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: GroupLike = None,
    device: Any = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Send a list of objects to another rank, as one message with tag 0.

    Args:
        object_list: The objects to send.
        dst: The receiver's global rank, or `NO_PEER`.
        group: The group; by default the world.
        device: Accepted as in PyTorch, and has no effect.
        group_dst: The receiver's rank in the group, in place of `dst`.
        use_batch: Accepted as in PyTorch, and has no effect.

    Raises:
        TypeError: `object_list` is not a list, or an object cannot be pickled.
        ValueError: The receiver is missing, is not in the group or is this rank.

    Examples:
        >>> objects = ["task", 7] if rank == 0 else []
        >>> if rank == 0:
        ...     dist.send_object_list(objects, dst=1)
        ... else:
        ...     sender = dist.recv_object_list(objects, src=0)
        >>> objects
        ['task', 7]
    """
    if (target := member(group)) is None:
        return
    if (peer := find_peer(ops.SEND_OBJECT_LIST, target, dst, group_dst)) == NO_PEER:
        return
    data = np.frombuffer(_pickled(_expect_list(object_list, "object_list"), "object_list"), np.uint8)
    _message(target, ops.SEND_OBJECT_LIST, data, peer)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: GroupLike = None,
    device: Any = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Wait for a list of objects from `send_object_list`.

    Args:
        object_list: A list of any length, whose contents are replaced.
        src: The sender's global rank, `NO_PEER`, or None for any rank.
        group: The group; by default the world.
        device: Accepted as in PyTorch, and has no effect.
        group_src: The sender's rank in the group, in place of `src`.
        use_batch: Accepted as in PyTorch, and has no effect.

    Returns:
        The sender's global rank, as from `recv`.

    Raises:
        ValueError: The sender is not in the group or is this rank.
        CollectiveMismatchError: The next message with tag 0 holds an array. It is discarded.

    Examples:
        >>> if rank == 0:
        ...     print(dist.recv_object_list(objects := []), objects)
        ... else:
        ...     dist.send_object_list(["done", 0.5], dst=0)
        1 ['done', 0.5]  # rank 0
    """
    if (target := member(group)) is None:
        return -1
    if (peer := find_peer(ops.RECV_OBJECT_LIST, target, src, group_src)) == NO_PEER:
        return NO_PEER
    _expect_list(object_list, "object_list")
    received: list[Any] = []
    source = _message(target, ops.RECV_OBJECT_LIST, received, peer).source
    object_list[:] = pickle.loads(received[0])
    return source


def _message(group: Group, op: Op, data: Any, peer: int | None) -> Call:
    refuse_in_trace(op)
    return group.point_to_point.run(op, None, data, None, peer, 0, False)


def _move(group: Group, op: Op, sent: list[bytes], root: int | None, label: Any) -> list[memoryview]:
    refuse_in_trace(op)
    if (plan := group.plans.get((op, root))) is None:
        start = bind_pickles(group.planner.route(), op.pattern, root or 0)
        fields = {} if root is None else {"root": group.ranks[root]}
        plan = group.planner.keep((op, root), group.planner.plain(op, start, "mpi", **fields))
    received: list[memoryview] = []
    group.run(plan, sent, received, None, False, label)
    return received


def _pickled(value: Any, name: str) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise TypeError(f"{name}: expected objects that can be pickled, got one that cannot: {error}") from error


def _expect_list(value: Any, name: str, length: int | None = None) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise TypeError(f"{name}: expected a list, got {type(value).__name__}")
    if value is None or length not in (None, len(value)):
        expected = "a list" if length is None else f"a list of {length} items, one for each rank of the group"
        raise ValueError(f"{name}: expected {expected}, got {'None' if value is None else len(value)}")
    return value
