"""What a transport offers. Importing this starts no library."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Request(Protocol):
    """Something under way, spelled as in mpi4py so that its requests need no wrapper.

    `Test` may be entered again by a finalizer or a signal handler, so it must change nothing but in the library.
    """

    def Test(self) -> bool: ...


class Never:
    def Test(self) -> bool:
        return False


# The requests that a call has to wait for, one after the other. A generator's frame holds its buffers.
Steps = Iterator[Request]
# Starts a call, given what to send, where to receive, and whether it may block, as it may only if all ranks know that
# all are inside it. In place the two sides are one object, and a side that this rank does not have is None.
Start = Callable[[Any, Any, bool], Iterable[Request]]
# Puts a small call's input in shared memory, so that it travels with the check.
Fill = Callable[[Any], None]
Counts = Sequence[int]
# A peer, and the offset and length of its share.
Share = tuple[int, int, int]


class Arguments(NamedTuple):
    """A collective apart from its arrays, which are flat and dense. The root is a group rank."""

    pattern: str
    dtype: np.dtype[Any]
    reduce_op: str | None = None
    root: int = 0
    # For a side that holds uneven shares: the elements that go to each rank, and those that come from each.
    send_counts: Counts | None = None
    recv_counts: Counts | None = None

    @property
    def is_uneven(self) -> bool:
        """Whether it is the library's call that ends in "v", as a gather and a scatter always are."""
        return self.send_counts is not None or self.recv_counts is not None


class Channel(Protocol):
    """Carries the host monitors' messages between ranks, and never blocks."""

    def send(self, rank: int, message: dict[str, Any]) -> None: ...

    def collect(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The messages that have come, each with its sender."""

    def close_with_peers(self, flag: bool, any_flag: list[bool]) -> Steps:
        """Says whether any rank that it has waited for raised its flag."""


class TransportError(RuntimeError):
    """A library other than MPI has failed."""


class Transport(Protocol):
    """One group's collectives in one library."""

    name: str

    def supports(self, pattern: str, wire: np.dtype[Any] | None, op: str | None) -> bool:
        """Whether the library computes this correctly."""

    def bind(self, arguments: Arguments) -> Start: ...

    def close(self) -> None:
        """Release what the group held. No call is pending."""


class Check(Protocol):
    """How a group learns that its ranks agree, one round at a time.

    Each rank posts its fingerprint plus its balance, and whether it may block inside the library. The sum is the
    group's size times the fingerprint exactly when all agree.
    """

    def post(self, fingerprint: int, balance: int, may_block: bool) -> bool:
        """True if every rank is seen within moments to post the very same. If not, go on with `tally`."""

    def tally(self) -> Generator[Request, None, tuple[int, bool]]:
        """Once every rank has posted: the sum modulo `MODULUS`, and whether all may block."""

    def withdraw(self) -> None:
        """Take back what is posted, where that is possible, so that a late rank does not pass on it."""
