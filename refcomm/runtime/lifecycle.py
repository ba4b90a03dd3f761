"""How a process that uses refcomm ends: by exiting, raising, finalizing MPI, getting a signal, or forking."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NoReturn, Protocol

from refcomm.analysis.wording import raised_text
from refcomm.config import Settings
from refcomm.core.work import verdict_behind
from refcomm.errors import DistError
from refcomm.monitor.connection import FINALIZING
from refcomm.ranks import fold
from refcomm.records.model import Json
from refcomm.runtime.departures import departures
from refcomm.runtime.polling import poll
from refcomm.runtime.signals import Signals
from refcomm.runtime.teardown import after_exit_handlers, after_finalizers
from refcomm.tracker.exceptions import uncaught, while_handling
from refcomm.tracker.tracker import Tracker
from refcomm.watchdog.last_words import refcomms_error
from refcomm.watchdog.link import link
from refcomm.watchdog.termination import abort_job, fail_at_exit, flush_output
from refcomm.watchdog.watchdog import Watchdog

# An earlier run stays open for longer if it has ranks that did not join the next.
_CLOSING_PATIENCE = 5.0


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

    @contextlib.contextmanager
    def starting(self, settings: Settings, what: str, comm: Any = None, raises: bool = True) -> Iterator[None]:
        """Have the monitor watch a start-up, in which MPI holds the GIL and nothing else can say who is late."""
        link.join(settings)
        # Each of torchrun's processes is a world of its own to MPI.
        members = str(link.placement.rank) if link.placement.is_torchrun else _world_ranks(comm)
        # An earlier run stays open meanwhile, and is how a rank's exit becomes known on other hosts.
        earlier = [
            runtime for runtime in self._runtimes if members is None and not runtime.tracker.state.get("leaving")
        ]
        for runtime in earlier:
            runtime.tracker.note(restarting=fold(range(len(runtime.hosts))))
        try:
            with link.starting(what, members, raises):
                yield
        finally:
            for runtime in earlier:
                runtime.tracker.note(restarting="")

    def adopt(self, runtime: Participant) -> None:
        """A new run has started, so the last one may close as soon as its ranks have all left it."""
        for old in self._runtimes:
            old.release()
        self._runtimes = [*(old for old in self._runtimes if not old.watchdog.closed.is_set()), runtime]
        self._signals = self._signals or Signals()
        self._signals.attach(runtime.tracker.writer.descriptor, runtime.watchdog.ask_for_state)
        departures.watch_mpi()
        departures.watch(runtime.tracker)

    def finish(self, runtime: Participant, by: str) -> None:
        """In a `finally` block, an exception may be on its way up. Then nothing is waited for."""
        error = sys.exc_info()[1]
        runtime.finish(by + while_handling(error), drain=error is None or isinstance(error, (SystemExit, DistError)))

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if self._is_child:
            self._child_status = 1
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        runtime = self._runtimes[-1] if self._runtimes and not self._is_child and not interactive else None
        if runtime is None or runtime.watchdog.closed.is_set() or runtime.tracker.state.get("leaving"):
            self._earlier_hook(kind, error, trace)
            # Nobody can be told, and MPI_Finalize would wait for the others for ever.
            if not self._is_child and not interactive and self._has_peers():
                abort_job()
            return
        shown = self._earlier_hook is not sys.__excepthook__ or len(runtime.hosts) == 1
        try:
            if shown:
                self._earlier_hook(kind, error, trace)
        finally:
            self._note_exception(runtime, error, shown)

    def _note_exception(self, runtime: Participant, error: BaseException, shown: bool) -> None:
        cause = refcomms_error(error)
        runtime.watchdog.note_exception(error, cause and verdict_behind(cause), shown)

    def _at_exit(self) -> None:
        if self._is_child:
            self._leave_child()
        if self._mpi is None or self._mpi.Is_finalized():
            return
        # The program may have replaced the hook since.
        if (error := uncaught()) and self._runtimes and not self._has_raised():
            self._note_exception(self._runtimes[-1], error, shown=True)
        if not self._runtimes or self._runtimes[-1].tracker.has_ended:
            self._finish_process()
            return
        flush_output()
        with self._aborting_on_error():
            self._let_earlier_runs_close()
            for runtime in self._runtimes:
                runtime.go_on_alone()
        # Nothing of refcomm's may keep the program's objects from being finalized.
        sys.excepthook = self._earlier_hook = sys.__excepthook__
        if self._signals is not None:
            self._signals.outlast_python()
        after_finalizers(self._finish_process)

    def _let_earlier_runs_close(self) -> None:
        """A peer's thread may be inside a collective step of the closing, and needs this rank's thread to join it."""
        closing = [runtime.watchdog for runtime in self._runtimes[:-1] if runtime.watchdog.threaded]
        poll(lambda: all(watchdog.closed.is_set() for watchdog in closing), _CLOSING_PATIENCE)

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
                abort_job()

    def _shut_down(self, by: str) -> None:
        if not self._runtimes:
            return
        last, raised = self._runtimes[-1], self._has_raised()
        flush_output()
        with self._aborting_on_error():
            self.finish(last, by)
            link.set_status(phase=FINALIZING, by=_ending_text(last.tracker.state["ending"], by), is_exit=by == "exited")
            for runtime in self._runtimes:
                runtime.tracker.note(finalizing=True)
                runtime.release()
            for runtime in reversed(self._runtimes):
                runtime.wait_until_closed()
        self._runtimes = []
        if self._signals is not None:
            self._signals.attach(None, lambda: None)
        if raised and len(last.hosts) < self._mpi.COMM_WORLD.Get_size():
            abort_job()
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


def _ending_text(ending: Json, by: str) -> str:
    if ending["how"] == "raised":
        return raised_text(ending)
    return str(departures.exit.get("by", by))


def _world_ranks(comm: Any) -> str | None:
    """A communicator's ranks, folded. None stands for the whole world."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not comm or mpi is None or not isinstance(comm, mpi.Intracomm) or mpi.Is_finalized():
        return None
    group, world = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    ranks = sorted(rank for rank in group.Translate_ranks(None, world) if rank >= 0)
    is_world = len(ranks) == world.Get_size()
    group.Free()
    world.Free()
    return None if is_world else fold(ranks)
