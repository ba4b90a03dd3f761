"""What a backend offers. Importing this starts no library."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

import numpy as np

from refcomm.buffers.dtypes import Array


class Request(Protocol):
    """Something under way, spelled as in mpi4py so that its requests need no wrapper."""

    def Test(self) -> bool: ...


# A call is a generator that yields each request that it has to wait for. Its frame holds the buffers.
Steps = Generator[Request, None, None]
Counts = Sequence[int]
# What goes to each peer, and what comes from each.
BothCounts = tuple[Counts, Counts]
# Pairs of a peer and an array.
Transfers = Sequence[tuple[int, Array]]
# One call of a library, given what to send and where to receive, which are the same array for a call in place.
Direct = Callable[[Any, Any], Request | None]


class Then:
    """A request, and what is to be done once when it has finished."""

    def __init__(self, request: Request, finish: Callable[[], object]) -> None:
        self._request = request
        self._finish: Callable[[], object] | None = finish

    def Test(self) -> bool:
        if self._finish is not None and self._request.Test():
            finish, self._finish = self._finish, None
            finish()
        return self._finish is None


def awaiting(requests: Sequence[Request], *buffers: object) -> Steps:
    yield from requests


class Backend(Protocol):
    """One group's collectives, on flat contiguous arrays. Roots are group ranks, and counts are in elements.

    Each method returns a request, or None if the call has finished. `blocking` permits the latter: it is set
    only when every rank is known to be inside the same synchronous call. Where counts are None, shares are equal.
    """

    name: str

    def supports(self, pattern: str, wire: np.dtype[Any] | None, op: str | None) -> bool:
        """Whether the library computes this correctly."""

    def bind(
        self,
        pattern: str,
        op: str | None,
        root: int,
        model: Array,
        counts: BothCounts | None,
        blocking: bool,
    ) -> Direct:
        """The same as the method `pattern`, for inputs like `model`, of any shape. Only all_to_all has `counts`."""

    def barrier(self, blocking: bool) -> Request | None: ...

    def broadcast(self, data: Array, root: int, blocking: bool) -> Request | None: ...

    def all_reduce(self, data: Array, op: str, blocking: bool) -> Request | None: ...

    def reduce(self, data: Array, op: str, root: int, blocking: bool) -> Request | None:
        """In place on the root; `data` is only read elsewhere."""

    def reduce_scatter(self, send: Array, recv: Array, op: str, blocking: bool) -> Request | None: ...

    def all_gather(self, send: Array, recv: Array, counts: Counts | None, blocking: bool) -> Request | None: ...

    def gather(self, send: Array, recv: Array | None, root: int, blocking: bool) -> Request | None: ...

    def scatter(self, send: Array | None, recv: Array, root: int, blocking: bool) -> Request | None: ...

    def all_to_all(self, send: Array, recv: Array, counts: BothCounts | None, blocking: bool) -> Request | None: ...

    def close(self) -> None:
        """Release what the group held. No call is pending."""


class Courier(Backend, Protocol):
    """A backend that also moves arrays between pairs of ranks."""

    def exchange(self, sends: Transfers, recvs: Transfers, tag: int, blocking: bool) -> Request | None:
        """Move each array straight from or into its own memory."""
