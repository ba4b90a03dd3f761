"""A pending call: the handle that the user gets, and the owner of the call's buffers until it ends."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refcomm.analysis.wording import duration
from refcomm.buffers.buffer import Buffer
from refcomm.config import Timeout, seconds
from refcomm.errors import DistTimeoutError
from refcomm.records import layout
from refcomm.records.model import place
from refcomm.tracker.tracker import CallRecord
from refcomm.transports.base import Request, Steps

if TYPE_CHECKING:
    from refcomm.core.group import Group

_FOR_EVER = 1 << 62
# The error of the latest `wait(timeout)` that ran out, and its Work.
_last_short_wait: list[Any] = []


class Work:
    """The handle of a call made with `async_op=True`, or of an `isend` or `irecv`.

    The call goes on whether or not the handle and the arrays are kept.
    """

    def __init__(
        self, group: Group, entry: CallRecord, steps: Steps, outputs: Sequence[Buffer], is_collective: bool
    ) -> None:
        self._group = group
        self._entry = entry
        self._steps: Steps | None = steps
        self._request: Request | None = None
        self._outputs = outputs
        self._is_collective = is_collective
        # A call that may block inside the library is advanced by its own thread alone.
        self._owner: int | None = None
        self._lock = threading.Lock()
        self._done = False
        self._error: BaseException | None = None
        self._future: Future | None = None
        self._source: list[int] = []
        self._blocked = 0
        self._watched = False
        # A wait that begins before this moment carries on from the last one.
        self._resumes_until = 0.0
        # Called once the call has succeeded. Unlike a future's callback, it runs none of the user's code.
        self._release: Callable[[], None] | None = None

    def wait(self, timeout: Timeout | None = None) -> bool:
        """Block until the call has ended, and return True or raise its error.

        If `timeout` runs out first, this raises `DistTimeoutError` and breaks nothing: the call stays pending.
        """
        limit = math.inf if timeout is None else seconds(timeout, allow_zero=True)
        if not self._await(limit):
            entry = self._entry
            number = f" #{entry.read('collective_seq')}" if self._is_collective else ""
            error = DistTimeoutError(
                f"{entry.signature.spec['op']}{number} on {entry.counters.about}, started at "
                f"{place(entry.site.frame)}, is still pending after a wait of {duration(limit)}"
            )
            _last_short_wait[:] = error, self
            raise error
        if self._error is not None:
            raise self._observed(self._error)
        return True

    def is_completed(self) -> bool:
        """Whether the call has ended, well or not. Never blocks."""
        if not self._done:
            self._group.poll(self)
        return self._done

    def is_success(self) -> bool:
        """Whether the call has ended without an error."""
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        """The call's error; None if it has succeeded or is still pending."""
        return self._observed(self._error) if self.is_completed() and self._error is not None else None

    def result(self) -> list[Any]:
        """Wait, and return the arrays that the call wrote, as they were passed."""
        self.wait()
        return [buffer.source for buffer in self._outputs]

    def source_rank(self) -> int:
        """Wait, and return the global rank that a receive got its message from."""
        if self._entry.signature.spec["op"] != "recv":
            raise ValueError(
                f"source_rank: expected the Work of a receive, got that of {self._entry.signature.spec['op']}"
            )
        self.wait()
        return self._source[0]

    def get_future(self) -> Future:
        """A future for `result()`."""
        with self._group.lock:
            future, done = self._future, self._done
            if future is not None:
                return future
            future = self._future = Future(self)
        if done:
            future._resolve()
        self._watch(layout.POLLED)
        return future

    def __repr__(self) -> str:
        state = "pending" if not self._done else "completed" if self._error is None else "failed"
        return f"<refcomm.Work {self._entry.signature.spec['op']} on group {self._entry.counters.name}: {state}>"

    def _observed(self, error: BaseException) -> BaseException:
        return self._group.hand_over(error)

    def _await(self, limit: float) -> bool:
        if self._done:
            return True
        group = self._group
        group.ensure_usable_here()
        if self._first()._advance() and self._done:
            return True
        spec = self._entry.signature.spec
        # A wait that gives up before the group would is a way out of any cycle.
        bounded = limit < self._entry.timeout or "timeout" in spec
        self._watch(layout.BOUNDED if bounded else layout.BLOCKED, 1)
        began = time.monotonic()
        try:
            group.progress.wait(self, self._first, began + limit)
        finally:
            # A loop of short waits is one long wait, unless the program spends more time on other things.
            self._resumes_until = 2 * time.monotonic() - began
            self._owner = None
            self._watch(layout.POLLED, -1)
        return self._done

    def _wait_as_caller(self) -> None:
        """The wait of a synchronous call. Once that has raised, the program owns its arrays again, so it must stop."""
        try:
            self.wait()
        except BaseException as raised:
            if not self._done:
                with self._lock:
                    self._request = _Never(self._request)
                self._group.interrupt(self._entry, raised)
            raise

    def _watch(self, mode: int, change: int = 0) -> None:
        """Tell the record how the program is waiting, as one more or one fewer thread blocks."""
        if self._done:
            return
        with self._group.lock:
            self._blocked += change
            # Whoever holds the future may be waiting on it where refcomm cannot see.
            self._entry.polled = time.monotonic_ns() if self._future is None else _FOR_EVER
            if change > 0 or not self._blocked:
                afresh = change > 0 and not self._is_collective and time.monotonic() > self._resumes_until
                restart = not self._watched or afresh
                self._group.tracker.watch(self._entry, mode, restart)
                self._watched = True

    def _first(self) -> Work:
        return (self._group.oldest_collective() or self) if self._is_collective else self

    def _is_transferring(self) -> bool:
        entry = self._entry
        return entry.words[entry.base + layout.STARTED_WORD] != 0

    def _advance(self) -> bool:
        if self._owner not in (None, threading.get_ident()) or not self._lock.acquire(blocking=False):
            return False
        steps, moved = self._steps, False
        error: BaseException | None = None
        failed = True
        try:
            if steps is None or not self._group.has_turn(self):
                return False
            while self._entry.counters.failure is None:
                if self._request is not None and not self._request.Test():
                    return moved
                self._request, moved = next(steps), True
            self._steps = None
        except StopIteration:
            self._steps, failed = None, False
        except BaseException as raised:
            self._steps, error = None, raised
        finally:
            self._lock.release()
        if failed:
            self._error = self._group.fail(self._entry, error, (steps, self._request))
        self._request = None
        self._finish()
        if error is not None and not isinstance(error, Exception):
            raise error
        return True

    def _finish(self) -> None:
        if _last_short_wait and _last_short_wait[-1] is self:
            _last_short_wait.clear()
        with self._group.lock:
            self._group.retire(self._entry, self._is_collective, self._error is not None, self)
            self._done, future = True, self._future
        if (release := self._release) is not None and self._error is None:
            release()
        if future is not None:
            future._resolve()


