"""One rank's part in a tracked program, from the start of MPI until every rank has left."""

from __future__ import annotations

import faulthandler
import math
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from mpi4py import MPI

from refcomm.analysis.finding import Finding
from refcomm.config import NO_TIMEOUT, Settings
from refcomm.integrations.mpi4py.check import CallCheck
from refcomm.integrations.mpi4py.departures import Departures
from refcomm.integrations.mpi4py.interceptor import Interceptor
from refcomm.integrations.mpi4py.pending import PendingRequests
from refcomm.integrations.mpi4py.review import Review
from refcomm.records.folder import record_path
from refcomm.records.layout import BLOCKED
from refcomm.records.model import Json
from refcomm.runtime.launch import Launch
from refcomm.runtime.runtime import close_record
from refcomm.tracker.failure import report
from refcomm.tracker.log import Log, say
from refcomm.tracker.sites import is_own
from refcomm.tracker.tracker import Tracker
from refcomm.transports.channel import MpiChannel
from refcomm.watchdog.file_channel import FileChannel
from refcomm.watchdog.policy import Policy
from refcomm.watchdog.termination import abort_job
from refcomm.watchdog.threads import is_own_thread
from refcomm.watchdog.watchdog import Watchdog

# Time for a rank that can still run Python to pass a verdict, before one that cannot ends itself.
_MUTE_GRACE = 8.0


class Session(Policy):
    raises = False

    def __init__(self, launch: Launch, settings: Settings) -> None:
        identity: Json = launch.identity | {"intercepted": True}
        self.rank: int = identity["rank"]
        self.hosts = launch.hosts
        self._settings = settings
        self._folder = settings.directory / identity["run_id"]
        self._comm = launch.parent
        launch.team.close()
        self.tracker = Tracker(record_path(self._folder, self.rank), identity, settings.buffer_size)
        self.interceptor = Interceptor(self.tracker, settings.timeout)
        self.pending = PendingRequests()
        self.departures = Departures(self.tracker)
        self.check = CallCheck(self._end_job) if settings.check else None
        self._log = Log(self.tracker)
        self._file_channel = self._choose_channel(launch)
        self._is_troubled = False
        self._rearm_at = 0.0 if settings.timeout < NO_TIMEOUT else math.inf
        self.watchdog = Watchdog(
            self._file_channel or MpiChannel(launch.watchdogs), self.tracker, self._log, settings, self, True
        )
        self.watchdog.start()

    def _choose_channel(self, launch: Launch) -> FileChannel | None:
        """Without THREAD_MULTIPLE on every rank, the watchdogs may not use MPI."""
        if not launch.gather_losses(self.tracker.writer.problem):
            return None
        file_channel = FileChannel(self._folder, self.rank)
        launch.share(None)
        if not all(launch.share(file_channel.reaches((self.rank + 1) % len(self.hosts)))) and self.rank == 0:
            say(
                "warning: MPI runs without THREAD_MULTIPLE, and the ranks do not share REFCOMM_DIR, so a hang can be "
                "explained only afterwards, from the records. --timeout still ends it."
            )
        launch.watchdogs.Free()
        return file_channel

    def on_tick(self, now: float) -> None:
        if now >= self._rearm_at:
            # This timer needs no GIL, and fires only if the watchdog has been kept from renewing it.
            self._rearm_at = now + 1
            faulthandler.dump_traceback_later(self._settings.timeout + _MUTE_GRACE, exit=True, file=2)

    def ways_out(self) -> int:
        """Added to the number of threads, which is compared with the number of calls that are waited for."""
        frames = sys._current_frames()
        # A thread may be inside a call and yet running the program's code, to pickle or to reduce.
        blocked = {entry.site.thread for entry in self.tracker.open_entries() if entry.mode == BLOCKED}
        running = any(not is_own(frames[thread].f_code.co_filename) for thread in blocked & frames.keys())
        return sum(self.pending.alternatives.copy().values()) + running + sum(map(is_own_thread, blocked))

    def _end_job(self, finding: Finding, speaks: bool) -> NoReturn:
        self.tracker.keep_verdicts([finding.to_stored_json()])
        self.tracker.note(ending={"how": "aborted"})
        if speaks:
            say(f"CollectiveMismatchError: {report([finding], self.tracker.folder)}")
        abort_job(MPI.COMM_WORLD.Abort, at_once=speaks)

    def go_on_alone(self) -> None:
        self._log.go_on_alone()
        self.watchdog.go_on_alone()
        # Nothing renews the timer now, and a slow finalizer is no fault.
        self._disarm()

    def _disarm(self) -> None:
        if self._rearm_at < math.inf:
            self._rearm_at = math.inf
            faulthandler.cancel_dump_traceback_later()

    def finish(self, by: str, drain: bool) -> None:
        if not self.tracker.has_ended:
            self._log.status()
            self.tracker.note(ending={"how": "finished", "by": by} | self.departures.exit)
            self.watchdog.leave()

    def release(self) -> None:
        self.tracker.note(leaving=True)

    def wait_until_closed(self) -> None:
        """As MPI_Finalize would, wait for the other ranks. The watchdog ends the job if some rank never comes."""
        self._until(lambda: not self.watchdog.has_last_words)
        live = self.interceptor.groups.live()
        self.interceptor.stop()
        self._until(self._comm.Ibarrier().Test)
        review = Review(self._comm, self.tracker)
        has_mismatch = review.compare_calls(self.interceptor.groups)
        review.list_requests(self.pending)
        review.list_messages(live)
        self._is_troubled = has_mismatch or not review.all_finished
        if self.check:
            self.check.tidy()
        self._comm.Free()
        self.watchdog.release()
        self._until(self.watchdog.closed.is_set)
        if has_mismatch:
            self.departures.fail()

    def _until(self, condition: Callable[[], object]) -> None:
        began = time.monotonic()
        while not condition():
            self.watchdog.tick()
            time.sleep(min(0.02, 0.0001 + (time.monotonic() - began) / 20))

    def on_closed(self, clean: bool) -> None:
        self._disarm()
        if self._file_channel:
            self._file_channel.remove()
        close_record(self.tracker, self._settings, clean and not self._is_troubled)

    def left_too_early(self) -> bool:
        """Never: a rank that waits for one that has left ends the job."""
        return False

    def disown(self) -> None:
        self.interceptor.stop()
