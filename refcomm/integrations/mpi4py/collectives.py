"""Tracks collectives: blocking, nonblocking and persistent, of buffers and of objects."""

from __future__ import annotations

import os
from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from typing import Any

import mpi4py
from mpi4py import MPI

from refcomm.integrations.mpi4py import specs
from refcomm.integrations.mpi4py.calls import KnownCall, TrackedCall
from refcomm.integrations.mpi4py.check import CallCheck
from refcomm.integrations.mpi4py.collective_buffers import inspect_collective, inspect_result
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.inspector import Inspector
from refcomm.integrations.mpi4py.interceptor import Interceptor, caller
from refcomm.integrations.mpi4py.pending import PendingRequests
from refcomm.integrations.mpi4py.specs import Collective
from refcomm.records.layout import BLOCKED, COLLECTIVE, UNWATCHED
from refcomm.tracker.sites import Via
from refcomm.transports.patching import Method, original, patch

# Given the call's result, its open entry and its communicator, and in charge of ending the entry.
Sequel = Callable[[Any, TrackedCall, Any], None]

_CLASSES = (MPI.Comm, MPI.Intracomm, MPI.Topocomm)
_REDUCE_ON_A_DUPLICATE = ("reduce", "allreduce", "scan", "exscan")


def install(
    interceptor: Interceptor, pending: PendingRequests, check: CallCheck | None, inspector: Inspector | None
) -> None:
    def post(request: Any, entry: TrackedCall, comm: Any) -> None:
        pending.keep(request, entry)

    def prepare(request: Any, entry: TrackedCall, comm: Any) -> None:
        prepare_persistent(interceptor, pending, request.handle, entry)
        if entry.verify:
            pending.verifiers[request.handle] = entry.verify

    for cls in _CLASSES:
        for family, read in specs.BUFFER_READERS.items():
            later, persistent = f"I{family.lower()}", f"{family}_init"
            forms = (family, None, BLOCKED), (later, post, UNWATCHED), (persistent, prepare, UNWATCHED)
            for name, sequel, mode in forms:
                patch(cls, name, tracked, interceptor, check, Collective(family, name, read), sequel, mode, inspector)
        for name, read in specs.OBJECT_READERS.items():
            patch(cls, name, tracked, interceptor, check, Collective(name, name, read), None, BLOCKED, inspector)
    # The two spellings are one MPI call, and match each other.
    patch(MPI.Comm, "barrier", tracked, interceptor, check, Collective("Barrier", "Barrier"))


def prepare_persistent(
    interceptor: Interceptor, pending: PendingRequests, handle: int, entry: TrackedCall, via: Via | None = None
) -> None:
    """Ranks may start their persistent collectives in different orders, so each counts in a group of its own."""
    parent, family = entry.counters, entry.signature.spec.op.removesuffix("_init")
    group = interceptor.groups.open(entry.plan.group.name_child(), f"{family}_init", parent.ranks)
    interceptor.tracker.end(entry)
    spec = {"op": f"persistent {family}", "backend": "mpi"}
    plan = interceptor.plan(group, (), lambda: spec, UNWATCHED, COLLECTIVE, via)
    pending.persistent[handle] = (plan.begin, lambda: interceptor.groups.close(group))


def meet_before_duplicating(comm: Any, group: Communicator) -> None:
    """mpi4py is about to duplicate the communicator with the GIL held, which would silence the watchdog.

    Duplicating waits for every rank anyway, so waiting for them here, without the GIL, adds no synchronisation.
    """
    original(MPI.Request, "Wait")(original(MPI.Comm, "Ibarrier")(comm))
    group.has_context = True


def tracked(
    method: Method,
    interceptor: Interceptor,
    check: CallCheck | None,
    call: Collective,
    sequel: Sequel | None = None,
    mode: int = BLOCKED,
    inspector: Inspector | None = None,
) -> Method:
    groups, end, read, name = interceptor.groups.by_handle, interceptor.tracker.end, call.read, call.name
    duplicates = name in _REDUCE_ON_A_DUPLICATE and _reduces_on_a_duplicate()

    def learn(group: Communicator, comm: Any, summary: specs.Summary) -> KnownCall:
        return interceptor.plan(
            group, (name, summary), lambda: specs.describe(call, summary, group, comm), mode, COLLECTIVE
        )

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        group = groups.get(self.handle)
        if group is None:
            if mode == BLOCKED:
                return interceptor.unseen(name, method, (self, *args), kwargs)
            return method(self, *args, **kwargs)
        try:
            frame = _getframe(1)
        except ValueError:
            frame = caller(1)
        try:
            summary = read(*args, **kwargs) if kwargs else read(*args)
            plan = group.plans.get((id(frame.f_code), frame.f_lasti, get_ident(), name, summary))
        except (AttributeError, TypeError, ValueError):
            # mpi4py will refuse these arguments, or else takes them in a form that says nothing here.
            summary, plan = specs.no_data(), None
        plan = plan or learn(group, self, summary)
        entry = plan.begin()
        try:
            if not plan.inspected:
                plan.inspected = inspector is None or inspect_collective(inspector, call, entry, self, args, kwargs)
            if check is not None:
                check.post(self, entry, mode == BLOCKED)
            if duplicates and not group.has_context:
                meet_before_duplicating(self, group)
            result = method(self, *args, **kwargs)
        except BaseException as error:
            interceptor.give_up(entry, error, pickles=name.islower())
            raise
        if sequel is None:
            end(entry)
            if not plan.inspected and inspector:
                inspect_result(inspector, entry, result)
        else:
            entry.kept = args, kwargs
            sequel(result, entry, self)
        return result

    return wrapper


def _reduces_on_a_duplicate() -> bool:
    setting = os.environ.get("MPI4PY_RC_FAST_REDUCE", mpi4py.rc.fast_reduce)
    return str(setting).lower() not in ("0", "false", "no", "off", "n")
