"""The handle that the user gets for a call that may still be pending, and its future."""

from __future__ import annotations

import concurrent.futures
import math
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from refcomm.analysis.wording import duration
from refcomm.config import Timeout, seconds
from refcomm.core.call import Call
from refcomm.errors import DistTimeoutError
from refcomm.records.frames import place
from refcomm.records.layout import POLLED


class Work:
    """The handle of a call made with `async_op=True`, or of an `isend` or `irecv`.

    The call goes on whether or not the handle and the arrays are kept. Leave the arrays alone until it has ended.

    Examples:
        >>> x = np.array([1, 2]) * 10**rank
        >>> work = dist.all_reduce(x, async_op=True)
        >>> work.wait(), x
        (True, array([11, 22]))
        >>> work.is_completed(), work.is_success(), work.exception()
        (True, True, None)
    """

    def __init__(self, call: Call) -> None:
        self._call = call

    def wait(self, timeout: Timeout | None = None) -> bool:
        """Block until the call has ended.

        Args:
            timeout: How long to wait, which may be 0. By default, only the group's timeout applies.

        Returns:
            True.

        Raises:
            DistTimeoutError: `timeout` has run out. That breaks nothing, and the call stays pending.
            DistError: The call has failed.
        """
        call, limit = self._call, math.inf if timeout is None else seconds(timeout, allow_zero=True)
        if not (call.is_done or call.wait(limit)):
            error = DistTimeoutError(
                f"{call.signature.spec.op}{f' #{call.seq}' if call.queue else ''} on {call.counters.about}, started "
                f"at {place(call.site.frame)}, is still pending after a wait of {duration(limit)}"
            )
            _short_waits[error] = call
            raise error
        call.is_asked_about = True
        if call.error is not None:
            call.raise_error()
        return True

    def is_completed(self) -> bool:
        """Return whether the call has ended, with or without an error. It never blocks."""
        return self._call.poll()

    def is_success(self) -> bool:
        """Return whether the call has ended without an error. It never blocks."""
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        """Return the call's error, or None if it has succeeded or is still pending. It never blocks.

        Examples:
            >>> work = dist.all_reduce(np.ones(rank + 1), async_op=True)
            >>> while not work.is_completed():
            ...     pass
            >>> work.exception().field
            'shape'
        """
        call = self._call
        return call.context.hand_over(call.error, call.counters) if call.poll() and call.error is not None else None

    def result(self) -> list[Any]:
        """Wait for the call, and return its outputs.

        Returns:
            A list of the output arrays, as they were passed. For a send it is empty.

        Raises:
            DistError: The call has failed.

        Examples:
            >>> dist.all_reduce(np.array([1, 2]) * 10**rank, async_op=True).result()
            [array([11, 22])]
        """
        self.wait()
        return list(self._call.outputs)

    def source_rank(self) -> int:
        """Wait for a receive, and tell where its message came from.

        Returns:
            The sender's global rank, or `NO_PEER` for a receive from `NO_PEER`.

        Raises:
            ValueError: The call is not a receive.
            DistError: The receive has failed.

        Examples:
            >>> work = dist.irecv(np.empty(1))
            >>> dist.send(np.ones(1), dst=1 - rank)
            >>> work.source_rank()
            1  # rank 0
            0  # rank 1
        """
        if (op := self._call.signature.spec.op) != "recv":
            raise ValueError(f"source_rank: expected the Work of a receive, got that of {op}")
        self.wait()
        return self._call.source

    def get_future(self) -> Future:
        """Return a future that is done when the call has ended.

        Returns:
            A `Future` whose value is the list that `result` returns. Each call of this method gives the same one.

        Examples:
            >>> work = dist.all_reduce(np.array([1, 2]) * 10**rank, async_op=True)
            >>> work.get_future().wait()
            [array([11, 22])]
        """
        if "_future" not in vars(self) and vars(self).setdefault("_future", made := Future(self)) is made:
            self._call.has_future = True
            self._call.when_done(made._resolve)
            self._call.watch(POLLED)
        future: Future = vars(self)["_future"]
        return future

    def __repr__(self) -> str:
        call = self._call
        state = "pending" if not call.is_done else "completed" if call.error is None else "failed"
        return f"<refcomm.Work {call.signature.spec.op} on group {call.counters.name}: {state}>"


# The errors of the `wait(timeout)`s that ran out.
_short_waits: WeakKeyDictionary[BaseException, Call] = WeakKeyDictionary()


def verdict_behind(error: BaseException) -> BaseException:
    """For the error of a short wait that is ending the program: give the call up, and find out who held it up."""
    call = _short_waits.get(error)
    if call is None or call.is_done:
        return error
    call.expired, call.resumes_until = True, math.inf
    call.wait()
    return Work(call).exception() or error


class Future(concurrent.futures.Future[Any]):
    """A `concurrent.futures.Future` that cannot be cancelled, with PyTorch's `wait`, `value` and `then`.

    Callbacks run on whichever thread ends the call. That may be refcomm's progress thread, where they hold up other
    pending calls for as long as they compute.

    Examples:
        >>> work = dist.all_reduce(np.array([1, 2]) * 10**rank, async_op=True)
        >>> total = work.get_future().then(lambda done: int(done.value()[0].sum()))
        >>> total.wait()
        33
    """

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work
        self.set_running_or_notify_cancel()

    def wait(self) -> Any:
        """Block until the future is done, and return its value or raise its error."""
        return self.result()

    def value(self) -> Any:
        """Return the value of a future that is done, or raise its error.

        Raises:
            RuntimeError: The future is not done yet.
        """
        if not self.done():
            raise RuntimeError("the future is not done yet; use wait()")
        return self.result()

    def then(self, callback: Callable[[Future], Any]) -> Future:
        """Run a function once this future is done.

        Args:
            callback: A function that takes this future.

        Returns:
            A future for what `callback` returns or raises.
        """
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
        return (self._work.is_completed() and self._is_of_the_call()) or super().done()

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
        # A call that ended at once has no context, and its callbacks run here and now.
        if self._work._call.steps is None:
            super().add_done_callback(fn)
            return
        context = self._work._call.context

        def run(future: object) -> None:
            try:
                fn(future)
            finally:
                context.callbacks -= 1

        context.callbacks += 1
        super().add_done_callback(run)

    def _drive(self, timeout: Timeout | None) -> float | None:
        """Wait for the call as `Work.wait` does, so that a stall is seen. Returns the time that is left."""
        if timeout is None:
            self._work._call.wait()
            return None
        deadline = time.monotonic() + seconds(timeout, allow_zero=True)
        ended = self._work._call.wait(deadline - time.monotonic())
        return None if ended and self._is_of_the_call() else max(0.0, deadline - time.monotonic())

    def _is_of_the_call(self) -> bool:
        """And not one that `then` has made."""
        return self is vars(self._work).get("_future")

    def _resolve(self) -> None:
        error = self._work._call.error
        if error is None:
            self.set_result(list(self._work._call.outputs))
        else:
            self.set_exception(error)
