"""Messages between two ranks. Those with the same sender, receiver and tag arrive in the order sent."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from refcomm import ops
from refcomm.api.dispatch import Part, hand_out, is_tracing, record, tracers
from refcomm.buffers.views import Wrapper, view
from refcomm.core.collector import pause_collector, resume_collector
from refcomm.core.group import Group
from refcomm.core.point_to_point import INSIDE_BYTES, NO_PEER
from refcomm.core.work import Work
from refcomm.ops import Op
from refcomm.runtime.world import GroupLike, current, member, resolve_peer, whole_number


def send(
    tensor: Any, dst: int | None = None, group: GroupLike = None, tag: int = 0, group_dst: int | None = None
) -> None:
    """Send an array to another rank, and return once the array may be changed again.

    Up to 3 KiB of host memory is buffered. A longer message may wait for its receive, as in MPI.

    Args:
        tensor: The array to send.
        dst: The receiver's global rank, or `NO_PEER`.
        group: The group; by default the world.
        tag: A number that the receive must give too.
        group_dst: The receiver's rank in the group, in place of `dst`.

    Raises:
        ValueError: The receiver is missing, is not in the group or is this rank, or `tag` is out of range.

    Examples:
        >>> x = np.array([1, 2]) if rank == 0 else np.zeros(2, int)
        >>> if rank == 0:
        ...     dist.send(x, dst=1)
        ... else:
        ...     sender = dist.recv(x, src=0)
        >>> x
        array([1, 2])
    """
    message(ops.SEND, group, tensor, dst, group_dst, tag, False)


def isend(
    tensor: Any, dst: int | None = None, group: GroupLike = None, tag: int = 0, group_dst: int | None = None
) -> Work | None:
    """Start to send an array to another rank, and return at once.

    Args:
        tensor: The array to send. Do not change it until the call has ended.
        dst: The receiver's global rank, or `NO_PEER`.
        group: The group; by default the world.
        tag: A number that the receive must give too.
        group_dst: The receiver's rank in the group, in place of `dst`.

    Returns:
        A `Work`, or None on a rank outside the group.

    Raises:
        ValueError: The receiver is missing, is not in the group or is this rank, or `tag` is out of range.

    Examples:
        >>> work = dist.isend(np.array([1, 2]) * 10**rank, dst=1 - rank)
        >>> x = np.empty(2, int)
        >>> sender = dist.recv(x, src=1 - rank)
        >>> work.wait(), x
        (True, array([10, 20]))  # rank 0
        (True, array([1, 2]))    # rank 1
    """
    work: Work | None = message(ops.SEND, group, tensor, dst, group_dst, tag, True)
    return work


def recv(
    tensor: Any, src: int | None = None, group: GroupLike = None, tag: int = 0, group_src: int | None = None
) -> int:
    """Wait for a message, and write it into an array.

    Args:
        tensor: The array to fill. It needs the message's dtype and number of elements, in any shape.
        src: The sender's global rank, `NO_PEER`, or None for any rank.
        group: The group; by default the world.
        tag: The number that the send gave.
        group_src: The sender's rank in the group, in place of `src`.

    Returns:
        The sender's global rank. That is `NO_PEER` for a receive from `NO_PEER`, and -1 on a rank outside the group.

    Raises:
        ValueError: The sender is not in the group or is this rank, or `tag` is out of range.
        CollectiveMismatchError: The message has another dtype or number of elements. It is discarded, `tensor` is
            unchanged, and only the receiver raises.

    Examples:
        >>> x = np.zeros(2, int)
        >>> if rank == 0:
        ...     print(dist.recv(x, tag=7), x)
        ... else:
        ...     dist.send(np.array([10, 20]), dst=0, tag=7)
        1 [10 20]  # rank 0
    """
    source: int = message(ops.RECV, group, tensor, src, group_src, tag, False)
    return source


def irecv(
    tensor: Any, src: int | None = None, group: GroupLike = None, tag: int = 0, group_src: int | None = None
) -> Work | None:
    """Start to receive a message into an array, and return at once.

    Args:
        tensor: The array to fill, as for `recv`. Do not use it until the call has ended.
        src: The sender's global rank, `NO_PEER`, or None for any rank.
        group: The group; by default the world.
        tag: The number that the send gave.
        group_src: The sender's rank in the group, in place of `src`.

    Returns:
        A `Work`, or None on a rank outside the group. If the message does not fit, the `Work` raises as `recv` does.

    Raises:
        ValueError: The sender is not in the group or is this rank, or `tag` is out of range.

    Examples:
        >>> x = np.empty(2, int)
        >>> work = dist.irecv(x, src=1 - rank)
        >>> dist.send(np.array([1, 2]) * 10**rank, dst=1 - rank)
        >>> work.wait(), x
        (True, array([10, 20]))  # rank 0
        (True, array([1, 2]))    # rank 1
    """
    work: Work | None = message(ops.RECV, group, tensor, src, group_src, tag, True)
    return work


def sendrecv(
    send_tensor: Any, dst: int, recv_tensor: Any, src: int | None, group: GroupLike = None, tag: int = 0
) -> int:
    """Send one array and receive another at once, so that a ring of such calls cannot deadlock.

    Each half pairs with any send or receive, and has its own entry in the record. A rank may exchange with itself.

    Args:
        send_tensor: The array to send.
        dst: The receiver's global rank, or `NO_PEER`.
        recv_tensor: The array to fill. It may overlap `send_tensor`, or be the same array.
        src: The sender's global rank, `NO_PEER`, or None for any rank.
        group: The group; by default the world.
        tag: The tag of both messages.

    Returns:
        The sender's global rank, as from `recv`.

    Raises:
        ValueError: A peer is not in the group, only one of the two peers is this rank, or `tag` is out of range.
        CollectiveMismatchError: The message that arrives has another dtype or number of elements than `recv_tensor`.

    Examples:
        >>> x = np.array([1, 2]) * 10**rank
        >>> dist.sendrecv(x, 1 - rank, x, 1 - rank), x
        (1, array([10, 20]))  # rank 0
        (0, array([1, 2]))    # rank 1
    """
    return _exchange(group, send_tensor, dst, recv_tensor, src, tag)


class P2POp:
    """Describes one send or receive for `batch_isend_irecv`. Making one sends nothing.

    Args:
        op: `refcomm.isend` or `refcomm.irecv`.
        tensor: The array to send or to fill.
        peer: The other side's global rank, or `NO_PEER`. A receive from any rank takes None.
        group: The group; by default the world.
        tag: The message's tag.
        group_peer: The other side's rank in the group, in place of `peer`.

    Raises:
        ValueError: `op` is another function, the peer is not in the group, or `tag` is out of range.

    Examples:
        >>> backwards = dist.new_group([1, 0], sort_ranks=False)
        >>> op = dist.P2POp(dist.isend, np.ones(2), 1 - rank, backwards)
        >>> op.peer, op.group_peer
        (1, 0)  # rank 0
        (0, 1)  # rank 1
    """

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
        if (target := member(group)) is not None:
            _tag(target, tag)
            # A ring of one sends to itself, which is safe in a batch that also holds the receive.
            if op is isend or peer is not None or group_peer is not None:
                self.group_peer = index = resolve_peer(target, "peer", peer, group_peer)
                self.peer = index if index == NO_PEER else target.ranks[index]
        # Viewing a CommTensor would wait for it.
        if self.peer != NO_PEER and not isinstance(tensor, Wrapper):
            view(tensor, "tensor", op is irecv)


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Start several sends and receives, in order, and return at once.

    A batch may send to this rank itself if it also holds the receive. Nothing is sent unless all operations are valid.

    Args:
        p2p_op_list: The operations, all on one group.

    Returns:
        A `Work` for each operation. The list is empty for an empty batch, and on a rank outside the group.

    Raises:
        ValueError: An item is not a `P2POp`, the groups differ, or a message to this rank itself lacks its other half.

    Examples:
        >>> own, theirs = np.array([1, 2]) * 10**rank, np.empty(2, int)
        >>> batch = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
        >>> [work.wait() for work in dist.batch_isend_irecv(batch)]
        [True, True]
        >>> theirs
        array([10, 20])  # rank 0
        array([1, 2])    # rank 1
    """
    works: list[Work] = _batch(p2p_op_list)
    return works