def verdict_behind(error: BaseException) -> BaseException:
    """For the error of a short wait that is ending the program: give the call up, and find out who held it up."""
    if not _last_short_wait or _last_short_wait[0] is not error:
        return error
    work: Work = _last_short_wait[1]
    work._entry.expired = True
    work._resumes_until = math.inf
    work._await(math.inf)
    return work.exception() or error


class _Never:
    def __init__(self, kept: object) -> None:
        self.kept = kept

    def Test(self) -> bool:
        return False


class Future(concurrent.futures.Future[Any]):
    """A standard future that cannot be cancelled, with PyTorch's `wait`, `value` and `then`.

    Callbacks run on whichever thread ends the call, which may be refcomm's progress thread.
    """

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work
        self.set_running_or_notify_cancel()

    def wait(self) -> Any:
        """Block, and return the value or raise the error."""
        return self.result()

    def value(self) -> Any:
        """The value of a future that is done."""
        if not self.done():
            raise RuntimeError("the future is not done yet; use wait()")
        return self.result()

    def then(self, callback: Callable[[Future], Any]) -> Future:
        """A future for `callback(self)`, which is called once this one is done."""
        chained = Future(self._work)

        def run(_: object) -> None:
            try:
                chained.set_result(callback(self))
            except BaseException as error:
                chained.set_exception(error)

        self.add_done_callback(run)
        return chained

    def done(self) -> bool:
        # Another thread may have ended the call and be just about to say so here.
        return (self._work.is_completed() and self is self._work._future) or super().done()

    def result(self, timeout: Timeout | None = None) -> Any:
        try:
            return super().result(self._drive(timeout))
        finally:
            self._work.exception()

    def exception(self, timeout: Timeout | None = None) -> BaseException | None:
        try:
            return super().exception(self._drive(timeout))
        finally:
            self._work.exception()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        count = self._work._group.count_callback

        def run(future: object) -> None:
            try:
                fn(future)
            finally:
                count(-1)

        count(1)
        super().add_done_callback(run)

    def _drive(self, timeout: Timeout | None) -> float | None:
        """Wait for the call as `Work.wait` does, so that a stall is seen. Returns the time that is left."""
        if timeout is None:
            self._work._await(math.inf)
            return None
        deadline = time.monotonic() + seconds(timeout, allow_zero=True)
        ended = self._work._await(deadline - time.monotonic())
        return None if ended and self is self._work._future else max(0.0, deadline - time.monotonic())

    def _resolve(self) -> None:
        error = self._work._error
        if error is None:
            self.set_result([buffer.source for buffer in self._work._outputs])
        else:
            self.set_exception(error)
