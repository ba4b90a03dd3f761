"""What a hook is made from, and the steps that hooks share."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from refcomm.integrations.mpi4py.calls import TrackedCall
from refcomm.integrations.mpi4py.session import Session
from refcomm.integrations.native.gates import Before
from refcomm.records.layout import BLOCKED, RECEIVED_WORD, UNKNOWN_SENDER
from refcomm.tracker.sites import Via

After = Callable[[int], None]


class LibraryCall(NamedTuple):
    """One function, as one library calls it. `name` is without "MPI_" and "_c"."""

    session: Session
    name: str
    via: Via
    is_large: bool

    def unseen(self, blocks: bool = True) -> After | None:
        """For a call of which all that can be recorded is that this rank is inside it."""
        if not blocks:
            return None
        entry = self.session.interceptor.begin_unseen(self.name, self.via)
        return lambda error: self.session.tracker.end(entry)

    def collective(
        self, op: str, comm: int, sequel: Callable[[TrackedCall], None], mode: int = BLOCKED
    ) -> After | None:
        """For one that moves no data of the program's. If it succeeds, `sequel` is in charge of ending its entry."""
        interceptor = self.session.interceptor
        if (group := interceptor.groups.by_handle.get(comm)) is None:
            return self.unseen(mode == BLOCKED)
        entry = interceptor.begin_plain(group, op, self.via, mode)
        if self.session.check is not None:
            self.session.check.post(MPI.Comm.fromhandle(comm), entry, mode == BLOCKED)
        return lambda error: interceptor.give_up(entry, MPI.Exception(error)) if error else sequel(entry)


Maker = Callable[[LibraryCall], Before]


def finish_receive(entry: TrackedCall, status: MPI.Status | None) -> None:
    """Where the library has not asked whose message it got, only the total can be counted."""
    if status is None and not entry.cancelled:
        tracker = entry.plan.tracker
        tracker.count(entry.counters, tracker.rank, UNKNOWN_SENDER, RECEIVED_WORD)
    entry.finish(status)
