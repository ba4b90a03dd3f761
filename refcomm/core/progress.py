"""Keeps pending calls moving: on whichever thread waits, and on a thread of its own while none does."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from refcomm.errors import DistBackendError
from refcomm.transports.base import Request
from refcomm.watchdog.threads import start_thread

_SPINS, _OVERSUBSCRIBED_SPINS, _BRIEFLY = range(1000), range(100), range(20)
# How long a waiter stays on the processor after the last sign of movement.
_YIELD_FOR, _YIELD_WHILE_TRANSFERRING = 0.002, 0.1
_LONGEST_NAP, _LONGEST_BACKGROUND_NAP = 0.004, 0.02
_SWEEP_EVERY = 0.0002
# Up to this many pending calls are all advanced at every turn: the messages of a 3-D halo exchange.
_FEW = 16
# A waiter that has not run for this long was suspended, and that time does not count.
_SUSPENDED_AFTER = 0.3
_LINGER = 0.05
# How long the progress thread stays alert after the last sign of movement.
_ALERT_FOR = 0.002


class Pending(Protocol):
    is_done: bool

    @property
    def has_started(self) -> bool:
        """Whether the library has data to move, which it does only when polled."""

    def advance(self) -> bool:
        """Do what can be done without waiting. True if anything was."""

    def first(self) -> Pending:
        """The call that this one is queued behind, or else itself."""


class Progress:
    """`poke` drives MPI, which the user's own requests may need. `oversubscribed` means more ranks than processors."""

    def __init__(self, poke: Callable[[], object], threaded: bool, oversubscribed: bool) -> None:
        self._poke = poke
        self.oversubscribed = oversubscribed
        # Each group's oldest collective, and every send and receive.
        self.active: dict[Pending, None] = {}
        # One item for each thread that is advancing calls itself. The progress thread then leaves it the processor.
        self.waiters: list[None] = []
        # Unlike an Event, it can be used by a finalizer that has interrupted a use of it.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_asleep = False
        self._stopping = False
        # The thread that has stopped the others, and may itself go on waiting.
        self._survivor = 0
        self._thread = start_thread("progress", self._run) if threaded else None

    def add(self, call: Pending) -> None:
        self.active[call] = None
        if self._is_asleep:
            self._is_asleep = False
            self._wake.put(None)

    def spin(self, request: Request) -> bool:
        """Poll briefly, for the common case that the peers are about to arrive."""
        test = request.Test
        if self.oversubscribed:
            for _ in _OVERSUBSCRIBED_SPINS:
                os.sched_yield()
                if test():
                    return True
            return False
        for _ in _SPINS:  # noqa: SIM110
            if test():
                return True
        return False

    def has_few(self) -> bool:
        return 0 < len(self.active) <= _FEW

    def advance_few(self) -> bool:
        """In an exchange, a send ends only once the peer's receive has been advanced, and the peer waits likewise."""
        return self.has_few() and self._advance_all()

    def poll_briefly(self, call: Pending, is_message: bool) -> bool:
        """Whether the call ends within a few turns, as most do."""
        self.waiters.append(None)
        try:
            for _ in (None,) if self.oversubscribed else _BRIEFLY:
                if call.is_done or (call.advance() and call.is_done):
                    return True
                if is_message:
                    self.advance_few()
            return call.is_done
        finally:
            self.waiters.pop()

    def wait(self, call: Pending, deadline: float) -> None:
        """Return when `call` is done or `deadline` has passed."""
        moved_at = sweep_at = now = time.monotonic()
        sweep_at += _SWEEP_EVERY
        self.waiters.append(None)
        try:
            while not call.is_done:
                if self._stopping and threading.get_ident() != self._survivor:
                    self._park()
                current = call.first()
                moved = current.advance() or (len(self.active) > 1 and self.advance_few())
                before, now = now, time.monotonic()
                if now - before > _SUSPENDED_AFTER:
                    deadline += now - before - _LONGEST_NAP
                if now >= sweep_at and not call.is_done:
                    moved |= self.sweep()
                    # Many pending calls make a sweep long, and must not take this call's time.
                    sweep_at = now + max(_SWEEP_EVERY, 10 * (time.monotonic() - now))
                if moved:
                    moved_at = now
                    continue
                if now >= deadline:
                    return
                idle, transferring = now - moved_at, current.has_started
                if idle < (_YIELD_WHILE_TRANSFERRING if transferring else _YIELD_FOR):
                    os.sched_yield()
                else:
                    time.sleep(min(idle / 100, _LONGEST_NAP / 4 if transferring else _LONGEST_NAP))
        finally:
            self.waiters.pop()

    def _park(self) -> None:
        """The run is over, and a thread of the program's is still waiting for a message."""
        if not threading.current_thread().daemon:
            raise DistBackendError("the run has ended while this call was waiting")
        self.waiters.pop()
        threading.Event().wait()

    def sweep(self) -> bool:
        self._poke()
        return self._advance_all()

    def _advance_all(self) -> bool:
        moved = False
        for call in self.active.copy():
            moved |= call.advance()
        return moved

    def stop(self) -> None:
        """After this, no other thread is inside MPI for refcomm. Calls that are still pending keep their buffers."""
        self._stopping, self._survivor = True, threading.get_ident()
        self._wake.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(5)
        deadline = time.monotonic() + 1
        while self.waiters and time.monotonic() < deadline:
            time.sleep(0.001)
        if self.active:
            keep_for_ever(self.active.copy())

    def _run(self) -> None:
        calls: list[Pending]
        moved_at = time.monotonic()
        while not self._stopping:
            began = time.monotonic()
            if not self.active and began - moved_at > _LINGER:
                # They hold the program's arrays, and the wait may be long.
                calls = []
                self._is_asleep = True
                if not self.active and not self._stopping:
                    self._wake.get()
                moved_at = time.monotonic()
                continue
            calls = [] if self.waiters else list(self.active.copy())
            if calls and self.sweep():
                moved_at = began
            idle, cost = began - moved_at, time.monotonic() - began
            transferring = idle < 1 and any(call.has_started for call in calls[:8])
            if calls and idle < _ALERT_FOR and not self.oversubscribed:
                # A transfer needs several polls for each segment, and the shortest sleep takes longer than most.
                if transferring:
                    os.sched_yield()
                else:
                    time.sleep(idle / 10)
            elif transferring:
                time.sleep(idle / 100)
            elif idle <= _LINGER:
                time.sleep(0.001 + idle / 50)
            else:
                self._is_asleep = True
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=max(min(0.001 + idle / 50, _LONGEST_BACKGROUND_NAP), min(100 * cost, 0.1)))
                    moved_at = time.monotonic()


def keep_for_ever(owner: object) -> None:
    """A library cannot cancel a collective, and may write to its buffers as late as MPI_Finalize."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
