"""The role that one watchdog at a time takes on: snapshot the job, write its log, and pass verdicts."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass

from refcomm.analysis import wording
from refcomm.analysis.diagnosis import holds_up_the_program, snapshot_text
from refcomm.analysis.graph import WaitGraph
from refcomm.analysis.stalls import explain
from refcomm.analysis.waits import Wait, compare_collective
from refcomm.config import Settings
from refcomm.ranks import unfold
from refcomm.records import layout
from refcomm.records.model import Json, Run
from refcomm.tracker.failure import Failure, report
from refcomm.tracker.log import say
from refcomm.tracker.tracker import Tracker
from refcomm.watchdog import verdicts
from refcomm.watchdog.channel import Channel
from refcomm.watchdog.election import candidates
from refcomm.watchdog.endings import pending_end, strands_a_thread
from refcomm.watchdog.guard import Guard
from refcomm.watchdog.snapshot import Gatherer, Snapshot

# A rank is not called unresponsive before it has been mute for this long.
_SILENCE = 1.2
_WARNINGS_SPACED_BY = 3
_SAID_KEPT = 64


@dataclass
class _Stall:
    """One that has been warned about."""

    subject: str
    group: str
    calls: set[verdicts.CallKey]
    began: float


class Coordinator:
    """Times are seconds since the run's start."""

    def __init__(self, channel: Channel, tracker: Tracker, settings: Settings, raises: bool, guard: Guard) -> None:
        self._channel = channel
        self._tracker = tracker
        self._settings = settings
        self._raises = raises
        self._guard = guard
        self._world_size: int = tracker.identity["world_size"]
        self.gatherer = Gatherer(channel, self._world_size, tracker.folder)
        self._due = math.inf
        self._rested = 0.0
        self._hopeless: set[verdicts.CallKey] = set()
        self._stalls: dict[str, _Stall] = {}
        self._ending: tuple[str, float] | None = None
        # What is in the log. Ranks tell each other, so that a change of coordinator repeats nothing.
        self.said: dict[str, None] = {}

    def is_busy(self, now: float) -> bool:
        return self.gatherer.is_open or self._due - now < 0.1

    def look(self, when: float) -> None:
        self._due = min(self._due, max(when, self._rested))

    def tick(self, now: float) -> None:
        if now >= self._due and not self.gatherer.is_open:
            self._due = math.inf
            self.gatherer.begin(now)
        snapshot = self.gatherer.result(now)
        if snapshot is None:
            return
        self._rested = now + 0.05 + self._world_size / 500
        for record in snapshot.run.records.values():
            self.said = dict.fromkeys(record.state.get("said", ())) | self.said
        self._note_cleared(snapshot, now)
        first = next(
            rank for rank in candidates(self._world_size) if rank in snapshot.answered or rank == self._channel.rank
        )
        if first != self._channel.rank:
            self._hopeless, self._ending = set(), None
            if not self._stalls:
                self._channel.send(first, {"kind": "look"})
            return
        # Ranks that have only just fallen silent may be slow to answer, so give them time first.
        settled = all(seconds >= _SILENCE for seconds in snapshot.silence.values())
        if not settled:
            self.look(now)
        self._print_last_words(snapshot)
        failed = False
        with self._guard:
            failed = self._diagnose(snapshot, settled, now)
        if settled and not failed:
            self._consider_ending(snapshot, now)

    def _diagnose(self, snapshot: Snapshot, settled: bool, now: float) -> bool:
        """Whether a group has failed."""
        graph = verdicts.live_graph(snapshot.run, self._settings.warn_after)
        under_way = [wait.call for wait in graph.waits if wait.met and wait.call.kind == layout.COLLECTIVE]
        asked, self.gatherer.wanted = (
            self.gatherer.wanted,
            [(call.group, call.collective_seq) for call in under_way[:16]],
        )
        if not self._raises and not set(asked).issuperset(self.gatherer.wanted):
            self.look(now)
        failed = self._pass_verdicts(snapshot, graph, settled, now)
        if settled and not failed:
            self._warn(graph, now)
            self._print_state(snapshot, graph)
        return failed

    def finish(self, now: float, clean: bool) -> None:
        """Every rank has finished, so whatever was stalled is no longer."""
        for key in list(self._stalls) if clean else ():
            self._cleared(key, now)

    def say_once(self, key: str, text: str) -> None:
        if key not in self.said:
            self.said = dict.fromkeys([*self.said, key][-_SAID_KEPT:])
            say(text)

    def _print_last_words(self, snapshot: Snapshot) -> None:
        speakers = [rank for rank in snapshot.answered if snapshot.run.records[rank].state.get("last_words")]
        alike: dict[str, list[int]] = {}
        for rank in sorted(speakers):
            alike.setdefault(snapshot.run.records[rank].state["last_words"][0], []).append(rank)
            self._channel.send(rank, {"kind": "heard"})
        for key, ranks in alike.items():
            self.say_once(key, snapshot.run.records[ranks[0]].state["last_words"][1])

    def _pass_verdicts(self, snapshot: Snapshot, graph: WaitGraph, settled: bool, now: float) -> bool:
        run = snapshot.run
        broken = {name for record in run.records.values() for name in record.state.get("broken", ())}
        waits = [wait for wait in graph.waits if wait.group.name not in broken]
        proven = [wait for wait in verdicts.confirmed(graph, self._hopeless) if wait.group.name not in broken]
        stranded = [wait for wait in waits if not self._raises and strands_a_thread(wait)]
        proven += [wait for wait in stranded if wait not in proven and verdicts.call_keys(wait) & self._hopeless]
        # A monitored barrier has a second to fail in, and needs only to know who has not arrived.
        expired = [wait for wait in waits if verdicts.has_expired(run, wait) and (settled or verdicts.is_barrier(wait))]
        self._hopeless = {key for wait in graph.hopeless for key in verdicts.call_keys(wait)}
        if stranded or any(verdicts.may_fail_early(graph, wait) for wait in waits):
            self.look(now + 0.1)
        failures = verdicts.failures(graph, proven, expired, self._tracker.folder)
        if failures:
            self._announce_earlier_mismatch(run, {failure.incident for failure in failures})
        members = {wait.group.name: wait.group.ranks for wait in waits}
        for failure in failures:
            self.announce(failure)
            for rank in {*members[failure.group], *unfold(failure.culprits)}:
                self._channel.send(rank, {"kind": "fail", "failure": asdict(failure)})
        if failures and not self._raises:
            for failure in failures:
                self._tracker.break_group(failure)
            self._end_job("the program's own MPI calls cannot be given this error", snapshot)
        return bool(failures)

    def _announce_earlier_mismatch(self, run: Run, known: set[str]) -> None:
        """An mpi4py program goes on past a mismatch, which may be the cause of what now ends it."""
        records = run.records.values() if not self._raises else ()
        ended = {
            (call.group, call.collective_seq): record.groups[call.group]
            for record in records
            for call in record.calls
            if call.kind == layout.COLLECTIVE and not call.is_open and call.group in record.groups
        }
        for (_, seq), group in sorted(ended.items())[:_SAID_KEPT]:
            if finding := compare_collective(run, group, seq):
                if finding.incident not in known:
                    self._tracker.keep_verdicts([finding.to_stored_json()])
                    self.say_once(finding.incident, f"CollectiveMismatchError: {report([finding], None)}")
                return

    def _end_job(self, reason: str, snapshot: Snapshot) -> None:
        # The job gets the status of the rank that ends it, so that is one which asked for a status, if any did.
        askers = [rank for rank in sorted(snapshot.answered) if snapshot.run.records[rank].ending.get("status")]
        message: Json = {"kind": "end", "reason": reason, "by": askers[0] if askers else self._channel.rank}
        for rank in range(self._world_size):
            self._channel.send(rank, message)

    def announce(self, failure: Failure) -> None:
        error = failure.to_error(in_barrier=failure.barrier_seq is not None)
        self.say_once(failure.incident, f"{failure.error}: {error}")

    def _warn(self, graph: WaitGraph, now: float) -> None:
        run, warn_after = graph.run, self._settings.warn_after

        def age(wait: Wait) -> float:
            return max(run.records[rank].age(call) for rank, call in wait.calls.items())

        for waits in graph.components():
            overdue = [wait for wait in waits if holds_up_the_program(wait) and age(wait) >= warn_after]
            if not overdue:
                continue
            oldest = min(overdue, key=lambda wait: min(call.waited for call in wait.calls.values()))
            rank, call = min(oldest.calls.items(), key=lambda item: item[1].waited)
            key = f"{rank}:{call.id}"
            level = int(math.log(max(age(oldest) / warn_after, 1), _WARNINGS_SPACED_BY))
            if f"warning {key} {level}" in self.said or (len(self._stalls) >= 8 and key not in self._stalls):
                continue
            self.say_once(f"warning {key} {level}", "warning: " + report(explain(graph, overdue), self._tracker.folder))
            subject = f"{wording.call_name(call)} on group {call.group}"
            self._stalls[key] = _Stall(subject, call.group, {(rank, call.id)}, call.waited / 1e9)
            self.look(now + 1)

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
        if self._stalls:
            self.look(now + max(1, self._world_size / 50))

    def _cleared(self, key: str, now: float) -> None:
        stall = self._stalls.pop(key)
        text = f"the stall has cleared: {stall.subject} went on after about {wording.duration(now - stall.began)}."
        self.say_once(f"cleared {key}", text)

    def _print_state(self, snapshot: Snapshot, graph: WaitGraph) -> None:
        # A launcher signals every rank, and one report serves all who got it at about the same time.
        asked = [record.state["asked"] for rank, record in snapshot.run.records.items() if "asked" in record.state]
        last = max((float(key.split()[1]) for key in self.said if key.startswith("state ")), default=-math.inf)
        if not asked or max(asked) < last + 1:
            return
        stalled = [wait for wait in graph.waits if holds_up_the_program(wait)]
        findings = explain(graph, stalled)
        body = (
            "\n" + report(findings, self._tracker.folder)
            if findings
            else " no call is stalled.\n" + snapshot_text(snapshot.run)
        )
        self.say_once(f"state {max(asked)}", f"state on SIGUSR1:{body}")

    def _consider_ending(self, snapshot: Snapshot, now: float) -> None:
        pending = pending_end(snapshot, self._settings.timeout, patient=not self._raises)
        if pending is None:
            self._ending = None
            return
        reason, grace = pending
        # The clock runs from the first reason: more ranks raising does not put the end off.
        since = self._ending[1] if self._ending else now
        self._ending = (reason, since)
        if now - since >= grace:
            with self._guard:
                self._announce_earlier_mismatch(snapshot.run, set())
            self._end_job(reason, snapshot)
            return
        if now - since >= self._settings.warn_after:
            self.say_once(
                "ending", f"warning: {reason}; the job will be ended in {wording.duration(since + grace - now)}."
            )
        self.look(min(since + grace, now + max(1, self._world_size / 50)))
