"""Starts tracking as soon as the program has started MPI, through mpi4py or through a compiled library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from refcomm.runtime.interception import run_settings
from refcomm.runtime.launchers import split_world_problem
from refcomm.runtime.lifecycle import Lifecycle
from refcomm.runtime.teardown import after_exit_handlers
from refcomm.tracker.log import say
from refcomm.watchdog.link import link

if TYPE_CHECKING:
    from refcomm.integrations.mpi4py.session import Session

_START_UP = "MPI's start-up"


class Starter:
    """The ranks meet right after MPI_Init, the one point that all of them surely pass. Past it, nothing is tracked."""

    def __init__(self, overrides: dict[str, str], flags: Mapping[str, bool], files: dict[str, int]) -> None:
        """`flags` are those of `refcomm run`, and `files` those of the link to the monitor."""
        self._settings, self._lifecycle, self._flags = run_settings(overrides), Lifecycle(), flags
        self.session: Session | None = None
        self.on_begin: Callable[[Session], None] = lambda session: None
        self._is_starting = self._has_warned = False
        # MPI_Initialized of each MPI that has been loaded, by its address.
        self._libraries: dict[int, Any] = {}
        link.join(self._settings, files)
        after_exit_handlers(self._warn_if_missed)

    def note_mpi(self, initialized: int) -> None:
        """An MPI has been loaded, whose MPI_Initialized has this address."""
        if initialized not in self._libraries:
            self._libraries[initialized] = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))(initialized)

    def import_mpi4py(self, load: Callable[[], None]) -> None:
        """`load` runs mpi4py.MPI, which as a rule starts MPI."""
        if self._is_starting or self._is_initialized():
            load()
            self._warn_if_missed()
            return
        self._then_begin(load)()
        mpi = sys.modules["mpi4py.MPI"]
        for name in ("Init", "Init_thread") if self.session is None else ():
            setattr(mpi, name, self._then_begin(getattr(mpi, name)))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """For a call that may start MPI. If it has, mpi4py.MPI must have been imported by the end of the block."""
        if self._is_starting or self._is_initialized():
            yield
            return
        self._is_starting = True
        try:
            with self._lifecycle.starting(self._settings, _START_UP, raises=False):
                yield
                if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized() and not mpi.Is_finalized():
                    self.session = self._begin()
                    self.on_begin(self.session)
        finally:
            self._is_starting = False

    def _then_begin(self, initialize: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(initialize)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self.starting():
                return initialize(*args, **kwargs)

        return wrapper

    def _is_initialized(self) -> bool:
        flag = ctypes.c_int()
        return any(not ask(flag) and flag.value for ask in self._libraries.values())

    def _warn_if_missed(self) -> None:
        if self.session is None and not (self._is_starting or self._has_warned) and self._is_initialized():
            self._has_warned = True
            if link.placement.rank == 0:
                say("warning: no call is tracked, because MPI was started where refcomm cannot see it.")

    def _begin(self) -> Session:
        # These import mpi4py.MPI, which must not be loaded before the monitor watches.
        from mpi4py import MPI

        from refcomm.integrations.mpi4py import (
            collectives,
            creation,
            finalized,
            messages,
            one_sided,
            other_buffers,
            probes,
            requests,
            unseen,
            windows,
        )
        from refcomm.integrations.mpi4py.session import Session
        from refcomm.runtime.launch import launch

        if MPI.COMM_WORLD.Get_size() == 1 and (problem := split_world_problem(MPI.get_vendor()[0], os.environ)):
            say(f"warning: {problem}")
        self._lifecycle.watch_process()
        session = Session(launch(None, self._settings, -1, -1), self._settings)
        self._lifecycle.adopt(session)
        interceptor, pending = session.interceptor, session.pending
        collectives.install(interceptor, pending, session.check, session.inspector)
        creation.install(interceptor, pending, session.check)
        messages.install(interceptor, pending, session.inspector, self._flags["strict_send"])
        probes.install(interceptor, session.probes)
        requests.install(interceptor, pending)
        sizes = session.window_sizes if session.inspector else None
        windows.install(interceptor, session.windows, session.check, sizes)
        if session.inspector:
            one_sided.install(session, session.inspector)
            other_buffers.install(session, session.inspector)
        unseen.install(interceptor)
        if self._flags["leaks"]:
            session.leaks.install()
        finalized.install(session.tracker)
        return session
