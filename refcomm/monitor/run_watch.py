"""A monitor's part in one run: it answers for the host's ranks, passes news on, and carries out the job's end."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from refcomm.analysis.finding import Finding
from refcomm.analysis.stalls import STALL_AGE
from refcomm.monitor.channel import HostChannel
from refcomm.monitor.coordinator import Coordinator, Terms
from refcomm.monitor.election import Election
from refcomm.monitor.guard import Guard
from refcomm.monitor.host import LONGEST_STEP, Process
from refcomm.monitor.job_log import JobLog
from refcomm.monitor.last_line import summary
from refcomm.monitor.ranks import FRESH, Rank
from refcomm.monitor.review import Review
from refcomm.monitor.snapshot import Inquiry
from refcomm.monitor.suspicions import Suspicions
from refcomm.ranks import unfold
from refcomm.records import processes
from refcomm.records.model import Json
from refcomm.tracker.failure import verdict_text

_BUSY_STEP, _ALERT_STEP = 0.01, 0.05
# After it has told the ranks to end the job: time for one to abort it with its status, and for all to flush.
_ABORT_PATIENCE = 2.5
_LONGEST_BETWEEN_LOOKS = 10.0


class RunWatch:
    """`end(processes, when)` has those killed that are still there then."""

    def __init__(self, opening: Json, guard: Guard, end: Callable[[list[Process], float], None]) -> None:
        self.terms = Terms(**opening["terms"])
        self.ranks: dict[int, Rank] = {}
        self.log = JobLog()
        self.is_ended = False
        self._guard, self._end = guard, end
        self._run_id: str = opening["run"]
        self._epoch: int = opening["identity"]["epoch"]
        self._keeps_records: bool = opening["keep_records"]
        hosts = list(map(unfold, opening["hosts"]))
        own = next(host for host, ranks in enumerate(hosts) if opening["identity"]["rank"] in ranks)
        # A supervisor's folder is shared even where the records are not.
        meeting = Path(opening["control"], self._run_id) if opening["control"] else self.terms.folder
        if opening["control"] and len(hosts) > 1:
            with contextlib.suppress(OSError):
                Path(meeting or "").mkdir(exist_ok=True)
        self._channel = HostChannel(own, hosts, self._carry, Path(meeting) if meeting else None)
        self._election = Election(self._channel)
        self._coordinator = Coordinator(self._channel, self.terms, self._epoch, self.log, guard)
        self.review = Review(self.ranks, self._channel, self.terms.folder)
        self._suspicions = Suspicions(self.ranks, self._channel, self.terms.folder)
        self._is_concluded = False
        # One line on what went wrong, for the very end of the log.
        self.summary = ""
        self._inquiries: list[tuple[int, int, Inquiry]] = []
        self._inquiries_made = 0
        self._has_failed = False

    @property
    def is_over(self) -> bool:
        """Whether all of this host's ranks have come, and have closed the run or died."""
        return self._have_all_come and not any(rank.is_there for rank in self.ranks.values())

    @property
    def _have_all_come(self) -> bool:
        return len(self.ranks) == len(self._channel.hosts[self._channel.own])

    def step(self, now: float) -> float:
        """How long the next tick can wait."""
        if self._channel.has_arrivals:
            return 0.0
        if self._inquiries or self._election.pending or self._coordinator.gatherer.is_open:
            return _BUSY_STEP
        return max(0.0, min(self._coordinator.due - now, _ALERT_STEP if self._channel.is_alert else LONGEST_STEP))

    def look(self, state: bool = False) -> None:
        self._election.request(state)

    def take(self, process: Process, message: Json, now: float) -> None:
        """A message from a rank of this host."""
        kind = message["kind"]
        if kind == "open":
            self.ranks[message["rank"]] = Rank(process, message)
            return
        rank = self.ranks[message["rank"]]
        if kind == "look":
            self.look(message.get("state", False))
        elif kind == "answer":
            rank.answer, rank.answered, rank.question = message["record"], rank.question or 0, None
        elif kind == "packet":
            self._channel.take(message["packet"], message["carrier"])
        elif kind == "fail":
            self._coordinator.tell(unfold(message["ranks"]), {"kind": "fail", "failure": message["failure"]})
        elif kind == "say":
            self.log.say_once(message["key"], message["text"])
        elif kind == "suspect":
            self._suspicions.say(Finding.from_stored_json(message["finding"]))
        elif kind == "end" and not self.is_ended:
            self._end_for(Finding.from_stored_json(message["finding"]), "its results would be wrong", message["rank"])
        elif kind == "compare":
            self.review.begin(message["prefix"], now)
        elif kind == "leave":
            rank.is_leaving, finding = True, None
            rank.note_usage()
            if self._have_all_come and not any(
                other.is_there and not other.is_leaving for other in self.ranks.values()
            ):
                with self._guard:
                    self._suspicions.look()
                with self._guard:
                    finding = self._conclude(now) if self.review.has_begun else None
            is_a_mismatch = finding is not None and finding.kind == "mismatch"
            process.tell({"kind": "review", "run": self._run_id, "mismatch": is_a_mismatch})
        elif kind == "close":
            rank.is_open, rank.answer = False, None
            self._has_failed |= message["failed"]

    def tick(self, now: float) -> None:
        for sender, message in self._channel.collect(now):
            with self._guard:
                self._read(sender, message, now)
        for item in self._inquiries.copy():
            sender, number, inquiry = item
            answer: Json | None = {"records": [], "answered": [], "settled": True}
            with self._guard:
                answer = inquiry.result(now)
            if answer is not None:
                self._inquiries.remove(item)
                self._channel.send(sender, answer | {"kind": "answer", "snapshot": number, "said": list(self.log.said)})
        self._election.tick(now)
        if not self.is_ended:
            with self._guard:
                self._coordinator.tick(now)
                if now >= self.review.due and not self._is_concluded:
                    self._compare(now)
            with self._guard:
                self._suspicions.tick(now)

    def _compare(self, now: float) -> None:
        able = [number for number, rank in self.ranks.items() if rank.is_there and not rank.is_leaving]
        if able and (finding := self.review.compare(now)):
            self._end_for(finding, "its results may be wrong", able[0])

    def _end_for(self, finding: Finding, reason: str, by: int) -> None:
        # Several ranks may find their own fault at the same moment, and one verdict will do.
        if "end" not in self.log.said:
            self._say(finding)
            self._coordinator.end_job(reason, by, [finding.to_stored_json()])

    def _conclude(self, now: float) -> Finding | None:
        self._is_concluded, is_own = True, self.terms.leaves_alone
        finding = self.review.conclude(self._keeps_records, now) if is_own else self.review.compare(now)
        if finding is None:
            return None
        # torchrun keeps a log for each host. Where there is one for the job, it is left to the culprit's host.
        has_own_log = any(rank.process.placement.is_torchrun for rank in self.ranks.values())
        if has_own_log or not self.ranks.keys().isdisjoint(finding.culprits[:1] or [0]):
            self._say(finding)
            self.summary = summary(finding, self.terms.folder_name) * is_own
        return finding

    def _say(self, finding: Finding) -> None:
        self.log.say_once(finding.incident, verdict_text(finding, self.terms.folder_name))

    def check_pulses(self, now: float, elapsed: float) -> list[Process]:
        """A rank that is mute cannot ask for help, so ask for it. Returns the processes that turn out to be gone."""
        gone = []
        for rank in self.ranks.values():
            state = rank.check(elapsed) if rank.is_there else None
            if state == processes.GONE:
                gone.append(rank.process)
            # In a finalizer, or in a library that keeps the GIL, a rank has no thread to notice that it waits.
            first = min(self.terms.warn_after, self.terms.timeout)
            first = min(first, STALL_AGE) if rank.process.status.get("waits_mutely") else first
            if state == processes.RUNNING and rank.mute_for >= first and now >= rank.next_look:
                rank.next_look = now + min(max(1, rank.mute_for / 8, len(self.ranks) / 25), _LONGEST_BETWEEN_LOOKS)
                self.look()
        return gone

    def end_job(self, numbers: Iterable[int], reason: str, verdicts: list[Json], by: int | None, now: float) -> None:
        """End the job on the ranks with those `numbers`. `by` is the rank that is to abort it, if one can."""
        self.is_ended, self._coordinator.due = True, math.inf
        ranks, moment = [self.ranks[number] for number in numbers], {"time": time.monotonic_ns() - self._epoch}
        for rank in ranks:
            rank.note(ended=reason, verdicts=[verdict | moment for verdict in verdicts])
            rank.process.tell({"kind": "end", "run": self._run_id, "by": by})
        # If no rank can abort the job, wait only until the other hosts have heard of its end.
        patience = _ABORT_PATIENCE if by is not None or len(self._channel.hosts) > 1 else 0.2
        self._end([rank.process for rank in ranks], now + patience)

    def close(self, now: float) -> None:
        if self.terms.leaves_alone and not self._is_concluded:
            with self._guard:
                self._conclude(now)
        if not self._has_failed and not any(rank.is_open for rank in self.ranks.values()):
            self._coordinator.finish(now)
        self._channel.close()
        if len(self._channel.hosts) > 1 and self.terms.folder and not self._keeps_records:
            # The ranks could not remove it while the monitors' folders were in it.
            with contextlib.suppress(OSError):
                Path(self.terms.folder).rmdir()
                Path(self.terms.folder).parent.rmdir()

    def _read(self, sender: int, message: Json, now: float) -> None:
        kind = message["kind"]
        if kind == "look":
            self._coordinator.is_asked_for_state |= message["state"]
            self._coordinator.look(now)
        elif kind == "ask":
            self._inquiries_made += 1
            self._inquiries.append(
                (sender, message["snapshot"], Inquiry(self._inquiries_made, message, self.ranks, now))
            )
        elif kind == "answer":
            self._coordinator.gatherer.take(sender, message, now)
        elif kind == "tell":
            for number in self.ranks.keys() & unfold(message["ranks"]):
                self.ranks[number].process.tell(message["message"] | {"run": self._run_id})
        elif kind == "end" and not self.is_ended:
            self.end_job(self.ranks, message["reason"], message["verdicts"], message["by"], now)

    def _carry(self, target: int, packet: Json, tries: int) -> None:
        able = [rank for rank in self.ranks.values() if rank.is_there]
        for index in range(len(able)):
            if (rank := able[(tries + index) % len(able)]).silence() < FRESH:
                rank.process.tell({"kind": "carry", "run": self._run_id, "to": target, "packet": packet})
                return
