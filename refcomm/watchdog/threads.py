"""refcomm's own threads, told apart from the user's, any of which could still break a cycle of waits."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from types import FrameType

from refcomm.records import processes
from refcomm.records.model import BY_EACH_OTHER, BY_LOCKS, BY_WAITS
from refcomm.tracker.sites import outwards

# The identifiers of those that are running.
own_threads: set[int] = set()
_STALLED_AFTER = 1.0
_IDLE_WORKER, _BUSY_WORKER = "concurrent.futures.thread._worker", "concurrent.futures.thread.run"
_JOINS = ("threading.join", "threading._shutdown")
# The functions that wait for futures, each with its name for them.
_FUTURE_WAITS = {
    "concurrent.futures._base.result": "self",
    "concurrent.futures._base.exception": "self",
    "concurrent.futures._base.wait": "fs",
    "concurrent.futures._base.as_completed": "fs",
}


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        own_threads.add(threading.get_ident())
        is_counted.set()
        try:
            target()
        finally:
            own_threads.discard(threading.get_ident())

    is_counted = threading.Event()
    thread = threading.Thread(target=run, name=f"refcomm-{name}", daemon=True)
    thread.start()
    is_counted.wait()
    return thread


def is_own_thread(thread: int) -> bool:
    """A finalizer or a callback of the user's can run on one, and then wait there."""
    return thread in own_threads


def user_frames() -> dict[int, FrameType]:
    return {thread: frame for thread, frame in sys._current_frames().items() if thread not in own_threads}


def count_user_threads() -> int:
    """Those that might act by themselves, and not only after another that is counted."""
    frames = list(user_frames().values())
    return max(1, sum(not _only_follows(frame, frames) for frame in frames))


def main_has_ended() -> bool:
    """Whether the program has run to its end, and Python is joining its threads or has done so."""
    return bool(getattr(threading, "_SHUTTING_DOWN", False))


class StalledExit:
    """Tells what keeps a process whose program has ended, once its threads have stood still for a moment."""

    def __init__(self) -> None:
        self.held_by = ""
        # Each wait has a frame of its own, so threads that take turns are not taken for ones that never wake.
        self._places: object = None
        self.since = 0.0

    def check(self, now: float, can_be_woken: bool, calls_made: int) -> None:
        threads = user_frames()
        frames = list(threads.values())
        places = (frames, [frame.f_lasti for frame in frames], calls_made)
        calls = _system_calls(threads) if places == self._places and not can_be_woken else None
        if calls is None or [processes.RUNNING] in calls:
            self._places, self.since = places, now
        if calls is None or now - self.since < _STALLED_AFTER:
            self.held_by = ""
        elif len(frames) > 1 and all(_waits_for_a_thread(frame, frames) for frame in frames):
            self.held_by = BY_EACH_OTHER
        else:
            self.held_by = BY_LOCKS if all(map(processes.waits_for_a_lock, calls)) else BY_WAITS


def _system_calls(threads: Iterable[int]) -> list[list[str]]:
    native = {thread.ident: thread.native_id for thread in threading.enumerate()}
    return [processes.system_call(native.get(thread) or 0) for thread in threads]


def _waits_for_a_thread(innermost: FrameType, threads: list[FrameType]) -> bool:
    is_on_a_condition = _function(innermost) == "threading.wait" and innermost.f_locals.get("timeout") is None
    return is_on_a_condition or _only_follows(innermost, threads)


def _only_follows(innermost: FrameType, threads: list[FrameType]) -> bool:
    """Whether a thread is a pool's idle worker, or waits without a timeout for a thread or for a worker's result."""
    if _function(innermost) == _IDLE_WORKER:
        return True
    for frame in outwards(innermost):
        if _function(frame) in _JOINS:
            return frame.f_locals.get("timeout") is None
        if name := _FUTURE_WAITS.get(_function(frame)):
            variables = frame.f_locals
            futures = [variables.get(name)] if name == "self" else variables.get(name)
            return variables.get("timeout") is None and _are_being_run(futures, threads)
        if frame.f_globals is not vars(threading):
            break
    return False


def _are_being_run(futures: object, threads: list[FrameType]) -> bool:
    """Any other future may be completed by what is not a Python thread, or by refcomm."""
    if not isinstance(futures, (list, set)):
        return False
    workers = [frame for top in threads for frame in outwards(top) if _function(frame) == _BUSY_WORKER]
    unfinished = {future for future in futures.copy() if isinstance(future, Future) and not future.done()}
    return bool(unfinished) and unfinished <= {getattr(frame.f_locals.get("self"), "future", None) for frame in workers}


def _function(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
