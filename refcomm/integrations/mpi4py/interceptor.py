"""Finds what is known of a program's call, by its communicator, its line and its arguments."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from sys import exc_info
from types import FrameType
from typing import Any

import mpi4py
from mpi4py import MPI

from refcomm.integrations.mpi4py.calls import CallByLines, KnownCall, TrackedCall
from refcomm.integrations.mpi4py.communicators import Communicator, Communicators
from refcomm.integrations.mpi4py.datatypes import type_name
from refcomm.ranks import fold
from refcomm.records.layout import BLOCKED, COLLECTIVE
from refcomm.records.model import Json
from refcomm.tracker.entries import Signature
from refcomm.tracker.exceptions import brief
from refcomm.tracker.sites import NO_CALLER, Site, Via, look_through
from refcomm.tracker.tracker import Tracker

_PLANS_KEPT = 2048
_REFUSALS = (BufferError, LookupError, NotImplementedError, OverflowError, TypeError, ValueError)
_BAD_ARGUMENTS = {
    getattr(MPI, f"ERR_{name}")
    for name in ("ARG", "BUFFER", "COMM", "COUNT", "DIMS", "GROUP", "OP", "RANK", "ROOT", "TAG", "TOPOLOGY", "TYPE")
}
# A line of pkl5 stands for many of the program's.
look_through(os.path.join(os.path.dirname(mpi4py.__file__), "util", ""))


class Interceptor:
    def __init__(self, tracker: Tracker, timeout: float, checks_lines: bool) -> None:
        self.tracker = tracker
        self.groups = Communicators(tracker, timeout)
        self._checks_lines = checks_lines
        self.is_active = True
        self._handled: object = None
        self.close_gates: Callable[[], None] = lambda: None

    def stop(self) -> None:
        self.close_gates()
        self.is_active = False
        for handles in (self.groups.by_handle, self.groups.windows, self.groups.files):
            handles.clear()

    def plan(
        self,
        group: Communicator,
        what: tuple[Any, ...],
        describe: Callable[[], Json],
        mode: int,
        kind: int,
        via: Via | None = None,
    ) -> KnownCall:
        """Find or make the plan for a call. `what` tells it from its line's others.

        A wrapper that the program's own line has called finds it under the same key, without coming here.
        """
        site = self.find_native_site() if via else self.tracker.find_site(2)
        key = (site, via, *what) if via else (*site.key, *what)
        plan: KnownCall | None = group.plans.get(key)
        if plan is None:
            if len(group.plans) >= _PLANS_KEPT:
                group.plans.clear()
            signature, site = Signature(describe(), group.rank), site.through(via) if via else site
            by_lines = self._checks_lines and not signature.is_exempt
            plan = group.plans[key] = (CallByLines if by_lines else KnownCall)(
                self.tracker, group, signature, site, mode, kind
            )
        return plan

    def find_native_site(self, depth: int = 2) -> Site:
        """Also notes the exception that is being handled, which a rank that keeps the GIL cannot be asked for."""
        if (error := exc_info()[1]) is not None or self._handled:
            handled = None if error is None else (id(error), id(error.args), id(error.__traceback__))
            if handled != self._handled:
                self._handled = handled
                self.tracker.note(exception=brief(error))
        return self.tracker.find_site(depth + 1)

    def plan_message(
        self, group: Communicator, mode: int, kind: int, name: str, dtype: Any, *more: Any, via: Via | None = None
    ) -> KnownCall:
        def describe() -> Json:
            sources = {"sources": fold(group.peers)} if group.is_inter else {}
            return {"op": name, "backend": "mpi", "dtype": type_name(dtype), **sources}

        return self.plan(group, (name, dtype, *more), describe, mode, kind, via)

    def begin_plain(self, group: Communicator, name: str, via: Via | None = None, mode: int = BLOCKED) -> TrackedCall:
        """Begin a collective of which ranks must agree on the name alone."""
        return self.plan(group, (name,), lambda: {"op": name, "backend": "mpi"}, mode, COLLECTIVE, via).begin()

    def give_up(self, entry: TrackedCall, error: BaseException, pickles: bool = False) -> None:
        """End a collective that has failed. The program may go on, so it matters whether the other ranks count it."""
        entry.note_error(error)
        error_class = error.Get_error_class() if isinstance(error, MPI.Exception) else None
        if error_class in _BAD_ARGUMENTS or (isinstance(error, _REFUSALS) and not pickles):
            entry.withdraw()
        else:
            self.tracker.end(entry, failed=True)
            # Pickling fails before the exchange, unpickling after it, and a signal's handler at any time.
            if error_class is None:
                self.groups.doubt(entry.plan.group)

    def unseen(self, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call of which all that can be recorded is that this rank is inside it."""
        if not self.is_active:
            return call(*args, **kwargs)
        entry = self.begin_unseen(name)
        try:
            return call(*args, **kwargs)
        finally:
            self.tracker.end(entry)

    def begin_unseen(self, name: str, via: Via | None = None) -> TrackedCall:
        spec = {"op": name, "backend": "mpi", "unseen": "is not tracked"}
        return self.plan(self.groups.unseen, (name,), lambda: spec, BLOCKED, COLLECTIVE, via).begin()


def caller(depth: int) -> FrameType:
    """As `sys._getframe`, but there may be no such frame: `atexit.register(comm.Barrier)` makes the call from C."""
    try:
        return sys._getframe(depth + 1)
    except ValueError:
        return NO_CALLER.gi_frame  # type: ignore[no-any-return]
