"""Puts a program's calls on the tracker's record: the general way, from which the hot path's plans are learned."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import mpi4py

from refcomm.integrations.mpi4py import plans
from refcomm.integrations.mpi4py.communicators import Communicator, Communicators
from refcomm.integrations.mpi4py.history import PAGE, Flow, PeerAndTag
from refcomm.integrations.mpi4py.plans import KnownCall, TrackedCall
from refcomm.records.layout import BLOCKED, COLLECTIVE, ENTRY_WORDS, RECEIVED_WORD, RECV, SEND, SENT_WORD
from refcomm.records.model import Json
from refcomm.tracker.sites import is_own
from refcomm.tracker.tracker import Signature, Tracker

_PLANS_KEPT = 2048
_MPI4PY_HELPERS = os.path.join(os.path.dirname(mpi4py.__file__), "util", "")
# A generator that is never started, for a frame that stands for no line.
_NO_CALLER = eval(compile("(_ for _ in ())", "<atexit or C code>", "eval"))


class Interceptor:
    def __init__(self, tracker: Tracker, timeout: float) -> None:
        self.tracker = tracker
        self.groups = Communicators(tracker, timeout)
        self.is_active = True
        # Whether a second thread has made a call.
        self.is_shared = False
        self._thread = get_ident()
        self._words = tracker.writer.words
        self.leave = plans.build_leave(self)
        self.finish = plans.build_finish(self)
        self.block = plans.build_block(self)

    def stop(self) -> None:
        self.is_active = False
        self.groups.by_handle.clear()

    def plan(
        self, group: Communicator, what: tuple[Any, ...], describe: Callable[[], Json], mode: int, kind: int
    ) -> KnownCall:
        """Find or make the plan for a call. `what` tells it from its line's others.

        A wrapper that the program's own line has called finds it under the same key, without coming here.
        """
        frame = _program_frame()
        key = (id(frame.f_code), frame.f_lasti, get_ident(), *what)
        self.is_shared |= key[2] != self._thread
        plan = group.plans.get(key)
        if plan is None:
            signature = Signature(describe(), group.rank, self.tracker.writer.text_limit)
            site = self.tracker.prepare(group.counters, signature, frame).site
            if len(group.plans) >= _PLANS_KEPT:
                group.plans.clear()
            plan = group.plans[key] = KnownCall(self, group, signature, site, frame.f_code, mode, kind)
        return plan

    def enter(self, plan: KnownCall, *to: Any) -> TrackedCall | None:
        """What `KnownCall.begin` does, at first and whenever its fast way cannot."""
        channel = plan.address(*to) if to else (-1, -1)
        return channel and self.enter_at(plan, channel)

    def enter_at(self, plan: KnownCall, channel: PeerAndTag) -> TrackedCall:
        tracker, group, pairing = self.tracker, plan.group, plan.signature.balance
        self.is_shared |= get_ident() != self._thread
        with tracker.lock:
            entry = plan.spares.pop() if plan.spares else TrackedCall(plan)
            if plan.kind == COLLECTIVE:
                if len(group.history.recent) >= PAGE:
                    group.history.turn_page()
                group.history.recent.append(plan)
            else:
                group.counters.messages += 1
                entry.channel, entry.needs_status = channel, min(channel) < 0
                pairing = self.count_sent(plan, channel) if plan.kind == SEND else 0
            # A plan that is used only once should not pay for a fast way.
            used_before = bool(entry.serial)
            tracker.enter(entry, plan.mode, plan.kind, group.peer(channel[0]), channel[1], pairing)
            entry.serial = tracker.calls
            texts = (plan.signature.position, plan.site.position)
            if used_before and plan.texts != texts and not self.is_shared:
                plan.texts = texts
                plan.begin = plans.build_begin(self, plan)
            return entry

    def count_sent(self, plan: KnownCall, channel: PeerAndTag) -> int:
        """The message's number on its channel, or 0 if that is not known."""
        flow = self._count(plan, plan.group.outbound, *channel, SENT_WORD)
        return flow.count if flow else 0

    def finish_slowly(self, entry: TrackedCall, status: Any) -> None:
        with self.tracker.lock:
            if entry.plan.kind == RECV:
                self.count_received(entry, status)
            if entry.beside is not None:
                self.tracker.leave(entry.beside)
            self.tracker.leave(entry)
        if entry.then is not None:
            entry.then()

    def count_received(self, entry: TrackedCall, status: Any) -> None:
        """Where a status is needed and there is none, the message goes uncounted, which proves nothing false."""
        group, (rank, tag) = entry.plan.group, entry.channel
        if entry.needs_status:
            if status is None or (entry.cancelled and status.Is_cancelled()):
                return
            rank, tag = status.Get_source(), status.Get_tag()
        if 0 <= rank < len(group.peers) and tag >= 0:
            flow = self._count(entry.plan, group.inbound, rank, tag, RECEIVED_WORD)
            if flow is not None:
                flow.in_order &= entry.serial >= flow.latest
                flow.latest = entry.serial

    def fail(self, entry: TrackedCall) -> None:
        with self.tracker.lock:
            self.tracker.leave(entry, failed=True)

    def withdraw(self, entry: TrackedCall) -> None:
        """Take back a call that was refused before any other rank could see it."""
        group = entry.plan.group
        with self.tracker.lock:
            if entry.plan.kind == COLLECTIVE:
                self._words[group.counters.row + SENT_WORD] = group.counters.collectives = (
                    group.counters.collectives - 1
                )
                del group.history.recent[-1:]
            elif flow := group.outbound.get(entry.channel):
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

    def enter_unseen(self, name: str) -> TrackedCall:
        spec = {"op": name, "backend": "mpi", "unseen": "is not tracked"}
        entry: TrackedCall = self.plan(self.groups.unseen, (name,), lambda: spec, BLOCKED, COLLECTIVE).begin()
        return entry

    def _count(self, plan: KnownCall, flows: dict[PeerAndTag, Flow], rank: int, tag: int, word: int) -> Flow | None:
        """None if the record has no room for a counter of this tag's own."""
        flow = flows.get((rank, tag))
        if flow is None:
            counters, peer = plan.group.counters, plan.group.peers[rank]
            with self.tracker.lock:
                self.tracker.count(counters, peer, tag, word)
            if (row := counters.channel_row(peer, tag)) is None:
                return None
            flow = flows[rank, tag] = Flow(row + word)
        self._words[flow.word] = flow.count = flow.count + 1
        if flow.plan is not plan:
            flow.turn(plan)
        return flow


def caller(depth: int) -> FrameType:
    """As `sys._getframe`, but there may be no such frame: `atexit.register(comm.Barrier)` makes the call from C."""
    try:
        return sys._getframe(depth + 1)
    except ValueError:
        return _NO_CALLER.gi_frame  # type: ignore[no-any-return]


def _program_frame() -> FrameType:
    frame = sys._getframe(2)
    # A line of pkl5 or of refcomm stands for many of the program's.
    while is_own(name := frame.f_code.co_filename) or name.startswith(_MPI4PY_HELPERS):
        frame = frame.f_back or _NO_CALLER.gi_frame
    return frame
