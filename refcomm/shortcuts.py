"""A faster way through `Group.run` for the calls of an inner loop.

For a small array, the objects, generators and method calls of the general path cost several times what MPI
does. So a synchronous collective on dense NumPy arrays, made again from the same line, runs as one function in
which all that is constant has been looked up. It writes the same entry and casts the same vote, and it hands the
call to the general path at the first thing that is out of the ordinary.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from time import monotonic_ns
from types import FrameType
from typing import Any

from numpy import may_share_memory, ndarray

from refcomm.backends.base import Direct, Request, Steps
from refcomm.buffers.adopt import adopt
from refcomm.monitor.sites import is_own
from refcomm.ops import Op
from refcomm.planning import Plan
from refcomm.process_group import Group
from refcomm.records import layout
from refcomm.records.layout import BLOCKED, COLLECTIVE, ENDED_WORD, ENTRY_WORDS, STARTED_WORD

Shortcut = Callable[[Any, Any], bool]

_KEPT = 1024


def repeat(group: Group, op: Op, send: Any, recv: Any, label: Any, reduce_op: Any, root: int | None) -> bool:
    """Run the call and return True, or do nothing and return False. The caller is a public function."""
    if type(send) is not ndarray or not send.flags.carray:
        return False
    try:
        frame = _getframe(2)
        key: object = (id(frame.f_code), frame.f_lasti, op, label, reduce_op, root, send.dtype, send.shape)
        if recv is not send:
            if type(recv) is not ndarray or not recv.flags.carray or may_share_memory(send, recv):
                return False
            key = (key, recv.dtype, recv.shape)
        shortcut = group.shortcuts.get(key) or _learn(group, key, frame, op, send, recv, label, reduce_op, root)
    except (TypeError, ValueError):
        # The general path reports bad arguments.
        return False
    return shortcut(send, recv)


def _learn(
    group: Group,
    key: object,
    frame: FrameType,
    op: Op,
    send: Any,
    recv: Any,
    label: Any,
    reduce_op: Any,
    root: int | None,
) -> Shortcut:
    if len(group.shortcuts) >= _KEPT:
        group.shortcuts.clear()
    inputs, outputs = (adopt(send, op.reads, False),), (adopt(recv, op.writes, True),)
    dense = inputs[0].flat is not None and outputs[0].flat is not None and (send is not recv or op.reads == op.writes)
    # A frame of refcomm's own stands for many of the user's lines.
    if not dense or not group.may_block or is_own(frame.f_code.co_filename):
        group.shortcuts[key] = _decline
        return _decline

    def on_second_use(send: Any, recv: Any) -> bool:
        splits = (None, None) if op.pattern == "all_to_all" else None
        inputs, outputs = (adopt(send, op.reads, False),), (adopt(recv, op.writes, True),)
        plan = group.plan(op, inputs, outputs, label, reduce_op, root, splits)
        direct = plan.bind(send) if plan.bind else None
        # Called through `repeat` and a public function.
        group.shortcuts[key] = build(group, op, plan, direct, _getframe(3)) if direct else _decline
        return False

    # A call whose label or shape never comes again should not pay for a shortcut.
    group.shortcuts[key] = on_second_use
    return _decline


def _decline(send: Any, recv: Any) -> bool:
    return False


def _awaiting(request: Request, *buffers: object) -> Steps:
    yield request


def build(group: Group, op: Op, plan: Plan, direct: Direct, caller: FrameType) -> Shortcut:
    tracker, ledger, watchdog, writer = group.tracker, group.ledger, group.watchdog, group.tracker.writer
    with group.lock:
        ticket = tracker.prepare(ledger, plan, caller)
        tracker.renew_texts(plan, ticket.site)
        texts = plan.position, ticket.site.position
    oldest_text, constant = (
        min(texts),
        layout.ENTRY_CONSTANTS.pack(0, plan.fingerprint, *texts, -1, -1, ledger.pg_id, COLLECTIVE, BLOCKED),
    )
    thread, vote = get_ident(), group.ballot.voter(plan.fingerprint)
    acquire, release, write_entry = group.lock.acquire, group.lock.release, layout.REPEATED_ENTRY.pack_into
    words, open_calls, end, counter = writer.words, tracker.open, tracker.end, ledger.row + layout.SENT_WORD

    def shortcut(send: Any, recv: Any) -> bool:
        acquire()
        try:
            base = tracker.cursor
            if group.busy or ledger.failure or base in open_calls or get_ident() != thread:
                return False
            if oldest_text < writer.text_floor:
                group.shortcuts.clear()
                return False
            # As Tracker.enter.
            tracker.cursor = base + ENTRY_WORDS if base + ENTRY_WORDS < end else tracker.first
            tracker.calls = serial = tracker.calls + 1
            ledger.operations = op_id = ledger.operations + 1
            ledger.collectives = seq = ledger.collectives + 1
            write_entry(words, 8 * base, serial, now := monotonic_ns(), seq, ledger.messages, op_id, constant, serial)
            words[counter], ticket.words, ticket.base = seq, words, base
            open_calls[base] = ticket
            group.busy = True
        finally:
            release()
        try:
            if quick := vote():
                if now > watchdog.fresh_until:
                    group.catch_up()
                ticket.words[ticket.base + STARTED_WORD] = now
                request = direct(send, recv)
        except BaseException as raised:
            group.give_up(ticket, raised, (send, recv), True)
        if not quick:
            inputs, outputs = (adopt(send, op.reads, False),), (adopt(recv, op.writes, True),)
            group.run_here(ticket, group.steps(ticket, plan, inputs, outputs, True, voted=True), True)
            return True
        if request is not None:
            group.run_here(ticket, _awaiting(request, send, recv), True)
            return True
        acquire()
        try:
            if group.queue or ticket.words is not words:
                group.retire(ticket, True, False)
            else:
                words[ticket.base + ENDED_WORD] = monotonic_ns()
                del open_calls[ticket.base]
                group.busy = False
        finally:
            release()
        return True

    # This keeps the code object's id, which is in the key, from being given to another.
    shortcut.code = caller.f_code  # type: ignore[attr-defined]
    return shortcut
