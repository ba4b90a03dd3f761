"""Calls on Python objects, which travel as pickles over MPI. Unpickling runs code, so trust every rank."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from refcomm import ops
from refcomm.algorithms.transfer import Buffers, Movement
from refcomm.api import dispatch
from refcomm.api.point_to_point import other_rank, sender
from refcomm.buffers.adopt import adopt
from refcomm.buffers.buffer import Buffer
from refcomm.buffers.dtypes import UINT8
from refcomm.core.group import Group
from refcomm.core.plan import Plan, check_label
from refcomm.core.point_to_point import byte_buffer
from refcomm.ops import Op
from refcomm.runtime.world import GroupLike, member, resolve_rank
from refcomm.transports.base import Steps


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: GroupLike = None,
    device: Any = None,
    group_src: int | None = None,
    *,
    label: str | None = None,
) -> None:
    """Replace the contents of every rank's `object_list` with those of `src` (rank 0 by default)."""
    if (target := member(group)) is None:
        return
    root = resolve_rank(target, "src", src, group_src, default=0)
    _expect_list(object_list, "object_list")
    sent = [_pickled(object_list, "object_list")] if target.rank == root else []
    received = _move(target, ops.BROADCAST_OBJECT_LIST, sent, root, label, lambda sizes: [] if sent else sizes)
    if received:
        object_list[:] = _unpickled(received[0])


def all_gather_object(object_list: list[Any], obj: Any, group: GroupLike = None, *, label: str | None = None) -> None:
    """Set `object_list[i]` to the `obj` of group rank i."""
    if (target := member(group)) is None:
        return
    _expect_list(object_list, "object_list", target.size)
    received = _move(target, ops.ALL_GATHER_OBJECT, [_pickled(obj, "obj")], None, label, lambda sizes: sizes)
    object_list[:] = map(_unpickled, received)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: GroupLike = None,
    group_dst: int | None = None,
    *,
    label: str | None = None,
) -> None:
    """On `dst` (rank 0 by default), set `object_gather_list[i]` to the `obj` of group rank i. Others pass no list."""
    if (target := member(group)) is None:
        return
    root = resolve_rank(target, "dst", dst, group_dst, default=0)
    is_root = target.rank == root
    if is_root:
        _expect_list(object_gather_list, "object_gather_list", target.size)
    elif object_gather_list:
        raise ValueError("object_gather_list: expected None on a rank that is not the root, got a list")
    received = _move(
        target, ops.GATHER_OBJECT, [_pickled(obj, "obj")], root, label, lambda sizes: sizes if is_root else []
    )
    if object_gather_list:
        object_gather_list[:] = map(_unpickled, received)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: GroupLike = None,
    group_src: int | None = None,
    *,
    label: str | None = None,
) -> None:
    """On group rank i, set `scatter_object_output_list[0]` to item i of the input list of `src` (rank 0 by default)."""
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
    received = _move(target, ops.SCATTER_OBJECT_LIST, sent, root, label, lambda sizes: [sizes[target.rank]])
    scatter_object_output_list[0] = _unpickled(received[0])


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: GroupLike = None,
    device: Any = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Send a list of objects to `dst`, as one message with tag 0."""
    if (target := member(group)) is None:
        return
    dispatch.refuse_in_trace(ops.SEND_OBJECT_LIST.name)
    peer = other_rank(target, "dst", dst, group_dst)
    data = _pickled(_expect_list(object_list, "object_list"), "object_list")
    target.send(target.message_plan(ops.SEND_OBJECT_LIST, None), data, peer, 0, False)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: GroupLike = None,
    device: Any = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Replace the contents of `object_list` with what `src`, or any rank, sent. Returns the sender's global rank."""
    if (target := member(group)) is None:
        return -1
    dispatch.refuse_in_trace(ops.RECV_OBJECT_LIST.name)
    peer = sender(target, "src", src, group_src)
    _expect_list(object_list, "object_list")
    received: list[Buffer] = []

    def make_room(size: int) -> Buffer:
        received.append(byte_buffer(size))
        return received[0]

    source = target.receive(target.message_plan(ops.RECV_OBJECT_LIST, None), make_room, (), peer, 0, False)
    object_list[:] = _unpickled(received[0])
    return cast(int, source)


def _move(
    group: Group, op: Op, sent: list[Buffer], root: int | None, label: Any, due: Callable[[list[int]], list[int]]
) -> list[Buffer]:
    """One tracked call: first the pickles' sizes, then the pickles. `due` picks the sizes due here."""
    dispatch.refuse_in_trace(op.name)
    mpi = group.setting.team.mpi
    received: list[Buffer] = []

    def move(inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        own = np.array([buffer.size for buffer in sent], np.int64)
        if op.pattern in ("broadcast", "scatter"):
            sizes = own if sent else np.empty(1 if op.pattern == "broadcast" else group.size, np.int64)
            request = mpi.broadcast(sizes, root or 0, blocking)
        else:
            sizes = np.empty(group.size, np.int64)
            request = mpi.all_gather(own, sizes, None, blocking)
        if request is not None:
            yield request
        received.extend(map(byte_buffer, due(sizes.tolist())))
        movement = Movement(mpi, mpi, UINT8, group.rank, root or 0, sizes.tolist(), listed=True)
        yield from getattr(movement, op.pattern)(
            (sent or received) if op.pattern == "broadcast" else sent, received, blocking
        )

    spec = check_label(label) | ({} if root is None else {"root": group.ranks[root]})
    group.run(Plan(group.setting, op, spec, move))
    return received


def _pickled(value: Any, name: str) -> Buffer:
    try:
        return adopt(np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8), name, False)
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise TypeError(f"{name}: expected objects that can be pickled, got one that cannot: {error}") from error


def _unpickled(buffer: Buffer) -> Any:
    return pickle.loads(buffer.array.data)


def _expect_list(value: Any, name: str, length: int | None = None) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise TypeError(f"{name}: expected a list, got {type(value).__name__}")
    if value is None or length not in (None, len(value)):
        expected = "a list" if length is None else f"a list of {length} items, one for each rank of the group"
        raise ValueError(f"{name}: expected {expected}, got {'None' if value is None else len(value)}")
    return value
