"""Tracks the making and freeing of communicators, and gives each a name that its members arrive at alike."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from refcomm.integrations.mpi4py.calls import TrackedCall
from refcomm.integrations.mpi4py.check import CallCheck
from refcomm.integrations.mpi4py.collectives import meet_before_duplicating, tracked
from refcomm.integrations.mpi4py.communicators import global_ranks
from refcomm.integrations.mpi4py.interceptor import Interceptor, caller
from refcomm.integrations.mpi4py.pending import PendingRequests
from refcomm.integrations.mpi4py.specs import Collective
from refcomm.records.layout import UNWATCHED
from refcomm.tracker.sites import Via, is_own
from refcomm.transports.patching import Method, patch

_CONSTRUCTORS: dict[type, tuple[str, ...]] = {
    MPI.Comm: ("Clone", "Dup", "Dup_with_info", "Create", "Split", "Split_type"),
    MPI.Intracomm: ("Create_cart", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent"),
    MPI.Cartcomm: ("Sub",),
    MPI.Intercomm: ("Merge",),
}


def install(interceptor: Interceptor, pending: PendingRequests, check: CallCheck | None) -> None:
    def made(comm: Any, entry: TrackedCall, parent: Any) -> None:
        track_made(interceptor, comm, entry)

    def begun(result: Any, entry: TrackedCall, parent: Any) -> None:
        comm, request = result
        # A program that also uses refcomm's own API has those calls tracked there.
        if not is_own(caller(2).f_code.co_filename):
            track_made_later(interceptor, comm, entry)
        pending.keep(request, entry)

    for cls, names in _CONSTRUCTORS.items():
        for name in names:
            op = "Dup" if name in ("Clone", "Dup_with_info") else name
            patch(cls, name, tracked, interceptor, check, Collective(op, op), made)
    for name in ("Idup", "Idup_with_info"):
        patch(MPI.Comm, name, tracked, interceptor, check, Collective("Idup", "Idup"), begun, UNWATCHED)
    patch(MPI.Intracomm, "Create_group", _among_members, interceptor)
    patch(MPI.Intracomm, "Create_intercomm", _between_groups, interceptor, check)
    for name in ("Free", "Disconnect"):
        patch(MPI.Comm, name, _freeing, interceptor, pending)
    for name in ("_commctx_intra", "_commctx_inter"):
        if hasattr(MPI, name):
            setattr(MPI, name, _private_duplicate(getattr(MPI, name), interceptor, check))


def track_made(interceptor: Interceptor, comm: Any, entry: TrackedCall, is_native: bool = False) -> None:
    """End the collective that has made `comm`, which is null on a rank that is left out."""
    groups = interceptor.groups
    name, op = entry.plan.group.name_child(), entry.signature.spec.op
    interceptor.tracker.end(entry)
    if comm and (members := groups.members(comm)):
        # One call can make several communicators, which share no member.
        name += f"r{min(members[0])}" if len(members[0]) < len(entry.counters.ranks) else ""
        groups.attach(comm, groups.open(name, op, *members), is_native)


def track_made_later(interceptor: Interceptor, comm: Any, entry: TrackedCall, is_native: bool = False) -> None:
    """For Idup, whose communicator MPI may not be asked about until the request has completed."""
    groups = interceptor.groups
    group = groups.open(entry.plan.group.name_child(), "Idup", entry.counters.ranks, entry.plan.group.peers)
    groups.by_handle[comm.handle] = group
    entry.then = lambda: groups.attach(comm, group, is_native) if comm else None


def track_made_between_groups(interceptor: Interceptor, comm: Any, is_native: bool = False) -> None:
    """Whether or not this side's parent is tracked, since the other side's may be."""
    groups = interceptor.groups
    if comm and interceptor.is_active and (members := groups.members(comm)):
        sides = members[0], members[0].index(members[1][0]) or len(members[1])
        groups.attach(comm, groups.open(groups.name_by_members(sides), "Create_intercomm", *members), is_native)


def begin_among_members(
    interceptor: Interceptor, handle: int, group: Any, tag: Any, via: Via | None = None
) -> Callable[[Any], None]:
    """Only the members call Create_group, so it is the new group's first call and none of the parent's.

    Returns the function that ends the call. That takes the new communicator, or None if the call has failed.
    """
    groups, end = interceptor.groups, interceptor.tracker.end
    parent = groups.by_handle.get(handle)
    ranks = global_ranks(group) if parent and isinstance(group, MPI.Group) and group else None
    if not parent or not ranks or interceptor.tracker.rank not in ranks:
        unseen = interceptor.begin_unseen("Create_group", via) if interceptor.is_active else None
        return lambda comm: end(unseen) if unseen else None
    made = groups.open(groups.name_by_members(parent.counters.name, ranks, str(tag)), "Create_group", ranks)
    entry = interceptor.begin_plain(made, "Create_group", via)

    def finish(comm: Any) -> None:
        end(entry, failed=comm is None)
        if comm is None:
            groups.close(made)
        else:
            groups.attach(comm, made, via is not None)

    return finish


def _among_members(method: Method, interceptor: Interceptor) -> Method:
    def wrapper(self: Any, group: Any, tag: Any = 0) -> Any:
        finish, comm = begin_among_members(interceptor, self.handle, group, tag), None
        try:
            return (comm := method(self, group, tag))
        finally:
            finish(comm)

    return wrapper


def _between_groups(method: Method, interceptor: Interceptor, check: CallCheck | None) -> Method:
    make = tracked(method, interceptor, check, Collective("Create_intercomm", "Create_intercomm"))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        track_made_between_groups(interceptor, comm := make(*args, **kwargs))
        return comm

    return wrapper


def _freeing(method: Method, interceptor: Interceptor, pending: PendingRequests) -> Method:
    def wrapper(self: Any) -> None:
        handle = self.handle
        group = interceptor.groups.by_handle.get(handle)
        if method.__name__ == "Free":
            method(self)
        else:
            buffers = pending.free_now(group) if group else []
            interceptor.unseen(method.__name__, method, (self,), {})
            buffers.clear()
        # MPI may put off its own notice while requests are pending.
        if group is not None:
            interceptor.groups.forget(handle, group)

    return wrapper


def _private_duplicate(function: Method, interceptor: Interceptor, check: CallCheck | None) -> Method:
    """pkl5 builds its collectives from messages on mpi4py's private duplicate of a communicator."""
    groups = interceptor.groups

    def duplicate(comm: Any) -> Any:
        meet_before_duplicating(comm, groups.by_handle[comm.handle])
        return function(comm)

    first_time = tracked(duplicate, interceptor, check, Collective("Dup", "pkl5 collective"))

    @functools.wraps(function)
    def wrapper(comm: Any) -> Any:
        group = groups.by_handle.get(comm.handle)
        result = first_time(comm) if group and not group.has_context else function(comm)
        if group and result[0].handle not in groups.by_handle:
            groups.attach(result[0], groups.open(f"{group.counters.name}.p", "pkl5", group.counters.ranks, group.peers))
        return result

    return wrapper
