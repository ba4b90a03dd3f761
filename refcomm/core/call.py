"""A call from the moment that it has been numbered: run on its caller's stack, or left pending if it has to wait.

Like the tracker, this takes no lock, since a finalizer or a signal handler may call refcomm between any two steps.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from typing import Any

from refcomm.analysis.stalls import STALL_AGE
from refcomm.core.collector import pause_collector, resume_collector
from refcomm.core.context import Context
from refcomm.core.progress import keep_for_ever
from refcomm.errors import DistBackendError, DistError
from refcomm.records.layout import BLOCKED, BOUNDED, COLLECTIVE, POLLED
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import CallRecord
from refcomm.transports.base import Check, Never, Request
from refcomm.watchdog.threads import is_own_thread

# How deep the user's frame lies at the least: above a group's method are a public function and its helper.
CALLER = 4
_FOR_EVER = 1 << 62


class Abandoned(Exception):
    """The peers gave up on a call before this rank came to it."""


class Queue:
    """A group's collectives, which run one at a time in the order of their numbers."""

    def __init__(self, context: Context, counters: GroupCounters, check: Check) -> None:
        self._context, self._counters, self.check = context, counters, check
        self.turn = counters.collectives + 1
        # By number. A call that runs on its caller's stack is not among them.
        self.pending: dict[int, Call] = {}

    def head(self) -> Call | None:
        if self._counters.failure is None:
            return self.pending.get(self.turn)
        # On a broken group they only fail, and one that was interrupted may have left a gap.
        return (
            next(iter(self.pending.copy().values()), None) if self.turn not in self.pending else self.pending[self.turn]
        )

    def wake_head(self) -> None:
        if (head := self.head()) is not None:
            head.turn = time.monotonic_ns()
            self._context.progress.add(head)

    def refuse_reentry(self, seq: float = math.inf) -> None:
        """A finalizer's or a handler's collective would wait for ever behind one that it has interrupted."""
        thread, head = get_ident(), self.head()
        is_blocked = head is not None and head.is_stepping and head.thread == thread
        if not is_blocked and len(self.pending) <= self._counters.collectives - self.turn:
            own = [
                call for call in self._context.tracker.open_entries() if call.site.thread == thread and call.seq < seq
            ]
            is_blocked = any(
                call.counters is self._counters and call.kind == COLLECTIVE and call.seq not in self.pending
                for call in own
            )
        if is_blocked:
            raise DistBackendError(
                f"a collective on {self._counters.about} was called or awaited inside another on the same thread, as "
                "from a signal handler or a finalizer. Let that set a flag, and make the call from the program's loop"
            )


