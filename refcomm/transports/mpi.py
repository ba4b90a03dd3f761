"""The MPI backend, and point-to-point transfers for every backend. Importing this starts MPI."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from refcomm.buffers.dtypes import NATIVE, Array
from refcomm.transports.base import BothCounts, Counts, Direct, Request, Transfers

_BYTE, _IN_PLACE = MPI.BYTE, MPI.IN_PLACE
_OPS = {name: getattr(MPI, name) for name in ("SUM", "MIN", "MAX", "BAND", "BOR", "BXOR")} | {"PRODUCT": MPI.PROD}
_NAMES = {
    **{"all_reduce": "Allreduce", "reduce": "Reduce", "reduce_scatter": "Reduce_scatter_block", "broadcast": "Bcast"},
    **{"all_gather": "Allgather", "gather": "Gather", "scatter": "Scatter", "all_to_all": "Alltoall"},
}


def _octets(array: Array | None) -> Any:
    """Data that only moves goes as bytes. Some dtypes, such as datetime64, refuse the buffer protocol."""
    if array is None:
        return None
    return [array if array.dtype in NATIVE else array.view(np.uint8), _BYTE]


def _shares(array: Array, counts: Counts) -> Any:
    sizes = [count * array.itemsize for count in counts]
    return [_octets(array)[0], (sizes, [0, *itertools.accumulate(sizes[:-1])]), _BYTE]


def all_gather_unevenly(comm: MPI.Intracomm, send: Array, recv: Array, counts: Counts) -> Request:
    """mpi4py frees Iallgatherv's counts while MPI may still read them. It keeps Ialltoallv's."""
    to_everyone = ([send.nbytes] * len(counts), [0] * len(counts))
    return comm.Ialltoallv([_octets(send)[0], to_everyone, _BYTE], _shares(recv, counts))


class _AllOf:
    __slots__ = ("requests",)

    def __init__(self, requests: list[MPI.Request]) -> None:
        self.requests = requests

    def Test(self) -> bool:
        return MPI.Request.Testall(self.requests)


class MpiBackend:
    name = "mpi"

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank = comm.Get_rank()

    def supports(self, pattern: str, wire: np.dtype[Any] | None, op: str | None) -> bool:
        return True

    def bind(
        self,
        pattern: str,
        op: str | None,
        root: int,
        model: Array,
        counts: BothCounts | None,
        blocking: bool,
    ) -> Direct:
        name = "Alltoallv" if counts else _NAMES[pattern]
        call, how = getattr(self.comm, name if blocking else f"I{name.lower()}"), _OPS[op or "SUM"]
        # mpi4py is faster when it is told the type than when it reads the array's.
        kind, is_root = MPI.Datatype.fromcode(model.dtype.char) if op else _BYTE, root == self.rank
        if counts:
            sends, recvs = (_shares(model, side)[1] for side in counts)
            return lambda send, recv: call((send, sends, _BYTE), (recv, recvs, _BYTE))
        calls: dict[str, Direct] = {
            "all_reduce": lambda send, recv: call(_IN_PLACE, (recv, kind), how),
            "reduce": lambda send, recv: (
                call(_IN_PLACE, (recv, kind), how, root) if is_root else call((send, kind), None, how, root)
            ),
            "reduce_scatter": lambda send, recv: call((send, kind), (recv, kind), how),
            "broadcast": lambda send, recv: call((send, kind), root),
            "gather": lambda send, recv: call((send, kind), (recv, kind) if is_root else None, root),
            "scatter": lambda send, recv: call((send, kind) if is_root else None, (recv, kind), root),
            **dict.fromkeys(("all_gather", "all_to_all"), lambda send, recv: call((send, kind), (recv, kind))),
        }
        return calls[pattern]

    def bind_exchange(self, targets: Sequence[int], sources: Sequence[int], tag: int) -> Direct:
        """The same as a blocking `exchange`, for a list of inputs and one of outputs, both indexed by peer."""
        rank, isend, irecv, wait_all = self.rank, self.comm.Isend, self.comm.Irecv, MPI.Request.Waitall
        keeps_own = rank in targets and rank in sources
        targets, sources = ([peer for peer in peers if peer != rank] for peers in (targets, sources))

        def exchange(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            requests = []
            for peer in targets:
                requests.append(isend((inputs[peer], _BYTE), peer, tag))
            for peer in sources:
                requests.append(irecv((outputs[peer], _BYTE), peer, tag))
            if keeps_own:
                outputs[rank].ravel()[...] = inputs[rank].ravel()
            wait_all(requests)

        return exchange

    def barrier(self, blocking: bool) -> Request | None:
        return (self.comm.Barrier if blocking else self.comm.Ibarrier)()

    def broadcast(self, data: Array, root: int, blocking: bool) -> Request | None:
        return (self.comm.Bcast if blocking else self.comm.Ibcast)(_octets(data), root)

    def all_reduce(self, data: Array, op: str, blocking: bool) -> Request | None:
        return (self.comm.Allreduce if blocking else self.comm.Iallreduce)(_IN_PLACE, data, _OPS[op])

    def reduce(self, data: Array, op: str, root: int, blocking: bool) -> Request | None:
        send, recv = (_IN_PLACE, data) if root == self.rank else (data, None)
        return (self.comm.Reduce if blocking else self.comm.Ireduce)(send, recv, _OPS[op], root)

    def reduce_scatter(self, send: Array, recv: Array, op: str, blocking: bool) -> Request | None:
        # The two may be different C types of one size, such as long and long long, which mpi4py would refuse.
        comm, kind = self.comm, MPI.Datatype.fromcode(send.dtype.char)
        call = comm.Reduce_scatter_block if blocking else comm.Ireduce_scatter_block
        return call((send, kind), (recv, kind), _OPS[op])

    def all_gather(self, send: Array, recv: Array, counts: Counts | None, blocking: bool) -> Request | None:
        comm = self.comm
        if counts is None:
            return (comm.Allgather if blocking else comm.Iallgather)(_octets(send), _octets(recv))
        if blocking:
            comm.Allgatherv(_octets(send), _shares(recv, counts))
            return None
        return all_gather_unevenly(comm, send, recv, counts)

    def gather(self, send: Array, recv: Array | None, root: int, blocking: bool) -> Request | None:
        return (self.comm.Gather if blocking else self.comm.Igather)(_octets(send), _octets(recv), root)

    def scatter(self, send: Array | None, recv: Array, root: int, blocking: bool) -> Request | None:
        return (self.comm.Scatter if blocking else self.comm.Iscatter)(_octets(send), _octets(recv), root)

    def all_to_all(self, send: Array, recv: Array, counts: BothCounts | None, blocking: bool) -> Request | None:
        comm = self.comm
        if counts is None:
            return (comm.Alltoall if blocking else comm.Ialltoall)(_octets(send), _octets(recv))
        return (comm.Alltoallv if blocking else comm.Ialltoallv)(_shares(send, counts[0]), _shares(recv, counts[1]))

    def send(self, array: Array, peer: int, tag: int) -> MPI.Request:
        return self.comm.Isend(_octets(array), peer, tag)

    def receive(self, array: Array, peer: int, tag: int) -> MPI.Request:
        return self.comm.Irecv(_octets(array), peer, tag)

    def exchange(self, sends: Transfers, recvs: Transfers, tag: int, blocking: bool) -> Request | None:
        requests = [self.send(array, peer, tag) for peer, array in sends]
        requests += [self.receive(array, peer, tag) for peer, array in recvs]
        if blocking:
            MPI.Request.Waitall(requests)
            return None
        return requests[0] if len(requests) == 1 else _AllOf(requests)

    def close(self) -> None:
        self.comm.Free()
