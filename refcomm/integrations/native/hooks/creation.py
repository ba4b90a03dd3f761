"""Hooks for the making and freeing of communicators, and for the calls that connect jobs or end them."""

from __future__ import annotations

from mpi4py import MPI

from refcomm.integrations.mpi4py import creation
from refcomm.integrations.mpi4py.calls import TrackedCall
from refcomm.integrations.native.functions import CONSTRUCTORS, ERROR_HANDLERS, UNSEEN
from refcomm.integrations.native.gates import Before
from refcomm.integrations.native.hooks.abi import UNSIGNED, read_comm, read_handle
from refcomm.integrations.native.hooks.call import After, LibraryCall, Maker
from refcomm.records.layout import MISSED_WORD, UNWATCHED, WITH_A_HANDLER
from refcomm.runtime.departures import departures


def _constructor(call: LibraryCall) -> Before:
    def before(parent: int, *rest: int) -> After | None:
        def made(entry: TrackedCall) -> None:
            creation.track_made(call.session.interceptor, read_comm(rest[-1]), entry, is_native=True)

        return call.collective(CONSTRUCTORS[call.name][0], parent & UNSIGNED, made)

    return before


def _duplicate_later(call: LibraryCall) -> Before:
    def before(parent: int, *rest: int) -> After | None:
        def begun(entry: TrackedCall) -> None:
            # mpi4py's own `fromhandle` would ask MPI what kind of communicator it is.
            creation.track_made_later(
                call.session.interceptor, _Unfinished(read_handle(rest[-2])), entry, is_native=True
            )
            call.session.pending.add(read_handle(rest[-1]), entry)

        return call.collective("Idup", parent & UNSIGNED, begun, UNWATCHED)

    return before


class _Unfinished:
    def __init__(self, handle: int) -> None:
        self.handle = handle


def _among_members(call: LibraryCall) -> Before:
    def before(parent: int, group: int, tag: int, made: int) -> After:
        members = MPI.Group.fromhandle(group & UNSIGNED)
        finish = creation.begin_among_members(call.session.interceptor, parent & UNSIGNED, members, tag, call.via)
        return lambda error: finish(None if error else read_comm(made))

    return before


def _between_groups(call: LibraryCall) -> Before:
    def before(parent: int, *rest: int) -> After:
        end = call.collective("Create_intercomm", parent & UNSIGNED, call.session.tracker.end)

        def after(error: int) -> None:
            if end is not None:
                end(error)
            if not error:
                creation.track_made_between_groups(call.session.interceptor, read_comm(rest[-1]), is_native=True)

        return after

    return before


def _free(call: LibraryCall) -> Before:
    groups = call.session.interceptor.groups

    def before(comm: int) -> After:
        group, end = groups.by_handle.get(handle := read_handle(comm)), call.unseen(call.name != "Comm_free")

        def after(error: int) -> None:
            if end is not None:
                end(error)
            if group is not None and not error:
                groups.forget(handle, group)

        return after

    return before


def _error_handler(call: LibraryCall) -> Before:
    """One may throw or longjmp, past a gate that has no unwind table and an entry that would stay open."""

    def before() -> None:
        call.session.tracker.writer.words[MISSED_WORD] |= WITH_A_HANDLER
        call.session.interceptor.close_gates()

    return before


MAKERS: dict[str, Maker] = {
    **dict.fromkeys(CONSTRUCTORS, _constructor),
    **dict.fromkeys(("Comm_idup", "Comm_idup_with_info"), _duplicate_later),
    "Comm_create_group": _among_members,
    "Intercomm_create": _between_groups,
    **dict.fromkeys(("Comm_free", "Comm_disconnect"), _free),
    **dict.fromkeys(UNSEEN, lambda call: lambda: call.unseen()),
    **dict.fromkeys(ERROR_HANDLERS, _error_handler),
    "Abort": lambda call: lambda comm, errorcode: departures.note_abort(errorcode, "MPI_Abort"),
}
