"""One rank's part in a tracked program, from the start of MPI until every rank has left."""

from __future__ import annotations

import os

from mpi4py import MPI

from refcomm.analysis.finding import Finding
from refcomm.analysis.wording import WHY_MISSED
from refcomm.config import Settings
from refcomm.core.progress import keep_for_ever
from refcomm.integrations.mpi4py.audit import Audit
from refcomm.integrations.mpi4py.check import CallCheck
from refcomm.integrations.mpi4py.inspector import Inspector
from refcomm.integrations.mpi4py.interceptor import Interceptor
from refcomm.integrations.mpi4py.leaks import Leaks
from refcomm.integrations.mpi4py.pending import PendingRequests
from refcomm.integrations.mpi4py.probes import Probes
from refcomm.integrations.mpi4py.review import Review
from refcomm.integrations.mpi4py.window_sizes import WindowSizes
from refcomm.integrations.mpi4py.windows import Windows
from refcomm.records import processes
from refcomm.records.layout import BLOCKED
from refcomm.records.model import Json
from refcomm.runtime.departures import departures
from refcomm.runtime.interception import Interception
from refcomm.runtime.launch import Launch
from refcomm.tracker.closing import close_record
from refcomm.tracker.entries import CallRecord
from refcomm.transports.base import Request
from refcomm.transports.channel import MpiChannel
from refcomm.transports.patching import original
from refcomm.watchdog.threads import is_own_thread

_MISSED = (
    "warning: on rank {}, a compiled library {}. Such calls are not tracked, so this rank's calls are not compared "
    "with others', and a hang gets stacks and the timeout, but no culprit."
)


class _Unrecorded(MPI.Intracomm):
    """For refcomm's own calls while the program's are still tracked."""

    Ibarrier, allgather, alltoall = (original(MPI.Comm, name) for name in ("Ibarrier", "allgather", "alltoall"))


class Session(Interception):
    def __init__(self, launch: Launch, settings: Settings) -> None:
        super().__init__(launch.identity, settings, MpiChannel(launch.watchdogs), launch.threaded)
        self.hosts = launch.hosts
        self._comm = _Unrecorded(launch.parent)
        launch.team.close()
        self.interceptor = Interceptor(self.tracker, settings.timeout, "lines" in settings.verify)
        self.pending = PendingRequests()
        self.probes = Probes()
        self.windows = Windows(self.interceptor, self.pending, self.end_job)
        self.check = CallCheck(self.end_job) if settings.check else None
        self.inspector = Inspector(self) if settings.suspects else None
        self.window_sizes = WindowSizes(launch.parent)
        self.leaks = Leaks(self.tracker)
        self._is_troubled, self._missed = False, 0
        launch.gather_losses(self.tracker.writer.problem)
        self.watchdog.start(launch.monitors)
        Interception.on_mpi = self

    def look(self) -> None:
        super().look()
        if (missed := self.tracker.missed) != self._missed:
            for cause in (cause for cause in WHY_MISSED if cause & missed & ~self._missed):
                self.watchdog.say_once(f"missed {cause}", _MISSED.format(self.rank, WHY_MISSED[cause]))
            self._missed = missed

    def ways_out(self) -> int:
        """Added to the number of threads, which is compared with the number of calls that are waited for."""
        blocked = {entry.site.thread for entry in self.tracker.open_entries() if entry.mode == BLOCKED}
        threads = processes.threads_since(os.getpid(), self.tracker.state.get("earlier_threads"))
        threads += sum(map(is_own_thread, blocked))
        return sum(self.pending.alternatives.copy().values()) + threads + super().ways_out()

    def report(self) -> Json:
        return {"unstarted": self.pending.never_started()}

    def give_up_on(self, entry: CallRecord) -> None:
        self.probes.end_loop(entry)

    def go_on_alone(self) -> None:
        self.log.go_on_alone()
        self.watchdog.go_on_alone()

    def meet(self) -> Request:
        barrier: Request = self._comm.Ibarrier()
        return barrier

    def review_so_far(self) -> tuple[list[Finding], list[str], bool]:
        """Compare the calls since the last time, once all ranks have met.

        Gives this rank's share of the findings and of the collectives that only some ranks have made, and whether later
        calls can be compared too.
        """
        groups = self.interceptor.groups
        audit = Audit(self._comm, settled := groups.settled(), all_finished=True)
        audit.run()
        groups.forget_history()
        are_errors = "buffers" in self.settings.verify
        for misuse in () if are_errors else audit.misuses:
            self.watchdog.suspect(misuse)
        is_uncertain = any(group.is_uncertain and not group.counters.closed for group in settled.values())
        return audit.findings + audit.misuses * are_errors, audit.unanswered, not (is_uncertain or audit.warnings)

    def release(self) -> None:
        self.tracker.note(leaving=True, closing=True)

    def wait_until_closed(self) -> None:
        """As MPI_Finalize would, wait for the other ranks. The watchdog ends the job if some rank never comes."""
        self.until(lambda: not self.watchdog.has_last_words)
        live = self.interceptor.groups.live()
        self.interceptor.stop()
        self.until(self._comm.Ibarrier().Test)
        review = Review(self._comm, self)
        has_mismatch = review.compare_calls(self.interceptor.groups)
        # Every rank must ask, if any has used PyTorch.
        if any(self._comm.allgather(self.torch is not None)):
            has_mismatch = any(self._comm.allgather(self.has_mismatch_on_review() or has_mismatch))
        self.window_sizes.close()
        keep_for_ever(self.pending.free_now())
        review.list_requests(self.pending)
        review.list_leaks(self.leaks)
        review.list_messages(live)
        self._is_troubled = has_mismatch or not review.all_finished
        if self.check:
            self.check.tidy()
        self._comm.Free()
        self.watchdog.release()
        self.until(self.watchdog.closed.is_set)
        if has_mismatch:
            departures.fail()

    def on_closed(self, clean: bool) -> None:
        close_record(self.tracker, self.settings, clean and not self._is_troubled)

    def left_too_early(self) -> bool:
        """Never: a rank that waits for one that has left ends the job."""
        return False

    def disown(self) -> None:
        self.interceptor.stop()
