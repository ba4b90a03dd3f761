"""Inspects Put, Get and their like. They wait for nobody, so they get no entry."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from refcomm.integrations.mpi4py.communicators import Communicator
from refcomm.integrations.mpi4py.datatypes import brief, element_in
from refcomm.integrations.mpi4py.descriptions import Description, Piece
from refcomm.integrations.mpi4py.inspector import NOT_UNDERSTOOD, Buffers, Inspector, describe, types_clash
from refcomm.integrations.mpi4py.session import Session
from refcomm.integrations.mpi4py.specs import OP_NAMES
from refcomm.transports.patching import Method, patch
from refcomm.verify.calls import Subject
from refcomm.verify.loans import Loan

_HARMLESS_KEPT = 4096


class Access(NamedTuple):
    """A call's arguments: the buffer that it sends, the one that it receives in, and what it does at the target."""

    send: Any
    receive: Any
    rank: Any
    target: Any
    op: Any = MPI.REPLACE


def _put(origin: Any, target_rank: Any, target: Any = None) -> Access:
    return Access(origin, None, target_rank, target)


def _get(origin: Any, target_rank: Any, target: Any = None) -> Access:
    return Access(None, origin, target_rank, target, MPI.NO_OP)


def _accumulate(origin: Any, target_rank: Any, target: Any = None, op: Any = MPI.SUM) -> Access:
    return Access(origin, None, target_rank, target, op)


def _get_accumulate(origin: Any, result: Any, target_rank: Any, target: Any = None, op: Any = MPI.SUM) -> Access:
    return Access(None if op == MPI.NO_OP else origin, result, target_rank, target, op)


def _fetch_and_op(origin: Any, result: Any, target_rank: Any, target_disp: Any = 0, op: Any = MPI.SUM) -> Access:
    return _get_accumulate(origin, result, target_rank, target_disp, op)


def _compare_and_swap(origin: Any, compare: Any, result: Any, target_rank: Any, target_disp: Any = 0) -> Access:
    return Access(origin, result, target_rank, target_disp)


_READERS: dict[str, Callable[..., Access]] = {
    "Put": _put,
    "Get": _get,
    "Accumulate": _accumulate,
    "Get_accumulate": _get_accumulate,
    "Fetch_and_op": _fetch_and_op,
    "Compare_and_swap": _compare_and_swap,
}


def install(session: Session, inspector: Inspector) -> None:
    guard = _Guard(session, inspector)
    for name, read in _READERS.items():
        for form in (name, f"R{name.lower()}"):
            patch(MPI.Win, form, guard.wrap, read)


class _Guard:
    def __init__(self, session: Session, inspector: Inspector) -> None:
        self._interceptor, self._windows, self._pending = session.interceptor, session.windows, session.pending
        self._inspector, self._sizes = inspector, session.window_sizes
        # For each kind of call whose buffers are in order, the displacements at which it stays within the window.
        self._harmless: dict[object, range] = {}

    def wrap(self, method: Method, read: Callable[..., Access]) -> Method:
        name, windows = method.__name__, self._interceptor.groups.windows

        def wrapper(self_: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                window, access = windows[self_.handle], read(*args, **kwargs)
                rank, (start, count, datatype) = operator.index(access.rank), _target(access.target)
                remote = count, datatype and element_in(datatype)
                key = window, name, rank, brief(access.send), brief(access.receive), remote
                is_known = start in self._harmless.get(key, ())
            except NOT_UNDERSTOOD:
                rank = MPI.PROC_NULL
            if rank < 0 or rank >= len(window.peers):
                return method(self_, *args, **kwargs)
            epochs, call, loan = self._windows.epochs(window), None, None
            if not is_known:
                call, loan = self._inspect(
                    name, window, access._replace(rank=rank, target=(start, count, datatype)), key
                )
            try:
                request = method(self_, *args, **kwargs)
            except BaseException:
                if loan:
                    loan.end(is_complete=False)
                raise
            kept = epochs.kept[rank]
            if loan:
                epochs.loans[rank].append(loan)
            if call:
                epochs.last_access[rank] = call
            if request is not None:
                self._pending.hold(request)
                return request
            for argument in access[:2]:
                buffer = argument[0] if isinstance(argument, (list, tuple)) else argument
                memory = buffer if (base := getattr(buffer, "base", None)) is None else base
                kept[id(memory)] = memory
            return None

        return wrapper

    def _inspect(
        self, name: str, window: Communicator, access: Access, key: object
    ) -> tuple[Subject | None, Loan | None]:
        """Returns the call if its epoch is checked, and its loan."""
        inspector, tracker = self._inspector, self._interceptor.tracker
        call = Subject(tracker.rank, window.counters, name, tracker.find_site())
        buffers = Buffers(describe(access.send), describe(access.receive))
        fits, epochs = inspector.inspect(call, buffers), self._windows.epochs(window)
        # A library whose calls are missed may open and close epochs.
        checks_epochs = inspector.checks_buffers and not tracker.missed
        if checks_epochs and not epochs.may_access(access.rank):
            what = f"is in no epoch for rank {window.peers[access.rank]}; call Fence, Start or Lock first"
            inspector.run.end_job(call.misuse("epoch", what))
        local = buffers.send or buffers.receive
        starts = self._inspect_target(call, window.peers[access.rank], access, local) if local else range(0)
        if fits and not inspector.sees_every_call:
            if len(self._harmless) >= _HARMLESS_KEPT:
                self._harmless.clear()
            self._harmless[key] = starts
        # One that has a request is complete once that is, which is not followed.
        verify = inspector.verifier(call, buffers._replace(reduce_op=OP_NAMES.get(access.op.handle)))
        return call if checks_epochs else None, verify(not name.startswith("R")) if verify else None

    def _inspect_target(self, call: Subject, rank: int, access: Access, local: Description) -> range:
        """Returns the displacements at which such a call is within the window."""
        run, exposed, (piece,) = self._inspector.run, self._sizes.find(call.counters.name, rank), local.pieces
        start, count, datatype = access.target
        try:
            element = piece.element if datatype is None else element_in(datatype)
            remote = Piece(element, datatype, piece.count_ if count is None else operator.index(count), 0)
        except NOT_UNDERSTOOD:
            return range(0)
        if types_clash(element.name, piece.element.name):
            run.report_misuse(call.misuse("dtype", f"has {piece.element.name} here and {element.name} at its target"))
        if exposed is None or remote.count_ <= 0 or not element.size or exposed.unit <= 0:
            return range(0)
        if exposed.dtype and types_clash(element.name, exposed.dtype):
            what = f"takes the window of rank {rank}, which holds {exposed.dtype}, for {element.name}"
            run.report_misuse(call.misuse("dtype", what))
        low, high = remote.bounds
        starts = range(-(low // exposed.unit), (exposed.size - high) // exposed.unit + 1)
        if start not in starts:
            writes, offset = access.op != MPI.NO_OP, start * exposed.unit
            what = (
                f"{'would write' if writes else 'reads'} outside the window of rank {rank}: it reaches bytes "
                f"{offset + low} to {offset + high} of {exposed.size}"
            )
            (run.end_job if writes else run.report_misuse)(call.misuse("bounds", what))
        return starts


def _target(target: Any) -> tuple[Any, ...]:
    """The displacement, the count and the datatype. None stands for the buffer's own."""
    given = tuple(target) if isinstance(target, (list, tuple)) else (target or 0,)
    return operator.index(given[0] if given else 0), *(*given[1:], None, None)[:2]
