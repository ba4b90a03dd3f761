"""Puts a program's calls on the tracker's record: the general way, from which the hot path's routes are learned."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import mpi4py

from refcomm.intercept import routes
from refcomm.intercept.communicators import Communicator, Communicators
from refcomm.intercept.journal import PAGE, Flow
from refcomm.intercept.routes import Entry, Plan, Route
from refcomm.monitor.sites import is_own
from refcomm.monitor.tracker import Signature, Tracker
from refcomm.records.layout import BLOCKED, COLLECTIVE, ENTRY_WORDS, RECEIVED_WORD, RECV, SEND, SENT_WORD
from refcomm.records.model import Json

_KEPT = 2048
_MPI4PY_HELPERS = os.path.join(os.path.dirname(mpi4py.__file__), "util", "")


class Recorder:
    def __init__(self, tracker: Tracker, timeout: float) -> None:
        self.tracker = tracker
        self.groups = Communicators(tracker, timeout)
        self.is_active = True
        # Whether a second thread has made a call.
        self.is_shared = False
        self._thread = get_ident()
        self._words = tracker.writer.words
        self.leave = routes.build_leave(self)
        self.finish = routes.build_finish(self)
        self.block = routes.build_block(self)

    def stop(self) -> None:
        self.is_active = False
        self.groups.by_handle.clear()

    def route(
        self, group: Communicator, what: tuple[Any, ...], describe: Callable[[], Json], mode: int, kind: int, *to: int
    ) -> Route:
        """Find or make the route for a call. `what` tells its plan from the line's others; `to` is rank and tag."""
        frame = _program_frame(sys._getframe(1))
        key = (id(frame.f_code), frame.f_lasti, get_ident(), *what)
        self.is_shared |= key[2] != self._thread
        plan = group.plans.get(key)
        if plan is None:
            signature = Signature(describe(), group.rank, self.tracker.writer.text_limit)
            plan = Plan(group, signature, self.tracker.prepare(group.ledger, signature, frame).site, frame.f_code)
            _remember(group.plans, key, plan)
        route = group.routes.get((plan, mode, kind, *to))
        if route is None:
            route = Route(self, plan, mode, kind, *to)
            _remember(group.routes, (plan, mode, kind, *to), route)
        return route

    def shortcut(self, route: Route, frame: FrameType, key: tuple[Any, ...], value: object = None) -> Route:
        """Have a wrapper find a route, or `value`, under its own key, if its caller is the program's line."""
        if frame.f_code is route.plan.code:
            # A rank or a tag can be of a type that has no hash.
            with contextlib.suppress(TypeError):
                _remember(route.plan.group.routes, key, value or route)
        return route

    def enter(self, route: Route) -> Entry:
        plan, tracker = route.plan, self.tracker
        group, pairing = plan.group, plan.signature.balance
        self.is_shared |= get_ident() != self._thread
        with tracker.lock:
            entry = route.spares.pop() if route.spares else Entry(route)
            if route.kind != COLLECTIVE:
                group.ledger.messages += 1
            else:
                if len(group.journal.recent) >= PAGE:
                    group.journal.turn_page()
                group.journal.recent.append(plan)
            if route.kind == SEND:
                route.flow = self._count(plan, group.outbound, route.rank, route.tag, SENT_WORD)
                pairing = route.flow.count if route.flow else 0
            # A route that is used only once should not pay for a fast way.
            used_before = bool(entry.serial)
            tracker.enter(entry, route.mode, route.kind, route.peer, route.tag, pairing)
            entry.serial = tracker.calls
            texts = (plan.signature.position, plan.site.position)
            if used_before and route.texts != texts and not self.is_shared and (route.kind != SEND or route.flow):
                route.texts = texts
                route.begin = routes.build_begin(self, route)
            return entry

    def finish_slowly(self, entry: Entry, status: Any) -> None:
        with self.tracker.lock:
            if entry.route.kind == RECV:
                self.count_received(entry, status)
            if entry.beside is not None:
                self.tracker.leave(entry.beside)
            self.tracker.leave(entry)
        if entry.then is not None:
            entry.then()

    def count_received(self, entry: Entry, status: Any) -> None:
        """Where a status is needed and there is none, the message goes uncounted, which proves nothing false."""
        route, group = entry.route, entry.plan.group
        rank, tag = route.rank, route.tag
        if entry.needs_status:
            if status is None or (entry.cancelled and status.Is_cancelled()):
                return
            rank, tag = status.Get_source(), status.Get_tag()
        if 0 <= rank < len(group.peers) and tag >= 0:
            flow = self._count(entry.plan, group.inbound, rank, tag, RECEIVED_WORD)
            if flow is not None:
                flow.in_order &= entry.serial >= flow.latest
                flow.latest = entry.serial
                route.flow = None if route.is_wild else flow

    def fail(self, entry: Entry) -> None:
        with self.tracker.lock:
            self.tracker.leave(entry, failed=True)

    def withdraw(self, entry: Entry) -> None:
        """Take back a call that was refused before any other rank could see it."""
        group, flow = entry.plan.group, entry.route.flow
        with self.tracker.lock:
            if entry.route.kind == COLLECTIVE:
                self._words[group.ledger.row + SENT_WORD] = group.ledger.collectives = group.ledger.collectives - 1
                del group.journal.recent[-1:]
            elif flow is not None:
                self._words[flow.word] = flow.count = flow.count - 1
                flow.in_order = False
            self.tracker.leave(entry, failed=True)
            entry.words[entry.base : entry.base + ENTRY_WORDS] = memoryview(bytes(8 * ENTRY_WORDS)).cast("q")

    def unseen(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call of which all that can be recorded is that this rank is inside it."""
        if not self.is_active:
            return call(*args, **kwargs)
        entry = self.enter_unseen(name)
        try:
            return call(*args, **kwargs)
        finally:
            self.leave(entry)

    def enter_unseen(self, name: str) -> Entry:
        spec = {"op": name, "backend": "mpi", "unseen": "is not tracked"}
        return self.route(self.groups.unseen, (name,), lambda: spec, BLOCKED, COLLECTIVE).begin()

    def _count(self, plan: Plan, flows: dict[tuple[int, int], Flow], rank: int, tag: int, word: int) -> Flow | None:
        """None if the record has no room for a counter of this tag's own."""
        flow = flows.get((rank, tag))
        if flow is None:
            ledger, peer = plan.group.ledger, plan.group.peers[rank]
            with self.tracker.lock:
                self.tracker.count(ledger, peer, tag, word)
            if (row := ledger.channel_row(peer, tag)) is None:
                return None
            flow = flows[rank, tag] = Flow(row + word)
        self._words[flow.word] = flow.count = flow.count + 1
        if flow.plan is not plan:
            flow.turn(plan)
        return flow


def _program_frame(frame: FrameType) -> FrameType:
    # A line of pkl5 or of refcomm stands for many of the program's.
    while frame.f_back and (is_own(name := frame.f_code.co_filename) or name.startswith(_MPI4PY_HELPERS)):
        frame = frame.f_back
    return frame


def _remember(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= _KEPT:
        cache.clear()
    cache[key] = value
