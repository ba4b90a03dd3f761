"""Tracks collectives: blocking, nonblocking and persistent, of buffers and of objects."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from time import monotonic_ns
from typing import Any

import mpi4py
from mpi4py import MPI

from refcomm.integrations.mpi4py import specs
from refcomm.integrations.mpi4py.check import Check
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.interceptor import Interceptor, caller
from refcomm.integrations.mpi4py.patching import Method, original, patch
from refcomm.integrations.mpi4py.pending import Pending
from refcomm.integrations.mpi4py.plans import KnownCall, TrackedCall
from refcomm.integrations.mpi4py.specs import Collective
from refcomm.records.layout import BLOCKED, COLLECTIVE, ENDED_WORD, UNWATCHED

# Given the call's result, its open entry and its communicator, and in charge of ending the entry.
Sequel = Callable[[Any, TrackedCall, Any], None]

# Blocking collectives get a wrapper with the method's own parameters, since *args is slow. It ends as `leave` does.
_REPEAT = """
def repeat(self, {parameters}):
    try:
        frame = _getframe(1)
        plan = groups[self.handle].plans[id(frame.f_code), frame.f_lasti, get_ident(), name, {summary}]
    except Exception:
        plan = None
    if plan is None:
        return general(self, {parameters})
    entry = plan.begin()
    try:
        result = method(self, {parameters})
    except BaseException as error:
        give_up(entry, error)
        raise
    if interceptor.is_shared or entry.words is not words:
        leave(entry)
        return result
    words[entry.base + {ended}] = monotonic_ns()
    del open_calls[entry.base]
    plan.spares.append(entry)
    return result
"""
_GENERATED = os.path.join(os.path.dirname(__file__), "<collective>")
_CLASSES = (MPI.Comm, MPI.Intracomm, MPI.Topocomm)
_REDUCE_ON_A_DUPLICATE = ("reduce", "allreduce", "scan", "exscan")
_REFUSALS = (BufferError, LookupError, NotImplementedError, OverflowError, TypeError, ValueError)
_BAD_ARGUMENTS = {
    getattr(MPI, f"ERR_{name}")
    for name in ("ARG", "BUFFER", "COMM", "COUNT", "DIMS", "GROUP", "OP", "RANK", "ROOT", "TAG", "TOPOLOGY", "TYPE")
}


def install(interceptor: Interceptor, pending: Pending, check: Check | None) -> None:
    def post(request: Any, entry: TrackedCall, comm: Any) -> None:
        pending.add(request, entry)

    def prepare(request: Any, entry: TrackedCall, comm: Any) -> None:
        # Ranks may start their persistent collectives in different orders, so each counts in a group of its own.
        parent, family = entry.counters, entry.signature.spec["op"].removesuffix("_init")
        group = interceptor.groups.open(entry.plan.group.name_child(), f"{family}_init", parent.ranks)
        interceptor.leave(entry)
        spec = {"op": f"persistent {family}", "backend": "mpi"}
        plan = interceptor.plan(group, (), lambda: spec, UNWATCHED, COLLECTIVE)
        pending.persistent[request.handle] = (lambda: plan.begin(), lambda: interceptor.groups.close(group))

    for cls in _CLASSES:
        for family, read in specs.BUFFER_READERS.items():
            later, persistent = f"I{family.lower()}", f"{family}_init"
            patch(cls, family, tracked, interceptor, check, Collective(family, family, read))
            patch(cls, later, tracked, interceptor, check, Collective(family, later, read), post, UNWATCHED)
            patch(
                cls, persistent, tracked, interceptor, check, Collective(family, persistent, read), prepare, UNWATCHED
            )
        for name, read in specs.OBJECT_READERS.items():
            patch(cls, name, tracked, interceptor, check, Collective(name, name, read))
    # The two spellings are one MPI call, and match each other.
    patch(MPI.Comm, "barrier", tracked, interceptor, check, Collective("Barrier", "Barrier"))


def meet_before_duplicating(comm: Any, group: Communicator) -> None:
    """mpi4py is about to duplicate the communicator with the GIL held, which would silence the watchdog.

    Duplicating waits for every rank anyway, so waiting for them here, without the GIL, adds no synchronisation.
    """
    original(MPI.Request, "Wait")(original(MPI.Comm, "Ibarrier")(comm))
    group.has_context = True


def tracked(
    method: Method,
    interceptor: Interceptor,
    check: Check | None,
    call: Collective,
    sequel: Sequel | None = None,
    mode: int = BLOCKED,
) -> Method:
    groups, leave, read, name = interceptor.groups.by_handle, interceptor.leave, call.read, call.name
    duplicates = name in _REDUCE_ON_A_DUPLICATE and _reduces_on_a_duplicate()

    repeats = sequel is None and check is None and (name in specs.BUFFER_READERS or name in specs.OBJECT_READERS)

    def give_up(entry: TrackedCall, error: BaseException) -> None:
        _give_up(interceptor, entry, error, pickles=name.islower())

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
        frame = caller(1 + repeats)
        try:
            summary = read(*args, **kwargs)
            plan = group.plans.get((id(frame.f_code), frame.f_lasti, get_ident(), name, summary))
        except (AttributeError, TypeError, ValueError):
            # mpi4py will refuse these arguments, or else takes them in a form that says nothing here.
            summary, plan = specs.no_data(), None
        entry = (plan or learn(group, self, summary)).begin()
        try:
            if check is not None:
                check.vote(self, entry, mode == BLOCKED)
            if duplicates and not group.has_context:
                meet_before_duplicating(self, group)
            result = method(self, *args, **kwargs)
        except BaseException as error:
            give_up(entry, error)
            raise
        if sequel is None:
            leave(entry)
        else:
            sequel(result, entry, self)
        return result

    if not repeats:
        return wrapper
    parameters = list(inspect.signature(method).parameters.values())[1:]
    names = ", ".join(parameter.name for parameter in parameters)
    summary = repr(specs.no_data()) if read is specs.no_data else f"read({names})"
    scope: dict[str, Any] = {"_getframe": _getframe, "get_ident": get_ident, "name": name}
    scope |= {"groups": groups, "read": read, "method": method, "general": wrapper, "leave": leave, "give_up": give_up}
    scope |= {
        "interceptor": interceptor,
        "words": interceptor.tracker.writer.words,
        "open_calls": interceptor.tracker.open,
    }
    scope["monotonic_ns"] = monotonic_ns
    exec(compile(_REPEAT.format(parameters=names, summary=summary, ended=ENDED_WORD), _GENERATED, "exec"), scope)
    repeat: Method = scope["repeat"]
    repeat.__defaults__ = tuple(item.default for item in parameters if item.default is not item.empty)
    return repeat


def _give_up(interceptor: Interceptor, entry: TrackedCall, error: BaseException, pickles: bool) -> None:
    """The program may catch the error and go on, so it matters whether the other ranks count this call."""
    error_class = error.Get_error_class() if isinstance(error, MPI.Exception) else None
    if error_class in _BAD_ARGUMENTS or (isinstance(error, _REFUSALS) and not pickles):
        interceptor.withdraw(entry)
    else:
        interceptor.fail(entry)
        # Pickling fails before the exchange, unpickling after it, and a signal's handler at any time.
        if error_class is None:
            interceptor.groups.doubt(entry.plan.group)


def _reduces_on_a_duplicate() -> bool:
    setting = os.environ.get("MPI4PY_RC_FAST_REDUCE", mpi4py.rc.fast_reduce)
    return str(setting).lower() not in ("0", "false", "no", "off", "n")
