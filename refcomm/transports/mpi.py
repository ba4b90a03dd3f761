"""Each collective as its MPI call, all messages, and the check across hosts. Importing this starts MPI."""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from refcomm.analysis.agreement import MODULUS
from refcomm.buffers.dtypes import NATIVE, Array
from refcomm.transports.base import Arguments, Counts, Request, Start

_BYTE, _IN_PLACE = MPI.BYTE, MPI.IN_PLACE
_OPS = {name: getattr(MPI, name) for name in ("SUM", "MIN", "MAX", "BAND", "BOR", "BXOR")} | {"PRODUCT": MPI.PROD}

# Each pattern's call, and its arguments given the two buffers, the reduce op and the root.
_CALLS: dict[str, tuple[str, Callable[[Any, Any, Any, int], tuple[Any, ...]]]] = {
    "barrier": ("Barrier", lambda send, recv, op, root: ()),
    "broadcast": ("Bcast", lambda send, recv, op, root: (send or recv, root)),
    "all_reduce": ("Allreduce", lambda send, recv, op, root: (_IN_PLACE, recv, op)),
    "reduce": ("Reduce", lambda send, recv, op, root: (_IN_PLACE if recv else send, recv, op, root)),
    "scan": ("Scan", lambda send, recv, op, root: (_IN_PLACE, recv, op)),
    "exscan": ("Exscan", lambda send, recv, op, root: (_IN_PLACE, recv, op)),
    "reduce_scatter": ("Reduce_scatter_block", lambda send, recv, op, root: (send, recv, op)),
    "all_gather": ("Allgather", lambda send, recv, op, root: (send, recv)),
    "gather": ("Gather", lambda send, recv, op, root: (send, recv, root)),
    "scatter": ("Scatter", lambda send, recv, op, root: (send, recv, root)),
    "all_to_all": ("Alltoall", lambda send, recv, op, root: (send, recv)),
}


class MpiTransport:
    name = "mpi"

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm

    def supports(self, pattern: str, wire: np.dtype[Any] | None, op: str | None) -> bool:
        return True

    def bind(self, arguments: Arguments) -> Start:
        pattern, dtype, reduce_op, root, send_counts, recv_counts = arguments
        name, arrange = _CALLS[pattern]
        name += "v" * arguments.is_uneven
        call, begin = getattr(self.comm, name), getattr(self.comm, f"I{name.lower()}")
        # mpi4py is faster when it is told the type than when it reads the array's. Data that only moves goes as bytes.
        kind, op = (MPI.Datatype.fromcode(dtype.char), _OPS[reduce_op]) if reduce_op else (_BYTE, None)
        sent, due = (_layout(counts, dtype.itemsize, kind) for counts in (send_counts, recv_counts))
        if name == "Allgatherv":
            begin = self._begin_all_gatherv

        def start(send: Array | None, recv: Array | None, blocking: bool) -> Iterable[Request]:
            given = arrange(None if send is None else (send, *sent), None if recv is None else (recv, *due), op, root)
            if blocking:
                call(*given)
                return ()
            return (begin(*given),)

        return _as_bytes(start, dtype)

    def _begin_all_gatherv(self, send: Any, recv: Any) -> Request:
        """mpi4py frees Iallgatherv's counts while MPI may still read them. It keeps those of the other calls."""
        (data, kind), size = send, self.comm.Get_size()
        return self.comm.Ialltoallv((data, ([data.nbytes] * size, [0] * size), kind), recv)

    def bind_exchange(self, dtype: np.dtype[Any], targets: Sequence[int], sources: Sequence[int], tag: int) -> Start:
        """Messages to and from these ranks, all at once. Each side is a list, with an array for each rank."""
        isend, irecv, is_native = self.comm.Isend, self.comm.Irecv, dtype in NATIVE

        def start(sends: list[Array], recvs: list[Array], blocking: bool) -> Iterable[Request]:
            requests = []
            for post, peers, arrays in ((isend, targets, sends), (irecv, sources, recvs)):
                for peer, data in zip(peers, arrays, strict=True):
                    requests.append(post((data if is_native else data.view(np.uint8), _BYTE), peer, tag))
            if blocking:
                MPI.Request.Waitall(requests)
                return ()
            return requests

        return start

    def bind_message(self, dtype: np.dtype[Any], peer: int, tag: int) -> Start:
        """A send if it is given something to send, and a receive if not. It never blocks."""
        comm = self.comm

        def start(send: Array | None, recv: Array, blocking: bool) -> Iterable[Request]:
            return (comm.Irecv((recv, _BYTE), peer, tag) if send is None else comm.Isend((send, _BYTE), peer, tag),)

        return _as_bytes(start, dtype)

    def close(self) -> None:
        self.comm.Free()


def _layout(counts: Counts | None, itemsize: int, kind: MPI.Datatype) -> tuple[Any, ...]:
    """What mpi4py is told of a buffer: the size and offset of each share if they are uneven, and the type."""
    if counts is None:
        return (kind,)
    sizes = [count * itemsize for count in counts]
    return (sizes, [0, *itertools.accumulate(sizes[:-1])]), kind


def _as_bytes(start: Start, dtype: np.dtype[Any]) -> Start:
    """Some dtypes, such as datetime64, refuse the buffer protocol."""

    def with_bytes(send: Array | None, recv: Array | None, blocking: bool) -> Iterable[Request]:
        return start(send if send is None else send.view("u1"), recv if recv is None else recv.view("u1"), blocking)

    return start if dtype in NATIVE else with_bytes


class MpiCheck:
    """The check as one small Iallreduce."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._sums = array.array("Q", [0, 0])
        self._request: Request = MPI.REQUEST_NULL

    def post(self, fingerprint: int, balance: int, may_block: bool) -> bool:
        self._sums[0], self._sums[1] = fingerprint + balance, not may_block
        self._request = self._comm.Iallreduce(_IN_PLACE, (self._sums, MPI.UINT64_T), MPI.SUM)
        return False

    def tally(self) -> Generator[Request, None, tuple[int, bool]]:
        yield self._request
        return self._sums[0] % MODULUS, not self._sums[1]

    def withdraw(self) -> None:
        pass
