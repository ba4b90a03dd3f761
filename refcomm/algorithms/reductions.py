"""all_reduce, reduce, scan and reduce_scatter."""

from __future__ import annotations

from refcomm.algorithms.routing import Route
from refcomm.algorithms.task import Task
from refcomm.algorithms.wrappers import apart, converted, in_one_call, nothing, packed, segmented
from refcomm.buffers.blocks import Elements, copy_to, to_write
from refcomm.buffers.codecs import Codec
from refcomm.transports.base import Arguments, Start, Steps
from refcomm.transports.shares import shares_of, stretches

_MIB = 1 << 20


def segment_bytes(route: Route, is_copied: bool) -> tuple[int, int]:
    """Where calls do not block, and where they do. docs/reference/transports.md gives the reasons."""
    if not route.team.one_host:
        return (min(max(route.team.size // 2, 1), 16) * _MIB,) * 2
    return (_MIB, _MIB) if is_copied else (4 * _MIB, (16 if route.is_mpi else 4) * _MIB)


def bind_reduction(route: Route, task: Task, codec: Codec, sizes: tuple[int, int], inner: Start | None) -> Start:
    """`inner` reduces a segment in the place of the route's transport."""
    lengths = sizes[0] // codec.wire.itemsize, sizes[1] // codec.wire.itemsize
    start = converted(inner or route.bind(Arguments(task.pattern, codec.wire, codec.op, task.root)), codec, route.space)
    if task.pattern != "reduce_scatter":
        return in_segments(start, route, task, lengths)
    count, is_whole = max(task.counts), sum(task.counts) <= min(lengths)
    if not count:
        return nothing
    if is_whole and min(task.counts) == count:
        return in_one_call(start, route.space, task.is_flat)
    return apart(_scattering(start, route, task, lengths), route.space)


def in_segments(start: Start, route: Route, task: Task, lengths: tuple[int, int]) -> Start:
    """For a reduction in place, of any layout, whose `start` takes one flat segment."""
    (count,) = task.counts
    start = segmented(start if task.is_flat else packed(start), count, lengths, ahead=route.gpu is not None)
    return start if task.is_flat or count <= min(lengths) else apart(start, route.space)


def _scattering(start: Start, route: Route, task: Task, lengths: tuple[int, int]) -> Start:
    """A stretch of every share at a time. Shorter shares are padded, since libraries are better at equal ones."""
    counts, space, storage = task.counts, route.space, task.dtype.storage
    longest, whole, own = max(counts), packed(start), counts[route.team.rank]
    is_even, shares = min(counts) == longest, shares_of(counts)

    def run(send: Elements, recv: Elements, blocking: bool) -> Steps:
        length = max(1, lengths[blocking] // len(counts))
        if is_even and longest <= length:
            yield from whole(send, recv, blocking)
            return
        for at in range(0, longest, length):
            width = min(length, longest - at)
            values = space.empty(len(counts) * width, storage)
            if not is_even:
                values[...] = 0
            for peer, low, high in stretches(shares, at, width):
                copy_to(send[low:high], values[peer * width : peer * width + high - low])
            part = recv[at : at + width] if own > at else None
            result = to_write(part) if part is not None and part.size == width else space.empty(width, storage)
            yield from start(values, result, blocking)
            if part is not None and part is not result:
                part[...] = result[: part.size]

    return run
