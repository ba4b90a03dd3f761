"""Writes a program's calls into the tracker's record, with all that is constant looked up beforehand."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from types import CodeType, FrameType
from typing import Any

import mpi4py

from refcomm.analysis.transfers import RAW
from refcomm.intercept.communicators import Communicator, Communicators
from refcomm.intercept.journal import Flow
from refcomm.monitor.sites import Site, is_own
from refcomm.monitor.tracker import Signature, Ticket, Tracker
from refcomm.records import layout
from refcomm.records.layout import BLOCKED, COLLECTIVE, ENDED_WORD, ENTRY_WORDS, RECEIVED_WORD, SENT_WORD
from refcomm.records.model import Json

_PLANS_KEPT = 2048
_MPI4PY_HELPERS = os.path.join(os.path.dirname(mpi4py.__file__), "util", "")


class Plan:
    """One kind of call, from one line and thread."""

    __slots__ = ("code", "dtype", "fingerprint", "group", "ledger", "signature", "site", "spares", "thread")

    def __init__(self, group: Communicator, signature: Signature, site: Site, code: CodeType) -> None:
        self.group, self.ledger = group, group.ledger
        self.signature, self.fingerprint = signature, signature.fingerprint
        self.site = site
        # This keeps the code object's id, which is in the plan's key, from being given to another.
        self.code = code
        self.thread = get_ident()
        self.dtype: str = sys.intern(signature.spec.get("dtype", RAW))
        # Tickets whose calls have ended.
        self.spares: list[Entry] = []


class Entry(Ticket):
    __slots__ = ("plan",)
    plan: Plan


class Recorder:
    """`enter` and `leave` do what the tracker's methods of those names do, in less time, and take the lock."""

    def __init__(self, tracker: Tracker, timeout: float) -> None:
        self.tracker = tracker
        self.groups = Communicators(tracker, timeout)
        self.is_active = True
        self.enter = _build_enter(tracker)
        self.leave = _build_leave(tracker)

    def stop(self) -> None:
        self.is_active = False
        self.groups.by_handle.clear()

    def plan(self, group: Communicator, frame: FrameType, what: object, describe: Callable[[], Json]) -> Plan:
        """Find or make a plan. The hot paths look in `group.plans` themselves, with the same key."""
        # A line of pkl5 or of refcomm stands for many of the program's.
        while frame.f_back and (is_own(name := frame.f_code.co_filename) or name.startswith(_MPI4PY_HELPERS)):
            frame = frame.f_back
        key = (id(frame.f_code), frame.f_lasti, get_ident(), what)
        plan = group.plans.get(key)
        if plan is None:
            if len(group.plans) >= _PLANS_KEPT:
                group.plans.clear()
            signature = Signature(describe(), group.rank, self.tracker.writer.text_limit)
            site = self.tracker.prepare(group.ledger, signature, frame).site
            plan = group.plans[key] = Plan(group, signature, site, frame.f_code)
        return plan

    def fail(self, entry: Entry) -> None:
        with self.tracker.lock:
            self.tracker.leave(entry, failed=True)

    def withdraw(self, entry: Entry) -> None:
        """Take back a call that was refused before any other rank could see it."""
        group, words, base = entry.plan.group, entry.words, entry.base
        with self.tracker.lock:
            if entry.read("kind") == COLLECTIVE:
                group.ledger.collectives -= 1
                self.tracker.writer.words[group.ledger.row + SENT_WORD] = group.ledger.collectives
                del group.journal.recent[-1:]
            self.tracker.leave(entry, failed=True)
            words[base : base + ENTRY_WORDS] = memoryview(bytes(8 * ENTRY_WORDS)).cast("q")

    def open_flow(self, plan: Plan, rank: int, tag: int, word: int) -> int:
        """Count a message whose peer and tag have no flow yet. Returns its number, or 0 if it has none."""
        group = plan.group
        with self.tracker.lock:
            peer = group.peers[rank]
            number = self.tracker.count(group.ledger, peer, tag, word)
            if (row := group.ledger.channel_row(peer, tag)) is not None:
                flow = (group.inbound if word == RECEIVED_WORD else group.outbound)[rank, tag] = Flow(row + word)
                flow.turn(plan, number)
            return number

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
        plan = self.plan(self.groups.own, sys._getframe(1), name, lambda: spec)
        return self.enter(plan, BLOCKED, COLLECTIVE, -1, -1, 0)


def _build_enter(tracker: Tracker) -> Callable[[Plan, int, int, int, int, int], Entry]:
    writer, open_calls, first, end = tracker.writer, tracker.open, tracker.first, tracker.end
    words, write_entry = writer.words, layout.NEW_ENTRY.pack_into
    acquire, release = tracker.lock.acquire, tracker.lock.release

    def enter(plan: Plan, mode: int, kind: int, peer: int, tag: int, pairing: int) -> Entry:
        ledger = plan.ledger
        if plan.spares:
            entry = plan.spares.pop()
        else:
            entry = Entry()
            entry.plan, entry.ledger, entry.signature, entry.site = plan, ledger, plan.signature, plan.site
        acquire()
        try:
            base, floor, spec, site = tracker.cursor, writer.text_floor, plan.signature.position, plan.site.position
            if kind:
                ledger.messages += 1
            if spec < floor or site < floor or base in open_calls:
                tracker.enter(entry, mode, kind, peer, tag, pairing)
                return entry
            tracker.cursor = base + ENTRY_WORDS if base + ENTRY_WORDS < end else first
            tracker.calls = serial = tracker.calls + 1
            ledger.operations = op_id = ledger.operations + 1
            if not kind:
                ledger.collectives += 1
            write_entry(
                words, 8 * base, serial, monotonic_ns(), ledger.collectives, ledger.messages, op_id, pairing,
                plan.fingerprint, spec, site, peer, tag, ledger.pg_id, kind, mode, serial,
            )  # fmt: skip
            if not kind:
                words[ledger.row + SENT_WORD] = ledger.collectives
            entry.words, entry.base = words, base
            open_calls[base] = entry
            return entry
        finally:
            release()

    return enter


def _build_leave(tracker: Tracker) -> Callable[[Entry], None]:
    words, open_calls = tracker.writer.words, tracker.open
    acquire, release = tracker.lock.acquire, tracker.lock.release

    def leave(entry: Entry) -> None:
        acquire()
        try:
            if entry.words is words:
                words[entry.base + ENDED_WORD] = monotonic_ns()
                del open_calls[entry.base]
            else:
                tracker.leave(entry)
        finally:
            release()
        entry.plan.spares.append(entry)

    return leave
