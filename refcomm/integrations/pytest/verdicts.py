"""What a job's records say of a test. To the analysis, a rank that is through with the test has exited."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from refcomm.analysis import history, wording
from refcomm.analysis.activity import detail_lines, rank_state
from refcomm.analysis.diagnosis import diagnose
from refcomm.analysis.evidence import is_intercepted
from refcomm.analysis.graph import WaitGraph
from refcomm.analysis.messages import takes_a_message
from refcomm.analysis.stalls import explain
from refcomm.analysis.waits import Wait
from refcomm.monitor.verdicts import may_fail_early
from refcomm.ranks import name_ranks
from refcomm.records import layout
from refcomm.records.folder import UnreadableRun, children, load_run
from refcomm.records.model import RecordedCall, Run
from refcomm.tracker.closing import remove_records
from refcomm.tracker.failure import report, verdict_text

# Younger waits are how healthy tests look.
STALL_AGE = 0.25
# A call with so short a timeout raises in good time.
_SHORT_TIMEOUT = 10.0


class Records:
    """A job has one run for its MPI calls, and one more for each `init_process_group`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._seen: set[Path] = set()
        # Those that all ranks have left, each with the ranks whose files are still there.
        self._ended: dict[Path, list[int]] = {}

    def has_new_runs(self) -> bool:
        # The first is the job's own.
        return len(self._seen.union(children(self.folder))) > max(1, len(self._seen))

    def stall(self, through: Mapping[int, str]) -> str | None:
        """The verdict if some rank waits for one that is `through`, each with how it has left the test."""
        for run in self._runs(through):
            graph = WaitGraph(run, STALL_AGE)
            waits = [wait for wait in graph.waits if wait.lost and may_fail_early(graph, wait)]
            if lost := [wait for wait in waits if not _ends_by_itself(run, wait)]:
                return report(explain(graph, lost), None)
        return None

    def waits(self) -> dict[int, str]:
        """The ranks that have been waiting for a while, each with its call."""
        return {
            rank: f"{wording.call_name(call)} {wording.site_text(call.site)}"
            for run in self._runs()
            for rank, record in run.records.items()
            for call in record.calls
            if call.is_open and call.mode != layout.UNWATCHED and record.age(call) >= STALL_AGE
        }

    def cause_of_the_end(self) -> tuple[bool, str]:
        """For a job that has ended in the middle of a test: whether the cause is unknown, and the verdict."""
        verdicts = [
            (findings[0].kind == "unknown", "\n".join(verdict_text(finding, None) for finding in findings[:3]))
            for run in self._runs()
            if (findings := diagnose(run))
        ]
        return min(verdicts, key=lambda verdict: verdict[0], default=(True, ""))

    def overdue(self, timeout: float, through: Mapping[int, str]) -> str:
        """What each rank is doing, for a test that is out of time."""
        head, runs, waits = f"timeout after {wording.duration(timeout)}", list(self._runs()), self.waits()
        if not runs:
            return f"{head}, and there are no records."
        run = runs[-1]
        busy = [rank for rank in run.records if rank not in waits and rank not in through]
        texts = {rank: rank_state(run, rank) for rank in busy}
        texts |= {rank: f"waiting in {call}" for rank, call in waits.items()} | dict(through)
        head += f": {name_ranks(busy)} {'is' if len(busy) == 1 else 'are'} still running." if busy else "."
        return "\n".join([head, *wording.folded_lines(texts), *detail_lines(run, busy)])

    def loose_ends(self, have_messages: Collection[tuple[str, int]]) -> tuple[list[str], list[str]]:
        """After a test: its faults, and its pending requests. MPI has found messages for these groups and ranks."""
        faults, pending = [], {}
        for run in self._runs():
            for rank, record in run.records.items():
                if call := next(filter(_could_take_a_later_call, record.calls), None):
                    pending[rank] = f"{wording.call_name(call)} {wording.site_text(call.site)}"
                elif not record.missed:
                    record.state |= {"ending": {"how": "finished"}, "unreceived": True}
            if is_intercepted(run):
                # The ranks have compared their MPI calls, and these are PyTorch's.
                faults += [verdict_text(finding, None) for finding in history.find_mismatches(run)[:1]]
                _keep_the_unreceived(run, have_messages)
            faults += [finding.message for finding in history.find_unreceived(run)]
        return faults, wording.folded_lines(pending)

    def discard_ended(self) -> None:
        """After a test that has passed. They take megabytes for each rank."""
        for folder, ranks in self._ended.items():
            if ranks:
                remove_records(folder, ranks)
                ranks.clear()

    def _runs(self, through: Mapping[int, str] | None = None) -> Iterator[Run]:
        """Oldest first. One that all ranks have left is given once."""
        for folder in sorted(set(children(self.folder)).difference(self._ended), key=_start_of):
            with contextlib.suppress(UnreadableRun):
                run = load_run(folder)
                self._seen.add(folder)
                if len(run.records) == run.world_size and all(one.has_exited for one in run.records.values()):
                    self._ended[folder] = list(run.records)
                for rank, how in (through or {}).items():
                    if rank in run.records and not run.records[rank].has_exited:
                        run.records[rank].state["ending"] = {"how": "finished", "by": how, "fate": "left the test"}
                yield run


def _ends_by_itself(run: Run, wait: Wait) -> bool:
    """Whether the call is about to raise, which the test may be waiting to see."""
    if wait.group.timeout <= _SHORT_TIMEOUT or any(call.mode == layout.BOUNDED for call in wait.calls.values()):
        return True
    awaited = [run.records[rank] for rank in wait.lost]
    groups = [record.groups[wait.group.name] for record in awaited if wait.group.name in record.groups]
    has_really_left = any("fate" not in record.ending for record in awaited) or any(group.closed for group in groups)
    return has_really_left and not is_intercepted(run)


def _start_of(folder: Path) -> int:
    return folder.stat().st_mtime_ns


def _could_take_a_later_call(call: RecordedCall) -> bool:
    return call.is_open and (call.kind == layout.COLLECTIVE or takes_a_message(call))


def _keep_the_unreceived(run: Run, have_messages: Collection[tuple[str, int]]) -> None:
    for record in run.records.values():
        for group_and_target, tags in record.channels.items():
            if group_and_target not in have_messages:
                tags.update({tag: (0, received) for tag, (_, received) in tags.items()})
