"""What stands between the user's arrays and a transport's call. Each wrapper takes a `Start` and gives one.

A call is `apart(segmented(packed(converted(staged(transport.bind(...))))))`, less every wrapper that it does not need.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from refcomm.buffers.blocks import Blocks, Elements, Space, arrays_of, copy_to, may_overlap, to_read, to_write
from refcomm.buffers.codecs import Codec
from refcomm.buffers.dtypes import Array
from refcomm.transports.base import Request, Start, Steps


def nothing(send: Any, recv: Any, blocking: bool) -> Iterable[Request]:
    return ()


def converted(start: Start, codec: Codec, space: Space) -> Start:
    """For a reduction whose values travel as another dtype, or are divided at the end."""

    def run(send: Array, recv: Array | None, blocking: bool) -> Steps:
        values, result = send, recv
        if codec.to_wire:
            codec.encode(send, values := space.empty(send.size, codec.wire))
            result = values if recv is send else None if recv is None else space.empty(recv.size, codec.wire)
        yield from start(values, result, blocking)
        if recv is not None and result is not None:
            codec.finish(result, recv)

    return run if codec.to_wire or codec.divisor != 1 else start


def filled(start: Start, value: np.generic) -> Start:
    """For a rank whose result has no contributor, and which a library leaves undefined."""

    def run(send: Elements, recv: Elements, blocking: bool) -> Steps:
        yield from start(send, recv, blocking)
        target = to_write(recv)
        target[...] = value
        if target is not recv:
            recv[...] = target

    return run


def packed(start: Start) -> Start:
    """For elements that are not flat. All are read before any is written, so they may overlap in any way."""

    def run(send: Elements | None, recv: Elements | None, blocking: bool) -> Steps:
        source = None if send is None else to_read(send)
        target = source if recv is send else None if recv is None else to_write(recv)
        yield from start(source, target, blocking)
        if isinstance(recv, Blocks) and target is not None:
            recv[...] = target

    return run


def segmented(start: Start, count: int, lengths: tuple[int, int], ahead: bool) -> Start:
    """A stretch of `count` elements at a time, which bounds scratch memory. `lengths` is indexed by `blocking`.

    With `ahead`, each is taken to its first request before the last one has gone, so that a GPU's copies overlap.
    """
    if count <= lengths[0] and count <= lengths[1]:
        return start if count else nothing

    def run(send: Any, recv: Any, blocking: bool) -> Steps:
        length = lengths[blocking]
        waiting: Iterable[Request] = ()
        for at in range(0, count, length):
            source = None if send is None else send[at : at + length]
            target = source if recv is send else None if recv is None else recv[at : at + length]
            steps = start(source, target, blocking)
            if ahead:
                rest = iter(steps)
                steps, waiting = waiting, itertools.chain([next(rest)], rest)
            yield from steps
        yield from waiting

    return run


def apart(start: Start, space: Space) -> Start:
    """Gives a call arrays that do not overlap, which libraries do not allow, and pieces would make wrong."""

    def run(send: Elements | None, recv: Elements | None, blocking: bool) -> Iterable[Request]:
        if recv is None:
            return start(send, recv, blocking)
        outputs = arrays_of(recv)
        if len(outputs) > 1 and may_overlap(outputs, None, space):
            return on_other_output(send, recv, blocking)
        if send is None or send is recv or not may_overlap(arrays_of(send), outputs, space):
            return start(send, recv, blocking)
        return (on_other_input if send.size <= recv.size else on_other_output)(send, recv, blocking)

    def on_other_input(send: Any, recv: Elements, blocking: bool) -> Steps:
        copy = copy_to(send, space.empty(send.size, send.dtype))
        yield from start(copy, recv, blocking)

    def on_other_output(send: Any, recv: Elements, blocking: bool) -> Steps:
        result = space.empty(recv.size, recv.dtype)
        yield from start(copy_to(recv, result) if send is recv else send, result, blocking)
        recv[...] = result

    return run


def in_one_call(start: Start, space: Space, is_flat: bool) -> Start:
    """For a call that is not segmented. A packed copy overlaps nothing, so only flat arrays need `apart`."""
    return apart(start, space) if is_flat else packed(start)
