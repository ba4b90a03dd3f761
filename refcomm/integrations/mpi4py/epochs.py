"""The calls on a window that wait for single ranks: post, start, complete and wait, and locks.

Each method begins a call, for mpi4py or a compiled library, and returns what is to be told whether it has succeeded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from mpi4py import MPI

from refcomm.analysis.finding import Finding
from refcomm.integrations.mpi4py.calls import KnownCall, TrackedCall
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.interceptor import Interceptor
from refcomm.ranks import fold
from refcomm.records.frames import place
from refcomm.records.layout import ANY_SOURCE, BLOCKED, RECEIVED_WORD, RECV, SEND, SENT_WORD, UNWATCHED
from refcomm.tracker.sites import Via
from refcomm.verify.calls import Subject
from refcomm.verify.loans import Loan

Ending = Callable[[bool], None]

# The target of Lock_all and its like.
EVERY_RANK = -1
# Post and Complete count as messages, with these tags, which Start and Wait need.
_POSTED, _COMPLETED = 0, 1
_SENT_BY = {_POSTED: "Win.Post", _COMPLETED: "Win.Complete"}


class Epochs:
    """Those that are open on one window. Ranks are global, except for a lock's `target`."""

    def __init__(self, interceptor: Interceptor, group: Communicator, end_job: Callable[[Finding], object]) -> None:
        self._end_job = end_job
        self._interceptor, self._tracker, self._group = interceptor, interceptor.tracker, group
        self._origins: Sequence[int] = ()
        self._targets: Sequence[int] = ()
        # The entry of each lock that this rank holds, by its target.
        self._held: dict[int, TrackedCall] = {}
        self._is_fenced = False
        # Of the calls on each target that have yet to complete: their memory, which mpi4py does not keep alive, by its
        # id. Under a check, also their loans, and the last of them.
        self.kept: dict[int, dict[int, object]] = defaultdict(dict)
        self.loans: dict[int, list[Loan]] = defaultdict(list)
        self.last_access: dict[int, Subject] = {}

    def may_access(self, target: int) -> bool:
        is_locked = target in self._held or EVERY_RANK in self._held
        return self._is_fenced or is_locked or self._group.peers[target] in self._targets

    def expect_complete(self, entry: TrackedCall | None, what: str) -> None:
        """`what` is said of `entry`'s call, or without one of the call that is unfinished."""
        for access in list(self.last_access.values())[:1]:
            earlier = f"{what}, but its {access.op} from {place(access.site.frame)} has not completed"
            call = Subject.of(access.rank, entry) if entry else access
            self._end_job(call.misuse("epoch", f"{earlier if entry else what}; close that epoch first"))

    def fence(self, assertion: int) -> None:
        self._is_fenced = not assertion & MPI.MODE_NOSUCCEED
        self._complete_calls(EVERY_RANK)

    def post(self, name: str, via: Via | None, origins: Sequence[int]) -> Ending:
        self._origins = origins
        return self._send(origins, _POSTED)

    def start(self, name: str, via: Via | None, targets: Sequence[int]) -> Ending:
        """MPI may wait for the posts here or in Complete, so they count as received only there."""
        self._targets = targets
        entry = self._await(name, via, targets, _POSTED)
        self.expect_complete(entry, "opens an epoch")
        return lambda succeeded: self._tracker.end(entry, not succeeded)

    def complete(self, name: str, via: Via | None) -> Ending:
        targets, self._targets = self._targets, ()
        sent, entry = self._send(targets, _COMPLETED), self._await(name, via, targets, _POSTED)

        def end(succeeded: bool) -> None:
            sent(succeeded)
            self._complete_calls(EVERY_RANK)
            if succeeded:
                self._count(targets, _POSTED, RECEIVED_WORD)
            self._tracker.end(entry, not succeeded)

        return end

    def wait(self, name: str, via: Via | None) -> Ending:
        entry = self._await(name, via, self._origins, _COMPLETED)

        def end(succeeded: bool) -> None:
            self._end_exposure(succeeded)
            self._tracker.end(entry, not succeeded)

        return end

    def test(self, name: str, via: Via | None) -> Ending:
        """It has succeeded if it has found the epoch over."""
        return self._end_exposure

    def lock(self, name: str, via: Via | None, target: int, is_exclusive: bool) -> Ending:
        entry = self._need(name, via, target, "exclusive" if is_exclusive else "shared")
        if not self._held:
            self.expect_complete(entry, "opens an epoch")

        def end(succeeded: bool) -> None:
            if succeeded:
                self._held[target] = entry
                self._tracker.watch(entry, UNWATCHED)
            else:
                self._tracker.end(entry, failed=True)

        return end

    def flush(self, name: str, via: Via | None, target: int) -> Ending:
        """MPI may put off taking a lock until data has to move."""
        held = self._held.get(target) or self._held.get(EVERY_RANK)
        lock = held and held.signature.spec.lock
        entry = self._need(name, via, target, lock) if lock else self._interceptor.begin_unseen(name, via)

        def end(succeeded: bool) -> None:
            self._tracker.end(entry, not succeeded)
            self._complete_calls(target)

        return end

    def unlock(self, name: str, via: Via | None, target: int) -> Ending:
        flushed = self.flush(name, via, target)

        def end(succeeded: bool) -> None:
            if succeeded and (held := self._held.pop(target, None)):
                self._tracker.end(held)
            flushed(succeeded)

        return end

    def _complete_calls(self, target: int) -> None:
        for rank in list(self.kept) if target == EVERY_RANK else (target,):
            self.kept.pop(rank, None)
            self.last_access.pop(rank, None)
            for loan in self.loans.pop(rank, ()):
                loan.end()

    def _end_exposure(self, is_over: bool) -> None:
        if is_over:
            self._count(self._origins, _COMPLETED, RECEIVED_WORD)
            self._origins = ()

    def _send(self, peers: Sequence[int], tag: int) -> Ending:
        self._count(peers, tag, SENT_WORD)
        return lambda succeeded: None if succeeded else self._count(peers, tag, SENT_WORD, -1)

    def _count(self, peers: Sequence[int], tag: int, word: int, change: int = 1) -> None:
        for peer in peers:
            self._tracker.count(self._group.counters, peer, tag, word, change)

    def _await(self, name: str, via: Via | None, peers: Sequence[int], tag: int) -> TrackedCall:
        spec = {"op": name, "backend": "mpi", "awaits": _SENT_BY[tag]}
        plan = self._interceptor.plan(
            self._group, (name, peers), lambda: spec | {"sources": fold(sorted(peers))}, BLOCKED, RECV, via
        )
        return self._begin(plan, ANY_SOURCE, tag)

    def _need(self, name: str, via: Via | None, target: int, lock: str) -> TrackedCall:
        spec = {"op": name, "backend": "mpi", "lock": lock}
        plan = self._interceptor.plan(self._group, (name, lock), lambda: spec, BLOCKED, SEND, via)
        return self._begin(plan, self._group.peers[target] if target >= 0 else EVERY_RANK, 0)

    def _begin(self, plan: KnownCall, peer: int, tag: int) -> TrackedCall:
        entry = TrackedCall()
        self._tracker.begin(entry, self._group.counters, plan.signature, plan.site, BLOCKED, plan.kind, peer, tag)
        return entry
