"""How a process that uses refcomm ends: by exiting, raising, finalizing MPI, getting a signal, or forking."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NoReturn, Protocol

from refcomm.analysis import wording
from refcomm.core.work import verdict_behind
from refcomm.errors import DistError
from refcomm.ranks import fold
from refcomm.records.model import Json
from refcomm.runtime.signals import Signals
from refcomm.runtime.teardown import after_exit_handlers, after_finalizers
from refcomm.tracker.sites import is_own, main_stack
from refcomm.tracker.tracker import Tracker
from refcomm.watchdog.termination import abort_job, fail_at_exit, flush_output
from refcomm.watchdog.watchdog import Watchdog

_MAX_TRACEBACK = 20_000


class Participant(Protocol):
    """A rank's part in a run: of refcomm's own API, or of a program under `refcomm run`."""

    rank: int
    hosts: list[str]
    tracker: Tracker
    watchdog: Watchdog

    def finish(self, by: str, drain: bool) -> None: ...

    def go_on_alone(self) -> None:
        """Python is about to stop every other thread, and finalizers may still make calls."""

    def release(self) -> None: ...

    def wait_until_closed(self) -> None: ...

    def left_too_early(self) -> bool: ...

    def disown(self) -> None: ...


class Lifecycle:
    """Does nothing until `watch_process` is called, which is once MPI has started."""

    def __init__(self) -> None:
        # The latest run, and earlier ones that some peer has not left yet.
        self._runtimes: list[Participant] = []
        self._mpi: Any = None
        self._signals: Signals | None = None
        self._earlier_hook: Callable[..., object] = sys.excepthook
        self._keyval = 0
        self._is_child = False
        self._child_status: object = None
        after_exit_handlers(self._at_exit)

    def watch_process(self) -> None:
        if self._mpi is not None:
            return
        self._mpi = mpi = sys.modules["mpi4py.MPI"]
        self._earlier_hook, sys.excepthook = sys.excepthook, self._on_uncaught
        # MPI deletes COMM_SELF's attributes first of all when the program finalizes it.
        self._keyval = mpi.Comm.Create_keyval(delete_fn=lambda *_: self._shut_down("called MPI.Finalize()"))
        mpi.COMM_SELF.Set_attr(self._keyval, True)
        os.register_at_fork(after_in_child=self._in_child)

    def adopt(self, runtime: Participant) -> None:
        self._runtimes = [*(old for old in self._runtimes if not old.watchdog.closed.is_set()), runtime]
        self._signals = self._signals or Signals()
        self._signals.attach(runtime.tracker.writer.descriptor, self._on_signal)

    def make_way(self) -> None:
        """A new run is about to start, so the last one may close as soon as its ranks have all left it."""
        for runtime in self._runtimes:
            runtime.release()

    def finish(self, runtime: Participant, by: str) -> None:
        """In a `finally` block, an exception may be on its way up. Then nothing is waited for."""
        error = sys.exc_info()[1]
        runtime.finish(by + handling_text(error), drain=error is None or isinstance(error, (SystemExit, DistError)))

    def _on_signal(self, number: int) -> None:
        runtime = self._runtimes[-1]
        if number == signal.SIGUSR1:
            runtime.watchdog.ask_for_state()
        elif number == signal.SIGTERM and not runtime.tracker.state.get("ending"):
            runtime.tracker.note(ending={"how": "terminated"}, stack=main_stack())

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if self._is_child:
            self._child_status = 1
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        runtime = self._runtimes[-1] if self._runtimes and not self._is_child and not interactive else None
        if runtime is None or runtime.watchdog.closed.is_set() or runtime.tracker.state.get("leaving"):
            self._earlier_hook(kind, error, trace)
            # Nobody can be told, and MPI_Finalize would wait for the others for ever.
            if not self._is_child and not interactive and self._has_peers():
                abort_job(self._mpi.COMM_WORLD.Abort)
            return
        shown = self._earlier_hook is not sys.__excepthook__ or len(runtime.hosts) == 1
        try:
            if shown:
                self._earlier_hook(kind, error, trace)
        finally:
            self._note_exception(runtime, error, shown)

    def _note_exception(self, runtime: Participant, error: BaseException, shown: bool) -> None:
        where, summary = _origin(error), _summary(error)
        ending: Json = {"how": "raised", "error": wording.clip(summary, 1000), "where": where}
        cause: BaseException | None = error
        for _ in range(16):
            cause = cause if cause is None or isinstance(cause, DistError) else cause.__cause__ or cause.__context__
        cause = cause and verdict_behind(cause)
        if isinstance(cause, DistError) and cause._incident:
            ending["culprits"] = fold(cause.culprits)
        flush_output()
        runtime.tracker.note(ending=ending)
        if isinstance(error, DistError) and error._incident:
            frames = _frames(error)[::-1]
            lines = (
                [f"  stack of rank {runtime.rank}, innermost first:", *wording.stack_lines(frames)]
                if len(frames) > 1
                else []
            )
            words = (error._incident, "\n".join([summary, *lines]))
        else:
            text = "".join(traceback.format_exception(error)).rstrip()
            if len(text) > _MAX_TRACEBACK:
                text = f"{text[: _MAX_TRACEBACK // 2]}\n...\n{text[-_MAX_TRACEBACK // 2 :]}"
            words = (f"{type(error).__name__} {where}", f"rank {runtime.rank} raised an exception:\n{text}")
        runtime.watchdog.leave(None if shown else words)

    def _at_exit(self) -> None:
        if self._is_child:
            self._leave_child()
        if self._mpi is None or self._mpi.Is_finalized():
            return
        # The program may have replaced the hook since. Python has then kept the exception here.
        error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
        uncaught = (
            trace is not None
            and trace.tb_frame.f_back is None
            and trace.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
        )
        if error and uncaught and not hasattr(sys, "ps1") and self._runtimes and not self._has_raised():
            self._note_exception(self._runtimes[-1], error, shown=True)
        if not self._runtimes or self._runtimes[-1].tracker.has_ended:
            self._finish_process()
            return
        flush_output()
        with self._aborting_on_error():
            for runtime in self._runtimes:
                runtime.go_on_alone()
        # Nothing of refcomm's may keep the program's objects from being finalized.
        sys.excepthook = self._earlier_hook = sys.__excepthook__
        if self._signals is not None:
            self._signals.outlast_python()
        after_finalizers(self._finish_process)

    def _finish_process(self) -> None:
        if not self._mpi.Is_finalized():
            self._shut_down("exited")
            self._mpi.COMM_SELF.Delete_attr(self._keyval)

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            try:
                traceback.print_exc()
            finally:
                abort_job(self._mpi.COMM_WORLD.Abort)

    def _shut_down(self, by: str) -> None:
        if not self._runtimes:
            return
        last, raised = self._runtimes[-1], self._has_raised()
        flush_output()
        with self._aborting_on_error():
            self.finish(last, by)
            self.make_way()
            for runtime in reversed(self._runtimes):
                runtime.wait_until_closed()
        self._runtimes = []
        if self._signals is not None:
            self._signals.attach(None, lambda number: None)
        if raised and len(last.hosts) < self._mpi.COMM_WORLD.Get_size():
            abort_job(self._mpi.COMM_WORLD.Abort)
        if last.left_too_early() and not raised:
            fail_at_exit()

    def _has_raised(self) -> bool:
        return bool(self._runtimes[-1].tracker.state.get("ending", {}).get("how") == "raised")

    def _has_peers(self) -> bool:
        return not self._mpi.Is_finalized() and self._mpi.COMM_WORLD.Get_size() > 1

    def _in_child(self) -> None:
        if self._is_child:
            return
        self._is_child = True
        for runtime in self._runtimes:
            runtime.disown()
        if self._signals is not None:
            self._signals.detach_in_child()
        leave = sys.exit

        def leave_noting_status(status: Any = None, /) -> NoReturn:
            self._child_status = status
            leave(status)

        sys.exit = leave_noting_status

    def _leave_child(self) -> NoReturn:
        """A child that ends normally would finalize its parent's MPI. Exit handlers are not told the status."""
        flush_output()
        status = self._child_status
        os._exit(status if isinstance(status, int) else status is not None)


def handling_text(error: BaseException | None) -> str:
    """What to add to how a rank ended, if an exception was being handled then."""
    if error is None or isinstance(error, SystemExit):
        return ""
    return f" while handling {wording.clip(_summary(error).splitlines()[0])} from {_origin(error)}"


def _summary(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(unprintable)"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _frames(error: BaseException) -> list[Json]:
    """The frames that an exception has passed through, outside refcomm, outermost first."""
    return [
        {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_own(frame.f_code.co_filename)
    ]


def _origin(error: BaseException) -> str:
    return wording.program_place(_frames(error)[::-1])
