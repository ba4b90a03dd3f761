"""Runs the examination in a child, so that there is a report even when MPI aborts, crashes or hangs with the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from typing import NoReturn

from refcomm.tools.doctor import facts as steps
from refcomm.tools.doctor.examiner import ROLL_CALL_GRACE, Examiner
from refcomm.tools.doctor.facts import Examination, Mishap
from refcomm.tools.doctor.judgement import exit_status
from refcomm.tools.doctor.report import report
from refcomm.tools.doctor.report_lock import ReportLock
from refcomm.tools.doctor.surroundings import first_facts, launcher_pid
from refcomm.watchdog.termination import flush_output

_PR_SET_PDEATHSIG = 1
_OUTPUT_KEPT = 4096
# A launcher ends the job when the first rank exits 1, so ranks that have nothing to say wait for the one that has.
_LINGER = 1.0


def _nameless_file() -> int:
    try:
        with tempfile.TemporaryFile("a+b") as file:
            return os.dup(file.fileno())
    except OSError:
        return os.open(os.devnull, os.O_RDWR)


def _kill(child: int) -> None:
    """One that is stuck in a filesystem or a driver may never die."""
    os.kill(child, signal.SIGKILL)
    deadline = time.monotonic() + 0.1
    while not os.waitpid(child, os.WNOHANG)[0] and time.monotonic() < deadline:
        time.sleep(0.002)


class ChildWatcher:
    def __init__(self, limit: float | None) -> None:
        self._state = Examination(first_facts())
        self._limit = limit or 30.0 + self._state.own.tasks // 20
        self._report_lock = ReportLock(launcher_pid())
        self._another_has_reported = False
        self._output = _nameless_file()
        self._signal: int | None = None

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: setattr(self, "_signal", number))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        news, child_end = multiprocessing.Pipe(duplex=False)
        flush_output()
        if not (child := os.fork()):
            self._examine(child_end)
        child_end.close()
        mishap = self._follow(child, news)
        state = self._state
        state.mishap = state.mishap or mishap
        state.own.output = self._read_output()
        self._remove_trial()
        return self._conclude()

    def _examine(self, news: Connection) -> NoReturn:
        state = self._state

        def announce(done: bool = False) -> None:
            flush_output()
            state.own.output = self._read_output()
            news.send((state, done))

        try:
            libc = ctypes.CDLL(None)
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            # The parent hears of these too, and decides.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
            os.dup2(self._output, 1)
            os.dup2(self._output, 2)
            try:
                Examiner(state, self._limit, announce).run()
            except Exception as error:
                state.mishap = Mishap("raised", f"{type(error).__name__}: {error}")
            announce(done=True)
            if state.step == steps.FINALIZE and state.mishap is None:
                # MPICH takes leave of its launcher in an exit handler of C's.
                libc.exit(0)
        finally:
            os._exit(0)

    def _follow(self, child: int, news: Connection) -> Mishap | None:
        """Keep up with the child until it has ended, or is out of time."""
        heard, done = time.monotonic(), False
        while True:
            # Not by the end of the pipe, which a daemon that MPI has started may hold open.
            ended, status = os.waitpid(child, os.WNOHANG)
            with contextlib.suppress(EOFError, OSError):
                while news.poll():
                    self._state, done = news.recv()
                    heard = time.monotonic()
            if ended:
                code = os.waitstatus_to_exitcode(status)
                how = f"exit status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"
                return None if done and not code else Mishap("crashed", how)
            if mishap := self._reason_to_stop(time.monotonic() - heard):
                _kill(child)
                return mishap
            time.sleep(0.01)

    def _reason_to_stop(self, waited: float) -> Mishap | None:
        if self._signal is not None:
            return Mishap("ended", signal.Signals(self._signal).name)
        if self._state.step != steps.FINALIZE and self._report_lock.is_taken():
            self._another_has_reported = True
            return Mishap("ended", "word of another rank's problem")
        # Those who know most run out of time first: a rank that is stuck on its own, then rank 0, then the rest.
        turn = 0 if self._state.step not in steps.JOINT_STEPS else 2 if self._state.own.rank == 0 else 3
        return Mishap("stuck", f"over {self._limit:g} s") if waited > self._limit + turn * ROLL_CALL_GRACE else None

    def _read_output(self) -> str:
        return os.pread(self._output, _OUTPUT_KEPT, 0).decode(errors="replace")

    def _remove_trial(self) -> None:
        def remove(trial: str, *above: str) -> None:
            shutil.rmtree(trial, ignore_errors=True)
            for folder in above:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

        if self._state.made:
            # The filesystem may be the very thing that hangs.
            worker = threading.Thread(target=remove, args=self._state.made, daemon=True)
            worker.start()
            worker.join(_LINGER)

    def _conclude(self) -> int:
        state = self._state
        status = exit_status(state) if state.status is None or state.mishap else state.status
        if not self._another_has_reported and self._has_something_to_say():
            # All ranks may have the same trouble, and then it is for rank 0 to report.
            deadline = time.monotonic() + _LINGER / 2
            while state.own.rank and self._signal is None and time.monotonic() < deadline:
                time.sleep(0.01)
            if not status or self._report_lock.take():
                with contextlib.suppress(OSError):
                    print(report(state), flush=True)
        if status and state.own.job_size > 1:
            # Whatever signal comes, since the lock is free again once this process has gone.
            time.sleep(_LINGER)
        return status

    def _has_something_to_say(self) -> bool:
        state, own, mishap = self._state, self._state.own, self._state.mishap
        if own.rank == 0:
            return True
        if mishap is None or mishap.kind == "ended":
            return own.mpi_problem is not None
        if mishap.kind == "stuck" and state.step in steps.JOINT_STEPS:
            # Rank 0 reports a wait, unless it is the one waited for. The last rank is likely to be on another host.
            return own.rank in (1, own.job_size - 1)
        return True
