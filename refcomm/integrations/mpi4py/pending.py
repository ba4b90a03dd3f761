"""The program's requests that have not been completed, found by their handle."""

from __future__ import annotations

import ctypes
import sys
from collections import Counter
from collections.abc import Callable
from itertools import islice
from time import monotonic_ns
from typing import Any

from mpi4py import MPI

from refcomm.integrations.mpi4py.calls import KnownCall, TrackedCall
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.records.frames import place
from refcomm.records.layout import RECV, SEND
from refcomm.records.model import Json
from refcomm.transports.patching import original
from refcomm.verify.loans import Loan

_MANY = 1024
_UNSTARTED_LISTED = 32
# About 15 MB. Only a program that holds on to this many requests without waiting for them gets there.
_SET_ASIDE_KEPT = 100_000
# Filling a buffer takes time, so dropped ones cannot add up to much between two sweeps.
_SWEEP_EVERY = 2_000_000
# The entry's, and the one that counts them.
_OWN_REFERENCES = 2
_free = original(MPI.Request, "Free")
_Grequest = MPI.Grequest
_is_complete: Callable[[Any, Any], bool] = original(MPI.Request, "Get_status")


class PendingRequests:
    def __init__(self) -> None:
        self._limit = _MANY
        self.by_handle: dict[int, TrackedCall] = {}
        # Requests that are no longer followed and have not been waited for, with their handles, by their object's id.
        self._set_aside: dict[int, tuple[int, KnownCall, Loan | None]] = {}
        # By handle, those that are not followed but may need their buffers, and those of them that refcomm is to free.
        self._orphans: dict[int, TrackedCall] = {}
        self._freed: dict[int, Communicator] = {}
        self._next_sweep = 0
        self._abandoned: Counter[tuple[str, bytes]] = Counter()
        # For each persistent request, what enters each of its starts, and what is due when it is freed.
        self.persistent: dict[int, tuple[Callable[[], Any], Callable[[], None]]] = {}
        # Those of them that have never been started, as the record lists them.
        self.unstarted: dict[int, Json] = {}
        self._freed_unstarted: list[Json] = []
        # Under a check, what is to come before each start.
        self.verifiers: dict[int, Callable[[], Loan | None]] = {}
        # For each thread that waits for any of several requests, how many more than one those are.
        self.alternatives: dict[int, int] = {}

    def add(self, handle: int, entry: TrackedCall, owner: int = 0) -> None:
        entry.owner, by_handle = owner, self.by_handle
        # MPI gives one handle to all requests that were complete at once.
        if handle in by_handle and (earlier := by_handle.pop(handle, None)) is not None:
            self._put_aside(earlier, handle)
        by_handle[handle] = entry
        if len(by_handle) > self._limit:
            self._thin_out()

    def keep(self, request: Any, entry: TrackedCall) -> None:
        """Follow a request of mpi4py's, which holds the only reference to a buffer that the program has dropped."""
        entry.kept = request, entry.kept
        self.add(request.handle, entry, id(request))
        if monotonic_ns() > self._next_sweep:
            self._sweep()

    def hold(self, request: Any) -> None:
        """As `keep`, for a request that is not followed."""
        entry = TrackedCall()
        entry.kept, self._orphans[request.handle] = (request, None), entry
        if monotonic_ns() > self._next_sweep:
            self._sweep()

    def _sweep(self) -> None:
        """Let go of the requests that the program has dropped, and that have completed."""
        began = monotonic_ns()
        self._next_sweep = began + _SWEEP_EVERY
        for handle, entry in [*self.by_handle.copy().items(), *self._orphans.copy().items()]:
            kept = entry.kept
            if kept and sys.getrefcount(kept[0]) <= _OWN_REFERENCES and is_over(kept[0]):
                if self._orphans.get(handle) is entry:
                    self._orphans.pop(handle, None)
                if self._freed.pop(handle, None):
                    _free(kept[0])
                if entry.loan is not None:
                    entry.loan.end(is_complete=False)
                entry.kept = entry.loan = None
        self._next_sweep = began + max(_SWEEP_EVERY, 20 * (monotonic_ns() - began))

    def free_later(self, request: Any, entry: TrackedCall | None) -> bool:
        """For a request that the program frees while MPI still uses its buffer. Its object is made null, as by Free."""
        if entry is None or entry.kept is None or is_over(request):
            return False
        entry.kept = MPI.Request(request), entry.kept[1]
        self._orphans[request.handle], self._freed[request.handle] = entry, entry.plan.group
        ctypes.memmove(MPI._addressof(request), MPI._addressof(MPI.REQUEST_NULL), MPI._sizeof(MPI.Request))
        return True

    def free_now(self, group: Communicator | None = None) -> list[object]:
        """For a call that waits for all requests, such as Disconnect. What is returned must outlive it."""
        handles = [handle for handle, own in self._freed.copy().items() if group in (None, own)]
        kept = [self._orphans.pop(handle).kept for handle in handles if self._freed.pop(handle, None)]
        for request, _ in kept:
            _free(MPI.Request(request))
        return kept

    def note_complete(self, request: Any) -> None:
        """The program has learnt so without completing the request, and may use its buffer."""
        entry, aside = self.by_handle.get(request.handle), self._set_aside.get(id(request))
        if loan := aside[2] if aside else entry and entry.loan:
            loan.end()

    def take(self, request: Any, handle: int, is_complete: bool = True) -> TrackedCall | None:
        """Stop following a request. It is taken before MPI frees its handle, which another thread may get at once."""
        entry = self.by_handle.get(handle)
        if self._orphans:
            self._orphans.pop(handle, None)
        # One that is neither the owner nor set aside is a copy of the program's request.
        if (entry is None or entry.owner != id(request)) and self._set_aside.get(id(request), (-1,))[0] == handle:
            if loan := self._set_aside.pop(id(request))[2]:
                loan.end(is_complete)
            return None
        return self.by_handle.pop(handle, None)

    def keep_persistent(self, handle: int, plan: KnownCall, rank: Any, tag: Any) -> None:
        """For a send or a receive."""
        if (channel := plan.address(rank, tag)) is None:
            return
        group, to = plan.group, (int(rank), int(tag))

        def on_free() -> None:
            group.persistent -= 1

        group.persistent += 1
        peer = group.peers[channel[0]] if channel[0] >= 0 else channel[0]
        about = {"op": plan.signature.spec.op, "sends": plan.kind == SEND, "group": group.counters.name}
        self.unstarted[handle] = about | {"peer": peer, "tag": channel[1], "where": place(plan.site.frame)}
        self.persistent[handle] = (lambda: plan.begin_message(*to), on_free)

    def start(self, handle: int, request: Any = None, loan: Loan | None = None) -> None:
        """`request` is mpi4py's object, if it has made the call."""
        if kept := self.persistent.get(handle):
            self.unstarted.pop(handle, None)
            entry = kept[0]()
            entry.loan = loan
            self.add(handle, entry) if request is None else self.keep(request, entry)

    def free(self, handle: int, entry: TrackedCall | None) -> None:
        """The program is about to free a request. `entry` is what has been taken for it."""
        self.verifiers.pop(handle, None)
        if entry and entry.loan:
            entry.loan.end(is_complete=False)
        # A receive that was not cancelled will still take a message, so its entry stays open.
        if entry and (entry.plan.kind != RECV or entry.cancelled or is_over(MPI.Request.fromhandle(handle))):
            entry.finish(None)
        if kept := self.persistent.pop(handle, None):
            kept[1]()
        if request := self.unstarted.pop(handle, None):
            self._freed_unstarted = [*self._freed_unstarted, request][-_UNSTARTED_LISTED:]

    def never_started(self) -> list[Json]:
        return [*self._freed_unstarted, *self.unstarted.copy().values()][-_UNSTARTED_LISTED:]

    def never_waited_for(self) -> Counter[tuple[str, bytes]]:
        """How many requests of each operation and line. A compiled library may yet wait for its own."""
        plans = [
            *(plan for _, plan, _ in self._set_aside.copy().values()),
            *(entry.plan for entry in self.by_handle.copy().values() if entry.owner),
        ]
        return self._abandoned + Counter(map(_origin, plans))

    def _put_aside(self, entry: TrackedCall, handle: int) -> None:
        # An id comes again only when the object that had it is gone.
        if (gone := self._set_aside.pop(entry.owner, None)) is not None:
            self._abandoned[_origin(gone[1])] += 1
        loan, entry.loan = entry.loan, None
        if loan is not None:
            # The program may never wait for it, so others may use the buffer. It is still checked if the program does.
            loan.let_go()
        if entry.owner and len(self._set_aside) < _SET_ASIDE_KEPT:
            self._set_aside[entry.owner] = handle, entry.plan, loan
        entry.finish(None)

    def _thin_out(self) -> None:
        """Many programs never wait for their sends. The counters say all that a receiver needs of those."""
        for handle, entry in list(islice(self.by_handle.copy().items(), self._limit // 2)):
            if entry.plan.kind == SEND and self.by_handle.pop(handle, None) is not None:
                self._put_aside(entry, handle)
                if entry.kept:
                    self._orphans[handle] = entry
        self._limit = max(_MANY, 2 * len(self.by_handle))


def is_over(request: Any, status: Any = None) -> bool:
    """Asks without completing the request, so that its result or error is left for the program's own call.

    MPICH 5.0 does complete a persistent one. The program's call then finds it inactive, and needs this `status`.
    """
    try:
        return isinstance(request, _Grequest) or _is_complete(request, status)
    except MPI.Exception:
        return True


def restore_status(status: Any, address: int) -> None:
    ctypes.memmove(address, MPI._addressof(status), MPI._sizeof(MPI.Status))


def _origin(plan: KnownCall) -> tuple[str, bytes]:
    return plan.signature.spec.op, plan.site.place
