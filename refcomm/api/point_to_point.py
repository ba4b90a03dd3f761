"""Messages between two ranks. Those with the same sender, receiver and tag arrive in the order sent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from refcomm import ops
from refcomm.api import dispatch
from refcomm.buffers.adopt import adopt
from refcomm.buffers.buffer import Buffer
from refcomm.core.group import Group
from refcomm.core.work import Work
from refcomm.runtime.world import GroupLike, member, resolve_rank, whole_number
from refcomm.shortcuts.lookup import repeat_message

_MEMBER_FIELDS = ("op", "tensor", "group", "tag", "group_peer")


def send(
    tensor: Any, dst: int | None = None, group: GroupLike = None, tag: int = 0, group_dst: int | None = None
) -> None:
    """Send `tensor` to `dst`. A short message is buffered; a long one waits for its receive."""
    if (target := member(group)) is None:
        return
    peer, number = other_rank(target, "dst", dst, group_dst), _tag(target, tag)
    if repeat_message(target, ops.SEND, tensor, peer, number):
        return
    if dispatch.needed(tensor):
        dispatch.take(ops.SEND, send, locals())
    else:
        _send(target, adopt(tensor, "tensor", False), peer, number, False)


def isend(
    tensor: Any, dst: int | None = None, group: GroupLike = None, tag: int = 0, group_dst: int | None = None
) -> Work | None:
    """Start to send `tensor`, which must not be changed until the Work has ended."""
    if (target := member(group)) is None:
        return None
    if dispatch.needed(tensor):
        return dispatch.work(ops.SEND, isend, locals())
    peer = other_rank(target, "dst", dst, group_dst)
    return _send(target, adopt(tensor, "tensor", False), peer, _tag(target, tag), True)


def recv(
    tensor: Any, src: int | None = None, group: GroupLike = None, tag: int = 0, group_src: int | None = None
) -> int:
    """Fill `tensor` from `src`, or from any rank if that is None. Returns the sender's global rank.

    A message of another dtype or element count is discarded, and raises `CollectiveMismatchError`.
    """
    if (target := member(group)) is None:
        return -1
    peer, number = sender(target, "src", src, group_src), _tag(target, tag)
    if source := repeat_message(target, ops.RECV, tensor, peer, number):
        return source[0]  # type: ignore[no-any-return]
    if dispatch.needed(tensor):
        return cast(int, dispatch.take(ops.RECV, recv, locals()))
    return cast(int, _receive(target, adopt(tensor, "tensor", True), peer, number, False))


def irecv(
    tensor: Any, src: int | None = None, group: GroupLike = None, tag: int = 0, group_src: int | None = None
) -> Work | None:
    """Start a `recv`. The Work's `source_rank()` is the sender."""
    if (target := member(group)) is None:
        return None
    if dispatch.needed(tensor):
        return dispatch.work(ops.RECV, irecv, locals())
    peer = sender(target, "src", src, group_src)
    return cast(Work, _receive(target, adopt(tensor, "tensor", True), peer, _tag(target, tag), True))


class P2POp:
    """One `isend` or `irecv` of a `batch_isend_irecv`. `peer` is a global rank, `group_peer` one in the group."""

    def __init__(
        self,
        op: Callable[..., Work | None],
        tensor: Any,
        peer: int | None = None,
        group: GroupLike = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op is not isend and op is not irecv:
            raise ValueError(f"op: expected refcomm.isend or refcomm.irecv, got {op!r}")
        self.op, self.tensor, self.group, self.tag = op, tensor, group, tag
        self.peer, self.group_peer = peer, group_peer
        if not dispatch.needed(tensor):
            adopt(tensor, "tensor", op is irecv)
        if (target := member(group)) is not None:
            _tag(target, tag)
            # A ring of one sends to itself, which is safe in a batch that also holds the receive.
            if op is isend or peer is not None or group_peer is not None:
                self.group_peer = resolve_rank(target, "peer", peer, group_peer)
                self.peer = target.ranks[self.group_peer]


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Start several sends and receives on one group, in order. Returns a Work for each."""
    if (
        not isinstance(p2p_op_list, (list, tuple))
        or not p2p_op_list
        or not all(isinstance(op, P2POp) for op in p2p_op_list)
    ):
        raise ValueError(f"p2p_op_list: expected a list of at least one P2POp, got {p2p_op_list!r}")
    target = member(p2p_op_list[0].group)
    if any(member(op.group) is not target for op in p2p_op_list):
        raise ValueError("p2p_op_list: expected operations on one group, got several groups")
    if target is None:
        return []
    own = [op for op in p2p_op_list if op.group_peer == target.rank]
    if sorted(op.tag for op in own if op.op is isend) != sorted(op.tag for op in own if op.op is irecv):
        raise ValueError(
            "p2p_op_list: expected a receive for each send to this rank itself and the reverse, got an odd one"
        )
    if dispatch.needed([op.tensor for op in p2p_op_list]):
        members = [{name: getattr(op, name) for name in _MEMBER_FIELDS} for op in p2p_op_list]
        parts = [(ops.SEND if fields["op"] is isend else ops.RECV, fields) for fields in members]
        return cast(
            "list[Work]", dispatch.hand_over(dispatch.Call("batch_isend_irecv_", _batch, {"ops": members}, parts))
        )
    calls = [(op, adopt(op.tensor, "tensor", op.op is irecv), _tag(target, op.tag)) for op in p2p_op_list]
    # The lock keeps another thread's call from taking a number in the middle of the batch.
    with target.lock:
        works = [
            (_send if op.op is isend else _receive)(target, data, cast(int, op.group_peer), tag, True, index == 0)
            for index, (op, data, tag) in enumerate(calls)
        ]
    return cast("list[Work]", works)


def _batch(ops: list[dict[str, Any]]) -> list[Work]:
    return batch_isend_irecv([P2POp(**fields) for fields in ops])


def other_rank(group: Group, name: str, global_rank: Any, group_rank: Any) -> int:
    peer = resolve_rank(group, name, global_rank, group_rank)
    if peer == group.rank:
        raise ValueError(f"{name}: expected another rank, got this one ({group.ranks[peer]})")
    return peer


def sender(group: Group, name: str, global_rank: Any, group_rank: Any) -> int | None:
    if global_rank is not None or group_rank is not None:
        return other_rank(group, name, global_rank, group_rank)
    if group.size == 1:
        raise ValueError(f"{name}: expected a group with another rank to receive from, got a group of one")
    return None


def _tag(group: Group, tag: Any) -> int:
    number: int = tag if type(tag) is int else whole_number(tag, "tag", "a tag")
    if not 0 <= number <= group.max_tag:
        raise ValueError(f"tag: expected 0 to {group.max_tag}, got {number}")
    return number


def _send(group: Group, data: Buffer, peer: int, tag: int, async_op: bool, numbered: bool = True) -> Work | None:
    return group.send(group.message_plan(ops.SEND, data), data, peer, tag, async_op, numbered)


def _receive(
    group: Group, data: Buffer, peer: int | None, tag: int, async_op: bool, numbered: bool = True
) -> Work | int:
    return group.receive(group.message_plan(ops.RECV, data), lambda _: data, (data,), peer, tag, async_op, numbered)
