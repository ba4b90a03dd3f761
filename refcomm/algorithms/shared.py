"""Which calls go through shared memory, and how. Every choice depends only on what the ranks have agreed on."""

from __future__ import annotations

from typing import Any, NamedTuple

from refcomm.algorithms.movements import by_pairs, shares_by_pattern
from refcomm.algorithms.reductions import in_segments
from refcomm.algorithms.routing import Route
from refcomm.algorithms.task import Task
from refcomm.algorithms.wrappers import apart, nothing, packed
from refcomm.buffers import halves
from refcomm.buffers.blocks import HOST
from refcomm.buffers.codecs import Codec
from refcomm.buffers.combiners import Combine, combiner
from refcomm.buffers.dtypes import NATIVE, Array
from refcomm.ops import ReduceOp
from refcomm.transports.base import Arguments, Fill, Start, Steps
from refcomm.transports.shared_memory import collectives
from refcomm.transports.shared_memory.rounds import Rounds
from refcomm.transports.shares import shares_of

SHARED, TWO_LEVEL = "shared_memory", "two_level"
# The most bytes that a rank puts in all its slots to travel with the check. MPI is better at moving more.
_EAGER_BYTES = 128 << 10
# The same for an all_reduce of over two ranks, where each would otherwise combine only its share.
_EAGER_ALL_REDUCE_BYTES = 32 << 10
# The most that goes to or from a root in one slot. Slots are slower where data flows in one direction only.
_ROOTED_BYTES = 8 << 10
# Below this, one call of MPI among all ranks was as fast over TCP.
_TWO_LEVELS_FROM = 256 << 10
# The reductions in which each rank can combine one share for all.
_BY_SHARES = ("all_reduce", "reduce", "reduce_scatter")


class Shared(NamedTuple):
    # As the record names it.
    transport: str
    fill: Fill | None
    start: Start


