"""The collectives that only move data: in one call of the library, or where shares are large, pair by pair."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomm.algorithms.routing import Route
from refcomm.algorithms.task import Task
from refcomm.algorithms.wrappers import apart, in_one_call, nothing, packed, segmented
from refcomm.buffers.blocks import Blocks, copy_to, to_read, to_write
from refcomm.transports.base import Arguments, Counts, Share, Start, Steps
from refcomm.transports.shares import shares_of, stretches

# The most that one library call moves to one peer when data goes piece by piece.
CHUNK_BYTES = 16 << 20
# From this size on, copying separate arrays into one costs more than sending each by itself.
_PACK_LIMIT = 16 << 10
_COUNT_LIMIT = 2**31 - 1
_COLLECTIVE_TAG = 0


def bind_movement(route: Route, task: Task) -> Start:
    pattern, counts, storage = task.pattern, task.counts, task.dtype.storage
    if pattern == "broadcast":
        return in_chunks(
            route.bind(Arguments(pattern, storage, None, task.root)), route, storage, counts[0], task.is_flat
        )
    if task.pairwise:
        return apart(_exchange_unevenly(route, task), route.space)
    least = max(1, _PACK_LIMIT // storage.itemsize)
    longest, limit = max(counts), _PACK_LIMIT if task.listed or max(task.pieces, default=0) >= least else CHUNK_BYTES
    if not longest:
        return nothing
    is_even = min(counts) == longest
    too_large = sum(counts) * storage.itemsize > _COUNT_LIMIT or longest * storage.itemsize > limit
    if too_large and route.is_mpi:
        sends, recvs = shares_by_pattern(task, route.team.rank)
        if task.pieces:
            sends, recvs = _in_pieces(sends, task.pieces, least), _in_pieces(recvs, task.pieces, least)
        return apart(by_pairs(route, storage, sends, recvs), route.space)
    start = route.bind(Arguments(pattern, storage, None, task.root, None, None if is_even else counts))
    return in_one_call(start, route.space, task.is_flat)


def in_chunks(start: Start, route: Route, storage: np.dtype[Any], count: int, is_flat: bool) -> Start:
    """For a call that moves one array."""
    length = _chunk_length(storage)
    return segmented(start if is_flat else packed(start), count, (length, length), ahead=route.gpu is not None)


def _chunk_length(storage: np.dtype[Any]) -> int:
    return max(1, CHUNK_BYTES // storage.itemsize)


def shares_by_pattern(task: Task, rank: int) -> tuple[list[Share], list[Share]]:
    """What this rank sends, and what it receives."""
    everyones, own = shares_of(task.counts), task.counts[rank]
    if task.pattern == "all_to_all":
        return everyones, shares_of(task.expects)
    if task.pattern == "all_gather":
        return [(peer, 0, own) for peer, _, _ in everyones], everyones
    sides = [(task.root, 0, own)], everyones if rank == task.root else []
    return sides if task.pattern == "gather" else sides[::-1]


def _exchange_unevenly(route: Route, task: Task) -> Start:
    """Only the two ranks of a pair know its size, so each pair chooses: together if small, by itself if not."""
    storage = task.dtype.storage
    limit = min(_PACK_LIMIT, _COUNT_LIMIT // len(task.counts)) // storage.itemsize
    if not route.is_mpi or max(*task.counts, *task.expects, 0) <= limit:
        return packed(_bind_uneven(route, task))
    counts, expects = ([count if count <= limit else 0 for count in side] for side in (task.counts, task.expects))
    small = task._replace(counts=counts, expects=expects)
    together = _bind_uneven(route, small)
    sides, small_sides = (shares_by_pattern(one, route.team.rank) for one in (task, small))
    singly = by_pairs(route, storage, *([share for share in side if share[2] > limit] for side in sides))
    # For each small share: where it lies in the user's elements, and where in the packed ones.
    outward, inward = (
        [(slice(at, at + n), slice(to, to + n)) for (_, at, _), (_, to, n) in zip(*pair, strict=True) if n]
        for pair in zip(sides, small_sides, strict=True)
    )
    given, due = (sum(share[2] for share in side) for side in small_sides)

    def run(send: Any, recv: Any, blocking: bool) -> Steps:
        source: Any = None if send is None else route.space.empty(given, storage)
        target: Any = None if recv is None else route.space.empty(due, storage)
        for share, place in outward:
            copy_to(send[share], source[place])
        yield from together(source, target, blocking)
        for share, place in inward:
            recv[share][...] = target[place]
        yield from singly(send, recv, blocking)

    return run


def _bind_uneven(route: Route, task: Task) -> Start:
    rooted = {"gather": (None, task.counts), "scatter": (task.counts, None)}
    counts = rooted.get(task.pattern, (task.counts, task.expects))
    return route.bind(Arguments(task.pattern, task.dtype.storage, None, task.root, *counts))


def _in_pieces(shares: list[Share], pieces: Counts, least: int) -> list[Share]:
    """Cuts each share where one of its arrays ends, so that large ones need no packing. Small ones stay together."""
    cuts = [0]
    for end, count in zip(itertools.accumulate(pieces), pieces, strict=True):
        if count >= least:
            cuts += [end - count, end]
    spans = list(itertools.pairwise(sorted({*cuts, sum(pieces)})))
    return [(peer, at + start, stop - start) for peer, at, _ in shares for start, stop in spans]


def by_pairs(route: Route, storage: np.dtype[Any], sends: Sequence[Share], recvs: Sequence[Share]) -> Start:
    """Each share by itself, a chunk at a time. This has no limit of size, and copies no dense array."""
    length, rounds = _chunk_length(storage), []
    # MPICH takes twice as long as NumPy to copy a rank's own share.
    rank = None if route.gpu else route.team.rank
    for first in range(0, max([share[2] for share in (*sends, *recvs)], default=0), length):
        sides = [
            [(peer, (start, stop)) for peer, start, stop in stretches(side, first, length)] for side in (sends, recvs)
        ]
        receivers, senders = ([peer for peer, _ in side if peer != rank] for side in sides)
        exchange = route.messages(route.team.mpi.bind_exchange(storage, receivers, senders, _COLLECTIVE_TAG))
        outgoing, incoming = ([span for peer, span in side if peer != rank] for side in sides)
        own = list(zip(*([slice(*span) for peer, span in side if peer == rank] for side in sides), strict=True))
        rounds.append((exchange, outgoing, incoming, own))

    def run(send: Any, recv: Any, blocking: bool) -> Steps:
        for exchange, outgoing, incoming, own in rounds:
            # An all_gather sends every rank the same stretch, which is packed once.
            sources = {span: to_read(send[span[0] : span[1]]) for span in set(outgoing)}
            parts = [recv[start:stop] for start, stop in incoming]
            targets = list(map(to_write, parts))
            steps = exchange([sources[span] for span in outgoing], targets, blocking and not own)
            for given, due in own:
                recv[due][...] = to_read(send[given])
            yield from steps
            for part, target in zip(parts, targets, strict=True):
                if isinstance(part, Blocks):
                    part[...] = target

    return run