def message(
    op: Op, group: GroupLike, tensor: Any, peer: Any, group_peer: Any, tag: Any, async_op: bool, to_self: bool = False
) -> Any:
    """Returns the Work, or for a synchronous receive the sender's global rank."""
    if (target := (group is None and current.group) or member(group)) is None:
        return None if async_op else -1
    index = target.group_ranks.get(peer) if type(peer) is int and group_peer is None else None
    if index is None or index == target.rank:
        index = group_peer if to_self else find_peer(op, target, peer, group_peer)
    if type(tag) is not int or not 0 <= tag <= target.point_to_point.max_tag:
        tag = _tag(target, tag)
    if index == NO_PEER:
        return _skipped(target, op, tensor) if async_op else NO_PEER
    if tracers and is_tracing():
        return _traced(op, group, tensor, peer, group_peer, tag, async_op)
    # A finalizer may wait for a long send whose peer waits likewise, so its receive is under way before one can run.
    receives = op.pattern == "recv"
    pauses = receives and not isinstance(tensor, Wrapper) and getattr(tensor, "nbytes", math.inf) > INSIDE_BYTES
    try:
        if pauses:
            pause_collector()
        form, data, owner = view(tensor, op.reads or op.writes, receives)
        call = target.point_to_point.run(op, form, data, owner, index, tag, async_op)
    finally:
        if pauses:
            resume_collector()
    return hand_out(call, [tensor] if op.writes else (), owner) if async_op else op.writes and call.source


def _traced(op: Op, group: GroupLike, tensor: Any, peer: Any, group_peer: Any, tag: int, async_op: bool) -> Any:
    def make(given: dict[str, Any]) -> Any:
        return message(op, group, given["tensor"], peer, group_peer, tag, async_op)

    shown = {"tensor": tensor, op.root: peer, "group": group, "tag": tag, f"group_{op.root}": group_peer}
    return record(op.node, [(op, shown)], make)


