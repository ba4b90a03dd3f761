"""What the ranks say together once all have left the program: silent mismatches, and loose ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import TypeVar

from mpi4py import MPI

from refcomm.analysis import wording
from refcomm.analysis.finding import ERRORS
from refcomm.analysis.messages import send_site
from refcomm.analysis.near_misses import never_started
from refcomm.integrations.mpi4py.audit import Audit
from refcomm.integrations.mpi4py.communicators import Communicator, Communicators
from refcomm.integrations.mpi4py.leaks import Leaks
from refcomm.integrations.mpi4py.pending import PendingRequests
from refcomm.ranks import name_ranks
from refcomm.runtime.interception import Interception
from refcomm.tracker.failure import report
from refcomm.tracker.log import say

T = TypeVar("T")
_FINDINGS_SHOWN = 3
_WARNINGS_SHOWN = 8


class Review:
    """Every rank takes each step, and rank 0 speaks."""

    def __init__(self, comm: MPI.Intracomm, run: Interception) -> None:
        self._comm, self._run = comm, run
        self._tracker = tracker = run.tracker
        self._speaks = tracker.rank == 0
        self.all_finished = all(comm.allgather(tracker.state["ending"]["how"] == "finished"))

    def compare_calls(self, groups: Communicators) -> bool:
        """Whether any ranks disagreed."""
        tracker = self._tracker
        audit = Audit(self._comm, groups.settled(), self.all_finished)
        audit.run()
        findings = self._first(audit.findings, _FINDINGS_SHOWN)
        misuses = list({misuse.topic: misuse for misuse in self._first(audit.misuses, _WARNINGS_SHOWN)}.values())
        if "buffers" in self._run.settings.verify:
            findings += misuses
        elif self._speaks:
            for misuse in misuses:
                self._run.watchdog.suspect(misuse)
        warnings = self._first(audit.warnings + audit.unanswered, _WARNINGS_SHOWN)
        if findings:
            tracker.keep_verdicts(finding.to_stored_json() for finding in findings)
        if findings and self._speaks and not tracker.failures:
            say(f"{ERRORS[findings[0].kind]}: {report(findings, tracker.folder_name)}")
        for warning in warnings if self._speaks else ():
            say(f"warning: {warning}")
        return bool(findings)

    def list_requests(self, pending: PendingRequests) -> None:
        own = [
            f"{wording.plural(count, f'{op} request')} from {where.decode(errors='replace')}"
            for (op, where), count in pending.never_waited_for().most_common(_WARNINGS_SHOWN)
        ]
        advice = "refcomm has kept their buffers alive; without it, one that the program has dropped sends garbage"
        lines = self._by_text(own)
        self._warn("requests were never waited for.", lines + [advice] * bool(lines))

    def list_leaks(self, leaks: Leaks) -> None:
        counts = leaks.count().most_common(_WARNINGS_SHOWN)
        own = [f"{wording.plural(count, noun)} from {where}" for (noun, where), count in counts]
        self._warn("handles were never freed.", self._by_text(own))

    def _by_text(self, own: list[str]) -> list[str]:
        """On rank 0, each of the ranks' texts once."""
        ranks = defaultdict(list)
        for rank, texts in enumerate(self._comm.gather(own) or ()):
            for text in texts:
                ranks[text].append(rank)
        return [f"{name_ranks(ranks[text])}: {wording.clip(text)}" for text in islice(ranks, _WARNINGS_SHOWN)]

    def list_messages(self, live: Iterable[tuple[MPI.Comm, Communicator]]) -> None:
        """MPI is asked, and not the counters, because a C library may have taken what the program sent."""
        rank, status = self._tracker.rank, MPI.Status()
        unreceived: dict[tuple[int, str, int, int], None] = {}
        for comm, group in live:
            # MPICH's MPI_Finalize fails over an unmatched message, so match each. Receiving it could read a buffer that
            # is gone. A probe that finds nothing also drives MPI's progress, so a second one may.
            while comm.Improbe(status=status) or comm.Improbe(status=status):
                unreceived[group.peers[status.source], group.counters.name, rank, status.tag] = None
        if unreceived:
            self._tracker.note(unreceived=True)
        shown = self._first(list(unreceived), _WARNINGS_SHOWN)
        lines = [self._describe_send(name, target, tag) for source, name, target, tag in shown if source == rank]
        record = self._tracker.read(whole=False)
        for source, name, target, tag in shown:
            lines += islice(never_started(record, name, source, tag, sends=False), target == rank)
        if shown:
            self._warn("messages were sent and never received.", self._first(lines, _WARNINGS_SHOWN))

    def _describe_send(self, name: str, target: int, tag: int) -> str:
        record = self._tracker.read(whole=True)
        where = f" at {send_site(record, name, target, tag)}" if name in record.groups else ""
        return f"rank {record.rank} sent rank {target} a message with tag {tag} on group {name}{where}"

    def _first(self, own: Sequence[T], limit: int) -> list[T]:
        """The first few of all ranks' items."""
        return list(islice(chain.from_iterable(self._comm.allgather(own[:limit])), limit))

    def _warn(self, heading: str, lines: list[str]) -> None:
        # After an exception, loose ends are to be expected.
        if lines and self._speaks and self.all_finished:
            say("\n  ".join([f"warning: {heading}", *lines]))
