"""Puts a backend's calls on GPU arrays: by pointer where the library takes one, through the host where not.

Either way the library gets the same calls as from a rank with host arrays, so ranks need not choose alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from refcomm.buffers import dtypes
from refcomm.buffers.cuda import Fence, Gpu
from refcomm.buffers.dtypes import Array
from refcomm.buffers.foreign import Memory
from refcomm.buffers.pinned import Lease, pool
from refcomm.transports.base import Counts, Request, Then, Transfers

# Whether the library takes device pointers for a pattern, given whether the call blocks.
TakesPointers = Callable[[str, bool], bool]
Pieces = Iterator[tuple[int, Array]]


class DeviceBackend:
    """Has the methods of `inner`, for CuPy arrays. They are called with `gpu.current()` in force."""

    def __init__(self, inner: Any, gpu: Gpu, takes_pointers: TakesPointers) -> None:
        self.name: str = inner.name
        self._inner = inner
        self._gpu = gpu
        self._takes_pointers = takes_pointers
        self._downloads: dict[int, tuple[Array, Lease, Fence]] = {}

    def ahead(self, pieces: Pieces, pattern: str, blocking: bool) -> Pieces:
        """Start each piece's copy to the host before the one before it is sent, so that the two overlap."""
        if self._takes_pointers(pattern, blocking):
            yield from pieces
            return
        previous = None
        for piece in pieces:
            self._downloads[id(piece[1])] = self._download(piece[1])
            if previous is not None:
                yield previous
            previous = piece
        if previous is not None:
            yield previous

    def broadcast(self, data: Array, root: int, blocking: bool) -> Request | None:
        reads, writes = ([data], []) if root == self._inner.rank else ([], [data])
        return self._call(
            "broadcast", blocking, reads, writes, lambda at: self._inner.broadcast(at(data), root, blocking)
        )

    def all_reduce(self, data: Array, op: str, blocking: bool) -> Request | None:
        return self._call(
            "all_reduce", blocking, [data], [data], lambda at: self._inner.all_reduce(at(data), op, blocking)
        )

    def reduce(self, data: Array, op: str, root: int, blocking: bool) -> Request | None:
        writes = [data] if root == self._inner.rank else []
        return self._call(
            "reduce", blocking, [data], writes, lambda at: self._inner.reduce(at(data), op, root, blocking)
        )

    def reduce_scatter(self, send: Array, recv: Array, op: str, blocking: bool) -> Request | None:
        return self._between("reduce_scatter", send, recv, op, blocking)

    def all_gather(self, send: Array, recv: Array, counts: Counts | None, blocking: bool) -> Request | None:
        return self._between("all_gather", send, recv, counts, blocking)

    def gather(self, send: Array, recv: Array | None, root: int, blocking: bool) -> Request | None:
        return self._between("gather", send, recv, root, blocking)

    def scatter(self, send: Array | None, recv: Array, root: int, blocking: bool) -> Request | None:
        return self._between("scatter", send, recv, root, blocking)

    def all_to_all(
        self, send: Array, recv: Array, counts: tuple[Counts, Counts] | None, blocking: bool
    ) -> Request | None:
        return self._between("all_to_all", send, recv, counts, blocking)

    def exchange(self, sends: Transfers, recvs: Transfers, tag: int, blocking: bool) -> Request | None:
        def post(at: Callable[[Any], Any]) -> Request | None:
            outgoing, incoming = ([(peer, at(array)) for peer, array in side] for side in (sends, recvs))
            request: Request | None = self._inner.exchange(outgoing, incoming, tag, blocking)
            return request

        return self._call("exchange", blocking, [array for _, array in sends], [array for _, array in recvs], post)

    def _between(
        self, pattern: str, send: Array | None, recv: Array | None, detail: object, blocking: bool
    ) -> Request | None:
        reads, writes = ([] if array is None else [array] for array in (send, recv))
        method = getattr(self._inner, pattern)
        return self._call(pattern, blocking, reads, writes, lambda at: method(at(send), at(recv), detail, blocking))

    def _call(
        self, pattern: str, blocking: bool, reads: Sequence[Array], writes: Sequence[Array],
        post: Callable[[Callable[[Any], Any]], Request | None],
    ) -> Request | None:  # fmt: skip
        """`post` is given a function that turns each array into what the library is to see."""
        if self._takes_pointers(pattern, blocking):
            self._settle()
            return post(lambda array: None if array is None else self._by_pointer(array))
        distinct = {id(array): array for array in reads}
        downloads = [
            self._downloads.pop(key) if key in self._downloads else self._download(array)
            for key, array in distinct.items()
        ]
        leases = {id(array): lease for array, lease, _ in downloads}
        leases |= {id(array): pool.lease(array.nbytes) for array in writes if id(array) not in leases}
        for _, _, copied in downloads:
            _await_download(copied)

        def finish() -> None:
            for array in writes:
                self._gpu.upload(leases[id(array)].octets, array)
            uploaded = self._gpu.fence() if writes else None
            for lease in leases.values():
                pool.give_back(lease, uploaded)

        request = post(lambda array: None if array is None else leases[id(array)].octets.view(array.dtype))
        if request is None:
            finish()
            return None
        return Then(request, finish)

    def _download(self, array: Array) -> tuple[Array, Lease, Fence]:
        lease = pool.lease(array.nbytes)
        self._gpu.download(array, lease.octets)
        return array, lease, self._gpu.fence()

    def _settle(self) -> None:
        """A library knows no stream, so what refcomm has queued on its own must be done."""
        self._gpu.fence().wait()

    def _by_pointer(self, array: Array) -> Array:
        """A NumPy array at the device's address. Only the library may look inside."""
        dtype = dtypes.NATIVE[array.dtype]
        return np.asarray(Memory(self._gpu.pointer(array), (array.size,), None, dtype, self._gpu.name, False, array))


def _await_download(copied: Fence) -> None:
    copied.wait()
