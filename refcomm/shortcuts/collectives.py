"""The shortcut of a collective: `Group.run`, in one function."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from types import FrameType
from typing import Any

from refcomm import ops
from refcomm.algorithms.transfer import Buffers
from refcomm.buffers.adopt import adopt, adopt_all, adopt_root_list
from refcomm.buffers.dtypes import NATIVE
from refcomm.core.group import Group
from refcomm.core.plan import plan_barrier
from refcomm.ops import Op
from refcomm.records import layout
from refcomm.records.layout import BLOCKED, COLLECTIVE, ENDED_WORD, ENTRY_WORDS, STARTED_WORD
from refcomm.shortcuts import moves
from refcomm.transports.base import awaiting


def build(
    group: Group, op: Op, label: Any, reduce_op: Any, root: int | None, caller: FrameType, send: Any, recv: Any
) -> Callable[[Any, Any], bool] | None:
    """A shortcut for calls from `caller` on arrays like these, if there can be one."""
    is_root = group.rank == root
    inputs, outputs = _adopted(op, is_root, send, recv)
    if any(buffer.flat is None or buffer.dtype not in NATIVE.values() for buffer in (*inputs, *outputs)):
        return None
    if op is ops.BARRIER:
        plan = plan_barrier(group.setting, {})
    elif send is recv and op.reads != op.writes:
        return None
    else:
        splits = (None, None) if op is ops.ALL_TO_ALL_SINGLE else None
        plan = group.plan(op, inputs, outputs, label, reduce_op, root, splits)
    ballot, willing = group.ballot, group.may_block(plan)
    direct = moves.bind(op, plan, send, recv, willing and plan.checked, group.scratch)
    if direct is None:
        return None

    tracker, counters, watchdog, writer = group.tracker, group.counters, group.watchdog, group.tracker.writer
    with group.lock:
        entry = tracker.prepare(counters, plan, caller)
        tracker.renew_texts(plan, entry.site)
        texts = plan.position, entry.site.position
    constant = layout.ENTRY_CONSTANTS.pack(
        plan.balance, plan.fingerprint, *texts, -1, -1, counters.pg_id, COLLECTIVE, BLOCKED
    )
    seats = plan.ride.seats(send.shape) if plan.ride else ()
    vote = ballot.voter(plan.fingerprint, plan.balance, willing, seats) if plan.checked else None
    thread, oldest_text, spin = get_ident(), min(texts), group.progress.spin
    acquire, release, write_entry = group.lock.acquire, group.lock.release, layout.REPEATED_ENTRY.pack_into
    words, open_calls, end, counter = writer.words, tracker.open, tracker.end, counters.row + layout.SENT_WORD

    def shortcut(send: Any, recv: Any) -> bool:
        request = None
        try:
            # Faster than `with`. A signal handler may raise as any call returns, so `acquire` is inside the `try`.
            try:
                acquire()
                base, now = tracker.cursor, monotonic_ns()
                if group.busy or counters.failure or base in open_calls or get_ident() != thread:
                    return False
                if oldest_text < writer.text_floor:
                    group.shortcuts.clear()
                    return False
                # As Tracker.enter.
                tracker.cursor = base + ENTRY_WORDS if base + ENTRY_WORDS < end else tracker.first
                tracker.calls = serial = tracker.calls + 1
                counters.operations = op_id = counters.operations + 1
                counters.collectives = seq = counters.collectives + 1
                entry.words, entry.base, group.busy = words, base, True
                open_calls[base] = entry
                write_entry(words, 8 * base, serial, now, seq, counters.messages, op_id, constant, serial)
                words[counter] = seq
            finally:
                release()
            if vote is not None and not vote(send):
                if not (spin(ballot) and ballot.agreed and ballot.blocking == willing):
                    steps = group.steps(entry, plan, *_adopted(op, is_root, send, recv), willing, voted=True)
                    group.run_here(entry, steps, True)
                    return True
                now = monotonic_ns()
            if now > watchdog.fresh_until:
                group.catch_up()
            entry.words[entry.base + STARTED_WORD] = now
            request = direct(send, recv)
            if request is not None and not spin(request):
                group.run_here(entry, awaiting([request], send, recv, direct), True)
                return True
            try:
                acquire()
                if group.queue or entry.words is not words:
                    group.retire(entry, True, False)
                else:
                    words[entry.base + ENDED_WORD] = monotonic_ns()
                    del open_calls[entry.base]
                    group.busy = False
            finally:
                release()
            return True
        except BaseException as raised:
            group.give_up(entry, raised, (send, recv, request, direct), True)
            raise

    return shortcut


def _adopted(op: Op, is_root: bool, send: Any, recv: Any) -> tuple[Buffers, Buffers]:
    """Raises wherever the public function would."""

    def side(arrays: Any, name: str) -> Buffers:
        if op.pattern in ("gather", "scatter") and ops.names_a_list(name):
            return adopt_root_list(arrays, name, is_root, True)
        return adopt_all(arrays, name, True) if ops.names_a_list(name) else (adopt(arrays, name, True),) if name else ()

    return side(send, op.reads), side(recv, op.writes)
