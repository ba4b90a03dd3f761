"""Finds the threads that wait inside PyTorch's C++, as DDP's backward pass does."""

from __future__ import annotations

import sys
import threading
import time

from refcomm.integrations.torch.frames import TORCH_FOLDER
from refcomm.records import processes

_STILL_FOR = 0.25
# A process that uses more of a processor may have threads that compute for the one that waits.
_IDLE = 0.15


class BlockedThreads:
    def __init__(self) -> None:
        self._since = self._processor_time = 0.0
        self._sleeps: dict[int, int] = {}
        self._waiting: set[int] = set()

    def find(self, threads: set[int]) -> set[int]:
        """Those of `threads` that have slept on a lock in PyTorch for a while, with no timeout, in an idle process."""
        sleeps, now = _asleep_in_torch(threads) if threads else {}, time.monotonic()
        same = {thread for thread, count in sleeps.items() if self._sleeps.get(thread) == count}
        self._waiting &= same
        if now - self._since >= _STILL_FOR:
            used = time.process_time()
            self._waiting = same if used - self._processor_time < _IDLE * (now - self._since) else set()
            self._since, self._processor_time, self._sleeps = now, used, sleeps
        return self._waiting


def _asleep_in_torch(threads: set[int]) -> dict[int, int]:
    """Each with the number of times that it has gone to sleep."""
    frames = sys._current_frames()
    return {
        thread.ident: processes.times_blocked(thread.native_id)
        for thread in threading.enumerate()
        if thread.ident in threads and thread.ident in frames and thread.native_id
        if frames[thread.ident].f_code.co_filename.startswith(TORCH_FOLDER)
        if processes.waits_for_a_lock(processes.system_call(thread.native_id))
    }
