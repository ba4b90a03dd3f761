"""What the ranks do together at the end of a test: they meet, and compare what the test has left behind."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, cast

from refcomm.analysis.finding import ERRORS
from refcomm.integrations.pytest.stream import LONGEST_PAUSE, Outbox
from refcomm.records.model import Json
from refcomm.runtime.installation import shared_memory_files
from refcomm.runtime.interception import Interception
from refcomm.runtime.polling import poll
from refcomm.runtime.world import current
from refcomm.transports.patching import Method, original, patch_round
from refcomm.transports.startup import start_mpi
from refcomm.watchdog.threads import count_user_threads

if TYPE_CHECKING:
    from refcomm.integrations.mpi4py.session import Session


class Boundary:
    """Starts MPI, unless importing the tests has."""

    def __init__(self, events: Outbox) -> None:
        start_mpi()
        if Interception.on_mpi is None:
            raise RuntimeError("MPI was started where refcomm cannot see it, so no test could be tracked")
        self._session, self._events = cast("Session", Interception.on_mpi), events
        self._torch_calls = 0
        # The groups on which MPI has had a message that nobody has asked for. Counters alone miss some receives.
        self._with_messages: set[str] = set()
        self._mpi = sys.modules["mpi4py.MPI"]
        patch_round(self._mpi.Comm, "Free", self._probing_first)

    def _probing_first(self, free: Method) -> Method:
        def probe_and_free(comm: Any) -> None:
            self._probe(comm)
            free(comm)

        return probe_and_free

    def _probe(self, comm: Any) -> None:
        """A probe that finds nothing also drives MPI's progress, so a second one may."""
        probe = original(self._mpi.Comm, "Iprobe")
        if (group := self._session.interceptor.groups.by_handle.get(comm.handle)) and (probe(comm) or probe(comm)):
            self._with_messages.add(group.counters.name)

    def introduction(self) -> Json:
        return {"rank": self._session.rank, "size": len(self._session.hosts), "shared_files": shared_memory_files()}

    def meet(self) -> None:
        """The controller is told first, since only it can see that another rank will never come."""
        self._events.send({"meets": {"has_threads": count_user_threads() > 1}})
        if self._mpi.Is_finalized():
            raise RuntimeError("the test has finalized MPI, which its ranks still need")
        poll(self._session.meet().Test, longest_pause=LONGEST_PAUSE)

    def review(self) -> Json:
        """Reading the records is too slow for every test, so this says whether they may have more to show."""
        session = self._session
        self.meet()
        findings, unanswered, is_comparable = session.review_so_far()
        for comm, _ in session.interceptor.groups.live():
            self._probe(comm)
        with_messages, self._with_messages = self._with_messages, set()
        trackers = [session.tracker, *([current.runtime.tracker] if current.runtime else [])]
        calls, self._torch_calls = self._torch_calls, session.tracker.calls if session.torch else 0
        return {
            "findings": [f"{ERRORS[finding.kind]}: {finding.message}" for finding in findings],
            "unanswered": unanswered,
            "is_spoilt": not is_comparable or any(tracker.failures for tracker in trackers),
            "with_messages": list(with_messages),
            "in_flight": sum(tracker.sent_less_received() for tracker in trackers[1:]),
            "wants_a_look": calls != self._torch_calls or any(tracker.open_entries() for tracker in trackers),
        }
