"""Collectives as rounds. Small ones need only the check's own round; large reductions go share by share.

A small call is a `fill_` before the check, and on every rank a `take_` after it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from refcomm.buffers.blocks import HOST, Elements, copy_to, to_read, to_write
from refcomm.buffers.combiners import Combine
from refcomm.buffers.dtypes import Array
from refcomm.transports.base import Counts, Fill, Request, Share, Start, Steps
from refcomm.transports.shared_memory.rounds import Rounds
from refcomm.transports.shares import shares_of, stretches


def fill_alike(rounds: Rounds, dtype: np.dtype[Any], count: int, target: int | None) -> Fill:
    """Gives the whole input to one rank, or with None to all."""
    slots = [held if target is None else held[target] for held in rounds.slots(dtype, count)]

    def fill(send: Elements) -> None:
        slots[rounds.side][...] = send

    return fill


def fill_evenly(rounds: Rounds, dtype: np.dtype[Any], count: int) -> Fill:
    """Gives each rank its share of a flat input."""
    slots, shape = rounds.slots(dtype, count), (rounds.size, count)

    def fill(send: Array) -> None:
        slots[rounds.side][...] = send.reshape(shape)

    return fill


def fill_shares(rounds: Rounds, dtype: np.dtype[Any], shares: Sequence[Share]) -> Fill:
    places = _places(rounds, dtype, shares)

    def fill(send: Elements) -> None:
        for slot, share in places[rounds.side]:
            copy_to(send[share], slot)

    return fill


def take_nothing(rounds: Rounds) -> Start:
    def start(send: object, recv: object, blocking: bool) -> Iterable[Request]:
        rounds.take_over()
        return ()

    return start


def take_whole(rounds: Rounds, dtype: np.dtype[Any], count: int, source: int) -> Start:
    slots = rounds.slots(dtype, count)

    def start(send: object, recv: Elements, blocking: bool) -> Iterable[Request]:
        recv[...] = slots[rounds.take_over()][source]
        return ()

    return start


def take_evenly(rounds: Rounds, dtype: np.dtype[Any], count: int) -> Start:
    """Puts what every rank has left end to end in a flat output."""
    slots, shape = rounds.slots(dtype, count), (rounds.size, count)

    def start(send: object, recv: Array, blocking: bool) -> Iterable[Request]:
        recv.reshape(shape)[...] = slots[rounds.take_over()]
        return ()

    return start


def take_shares(rounds: Rounds, dtype: np.dtype[Any], shares: Sequence[Share]) -> Start:
    places = _places(rounds, dtype, shares)

    def start(send: object, recv: Elements, blocking: bool) -> Iterable[Request]:
        for slot, share in places[rounds.take_over()]:
            recv[share][...] = slot
        return ()

    return start


def _places(rounds: Rounds, dtype: np.dtype[Any], shares: Sequence[Share]) -> list[list[tuple[Array, slice]]]:
    both = rounds.slots(dtype, max([count for _, _, count in shares], default=0))
    return [[(held[peer, :count], slice(at, at + count)) for peer, at, count in shares if count] for held in both]


def take_combined(rounds: Rounds, dtype: np.dtype[Any], count: int, combine: Combine, rows: int) -> Start:
    """Combines what the first `rows` ranks have left. All ranks do that in the same way, and get the same bits."""
    tables = [(held[0], held[1]) if rows == 2 else held[:rows] for held in rounds.slots(dtype, count)]

    def start(send: object, recv: Array, blocking: bool) -> Iterable[Request]:
        combine(tables[rounds.take_over()], recv)
        return ()

    return start


def capacity(rounds: Rounds, dtype: np.dtype[Any]) -> int:
    """The most elements that `by_shares` takes."""
    return rounds.slot_bytes // dtype.itemsize * rounds.size


def by_shares(rounds: Rounds, dtype: np.dtype[Any], combine: Combine | None) -> Start:
    """Each rank gets one share of all inputs, combines it, and hands the result out, which is thus the same for all.

    It is an all_reduce, or a reduce if only one rank has an output. Without `combine` it is a broadcast from rank 0.
    """
    size, rank = rounds.size, rounds.rank
    # With two ranks, leaving one's own share where it is saves a third of the copying.
    others: Any = 1 - rank if size == 2 else slice(None)
    slots_for: Callable[[int], list[Array]] = lru_cache(maxsize=8)(lambda count: rounds.slots(dtype, count))

    def reduce(held: Array, own: Array, out: Array) -> None:
        if combine is None:
            out[...] = held[0] if rank else own
        else:
            combine(held if size > 2 else (held[0], own) if rank else (own, held[1]), out)

    def run(send: Array | None, recv: Array | None, blocking: bool) -> Steps:
        values: Any = recv if send is None else send
        width, rest = divmod(values.size, size)
        if rest:
            yield from run_rest(values[-rest:], None if recv is None else recv[-rest:], blocking)
            values = values[:-rest]
        if not width:
            return
        grid, slots = values.reshape(size, width), slots_for(width)
        if send is not None:
            slots[rounds.side][others] = grid[others]
        if not rounds.swap(blocking):
            yield rounds
        held, own = slots[rounds.side], grid[rank]
        result = HOST.empty(width, dtype) if recv is None else own
        reduce(held, own, result)
        # Also for ranks that will not read it, since a slot that was only read is slow for its next writer.
        held[others] = result
        if not rounds.swap(blocking):
            yield rounds
        if recv is not None:
            grid[others] = slots[rounds.side][others]

    def run_rest(values: Array, recv: Array | None, blocking: bool) -> Steps:
        """Fewer elements than ranks are left, and are padded to one each."""
        padded = np.zeros(size, dtype)
        padded[: values.size] = values
        yield from run(padded, padded, blocking)
        if recv is not None:
            recv[...] = padded[: recv.size]

    return run


def scattering(rounds: Rounds, dtype: np.dtype[Any], counts: Counts, combine: Combine) -> Start:
    """A reduce_scatter of any shares and layouts, as much of each share at a time as a slot holds."""
    size, rank, length = rounds.size, rounds.rank, rounds.slot_bytes // dtype.itemsize
    shares, slots = shares_of(counts), rounds.slots(dtype, length)

    def run(send: Elements, recv: Elements, blocking: bool) -> Steps:
        for at in range(0, max(counts), length):
            held, own = slots[rounds.side], None
            for peer, low, high in stretches(shares, at, length):
                if size == 2 and peer == rank:
                    own = to_read(send[low:high])
                else:
                    copy_to(send[low:high], held[peer, : high - low])
            if not rounds.swap(blocking):
                yield rounds
            if counts[rank] > at:
                part = recv[at : at + length]
                held, result = slots[rounds.side][:, : part.size], to_write(part)
                combine(held if own is None else (held[0], own) if rank else (own, held[1]), result)
                if result is not part:
                    part[...] = result

    return run
