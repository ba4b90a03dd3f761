"""The program's requests that have not been completed, found by their handle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

from mpi4py import MPI

from refcomm.intercept.recorder import Entry, Plan, Recorder
from refcomm.records.layout import RECEIVED_WORD, SEND

_MANY = 1024
_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG


class Posted:
    """One request. For a receive, `source` and `tag` are as the program gave them."""

    __slots__ = ("beside", "cancelled", "entry", "owner", "source", "tag", "then")

    def __init__(self, entry: Entry, source: int | None = None, tag: int = 0) -> None:
        self.entry = entry
        self.source, self.tag = source, tag
        self.owner = 0
        self.cancelled = False
        # The sending half of an Isendrecv.
        self.beside: Entry | None = None
        self.then: Callable[[], object] | None = None

    @property
    def needs_status(self) -> bool:
        return self.source is not None and (self.cancelled or self.source == _ANY_SOURCE or self.tag == _ANY_TAG)


class Pending:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._leave = recorder.leave
        self._words = recorder.tracker.writer.words
        self._limit = _MANY
        self.by_handle: dict[int, Posted] = {}
        # Requests that are no longer followed and have not been waited for, by the id of their Python object.
        self.set_aside: dict[int, Plan] = {}
        self._abandoned: Counter[tuple[str, bytes]] = Counter()
        # For each persistent request, what records a start of it, and what is due when it is freed.
        self.persistent: dict[int, tuple[Callable[[], Posted], Callable[[], None]]] = {}
        # For each thread that waits for any of several requests, how many more than one those are.
        self.alternatives: dict[int, int] = {}

    def add(self, request: Any, posted: Posted) -> None:
        posted.owner, handle = id(request), request.handle
        # MPI gives one handle to all requests that were complete at once.
        if (earlier := self.by_handle.pop(handle, None)) is not None:
            self._put_aside(earlier)
        self.by_handle[handle] = posted
        if len(self.by_handle) > self._limit:
            self._thin_out()

    def keep(self, request: Any, start: Callable[[], Posted], on_free: Callable[[], None]) -> None:
        self.persistent[request.handle] = (start, on_free)

    def take(self, request: Any, handle: int) -> Posted | None:
        """Stop following a request. It is taken before MPI frees its handle, which another thread may get at once."""
        posted = self.by_handle.pop(handle, None)
        if posted is not None and posted.owner == id(request):
            return posted
        # Unless it was set aside, it is a copy of the program's request.
        if self.set_aside.pop(id(request), None) and posted is not None:
            self.by_handle[handle] = posted
            return None
        return posted

    def finish(self, posted: Posted, status: Any = None) -> None:
        """`status` is needed only where the request says so. Without it, the message goes uncounted."""
        if posted.source is not None:
            if not posted.needs_status:
                self.count_received(posted.entry, posted.source, posted.tag)
            elif status is not None and not (posted.cancelled and status.Is_cancelled()):
                self.count_received(posted.entry, status.Get_source(), status.Get_tag())
            if posted.beside is not None:
                self._leave(posted.beside)
        self._leave(posted.entry)
        if posted.then is not None:
            posted.then()

    def count_received(self, entry: Entry, source: int, tag: int) -> None:
        plan = entry.plan
        flow = plan.group.inbound.get((source, tag))
        if flow is None:
            if not (0 <= source < len(plan.group.peers) and tag >= 0):
                return
            self._recorder.open_flow(plan, source, tag, RECEIVED_WORD)
            if (flow := plan.group.inbound.get((source, tag))) is None:
                return
        else:
            # No other thread can run within this statement, which calls nothing.
            self._words[flow.word] = number = self._words[flow.word] + 1
            if flow.dtype is not plan.dtype or flow.thread != plan.thread:
                flow.turn(plan, number)
        serial = entry.words[entry.base]
        if serial < flow.latest:
            flow.in_order = False
        flow.latest = serial

    def never_waited_for(self) -> Counter[tuple[str, bytes]]:
        """How many requests of each operation and line."""
        plans = [*self.set_aside.values(), *(posted.entry.plan for posted in list(self.by_handle.values()))]
        return self._abandoned + Counter(map(_origin, plans))

    def _put_aside(self, posted: Posted) -> None:
        plan = posted.entry.plan
        # An id comes again only when the object that had it is gone.
        if (gone := self.set_aside.get(posted.owner)) is not None:
            self._abandoned[_origin(gone)] += 1
        self.set_aside[posted.owner] = plan
        self.finish(posted)

    def _thin_out(self) -> None:
        """Many programs never wait for their sends. The counters say all that a receiver needs of those."""
        for handle, posted in list(islice(self.by_handle.copy().items(), self._limit // 2)):
            if posted.entry.read("kind") == SEND and self.by_handle.pop(handle, None) is not None:
                self._put_aside(posted)
        self._limit = max(_MANY, 2 * len(self.by_handle))


def _origin(plan: Plan) -> tuple[str, bytes]:
    return plan.signature.spec["op"], plan.site.place