def bind_shared(route: Route, task: Task, op: ReduceOp | None) -> Shared | None:
    """None if the call is for the library."""
    rounds = route.team.neighbours
    if rounds is None or not (route.may_share and route.team.one_host):
        return None
    storage, longest = task.dtype.storage, max(task.counts)
    most = _EAGER_ALL_REDUCE_BYTES if task.pattern == "all_reduce" and rounds.size > 2 else _EAGER_BYTES
    limit = min(rounds.slot_bytes, most // rounds.size) // storage.itemsize
    if task.pattern in ("broadcast", "reduce", "gather", "scatter"):
        limit = min(limit, _ROOTED_BYTES // storage.itemsize)
    if task.pairwise:
        return _exchange_unevenly(route, rounds, task, limit)
    if not longest:
        return None
    if op is None:
        return _move_eagerly(rounds, task) if longest <= limit else None
    combine = route.combiner(task.dtype, op)
    if longest <= (min(limit, halves.TORCH_FROM - 1) if halves.is_half(task.dtype) else limit):
        return _reduce_eagerly(rounds, task, combine, route.contributors)
    if not rounds.has_large_slots or task.pattern not in _BY_SHARES:
        return None
    if task.pattern == "reduce_scatter":
        return Shared(SHARED, None, apart(collectives.scattering(rounds, storage, task.counts, combine), HOST))
    start = collectives.by_shares(rounds, storage, combine)
    length = collectives.capacity(rounds, storage)
    return Shared(SHARED, None, in_segments(start, route, task, (length, length)))


def _reduce_eagerly(rounds: Rounds, task: Task, combine: Combine, contributors: int) -> Shared:
    storage, root = task.dtype.storage, task.root if task.pattern == "reduce" else None
    if task.pattern == "reduce_scatter":
        fill, count = _fill_each(rounds, task), task.counts[rounds.rank]
    else:
        fill = collectives.fill_alike(rounds, storage, count := task.counts[0], root)
    if not count or not contributors or root not in (None, rounds.rank):
        return Shared(SHARED, fill, collectives.take_nothing(rounds))
    start = collectives.take_combined(rounds, storage, count, combine, contributors)
    if task.is_flat:
        return Shared(SHARED, fill, start)
    unpacked = packed(start)
    return Shared(SHARED, fill, lambda send, recv, blocking: unpacked(None, recv, blocking))


def _move_eagerly(rounds: Rounds, task: Task) -> Shared:
    """All of the input is read before the check, so it may overlap the output in any way."""
    pattern, storage, own, is_root = task.pattern, task.dtype.storage, task.counts[0], rounds.rank == task.root
    if pattern == "broadcast":
        if is_root:
            return Shared(SHARED, collectives.fill_alike(rounds, storage, own, None), collectives.take_nothing(rounds))
        return Shared(SHARED, None, collectives.take_whole(rounds, storage, own, task.root))
    if pattern == "all_gather":
        fill = collectives.fill_alike(rounds, storage, task.counts[rounds.rank], None)
    else:
        fill = _fill_each(rounds, task)
    if task.is_flat:
        return Shared(SHARED, fill, collectives.take_evenly(rounds, storage, own))
    return Shared(SHARED, fill, collectives.take_shares(rounds, storage, shares_by_pattern(task, rounds.rank)[1]))


def _fill_each(rounds: Rounds, task: Task) -> Fill:
    if task.is_flat:
        return collectives.fill_evenly(rounds, task.dtype.storage, task.counts[0])
    return collectives.fill_shares(rounds, task.dtype.storage, shares_of(task.counts))


def _exchange_unevenly(route: Route, rounds: Rounds, task: Task, limit: int) -> Shared:
    """Only the two ranks of a pair know its size, so each pair chooses: a slot if it is small, and MPI if not."""
    storage, sides = task.dtype.storage, shares_by_pattern(task, rounds.rank)
    sends, recvs = ([share for share in side if share[2] <= limit] for side in sides)
    fill, take = collectives.fill_shares(rounds, storage, sends), collectives.take_shares(rounds, storage, recvs)
    if (sends, recvs) == sides:
        return Shared(SHARED, fill, take)
    singly = apart(by_pairs(route, storage, *([share for share in side if share[2] > limit] for side in sides)), HOST)

    def run(send: Any, recv: Any, blocking: bool) -> Steps:
        yield from singly(send, recv, blocking)
        yield from take(send, recv, blocking)

    return Shared(f"{SHARED}+mpi" if sends or recvs else "mpi", fill, run)


def bind_two_levels(route: Route, task: Task, codec: Codec) -> Start | None:
    """An all_reduce of one segment: to each host's leader, among the leaders, and back. None if it would not pay."""
    levels, wire = route.team.two_levels, codec.wire
    if levels is None or not route.may_share or task.pattern != "all_reduce":
        return None
    if task.counts[0] * wire.itemsize < _TWO_LEVELS_FROM:
        return None
    local = levels.local
    meet: Start = nothing
    combine: Start = nothing
    if levels.leaders is not None:
        meet = levels.leaders.bind(Arguments("barrier", wire))
        combine = levels.leaders.bind(Arguments("all_reduce", wire, codec.op))

    def across(send: Array, recv: Array, blocking: bool) -> Steps:
        # A leader must not block in MPI, where it cannot raise, while another host is stalled.
        yield from meet(None, None, False) if blocking else ()
        yield from combine(send, recv, blocking)

    if local.size == 1:
        return across
    reduce = collectives.by_shares(local, wire, combiner(NATIVE[wire], ReduceOp[codec.op], local.size))
    spread, length = collectives.by_shares(local, wire, None), collectives.capacity(local, wire)

    def run(send: Array, recv: Array, blocking: bool) -> Steps:
        parts = [recv[at : at + length] for at in range(0, recv.size, length)]
        for part in parts:
            yield from reduce(part, None if local.rank else part, blocking)
        yield from across(recv, recv, blocking)
        for part in parts:
            yield from spread(None, part, blocking) if local.rank else spread(part, None, blocking)

    return run