def _skipped(group: Group, op: Op, tensor: Any) -> Work:
    return hand_out(group.point_to_point.skip(op), [tensor] if op.writes else ())


def _exchange(group: GroupLike, send_tensor: Any, dst: Any, recv_tensor: Any, src: Any, tag: Any) -> int:
    if (target := member(group)) is None:
        return -1
    receiver, tag = resolve_peer(target, "dst", whole_number(dst, "dst"), None), _tag(target, tag)
    sender = find_peer(ops.RECV, target, None, None) if src is None else resolve_peer(target, "src", src, None)
    if (receiver == target.rank) != (sender == target.rank):
        raise ValueError(
            f"dst and src: expected both or neither to be this rank ({target.ranks[target.rank]}), got only "
            f"{'dst' if receiver == target.rank else 'src'}"
        )
    source: int
    if tracers and is_tracing():
        shown = {"send_tensor": None if receiver == NO_PEER else send_tensor, "dst": dst}
        shown |= {"recv_tensor": None if sender == NO_PEER else recv_tensor, "src": src, "group": group, "tag": tag}
        source = record(ops.SENDRECV.node, [(ops.SENDRECV, shown)], lambda given: _exchange(**given))
    elif sender == NO_PEER:
        message(ops.SENDRECV_SEND, group, send_tensor, dst, None, tag, False)
        source = NO_PEER
    elif receiver == NO_PEER:
        source = message(ops.SENDRECV_RECV, group, recv_tensor, src, None, tag, False)
    else:
        sent, due = view(send_tensor, "send_tensor", False), view(recv_tensor, "recv_tensor", True)
        source = target.point_to_point.exchange(sent, receiver, due, sender, tag).source
    return source


def _batch(members: Any) -> Any:
    if not isinstance(members, (list, tuple)):
        raise ValueError(f"p2p_op_list: expected a list of P2POp, got {members!r}")
    target: Group | None = None
    to_self: list[P2POp] = []
    for item in members:
        if not isinstance(item, P2POp):
            raise ValueError(f"p2p_op_list: expected a list of P2POp, got {members!r}")
        if item is members[0]:
            target = member(item.group)
        elif item.group is not members[0].group and member(item.group) is not target:
            raise ValueError("p2p_op_list: expected operations on one group, got several groups")
        if target is not None and item.group_peer == target.rank:
            to_self.append(item)
    if target is None:
        return []
    if to_self and sorted(i.tag for i in to_self if i.op is isend) != sorted(i.tag for i in to_self if i.op is irecv):
        raise ValueError(
            "p2p_op_list: expected a receive for each send to this rank itself and the reverse, got an odd one"
        )
    if tracers and is_tracing():
        parts = [*map(_as_part, members)]
        return record("batch_isend_irecv_", parts, lambda *given: batch_isend_irecv([P2POp(**own) for own in given]))

    # Nothing is sent unless all of them are in order.
    ready, number, works = [], 0, []
    for item in members:
        made = None if item.group_peer == NO_PEER else view(item.tensor, "tensor", item.op is irecv)
        ready.append((item, made, _tag(target, item.tag)))
    # A receive whose message has come copies it at once, while the earlier members are pending.
    (waiters := target.context.progress.waiters).append(None)
    try:
        for item, made, tag in ready:
            op = ops.SEND if item.op is isend else ops.RECV
            if made is None:
                works.append(_skipped(target, op, item.tensor))
                continue
            (form, data, owner), number = made, number or target.context.tracker.number_batch(target.counters)
            call = target.point_to_point.run(op, form, data, owner, item.group_peer, tag, True, number)
            works.append(hand_out(call, [item.tensor] if op.writes else (), owner))
    finally:
        waiters.pop()
    return works


def _as_part(item: P2POp) -> Part:
    fields = {name: getattr(item, name) for name in ("op", "tensor", "group", "tag", "group_peer")}
    fields |= {"tensor": None} if item.group_peer == NO_PEER else {}
    return ops.SEND if item.op is isend else ops.RECV, fields


def find_peer(op: Op, group: Group, global_rank: Any, group_rank: Any) -> int | None:
    """A group rank other than this one, `NO_PEER`, or None for a receive from any."""
    if global_rank is None and group_rank is None and op.pattern == "recv":
        if group.size == 1:
            raise ValueError(f"{op.root}: expected a group with another rank to receive from, got a group of one")
        return None
    peer = resolve_peer(group, op.root, global_rank, group_rank)
    if peer == group.rank:
        raise ValueError(f"{op.root}: expected another rank, got this one ({group.ranks[peer]})")
    return peer


def _tag(group: Group, tag: Any) -> int:
    number: int = tag if type(tag) is int else whole_number(tag, "tag", "a tag")
    if not 0 <= number <= group.point_to_point.max_tag:
        raise ValueError(f"tag: expected 0 to {group.point_to_point.max_tag}, got {number}")
    return number
