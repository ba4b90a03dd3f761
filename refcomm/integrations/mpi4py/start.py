"""Starts tracking as soon as the program has started MPI."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mpi4py import MPI

from refcomm.config import read_settings
from refcomm.integrations.mpi4py import collectives, creation, messages, requests, unseen
from refcomm.integrations.mpi4py.session import Session
from refcomm.runtime.launch import launch
from refcomm.runtime.launchers import split_world_problem
from refcomm.runtime.lifecycle import Lifecycle
from refcomm.runtime.teardown import after_exit_handlers
from refcomm.tracker.log import say


def track(overrides: dict[str, str], strict_send: bool) -> None:
    """Called when mpi4py.MPI has just been loaded. `overrides` are the settings from the command line."""
    given = {name: text for name, text in os.environ.items() if text.strip()}
    settings = read_settings({"REFCOMM_TIMEOUT": "inf", "REFCOMM_CHECK": "0", **given, **overrides})
    # The program's data never passes through refcomm's backends.
    settings = replace(settings, backend="mpi", topology="network")
    started: list[Session] = []

    def begin() -> None:
        if MPI.COMM_WORLD.Get_size() == 1 and (problem := split_world_problem(MPI.get_vendor()[0], os.environ)):
            say(f"warning: {problem}")
        lifecycle = Lifecycle()
        lifecycle.watch_process()
        session = Session(launch(None, settings, -1, -1), settings)
        lifecycle.adopt(session)
        started.append(session)
        interceptor, pending = session.interceptor, session.pending
        collectives.install(interceptor, pending, session.check)
        creation.install(interceptor, pending, session.check)
        messages.install(interceptor, pending, strict_send)
        requests.install(interceptor, pending)
        unseen.install(interceptor)
        session.departures.install()

    def then_begin(initialize: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(initialize)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = initialize(*args, **kwargs)
            begin()
            return result

        return wrapper

    def warn_if_missed() -> None:
        if not started and MPI.Is_initialized():
            say("warning: no call was tracked, because MPI was started outside mpi4py after it was imported.")

    if MPI.Is_initialized() and not MPI.Is_finalized():
        begin()
        return
    for name in ("Init", "Init_thread"):
        setattr(MPI, name, then_begin(getattr(MPI, name)))
    after_exit_handlers(warn_if_missed)
