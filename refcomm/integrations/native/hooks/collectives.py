"""Hooks for collectives. A reader makes of C's arguments the summary that mpi4py's would give.

It reads none that MPI ignores on this rank, since those may be anything.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from mpi4py import MPI

from refcomm.integrations.mpi4py import specs
from refcomm.integrations.mpi4py.collectives import prepare_persistent
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.datatypes import counted, counted_mixed, element_of
from refcomm.integrations.mpi4py.specs import Collective, Summary
from refcomm.integrations.native.functions import COLLECTIVES
from refcomm.integrations.native.gates import Before
from refcomm.integrations.native.hooks.abi import IN_PLACE, UNSIGNED, read_counts, read_handle, read_handles
from refcomm.integrations.native.hooks.call import After, LibraryCall, Maker
from refcomm.records.layout import BLOCKED, COLLECTIVE, UNWATCHED


def _block(count: int, datatype: int, buffer: int = 0) -> Any:
    return None if buffer == IN_PLACE else counted(element_of(datatype & UNSIGNED) if count else None, count)


class _Readers:
    """Each has the name of its collective."""

    def __init__(self, is_large: bool, is_among_neighbours: bool) -> None:
        self._is_large, self._is_among_neighbours = is_large, is_among_neighbours

    def barrier(self, group: Communicator, arguments: Any) -> Summary:
        return specs.no_data()

    def bcast(self, group: Communicator, arguments: Any) -> Summary:
        _, count, datatype, root = arguments[:4]
        return _block(count, datatype), None, None, root

    def gather(self, group: Communicator, arguments: Any) -> Summary:
        sendbuf, sendcount, sendtype, _, recvcount, recvtype, root = arguments[:7]
        receive = _block(recvcount, recvtype) if root == group.rank else None
        return _block(sendcount, sendtype, sendbuf), receive, None, root

    def gatherv(self, group: Communicator, arguments: Any) -> Summary:
        sendbuf, sendcount, sendtype, _, recvcounts, _, recvtype, root = arguments[:8]
        receive = self._blocks(recvcounts, recvtype, len(group.peers)) if root == group.rank else None
        return _block(sendcount, sendtype, sendbuf), receive, None, root

    def scatter(self, group: Communicator, arguments: Any) -> Summary:
        _, sendcount, sendtype, recvbuf, recvcount, recvtype, root = arguments[:7]
        send = _block(sendcount, sendtype) if root == group.rank else None
        return send, _block(recvcount, recvtype, recvbuf), None, root

    def scatterv(self, group: Communicator, arguments: Any) -> Summary:
        _, sendcounts, _, sendtype, recvbuf, recvcount, recvtype, root = arguments[:8]
        send = self._blocks(sendcounts, sendtype, len(group.peers)) if root == group.rank else None
        return send, _block(recvcount, recvtype, recvbuf), None, root

    def allgather(self, group: Communicator, arguments: Any) -> Summary:
        sendbuf, sendcount, sendtype, _, recvcount, recvtype = arguments[:6]
        return _block(sendcount, sendtype, sendbuf), _block(recvcount, recvtype), None, None

    alltoall = allgather

    def allgatherv(self, group: Communicator, arguments: Any) -> Summary:
        sendbuf, sendcount, sendtype, _, recvcounts, _, recvtype, comm = arguments[:8]
        receive = self._blocks(recvcounts, recvtype, self._degrees(group, comm)[0])
        return _block(sendcount, sendtype, sendbuf), receive, None, None

    def alltoallv(self, group: Communicator, arguments: Any, read: Callable[..., Any] | None = None) -> Summary:
        sendbuf, sendcounts, _, sendtype, _, recvcounts, _, recvtype, comm = arguments[:9]
        (sources, targets), read = self._degrees(group, comm), read or self._blocks
        send = None if sendbuf == IN_PLACE else read(sendcounts, sendtype, targets)
        return send, read(recvcounts, recvtype, sources), None, None

    def alltoallw(self, group: Communicator, arguments: Any) -> Summary:
        return self.alltoallv(group, arguments, self._mixed_blocks)

    def reduce(self, group: Communicator, arguments: Any) -> Summary:
        _, _, count, datatype, op, root = arguments[:6]
        return (block := _block(count, datatype)), block, op & UNSIGNED, root

    def allreduce(self, group: Communicator, arguments: Any) -> Summary:
        return None, _block(arguments[2], arguments[3]), arguments[4] & UNSIGNED, None

    scan = exscan = reduce_scatter_block = allreduce

    def reduce_scatter(self, group: Communicator, arguments: Any) -> Summary:
        _, _, recvcounts, datatype, op = arguments[:5]
        counts = read_counts(recvcounts, len(group.peers), self._is_large)
        return counts, _block(counts[group.rank], datatype), op & UNSIGNED, None

    def _blocks(self, address: int, datatype: int, peers: int) -> Any:
        counts = read_counts(address, peers, self._is_large)
        return counted(element_of(datatype & UNSIGNED) if any(counts) else None, counts)

    def _mixed_blocks(self, address: int, datatypes: int, peers: int) -> Any:
        counts = read_counts(address, peers, self._is_large)
        pairs = zip(counts, read_handles(datatypes, peers), strict=False)
        return counted_mixed([element_of(datatype) if count else None for count, datatype in pairs], counts)

    def _degrees(self, group: Communicator, comm: int) -> tuple[int, int]:
        """From how many ranks this one receives, and to how many it sends."""
        if not self._is_among_neighbours:
            return len(group.peers), len(group.peers)
        topology = MPI.Comm.fromhandle(comm & UNSIGNED)
        return topology.degrees if isinstance(topology, MPI.Topocomm) else (0, 0)


def _collective(family: str, call: LibraryCall) -> Before:
    session, name, via, is_large = call
    interceptor, pending, check, end = session.interceptor, session.pending, session.check, session.tracker.end
    groups, comm_at, what = interceptor.groups.by_handle, len(COLLECTIVES[family]) - 1, Collective(family, name)
    read = getattr(_Readers(is_large, family.startswith("Neighbor_")), family.removeprefix("Neighbor_").lower())
    mode, find_site = BLOCKED if name == family else UNWATCHED, interceptor.find_native_site

    def learn(group: Communicator, comm: int, summary: Summary) -> Any:
        def describe() -> Any:
            return specs.describe(what, summary, group, MPI.Comm.fromhandle(comm & UNSIGNED))

        return interceptor.plan(group, (summary,), describe, mode, COLLECTIVE, via)

    def before(*arguments: int) -> After | None:
        if (group := groups.get(arguments[comm_at] & UNSIGNED)) is None:
            return call.unseen(mode == BLOCKED)
        summary = specs.no_data() if group.is_inter else read(group, arguments)
        entry = (group.plans.get((find_site(2), via, summary)) or learn(group, arguments[comm_at], summary)).begin()
        if check is not None:
            check.post(MPI.Comm.fromhandle(arguments[comm_at] & UNSIGNED), entry, mode == BLOCKED)

        def after(error: int) -> None:
            if error:
                interceptor.give_up(entry, MPI.Exception(error))
            elif mode == BLOCKED:
                end(entry)
            elif name.endswith("_init"):
                prepare_persistent(interceptor, pending, read_handle(arguments[-1]), entry, via)
            else:
                pending.add(read_handle(arguments[-1]), entry)

        return after

    return before


MAKERS: dict[str, Maker] = {
    name: partial(_collective, family)
    for family in COLLECTIVES
    for name in (family, f"I{family.lower()}", f"{family}_init")
}
