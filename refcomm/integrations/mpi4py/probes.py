"""Tracks probes. A matched probe takes its message, and so counts as the receive."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from refcomm.integrations.mpi4py.calls import KnownCall, TrackedCall
from refcomm.integrations.mpi4py.history import PeerAndTag
from refcomm.integrations.mpi4py.interceptor import Interceptor
from refcomm.records.layout import BLOCKED, RECV
from refcomm.tracker.entries import CallRecord
from refcomm.transports.patching import Method, patch

_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
_LOOPS_FOLLOWED = 64


class Probes:
    """For mpi4py and compiled libraries. A loop of probes that find nothing is one entry, which shows it polling."""

    def __init__(self) -> None:
        self._loops: dict[tuple[KnownCall, PeerAndTag], TrackedCall] = {}

    def note_nothing_found(self, plan: KnownCall, source: Any, tag: Any) -> None:
        if (channel := plan.address(source, tag)) is None:
            return
        entry = self._loops.get((plan, channel))
        if entry is None:
            if len(self._loops) >= _LOOPS_FOLLOWED or (entry := plan.begin_message(source, tag)) is None:
                return
            self._loops[plan, channel] = entry
        entry.note_poll()

    def begin(self, plan: KnownCall, source: Any, tag: Any) -> TrackedCall | None:
        """For a probe that blocks, or has found a message and so ends its loop."""
        if (channel := plan.address(source, tag)) and (polled := self._loops.pop((plan, channel), None)):
            plan.tracker.end(polled)
        return plan.begin_message(source, tag)

    def end_loop(self, entry: CallRecord) -> None:
        """The program has stopped polling this call, which may be a loop's."""
        for key, kept in self._loops.copy().items():
            if kept is entry and self._loops.pop(key, None) is not None:
                kept.plan.tracker.end(kept)


def install(interceptor: Interceptor, probes: Probes) -> None:
    groups, end = interceptor.groups.by_handle, interceptor.tracker.end

    def track(name: str, takes: bool, comm: Any, method: Method, lead: Any, source: Any, tag: Any, status: Any) -> Any:
        """`lead` are the arguments that come before the source."""
        blocks = method.__name__[0] not in "Ii"
        if (group := groups.get(getattr(comm, "handle", -1))) is None:
            arguments = (*lead, source, tag, status)
            return interceptor.unseen(name, method, arguments, {}) if blocks else method(*arguments)
        plan = interceptor.plan_message(group, BLOCKED, RECV, name, None)
        if takes and status is None:
            status = MPI.Status()
        if not blocks and not (result := method(*lead, source, tag, status)):
            probes.note_nothing_found(plan, source, tag)
            return result
        entry = probes.begin(plan, source, tag)
        try:
            if blocks:
                result = method(*lead, source, tag, status)
        except BaseException:
            if entry:
                end(entry, failed=True)
            raise
        if entry and takes:
            entry.finish(status)
        elif entry:
            end(entry)
        return result

    def on_comm(method: Method, takes: bool) -> Method:
        name = method.__name__

        def probe(comm: Any, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG, status: Any = None) -> Any:
            return track(name, takes, comm, method, (comm,), source, tag, status)

        return probe

    def on_message(method: Method) -> Method:
        name = f"Message.{method.__name__}"

        def probe(cls: type, comm: Any, source: Any = _ANY_SOURCE, tag: Any = _ANY_TAG, status: Any = None) -> Any:
            return track(name, True, comm, method, (cls, comm), source, tag, status)

        return probe

    for name in ("Probe", "Iprobe", "Mprobe", "Improbe"):
        for spelling in (name, name.lower()):
            patch(MPI.Comm, spelling, on_comm, "m" in name.lower())
            patch(MPI.Message, spelling, on_message)