class Call(CallRecord):
    """One that ends on its caller's stack is only its entry. One that must wait, or has raised, gets the rest."""

    __slots__ = ("__weakref__", "context", "kept", "queue", "source")
    context: Context
    # None for a message.
    queue: Queue | None
    # What its steps need to stay alive.
    kept: object
    # For a receive, the sender's global rank.
    source: int

    steps: Iterator[Request] | None = None
    request: Request | None = None
    is_done = False
    error: BaseException | None = None
    # The arrays that it writes, as they were passed.
    outputs: Sequence[Any] = ()
    # The thread that is advancing it, if any, and whether that is between two requests, where nothing may enter.
    thread = 0
    is_stepping = False
    # Called once it has ended.
    callbacks: tuple[Callable[[], object], ...] = ()
    # Whoever holds its future may be waiting where refcomm cannot see.
    has_future = False
    # Whether the program has asked for its end. Only the `buffers` check needs to know.
    is_asked_about = False
    _may_block = False
    _steps_taken = 0
    _waiters = 0
    _is_watched = False
    # A wait that begins before this moment carries on from the last one.
    resumes_until = 0.0

    def attach(self, context: Context, queue: Queue | None, kept: object) -> Call:
        self.context, self.queue, self.kept = context, queue, kept
        return self

    def pend(self, steps: Iterator[Request], request: Request | None, async_op: bool) -> Call:
        """Go on with a call that has to wait for `request`, or without one for its turn."""
        self.request = request
        if async_op:
            self.steps = steps
            self._enqueue()
            return self
        # Once it has begun, a collective may block inside the library, which only its own thread may do.
        self._may_block = request is not None and self.queue is not None
        self.thread = get_ident() if request is not None else 0
        # The wait began with the call, so the record must not start it afresh.
        self._is_watched, self.resumes_until = True, math.inf
        try:
            self.steps = steps
            self._enqueue()
            resume_collector()
            self.wait()
        except BaseException as raised:
            # The program owns its arrays again, so the call must stop.
            if not self.is_done and self.steps is not None:
                self._interrupt(raised)
            raise
        self.raise_error()
        return self

    def finish(self) -> None:
        """Wait for one that was started as async, but is part of a synchronous call."""
        try:
            self.wait()
        except BaseException as raised:
            if not self.is_done:
                self._interrupt(raised)
            raise
        self.raise_error()

    def _enqueue(self) -> None:
        """Have it carried on in the background, now or when its turn comes."""
        if self.queue is not None and not self.is_done:
            self.queue.pending[self.seq] = self
            if self.seq != self.queue.turn and self.counters.failure is None:
                self.turn = math.inf
                return
        self.context.progress.add(self)

    def first(self) -> Call:
        return self if self.queue is None else self.queue.head() or self

    def advance(self) -> bool:
        """Testing a request may be entered again, by a finalizer or a handler that waits for this very call."""
        thread, counters, moved = get_ident(), self.counters, False
        if self.is_done:
            # It may have been added just as it ended.
            self.context.progress.active.pop(self, None)
            return False
        if self.queue is not None and self.seq != self.queue.turn and counters.failure is None:
            return False
        # One atomic statement claims the call, unless another thread has it.
        self.thread = (earlier := self.thread) or thread
        if (earlier and earlier != thread) or self.is_stepping:
            return False
        try:
            while not self.is_done:
                taken, request = self._steps_taken, self.request
                if request is not None and counters.failure is None and not request.Test():
                    return moved
                self._step(taken)
                moved = True
        except BaseException as raised:
            if not self.is_done:
                self._step(self._steps_taken, raised)
            if not isinstance(raised, Exception):
                raise
        finally:
            self.thread = earlier
            if self.is_done:
                self.kept = None
                if self.callbacks:
                    self._call_back()
        return True

    def _step(self, taken: int, raised: BaseException | None = None) -> None:
        """Go on to the next request, or end the call, unless a handler has done so since step number `taken`."""
        try:
            # A generator cannot be entered twice, so a finalizer that needs this call must not run meanwhile.
            if not self._may_block:
                pause_collector()
            self.is_stepping = True
            if taken != self._steps_taken or self.is_done:
                return
            self._steps_taken += 1
            if raised is not None or self.counters.failure is not None:
                self._end(self._fail(raised))
            elif (request := next(self.steps, None)) is None:  # type: ignore[arg-type]
                self._end(None)
            else:
                self.request = request
        finally:
            self.is_stepping = False
            resume_collector()

    def _end(self, error: BaseException | None) -> None:
        """An interrupt may cut this short, and it is then called again."""
        queue, context = self.queue, self.context
        context.tracker.end(self, error is not None)
        context.progress.active.pop(self, None)
        self.error, self.is_done, self.request = error, True, None
        if queue is not None:
            if queue.turn == self.seq:
                queue.turn += 1
            if self.seq in queue.pending:
                del queue.pending[self.seq]
            if queue.pending:
                queue.wake_head()

    def _fail(self, raised: BaseException | None) -> BaseException:
        """The logged error of a call that raised, or whose group broke if it did not."""
        context, error = self.context, raised
        if not isinstance(error, DistError):
            keep_for_ever((self.kept, self.steps, self.request, raised))
            cause = None if isinstance(raised, Abandoned) else raised
            if cause is not None:
                context.break_group(self, cause)
            self._withdraw()
            error = context.broken_error(self.counters, self.signature.spec, entered=True)
            error.__cause__ = cause
        context.log_failure(self, error)
        return error

    def _withdraw(self) -> None:
        # A group's call number 0 makes its team, and has only borrowed the check.
        if self.queue is not None and self.queue.turn == self.seq > 0:
            self.queue.check.withdraw()

    def give_up(self, raised: BaseException, async_op: bool) -> Call:
        """End a call that has raised on its caller's stack, and raise unless the error is for its Work to give.

        A signal handler can raise at any step, even with nothing left to end.
        """
        if self.steps is not None:
            if not self.is_done:
                self._enqueue()
        elif getattr(self, "is_open", False):
            self._end(error := self._fail(raised))
            self.kept = None
            if async_op and isinstance(raised, Exception):
                return self
            self.context.hand_over(error, self.counters)
            # An interrupt or a lack of memory stays what it is, on the rank where it happened.
            if isinstance(raised, (Abandoned, *self.context.library_errors)):
                raise error from error.__cause__
        elif hasattr(self, "is_open"):
            self._end(None)
        raise raised

    def _interrupt(self, raised: BaseException) -> None:
        """A signal handler's exception has ended a synchronous call that was waiting."""
        keep_for_ever(self.request)
        self.request, self._steps_taken, self.thread = Never(), self._steps_taken + 1, 0
        self._withdraw()
        if time.monotonic_ns() - self.read("created") < 1e9 * STALL_AGE:
            self.context.break_group(self, raised)
        else:
            # It was stalled, so the verdict on the group is to name who held it up.
            self.expired = True
            self.context.tracker.watch(self, BLOCKED)

    def when_done(self, callback: Callable[[], object]) -> None:
        added = (callback,)
        self.callbacks += added
        if self.is_done:
            self._call_back()

    def _call_back(self) -> None:
        callbacks, self.callbacks = self.callbacks, ()
        for callback in callbacks:
            callback()

    def wait(self, limit: float = math.inf) -> bool:
        """Whether the call has ended within `limit` seconds."""
        if self.is_done or self.steps is None:
            return True
        context = self.context
        if not context.watchdog.threaded:
            context.ensure_usable_here()
        if context.progress.poll_briefly(self, self.queue is None):
            return True
        if self.queue is not None:
            self.queue.refuse_reentry(self.seq)
        elif self.is_stepping and self.thread == get_ident():
            raise DistBackendError(
                f"a {self.signature.spec.op} was awaited by a signal handler that has interrupted it. Let the handler "
                "set a flag, and wait in the program's loop"
            )
        # A wait that gives up before the group would is a way out of any cycle.
        self.watch(BOUNDED if limit < self.timeout or self.signature.spec.timeout else BLOCKED, 1)
        began, is_beside_the_program = time.monotonic(), is_own_thread(get_ident())
        context.callbacks += is_beside_the_program
        try:
            context.progress.wait(self, began + limit)
        finally:
            context.callbacks -= is_beside_the_program
            # A loop of short waits is one long wait, unless the program spends more time on other things.
            self.resumes_until = 2 * time.monotonic() - began
            self.watch(POLLED, -1)
        return self.is_done

    def poll(self) -> bool:
        """Whether the call has ended. Never blocks."""
        self.is_asked_about = True
        if not self.is_done:
            self.context.ensure_usable_here()
            if not self.context.watchdog.threaded:
                self.context.progress.sweep()
            while self.first().advance() and not self.is_done:
                pass
            self.watch(POLLED)
        return self.is_done

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.context.hand_over(self.error, self.counters)

    def watch(self, mode: int, change: int = 0) -> None:
        """Tell the record how the program is waiting, as one more or one fewer thread blocks."""
        self._waiters += change
        if self.is_done:
            return
        self.polled = _FOR_EVER if self.has_future else time.monotonic_ns()
        if change > 0 or not self._waiters:
            afresh = change > 0 and self.queue is None and time.monotonic() > self.resumes_until
            self.context.tracker.watch(self, mode, afresh or not self._is_watched)
            self._is_watched = True
