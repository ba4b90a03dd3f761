"""Begins and ends a program's calls on the tracker, and keeps what the comparison at the job's end needs of them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from mpi4py import MPI

from refcomm.analysis.transfers import RAW
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.history import PAGE, Flow, Origin, PeerAndTag
from refcomm.records import layout
from refcomm.records.layout import COLLECTIVE, POLLED, RECEIVED_WORD, RECV, SEND, SENT_WORD
from refcomm.tracker.entries import CallRecord, Signature
from refcomm.tracker.sites import Site
from refcomm.tracker.tracker import Tracker
from refcomm.verify.lines import with_lines
from refcomm.verify.loans import Loan

_MAX_TAG = (1 << 31) - 1
_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
_TRUNCATED = (MPI.ERR_TRUNCATE, MPI.ERR_IN_STATUS)


class KnownCall(Origin):
    """One kind of call, from one line and thread."""

    __slots__ = ("beside", "group", "inspected", "kind", "mode", "tracker")
    # The sending half, if this is the receiving half of a Sendrecv.
    beside: KnownCall

    def __init__(
        self, tracker: Tracker, group: Communicator, signature: Signature, site: Site, mode: int, kind: int
    ) -> None:
        self.tracker, self.group, self.mode, self.kind = tracker, group, mode, kind
        self.signature, self.site, self.dtype = signature, site, sys.intern(signature.fields.get("dtype", RAW))
        self.layouts = (None, None)
        # Whether its buffers have been found to be in order, so that later calls need not be looked at.
        self.inspected = False

    def begin(self) -> TrackedCall:
        """For a collective."""
        group, entry = self.group, TrackedCall()
        entry.plan, recent = self, group.history.recent
        if len(recent) >= PAGE:
            group.history.turn_page()
        recent.append(self)
        self.tracker.begin(entry, group.counters, self.signature, self.site, self.mode)
        return entry

    def begin_message(self, rank: Any, tag: Any) -> TrackedCall | None:
        """Takes the program's rank and tag, and gives None if `address` does."""
        group = self.group
        if type(rank) is int and type(tag) is int and 0 <= rank < len(group.peers) and 0 <= tag <= _MAX_TAG:
            entry, peer = TrackedCall(), group.peers[rank]
        elif channel := self.address(rank, tag):
            entry, (rank, tag) = TrackedCall(), channel
            entry.needs_status, peer = min(channel) < 0, rank if rank < 0 else group.peers[rank]
        else:
            return None
        entry.plan, entry.channel = self, (rank, tag)
        flow = self.count(group.outbound, entry.channel, SENT_WORD) if self.kind == SEND else None
        entry.began = self.tracker.begin(
            entry, group.counters, self.signature, self.site, self.mode, self.kind, peer, tag, flow.count if flow else 0
        )
        return entry

    def address(self, rank: Any, tag: Any) -> PeerAndTag | None:
        """None for PROC_NULL, and for what MPI will refuse."""
        try:
            rank, tag = operator.index(rank), operator.index(tag)
        except TypeError:
            return None
        if rank == _ANY_SOURCE and self.kind == RECV:
            rank = layout.ANY_SOURCE
        elif not 0 <= rank < len(self.group.peers):
            return None
        if tag == _ANY_TAG and self.kind == RECV:
            return rank, layout.ANY_TAG
        return (rank, tag) if 0 <= tag <= _MAX_TAG else None

    def count(self, flows: dict[PeerAndTag, Flow], channel: PeerAndTag, word: int) -> Flow | None:
        """None if the record has no room for a counter of this tag's own."""
        count = self.tracker.count(self.group.counters, self.group.peers[channel[0]], channel[1], word)
        if not count:
            return None
        flow = flows.get(channel) or flows.setdefault(channel, Flow())
        flow.count = count
        if flow.origin is not self:
            flow.turn(self)
        return flow


class CallByLines(KnownCall):
    """A collective under the `lines` check, which tells a helper's callers apart."""

    __slots__ = ("_variants",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._variants: dict[Signature, KnownCall] = {}

    def begin(self) -> TrackedCall:
        if (variant := self._variants.get(signature := with_lines(self.signature, self.site))) is None:
            variant = KnownCall(self.tracker, self.group, signature, self.site, self.mode, self.kind)
            self._variants[signature] = variant
        return variant.begin()


class TrackedCall(CallRecord):
    """An open call, and for a nonblocking one the state of its request."""

    __slots__ = ("began", "channel", "owner", "plan")
    plan: KnownCall
    # For a message.
    channel: PeerAndTag
    began: int
    # The id of the request's Python object, or 0 for a compiled library's request.
    owner: int
    # Whether only a status can say which message was received, if any.
    needs_status = False
    cancelled = False
    # What is due on completion.
    then: Callable[[], object] | None = None
    # The program's request and the buffers that mpi4py does not hold, which MPI needs even if the program drops them.
    kept: Any = None
    loan: Loan | None = None
    # For the making of a persistent collective: the checks before each start.
    verify: Callable[[], Loan | None] | None = None

    def finish(self, status: Any) -> None:
        """End a call that has done its work. Without a status that is needed, a message goes uncounted."""
        plan = self.plan
        if plan.kind == RECV and (channel := self._matched(status) if self.needs_status else self.channel):
            if channel != self.channel and self.is_open:
                plan.tracker.resolve(self, plan.group.peers[channel[0]], channel[1])
            flow = plan.count(plan.group.inbound, channel, RECEIVED_WORD)
            if flow is not None:
                flow.in_order &= self.began >= flow.latest
                flow.latest = self.began
        plan.tracker.end(self)
        if self.loan is not None:
            self.loan.end()
        if self.then is not None:
            self.then()

    def _matched(self, status: Any) -> PeerAndTag | None:
        if status is None or (self.cancelled and status.Is_cancelled()):
            return None
        rank, tag = status.source, status.tag
        return (rank, tag) if 0 <= rank < len(self.plan.group.peers) and tag >= 0 else None

    def note_poll(self) -> None:
        """The program has asked about the call, which is not complete."""
        self.polled = monotonic_ns()
        if self.mode != POLLED:
            self.plan.tracker.watch(self, POLLED, True)

    def note_error(self, error: BaseException) -> None:
        if self.loan is not None:
            self.loan.end(is_complete=False)
            if isinstance(error, MPI.Exception) and error.Get_error_class() in _TRUNCATED:
                self.loan.on_truncation()

    def abandon(self) -> None:
        """End a send or receive that has failed. Later messages can no longer be paired by their numbers."""
        group = self.plan.group
        for flow in (group.inbound if self.plan.kind == RECV else group.outbound).copy().values():
            flow.in_order = False
        self.plan.tracker.end(self, failed=True)

    def withdraw(self) -> None:
        """Take back a call that was refused before any other rank could see it."""
        group, tracker = self.plan.group, self.plan.tracker
        if self.plan.kind == COLLECTIVE:
            del group.history.recent[-1:]
        elif flow := group.outbound.get(self.channel):
            flow.count = tracker.count(group.counters, group.peers[self.channel[0]], self.channel[1], SENT_WORD, -1)
            flow.in_order = False
        tracker.withdraw(self)
