"""Keeps a rank's lines, totals and status log up to date, and its record visible to other hosts."""

from __future__ import annotations

import threading
import time

from refcomm.monitor.guard import Guard
from refcomm.tracker.log import Log
from refcomm.tracker.tracker import Tracker

FLUSH_EVERY = 2.0
_LONGEST_BETWEEN_LOGS = 30.0


class StatusWriter:
    """It runs on a thread of its own, because a user's logger or a shared filesystem may be slow."""

    def __init__(self, tracker: Tracker, log: Log, guard: Guard) -> None:
        self._tracker, self._log, self._guard = tracker, log, guard
        self._is_remote = tracker.writer.is_remote()
        # False once the rank has finished or raised.
        self.logs = True

    def run(self, end: threading.Event) -> None:
        pause, next_status = 1.0, time.monotonic() + 0.9
        while not end.wait(min(pause, FLUSH_EVERY)):
            with self._guard:
                self._tracker.note_lines()
                self._tracker.note_totals()
            self.flush()
            if time.monotonic() >= next_status and self.logs:
                with self._guard:
                    self._log.status()
                pause = min(2 * pause, _LONGEST_BETWEEN_LOGS)
                next_status = time.monotonic() + pause - 0.1

    def flush(self) -> None:
        if self._is_remote:
            self._tracker.writer.flush()
