"""The role that one monitor at a time takes on: snapshot the run, write the job's log, and pass verdicts."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from refcomm.analysis import wording
from refcomm.analysis.aftermath import rewind
from refcomm.analysis.diagnosis import about_ranks, holds_up_the_program, snapshot_text
from refcomm.analysis.graph import WaitGraph
from refcomm.analysis.mismatches import compare_collective
from refcomm.analysis.stalls import explain
from refcomm.config import NO_TIMEOUT
from refcomm.monitor import verdicts
from refcomm.monitor.channel import HostChannel
from refcomm.monitor.election import candidates
from refcomm.monitor.endings import Ending, pending_end, strands_a_thread
from refcomm.monitor.guard import Guard
from refcomm.monitor.job_log import JobLog, warning_number
from refcomm.monitor.snapshot import FOR_A_LOOK, FOR_A_VERDICT, FOR_A_WARNING, Gatherer, Snapshot
from refcomm.ranks import fold, unfold
from refcomm.records import layout
from refcomm.records.model import ALIVE, Json, Run
from refcomm.tracker.failure import report

_ENDED_CALLS_COMPARED = 64
_STALLS_FOLLOWED = 8


@dataclass(frozen=True)
class Terms:
    """What a run's ranks have told their monitor. `raises` and `leaves_alone` are their policy's."""

    timeout: float
    warn_after: float
    raises: bool
    folder: str | None
    # The folder as verdicts name it.
    folder_name: str | None
    leaves_alone: bool = False


@dataclass
class _Stall:
    """One that has been warned about."""

    subject: str
    group: str
    calls: set[verdicts.CallKey]
    began: float


class Coordinator:
    """Times are those of the monitor's clock."""

    def __init__(self, channel: HostChannel, terms: Terms, epoch: int, log: JobLog, guard: Guard) -> None:
        self._channel, self._terms, self._log, self._guard = channel, terms, log, guard
        self._library = "PyTorch" if terms.leaves_alone else "MPI"
        self._world_size = sum(map(len, channel.hosts))
        self.gatherer = Gatherer(channel, Path(terms.folder) if terms.folder else None, epoch)
        self.due = math.inf
        self._rested = 0.0
        # For the next snapshot: the stalled collectives, by group and number, and what it is for.
        self._wanted: list[tuple[str, int]] = []
        self._purpose = FOR_A_LOOK
        self._hopeless: set[verdicts.CallKey] = set()
        # The ranks that have been told why PyTorch failed their call.
        self._told: set[int] = set()
        self._stalls: dict[str, _Stall] = {}
        # For how long there has been a reason to end the job, and when that was last counted.
        self._ending: tuple[float, float] | None = None
        self._state_printed = -math.inf
        self.is_asked_for_state = False

    def look(self, when: float) -> None:
        self.due = min(self.due, max(when, self._rested))

    def tick(self, now: float) -> None:
        if now >= self.due and not self.gatherer.is_open:
            self.due = math.inf
            self.gatherer.begin(now, self._wanted, self._purpose)
            self._purpose = FOR_A_LOOK
        snapshot = self.gatherer.result(now)
        if snapshot is None:
            return
        self._rested = now + 0.05 + self._world_size / 500
        self._log.hear(snapshot.said)
        self._note_cleared(snapshot, now)
        first = next(host for host in candidates(len(self._channel.hosts)) if host in snapshot.hosts)
        if first != self._channel.own:
            self._hopeless, self._ending = set(), None
            self._channel.send(first, {"kind": "look", "state": self.is_asked_for_state})
            self.is_asked_for_state = False
            return
        if not snapshot.is_settled:
            self.look(now)
        self._print_last_words(snapshot)
        failed = False
        with self._guard:
            failed = self._diagnose(snapshot, now)
        if snapshot.is_settled and not failed:
            self._consider_ending(snapshot, now)

    def tell(self, ranks: Iterable[int], message: Json) -> None:
        addressees = set(ranks)
        for host, own in enumerate(self._channel.hosts):
            if there := addressees.intersection(own):
                self._channel.send(host, {"kind": "tell", "ranks": fold(sorted(there)), "message": message})

    def finish(self, now: float) -> None:
        """Every rank has finished and no group has failed, so whatever was stalled is no longer."""
        for key in list(self._stalls):
            self._cleared(key, now)

    def _can_speak(self, snapshot: Snapshot, now: float, purpose: int = FOR_A_WARNING) -> bool:
        """A text needs a snapshot that was taken for it. If this one was not, another is taken at once."""
        if snapshot.purpose < purpose:
            self._purpose, self.due = max(self._purpose, purpose), now
        return snapshot.purpose >= purpose

    def _diagnose(self, snapshot: Snapshot, now: float) -> bool:
        """Whether a group has failed."""
        run = rewind(snapshot.run)
        graph = verdicts.live_graph(run, self._terms.warn_after)
        if run is not snapshot.run and snapshot.is_settled:
            self._explain_errors(snapshot, graph, now)
        under_way = [wait.call for wait in graph.waits if wait.met and wait.call.kind == layout.COLLECTIVE]
        asked, self._wanted = self._wanted, [(call.group, call.collective_seq) for call in under_way[:16]]
        if not self._terms.raises and not set(asked).issuperset(self._wanted):
            self.look(now)
        failed = self._pass_verdicts(snapshot, graph, now)
        if snapshot.is_settled and not failed:
            self._warn(snapshot, graph, now)
            self._print_state(snapshot, graph, now)
        return failed

    def _explain_errors(self, snapshot: Snapshot, graph: WaitGraph, now: float) -> None:
        """PyTorch has failed some calls. The program has that error, and may catch it, so the job is not ended."""
        findings = explain(graph, [wait for wait in graph.waits if verdicts.has_failed(graph.run, wait)])
        if not findings or findings[0].kind == "unknown":
            return
        culprits = filter(None, map(graph.run.records.get, findings[0].culprits))
        if any(record.death and record.presence == ALIVE for record in culprits):
            # Whether it died first is about to be known.
            return
        if findings[0].incident not in self._log.said and not self._can_speak(snapshot, now, FOR_A_VERDICT):
            return
        self._log.say_once(findings[0].incident, report(findings, self._terms.folder_name))
        unaware = [rank for rank, record in graph.run.records.items() if record.failed_call is not None]
        unaware = [rank for rank in unaware if rank not in self._told]
        self._told.update(unaware)
        self.tell(unaware, {"kind": "verdict", "verdicts": [findings[0].to_stored_json()]})

    def _print_last_words(self, snapshot: Snapshot) -> None:
        records = snapshot.run.records
        speakers = [rank for rank in sorted(snapshot.answered) if records[rank].state.get("last_words")]
        for rank in speakers:
            # Where another rank's exception has failed this one's call, that one's traceback is the one to read.
            causes = [
                records[culprit].ending
                for culprit in unfold(records[rank].ending.get("culprits", ""))
                if culprit in records
            ]
            if not any(cause.get("how") == "raised" and "culprits" not in cause for cause in causes):
                self._log.say_last_words(records[rank].state["last_words"])
        self.tell(speakers, {"kind": "heard"})

    def _pass_verdicts(self, snapshot: Snapshot, graph: WaitGraph, now: float) -> bool:
        run, raises = snapshot.run, self._terms.raises
        broken = {name for record in run.records.values() for name in record.state.get("broken", ())}
        waits = [wait for wait in graph.waits if wait.group.name not in broken and not verdicts.has_failed(run, wait)]
        undecided = set(waits)
        proven = [wait for wait in verdicts.confirmed(graph, self._hopeless) if wait in undecided]
        stranded = [wait for wait in waits if not raises and strands_a_thread(wait)]
        proven += [wait for wait in stranded if wait not in proven and verdicts.call_keys(wait) & self._hopeless]
        # A monitored barrier has a second to fail in, and needs only to know who has not arrived.
        expired = [
            wait
            for wait in waits
            if verdicts.has_expired(run, wait) and (snapshot.is_settled or verdicts.is_barrier(wait))
        ]
        self._hopeless = {key for wait in graph.hopeless for key in verdicts.call_keys(wait)}
        if stranded or any(verdicts.may_fail_early(graph, wait) for wait in waits):
            self.look(now + 0.1)
        if not (proven or expired):
            return False
        if not self._can_speak(snapshot, now, FOR_A_VERDICT):
            return True
        failures = verdicts.failures(graph, proven, expired, self._terms.folder_name)
        stored = self._announce_earlier_mismatch(run, {failure.incident for failure in failures})
        members = {wait.group.name: wait.group.ranks for wait in waits}
        for failure in failures:
            self._log.announce(failure)
            self.tell(
                [*members[failure.group], *unfold(failure.culprits)], {"kind": "fail", "failure": asdict(failure)}
            )
        if not raises:
            stored += [verdict for failure in failures[:2] for verdict in failure.verdicts]
            self._end_job(f"the program's own {self._library} calls cannot be given this error", snapshot, stored)
        return True

    def _announce_earlier_mismatch(self, run: Run, known: set[str]) -> list[Json]:
        """An mpi4py program goes on past a mismatch, which may be the cause of what now ends it."""
        records = run.records.values() if not self._terms.raises else ()
        ended = {
            (call.group, call.collective_seq): record.groups[call.group]
            for record in records
            for call in record.calls
            if call.kind == layout.COLLECTIVE and not call.is_open and call.group in record.groups
        }
        for (_, seq), group in sorted(ended.items())[:_ENDED_CALLS_COMPARED]:
            if finding := compare_collective(run, group, seq):
                if finding.incident in known:
                    break
                self._log.say_once(finding.incident, f"CollectiveMismatchError: {report([finding], None)}")
                return [finding.to_stored_json()]
        return []

    def _end_job(self, reason: str, snapshot: Snapshot, stored: list[Json]) -> None:
        # The job gets the status of the rank that ends it, so that is one which asked for a status, if any did.
        records = snapshot.run.records
        able = [rank for rank in sorted(snapshot.answered) if "quiet" in records[rank].state]
        askers = [
            rank for rank in able if (records[rank].ending or records[rank].state.get("main_ended", {})).get("status")
        ]
        self.end_job(reason, next(iter(askers or able), None), stored)

    def end_job(self, reason: str, by: int | None, stored: list[Json]) -> None:
        """`by` is the rank that is to abort it, if one can."""
        self._log.say_once("end", f"ending the job: {reason}.")
        message = {"kind": "end", "reason": reason, "by": by, "verdicts": stored}
        for host in range(len(self._channel.hosts)):
            self._channel.send(host, message)

    def _warn(self, snapshot: Snapshot, graph: WaitGraph, now: float) -> None:
        run, warn_after = graph.run, self._terms.warn_after
        for waits in graph.components():
            overdue = [wait for wait in waits if holds_up_the_program(wait) and wait.age(run) >= warn_after]
            if not overdue:
                continue
            oldest = min(overdue, key=lambda wait: min(call.waited for call in wait.calls.values()))
            rank, call = min(oldest.calls.items(), key=lambda item: item[1].waited)
            key = f"{rank}:{call.id}"
            warning = f"warning {key} {warning_number(oldest.age(run), warn_after)}"
            is_one_too_many = len(self._stalls) >= _STALLS_FOLLOWED and key not in self._stalls
            if warning in self._log.said or is_one_too_many or not self._can_speak(snapshot, now):
                continue
            self._log.say_once(warning, "warning: " + report(explain(graph, overdue), self._terms.folder_name))
            subject = f"{wording.call_name(call)} on group {call.group}"
            self._stalls[key] = _Stall(subject, call.group, {(rank, call.id)}, now - oldest.age(run))

    def _note_cleared(self, snapshot: Snapshot, now: float) -> None:
        records = snapshot.run.records
        for key, stall in list(self._stalls.items()):
            if any(stall.group in record.state.get("broken", ()) for record in records.values()):
                del self._stalls[key]
            elif not any(
                rank not in snapshot.answered or any(call.id == number and call.is_open for call in records[rank].calls)
                for rank, number in stall.calls
            ):
                self._cleared(key, now)

    def _cleared(self, key: str, now: float) -> None:
        stall = self._stalls.pop(key)
        text = f"the stall has cleared: {stall.subject} went on after about {wording.duration(now - stall.began)}."
        self._log.say_once(f"cleared {key}", text)

    def _print_state(self, snapshot: Snapshot, graph: WaitGraph, now: float) -> None:
        # A launcher signals every rank, and one report serves all who got it at about the same time.
        self.is_asked_for_state &= now > self._state_printed + 1
        if not self.is_asked_for_state or not self._can_speak(snapshot, now):
            return
        self.is_asked_for_state, self._state_printed = False, now
        findings = explain(graph, [wait for wait in graph.waits if holds_up_the_program(wait)])
        body = (
            "\n" + report(findings, self._terms.folder_name)
            if findings
            else " no call is stalled.\n" + snapshot_text(snapshot.run)
        )
        self._log.say_once(f"state {self._channel.own} {now}", f"state on SIGUSR1:{body}")

    def _consider_ending(self, snapshot: Snapshot, now: float) -> None:
        ending = pending_end(snapshot, self._terms.timeout, patient=not self._terms.raises)
        if ending is None:
            self._ending = None
            return
        # The clock runs from the first reason, so more ranks raising does not put the end off.
        held, counted = self._ending or (0.0, now)
        held = ending.held_for or held + (now - counted) * (not snapshot.is_suspended)
        self._ending = None if ending.held_for else (held, now)
        pause = max(1, self._world_size / 25, min(held / 8, 30))
        self.look(now + (pause if snapshot.is_suspended else min(pause, max(0.1, ending.grace - held))))
        if snapshot.is_suspended:
            return
        if held >= ending.grace:
            if not ending.kind or self._can_speak(snapshot, now, FOR_A_VERDICT):
                self._end_for(ending, snapshot)
        elif held >= self._terms.warn_after and ending.deserves_a_warning and not self._stalls:
            key = f"ending {warning_number(held, self._terms.warn_after)}"
            if key not in self._log.said and self._can_speak(snapshot, now):
                end = f"; the job will be ended in {wording.duration(ending.grace - held)}" * (
                    ending.grace < NO_TIMEOUT
                )
                finding = about_ranks(snapshot.run, ending.kind, ending.ranks, f"{ending.reason}{end}.")
                self._log.say_once(key, f"warning: {report([finding], self._terms.folder_name)}")

    def _end_for(self, ending: Ending, snapshot: Snapshot) -> None:
        stored: list[Json] = []
        with self._guard:
            stored += self._announce_earlier_mismatch(snapshot.run, set())
            if ending.kind:
                finding = about_ranks(snapshot.run, ending.kind, ending.ranks, f"{ending.reason}.")
                self._log.say_once(finding.incident, report([finding], self._terms.folder_name))
                stored.append(finding.to_stored_json())
        self._end_job("it cannot end by itself" if ending.kind else ending.reason, snapshot, stored)
