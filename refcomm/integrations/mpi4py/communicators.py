"""The program's communicators, windows and files, found by their handle, so whoever calls on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from refcomm.analysis import agreement
from refcomm.integrations.mpi4py.history import CallHistory, Flow, PageStore, PeerAndTag
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.tracker import Tracker

_LONGEST_NAME = 24
# Of freed communicators, so many are compared at the job's end, and so many of their peers and tags: about 50 MB.
_FREED_KEPT = _FREED_FLOWS_KEPT = 20_000


class Communicator:
    """`peers` are the global ranks that this rank can address: the other side's, on an intercommunicator."""

    __slots__ = (
        *("children", "has_context", "inbound", "is_inter", "is_uncertain", "history", "counters", "outbound", "peers"),
        *("persistent", "plans", "rank"),
    )

    def __init__(self, counters: GroupCounters, rank: int, peers: Sequence[int], history: CallHistory) -> None:
        self.counters = counters
        self.rank = counters.ranks.index(rank)
        self.peers = peers
        self.is_inter = len(peers) != len(counters.ranks)
        self.history = history
        self.plans: dict[object, Any] = {}
        self.outbound: dict[PeerAndTag, Flow] = {}
        self.inbound: dict[PeerAndTag, Flow] = {}
        self.children = self.persistent = 0
        # Whether mpi4py has made the private duplicate that some of its methods use.
        self.has_context = False
        # Whether a call failed in a way that leaves it open if the other ranks saw it.
        self.is_uncertain = False

    def name_child(self) -> str:
        """Every member calls this for each communicator that is made from this one, whether it joins or not."""
        self.children += 1
        return f"{self.counters.name}.{self.children}"

    @property
    def next_child(self) -> str:
        """The name that a window will have if it is made next."""
        return _shortened(f"{self.counters.name}.{self.children + 1}")


class Communicators:
    def __init__(self, tracker: Tracker, timeout: float) -> None:
        self._tracker = tracker
        self._timeout = timeout
        self._store = PageStore()
        self._made: Counter[object] = Counter()
        self._lingering: list[Communicator] = []
        self._freed_flows = 0
        self._marked: dict[int, MPI.Comm] = {}
        # MPI reuses handles, and says when one is freed, even by a C library.
        self._keyval = MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, handle: self.forget(handle))
        self.by_handle: dict[int, Communicator] = {}
        self.windows: dict[int, Communicator] = {}
        self.files: dict[int, Communicator] = {}
        self.audited: dict[str, Communicator] = {}
        rank, size = tracker.rank, tracker.identity["world_size"]
        self.by_handle[MPI.COMM_WORLD.handle] = self.open("0", "default_pg", range(size))
        self.by_handle[MPI.COMM_SELF.handle] = self.open(f"self{rank}", "COMM_SELF", (rank,))
        self.unseen = self.open(f"untracked{rank}", "calls that are not tracked", (rank,))

    def open(self, name: str, desc: str, ranks: Sequence[int], peers: Sequence[int] | None = None) -> Communicator:
        name = _shortened(name)
        counters = self._tracker.open_group(name, desc, ranks, self._timeout)
        group = Communicator(counters, self._tracker.rank, peers or ranks, CallHistory(self._store))
        self.audited[name] = group
        return group

    def name_by_members(self, *identity: object) -> str:
        """A name for a group that has no parent whose calls all of its members count."""
        self._made[identity] = count = self._made[identity] + 1
        return f"{agreement.digest(identity, count):016x}"[-12:]

    def members(self, comm: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """All ranks in an order that they agree on, and the peers. None if some belong to another job."""
        local = global_ranks(comm.Get_group(), free=True)
        if not comm.Is_inter():
            return (local, local) if local else None
        remote = global_ranks(MPI.Intercomm(comm).Get_remote_group(), free=True)
        return (min(local, remote) + max(local, remote), remote) if local and remote else None

    def attach(self, comm: Any, group: Communicator, is_native: bool = False) -> None:
        """A compiled library's communicator gets no attribute, whose callback would run Python where it is freed."""
        self.by_handle[comm.handle] = group
        if not is_native:
            self._marked[comm.handle] = MPI.Comm(comm)
            MPI.Comm.Set_attr(comm, self._keyval, comm.handle)

    def forget(self, handle: int, group: Communicator | None = None) -> None:
        """Given the `group`, nothing is done if another thread has got the handle for a new one meanwhile."""
        if (kept := self.by_handle.get(handle)) and group in (None, kept):
            self._marked.pop(handle, None)
            del self.by_handle[handle]
            self.close(kept)

    def close(self, group: Communicator) -> None:
        """Requests outlive their communicator, so its counters stay until they have ended."""
        busy = {entry.counters for entry in self._tracker.open_entries()}
        fresh: list[Communicator] = []
        candidates, self._lingering = self._lingering, fresh
        for old in (*candidates, group):
            if old.persistent or old.counters in busy:
                self._lingering.append(old)
                continue
            self.settle(old)
            old.plans.clear()
            self._tracker.close_group(old.counters)
            self._freed_flows += len(old.outbound) + len(old.inbound)
            if self._freed_flows > _FREED_FLOWS_KEPT:
                old.outbound, old.inbound = {}, {}
            if len(self.audited) > _FREED_KEPT:
                self.audited.pop(old.counters.name, None)

    def settle(self, group: Communicator) -> None:
        """Bring all that is compared at the job's end up to date."""
        group.history.turn_page()
        for flow in (*group.outbound.copy().values(), *group.inbound.copy().values()):
            flow.settle()

    def settled(self) -> dict[str, Communicator]:
        """The groups that are to be compared. A rank that has missed calls has none, and then no rank compares them."""
        groups = {} if self._tracker.missed else self.audited.copy()
        for group in groups.values():
            if not group.counters.closed:
                self.settle(group)
        return groups

    def forget_history(self) -> None:
        """All ranks have compared it, and go on."""
        self._store.clear()
        self.audited = {name: group for name, group in self.audited.copy().items() if not group.counters.closed}
        self._freed_flows = 0
        for group in self.audited.copy().values():
            group.history.forget()
            group.outbound.clear()
            group.inbound.clear()

    def doubt(self, group: Communicator) -> None:
        group.is_uncertain = True
        self._tracker.doubt(group.counters)

    def live(self) -> list[tuple[MPI.Comm, Communicator]]:
        comms = [MPI.COMM_WORLD, MPI.COMM_SELF, *self._marked.copy().values()]
        return [(comm, self.by_handle[comm.handle]) for comm in comms if comm.handle in self.by_handle]


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{agreement.digest(name):016x}"[-12:]


def global_ranks(group: MPI.Group, free: bool = False) -> tuple[int, ...] | None:
    world = MPI.COMM_WORLD.Get_group()
    ranks = tuple(group.Translate_ranks(None, world))
    world.Free()
    if free:
        group.Free()
    return None if MPI.UNDEFINED in ranks else ranks
