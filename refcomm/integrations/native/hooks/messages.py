"""Hooks for sends, receives and probes. One with MPI_PROC_NULL, or that MPI will refuse, gets no entry."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from refcomm.integrations.mpi4py.calls import KnownCall, TrackedCall
from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.datatypes import element_of
from refcomm.integrations.native.functions import SENDS
from refcomm.integrations.native.gates import Before
from refcomm.integrations.native.hooks.abi import UNSIGNED, read_handle, read_int, read_status
from refcomm.integrations.native.hooks.call import After, LibraryCall, Maker, finish_receive
from refcomm.records.layout import BLOCKED, RECV, SEND, UNWATCHED


def _planner(call: LibraryCall, mode: int, kind: int) -> Callable[[Communicator, int, int], KnownCall]:
    session, name, via, _ = call
    find_site, learn = session.interceptor.find_native_site, session.interceptor.plan_message

    def plan(group: Communicator, count: int, datatype: int) -> KnownCall:
        dtype = element_of(datatype & UNSIGNED) if count else None
        known: KnownCall | None = group.plans.get((find_site(3), via, name, dtype, kind))
        return known or learn(group, mode, kind, name, dtype, kind, via=via)

    return plan


def _end(entry: TrackedCall, status: int, error: int) -> None:
    if error:
        entry.abandon()
    elif entry.needs_status:
        finish_receive(entry, read_status(status))
    else:
        entry.finish(None)


def _transfer(kind: int, posts: bool, call: LibraryCall) -> Before:
    groups, add = call.session.interceptor.groups.by_handle, call.session.pending.add
    # A buffered send waits for nobody.
    plan = _planner(call, UNWATCHED if posts or call.name == "Bsend" else BLOCKED, kind)

    def before(buf: int, count: int, datatype: int, peer: int, tag: int, comm: int, last: int = 0) -> After | None:
        """`last` is the request's address, or the status's."""
        if (group := groups.get(comm & UNSIGNED)) is None:
            return call.unseen(not posts)
        if (entry := plan(group, count, datatype).begin_message(peer, tag)) is None:
            return None

        def after(error: int) -> None:
            if error and kind == SEND:
                entry.withdraw()
            elif posts and not error:
                add(read_handle(last), entry)
            else:
                _end(entry, last, error)

        return after

    return before


def _persistent(kind: int, call: LibraryCall) -> Before:
    groups, plan = call.session.interceptor.groups.by_handle, _planner(call, UNWATCHED, kind)

    def before(buf: int, count: int, datatype: int, peer: int, tag: int, comm: int, request: int) -> After | None:
        if (group := groups.get(comm & UNSIGNED)) is None:
            return None
        known = plan(group, count, datatype)
        return lambda error: (
            None if error else call.session.pending.keep_persistent(read_handle(request), known, peer, tag)
        )

    return before


def _exchange(call: LibraryCall) -> Before:
    """Sendrecv in its four forms. The entry that is waited for is the receive's, if there is one."""
    session, posts = call.session, call.name.startswith("I")
    plan_send, plan_receive = _planner(call, UNWATCHED, SEND), _planner(call, UNWATCHED if posts else BLOCKED, RECV)

    def before(buf: int, count: int, datatype: int, dest: int, sendtag: int, *rest: int) -> After | None:
        *room, source, recvtag, comm, last = rest
        if (group := session.interceptor.groups.by_handle.get(comm & UNSIGNED)) is None:
            return call.unseen(not posts)
        sent = plan_send(group, count, datatype).begin_message(dest, sendtag)
        received = plan_receive(group, *room[1:] or (count, datatype)).begin_message(source, recvtag)
        if sent and not received and not posts:
            session.tracker.watch(sent, BLOCKED, True)

        def after(error: int) -> None:
            if error or not posts:
                for entry in filter(None, (sent, received)):
                    _end(entry, last, error)
            elif waited := received or sent:
                if sent and received:
                    received.then = partial(session.tracker.end, sent)
                session.pending.add(read_handle(last), waited)

        return after

    return before


def _probe(blocks: bool, takes: bool, call: LibraryCall) -> Before:
    """A matched probe takes its message, and so counts as the receive."""
    session, plan = call.session, _planner(call, BLOCKED, RECV)

    def before(source: int, tag: int, comm: int, *outputs: int) -> After | None:
        if (group := session.interceptor.groups.by_handle.get(comm & UNSIGNED)) is None:
            return call.unseen(blocks)
        known = plan(group, 0, 0)
        begun = session.probes.begin(known, source, tag) if blocks else None

        def after(error: int) -> None:
            if not blocks and (error or not read_int(outputs[0])):
                session.probes.note_nothing_found(known, source, tag)
            elif entry := begun if blocks else session.probes.begin(known, source, tag):
                if takes:
                    _end(entry, outputs[-1], error)
                else:
                    session.tracker.end(entry, bool(error))

        return after

    return before


_KINDS = {**dict.fromkeys(SENDS, SEND), "Recv": RECV}
MAKERS: dict[str, Maker] = {
    **{name: partial(_transfer, kind, False) for name, kind in _KINDS.items()},
    **{f"I{name.lower()}": partial(_transfer, kind, True) for name, kind in _KINDS.items()},
    **{f"{name}_init": partial(_persistent, kind) for name, kind in _KINDS.items()},
    **dict.fromkeys(("Sendrecv", "Isendrecv", "Sendrecv_replace", "Isendrecv_replace"), _exchange),
    **{name: partial(_probe, name[0] != "I", "m" in name.lower()) for name in ("Probe", "Iprobe", "Mprobe", "Improbe")},
}
