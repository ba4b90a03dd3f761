"""Moves a collective's data between the user's arrays and a backend.

Every choice made here depends only on what all ranks have agreed on, never on a rank's own layout, so all
make the same library calls in the same order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from refcomm.buffers.buffer import HOST, Buffer, Flat, join, overlap, snapshot
from refcomm.buffers.codecs import Codec, Convert
from refcomm.buffers.dtypes import Array, DType
from refcomm.transports.base import Backend, Courier, Request, Steps
from refcomm.transports.staging import DeviceBackend, Pieces

Buffers = Sequence[Buffer]
Mover = Callable[[Buffers, Buffers, bool], Steps]
# A peer, and the offset and length of its share.
Share = tuple[int, int, int]

# The most that one library call moves to one peer when data goes piece by piece.
CHUNK_BYTES = 16 << 20
# From this size on, copying separate arrays into one costs more than sending each by itself.
_PACK_LIMIT = 16 << 10
_COUNT_LIMIT = 2**31 - 1
COLLECTIVE_TAG = 0


@dataclass
class Reduction:
    """all_reduce, reduce and reduce_scatter, a segment at a time, which bounds scratch memory."""

    backend: Backend
    codec: Codec
    # The elements of a segment, by whether the calls block.
    segments: tuple[int, int]
    rank: int
    root: int = 0
    # For reduce_scatter, each rank's share.
    counts: Sequence[int] = ()

    def is_one_call(self, length: int, blocking: bool) -> bool:
        """Whether a dense input of this length goes to the library whole, and as it is."""
        even = not self.counts or min(self.counts) == max(self.counts)
        return even and length <= self.segments[blocking] and self.codec.encode is None

    def all_reduce(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        data, codec = join(outputs), self.codec
        for start, values in pieces(self.backend, "all_reduce", blocking, data, self.segments[blocking], codec.encode):
            request = self.backend.all_reduce(values, codec.op, blocking)
            if request is not None:
                yield request
            if not codec.is_plain or data.flat is None:
                self._store(data, start, values)

    def reduce(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        data, codec = inputs[0], self.codec
        for start, values in pieces(self.backend, "reduce", blocking, data, self.segments[blocking], codec.encode):
            request = self.backend.reduce(values, codec.op, self.root, blocking)
            if request is not None:
                yield request
            if self.rank == self.root:
                self._store(data, start, values)

    def reduce_scatter(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        source, counts, codec = join(inputs), self.counts, self.codec
        output: Flat = outputs[0]
        longest, step = max(counts), max(1, self.segments[blocking] // len(counts))
        even = min(counts) == longest
        if overlap(inputs, outputs):
            output = snapshot(output)
        for start in range(0, longest, step):
            width, own = min(step, longest - start), max(0, min(step, counts[self.rank] - start))
            if even and width == longest:
                values = source.read(0, source.size)
            else:
                # Shorter shares are padded, since libraries are better at equal ones.
                values = source.space.empty(len(counts) * width, source.dtype.storage)
                if not even:
                    values[...] = 0
                for index, offset, count in _shares(counts):
                    if count > start:
                        source.copy_out(offset + start, values[index * width :][: min(width, count - start)])
            direct = own == width and not codec.encode
            result = output.target(start, start + own) if direct else source.space.empty(width, codec.wire)
            if codec.encode:
                values = codec.encode(values)
            request = self.backend.reduce_scatter(values, result, codec.op, blocking)
            if request is not None:
                yield request
            if own:
                (output.commit if direct else output.copy_in)(start, codec.finish(result[:own]))
        if output is not outputs[0]:
            outputs[0].copy_in(0, output.read(0, output.size))

    def _store(self, data: Flat, start: int, values: Array) -> None:
        (data.copy_in if self.codec.encode else data.commit)(start, self.codec.finish(values))


@dataclass
class Movement:
    """The collectives that only move data. `counts` is each rank's share; all_to_all also has `expects`."""

    backend: Backend
    mpi: Courier
    dtype: DType
    rank: int
    root: int = 0
    counts: Sequence[int] = ()
    expects: Sequence[int] = ()
    # Whether shares are separate arrays.
    listed: bool = False
    # Whether all ranks are known to have equal shares in an all_to_all.
    all_alike: bool = True
    _even: bool = field(init=False)
    _piecewise: bool = field(init=False)
    _pair_limit: int = field(init=False)

    def __post_init__(self) -> None:
        itemsize, counts = self.dtype.storage.itemsize, self.counts or [0]
        self._even = min(counts) == max(counts)
        limit = _PACK_LIMIT if self.listed else CHUNK_BYTES
        too_large = sum(counts) * itemsize > _COUNT_LIMIT or max(counts) * itemsize > limit
        self._piecewise = too_large and self.backend is self.mpi
        self._pair_limit = min(_PACK_LIMIT, _COUNT_LIMIT // len(counts)) // itemsize

    def is_one_call(self, pattern: str) -> bool:
        """Whether shares go in one call of the library, which are equal unless this is an uneven all_to_all."""
        if pattern == "all_to_all" and not self.all_alike:
            return self.backend is not self.mpi or max(*self.counts, *self.expects) <= self._pair_limit
        return self._even and not self._piecewise

    def goes_pair_by_pair(self, pattern: str) -> bool:
        """Whether each of this rank's shares moves by itself."""
        if pattern == "all_to_all" and not self.all_alike:
            return self.backend is self.mpi and min(*self.counts, *self.expects) > self._pair_limit
        return self._piecewise

    def barrier(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        request = self.backend.barrier(blocking)
        if request is not None:
            yield request

    def broadcast(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        data, step = inputs[0], chunk_length(self.dtype)
        is_root = self.rank == self.root
        for start, values in pieces(self.backend, "broadcast", blocking, data, step) if is_root else rooms(data, step):
            request = self.backend.broadcast(values, self.root, blocking)
            if request is not None:
                yield request
            if not is_root:
                data.commit(start, values)

    def all_gather(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        if self._piecewise:
            own = self.counts[self.rank]
            everyone = [(peer, 0, own) for peer in range(len(self.counts))]
            return self._exchange(inputs, outputs, everyone, _shares(self.counts), blocking)
        counts = None if self._even else self.counts
        return self._whole(inputs, outputs, self.backend.all_gather, counts, blocking)

    def gather(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        if self._piecewise or not self._even:
            sends = [(self.root, 0, self.counts[self.rank])]
            return self._exchange(inputs, outputs, sends, _shares(self.counts) if outputs else [], blocking)
        return self._whole(inputs, outputs, self.backend.gather, self.root, blocking)

    def scatter(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        if self._piecewise or not self._even:
            recvs = [(self.root, 0, self.counts[self.rank])]
            return self._exchange(inputs, outputs, _shares(self.counts) if inputs else [], recvs, blocking)
        return self._whole(inputs, outputs, self.backend.scatter, self.root, blocking)

    def all_to_all(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        if not self.all_alike:
            return self._all_to_all_unevenly(inputs, outputs, blocking)
        if self._piecewise:
            return self._exchange(inputs, outputs, _shares(self.counts), _shares(self.expects), blocking)
        return self._whole(inputs, outputs, self.backend.all_to_all, None, blocking)

    def _all_to_all_unevenly(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        """Only the two ranks of a pair know its size, so each pair chooses: together if small, by itself if not."""
        source, target, limit = _apart(inputs, outputs), join(outputs), self._pair_limit
        if self.is_one_call("all_to_all"):
            send, recv = source.read(0, source.size), target.target(0, target.size)
            request = self.backend.all_to_all(send, recv, (self.counts, self.expects), blocking)
            if request is not None:
                yield request
            target.commit(0, recv)
            return
        sends, recvs = _shares(self.counts), _shares(self.expects)
        small = [[count if count <= limit else 0 for count in side] for side in (self.counts, self.expects)]
        send, recv = (source.space.empty(sum(side), self.dtype.storage) for side in small)
        for (_, at, _), (_, packed, count) in zip(sends, _shares(small[0]), strict=True):
            source.copy_out(at, send[packed : packed + count])
        request = self.backend.all_to_all(send, recv, (small[0], small[1]), blocking)
        if request is not None:
            yield request
        for (_, at, _), (_, packed, count) in zip(recvs, _shares(small[1]), strict=True):
            target.copy_in(at, recv[packed : packed + count])
        sends, recvs = ([share for share in side if share[2] > limit] for side in (sends, recvs))
        yield from self._by_pairs(source, target, sends, recvs, blocking)

    def _whole(
        self, inputs: Buffers, outputs: Buffers, call: Callable[..., Request | None], detail: object, blocking: bool
    ) -> Steps:
        """One library call, on the arrays' own memory where they are dense and on packed copies where not."""
        if not any(self.counts):
            return
        source, target = _apart(inputs, outputs) if inputs else None, join(outputs) if outputs else None
        send = None if source is None else source.read(0, source.size)
        recv = None if target is None else target.target(0, target.size)
        request = call(send, recv, detail, blocking)
        if request is not None:
            yield request
        if target is not None and recv is not None:
            target.commit(0, recv)

    def _exchange(
        self, inputs: Buffers, outputs: Buffers, sends: list[Share], recvs: list[Share], blocking: bool
    ) -> Steps:
        source = _apart(inputs, outputs) if inputs else outputs[0]
        return self._by_pairs(source, join(outputs) if outputs else source, sends, recvs, blocking)

    def _by_pairs(self, source: Flat, target: Flat, sends: list[Share], recvs: list[Share], blocking: bool) -> Steps:
        """Move each share by itself, a chunk at a time. This has no limit of size, and copies no dense array."""
        step = chunk_length(source.dtype)
        for start in range(0, max([share[2] for share in (*sends, *recvs)], default=0), step):
            spans = {(at + start, at + min(count, start + step)) for _, at, count in sends if count > start}
            parts = {span[0]: source.read(*span) for span in spans}
            outgoing = {peer: parts[at + start] for peer, at, count in sends if count > start}
            due = {peer: (at + start, at + min(count, start + step)) for peer, at, count in recvs if count > start}
            # MPICH takes twice as long as NumPy to copy a rank's own share.
            own = outgoing.pop(self.rank, None) if source.space is HOST else None
            incoming = {peer: target.target(*span) for peer, span in due.items() if own is None or peer != self.rank}
            transfers = list(outgoing.items()), list(incoming.items())
            request = self.mpi.exchange(*transfers, COLLECTIVE_TAG, blocking and own is None)
            if own is not None:
                target.copy_in(due[self.rank][0], own)
            if request is not None:
                yield request
            for peer, values in incoming.items():
                target.commit(due[peer][0], values)


def chunk_length(dtype: DType) -> int:
    return max(1, CHUNK_BYTES // dtype.storage.itemsize)


def pieces(
    backend: Backend, pattern: str, blocking: bool, data: Flat, step: int, encode: Convert | None = None
) -> Pieces:
    """Each stretch of `step` elements with its offset, ready to be sent."""
    plain = ((start, data.read(start, min(start + step, data.size))) for start in range(0, data.size, step))
    ready = plain if encode is None else ((start, encode(values)) for start, values in plain)
    return backend.ahead(ready, pattern, blocking) if isinstance(backend, DeviceBackend) else ready


def rooms(data: Flat, step: int) -> Pieces:
    """Each stretch of `step` elements with its offset, ready to be received into and committed."""
    return ((start, data.target(start, min(start + step, data.size))) for start in range(0, data.size, step))


def _shares(counts: Sequence[int]) -> list[Share]:
    return list(zip(itertools.count(), itertools.accumulate(counts, initial=0), counts, strict=False))


def _apart(inputs: Buffers, outputs: Buffers) -> Flat:
    """The inputs, copied if they may lie in the outputs, which libraries do not allow."""
    return snapshot(join(inputs)) if overlap(inputs, outputs) else join(inputs)
