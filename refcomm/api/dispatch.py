"""From a public function to its group: find the group, view the arrays, and look up the plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from refcomm.buffers.views import WrapperOwner, owners_in, view, view_list
from refcomm.core.call import Call
from refcomm.core.shapes import Splits
from refcomm.core.work import Work
from refcomm.ops import Op
from refcomm.runtime.world import GroupLike, current, member, resolve_rank

# An operation and its arguments, by their public names.
Part = tuple[Op, dict[str, Any]]

# By thread, the tracer that is recording there, or None while it is running an operation itself.
tracers: dict[int, Any] = {}


def collective(
    op: Op,
    group: GroupLike,
    send: Any,
    recv: Any,
    async_op: bool,
    label: Any = None,
    reduce_op: Any = None,
    root: Any = None,
    group_root: Any = None,
    splits: Splits | None = None,
) -> Work | None:
    """`send` and `recv` are the arguments that `op` reads and writes."""
    if (target := (group is None and current.group) or member(group)) is None:
        return None
    index = resolve_rank(target, op.root, root, group_root, op.default_root) if op.root else None
    if tracers and is_tracing():
        return _traced(op, group, send, recv, async_op, label, reduce_op, root, group_root, splits)

    written: Any = None
    source: Any
    result: Any
    if op.in_place:
        # The root of a broadcast only sends, and so does every other rank of a reduce.
        writes = index is None or (index == target.rank) == (op.root == "dst")
        reads, source, owners = (view_list if op.reads_list else view)(send, op.reads, writes)
        result = source
        if index is not None:
            source, result = (None if op.root == "src" else source, source) if writes else (source, None)
    else:
        if op.root and op.listed:
            send, recv = (() if send is None else send, recv) if op.reads_list else (send, () if recv is None else recv)
        reads, source, lent = (view_list if op.reads_list else view)(send, op.reads, False)
        written, result, owners = (view_list if op.writes_list else view)(recv, op.writes, True)
        owners = lent, owners
        if source is result:
            # A transport takes one object for both sides to mean in place.
            source = source if source is None else source[0 : source.size]

    key = (op, reads, written, reduce_op, index, splits)
    try:
        plan = target.plans[key]
    except (KeyError, TypeError):
        plan = None
    if plan is None:
        plan = target.planner.keep(key, target.planner.on_arrays(key))
    call = target.run(plan, source, result, owners, async_op, label)
    return hand_out(call, list(recv) if op.writes_list else [recv], owners) if async_op else None


def hand_out(call: Call, outputs: Sequence[Any] = (), owners: object = None) -> Work:
    call.outputs = outputs
    if call.steps is None:
        call.is_done = True
    if owners is not None:
        for owner in owners_in(owners):
            if isinstance(owner, WrapperOwner):
                owner.on_started(call)
    return Work(call)


def is_tracing() -> bool:
    return tracers.get(get_ident()) is not None


def record(name: str, parts: list[Part], make: Callable[..., Any]) -> Any:
    """Have this thread's tracer make a call. `make` takes the arguments of each part, with its own arrays in them."""
    return tracers[get_ident()].communicate(name, parts, make)


def refuse_in_trace(op: Op) -> None:
    if tracers and is_tracing():
        what = "returns a Python number" if op.reduces else "works on Python objects"
        raise RuntimeError(f"trace: {op.name} {what}, which a graph cannot replay; call it outside trace")


def _traced(
    op: Op, group: GroupLike, send: Any, recv: Any, async_op: bool, label: Any, reduce_op: Any, root: Any,
    group_root: Any, splits: Splits | None,
) -> Work | None:  # fmt: skip
    def make(given: dict[str, Any]) -> Work | None:
        return collective(
            op, group, given[op.reads], given[op.writes], async_op, label, reduce_op, root, group_root, splits
        )

    arguments = {op.writes: recv, op.reads: send, op.root: root, "op": reduce_op}
    arguments |= dict(zip(("input_split_sizes", "output_split_sizes"), splits or (), strict=False))
    arguments |= {"group": group, "async_op": async_op, f"group_{op.root}": group_root, "label": label}
    work: Work | None = record(op.node, [(op, arguments)], make)
    return work
