"""A run at one moment. The coordinator asks each host's monitor, and that asks its ranks or reads their records."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from refcomm.monitor.channel import HostChannel
from refcomm.monitor.observation import observe
from refcomm.monitor.ranks import FRESH, Rank, read_from_afar
from refcomm.records import processes
from refcomm.records.deaths import mark_deaths
from refcomm.records.model import KILLED, SILENT, Json, Record, Run

_RANK_PATIENCE, _HOST_PATIENCE, _FOR_EACH_RANK = 0.25, 1.5, 0.001
# For a host that has not answered the snapshot before either.
_MUTE_HOST_PATIENCE = 0.2
# A rank is not called unresponsive before it has been mute for this long. Another host may be reached only by files.
_RANK_SILENCE, _HOST_SILENCE = 1.2, 2.5
_FILES_READ = 1024
# What a snapshot is for. For a text, the monitors also look at their ranks from outside.
FOR_A_LOOK, FOR_A_WARNING, FOR_A_VERDICT = range(3)


@dataclass
class Snapshot:
    run: Run
    # The ranks that spoke for themselves, and the hosts whose monitors answered.
    answered: set[int]
    hosts: set[int] = field(default_factory=set)
    # False while some rank has only just fallen silent, and may merely be slow to answer.
    is_settled: bool = True
    purpose: int = FOR_A_LOOK
    # What any monitor has put in the log.
    said: list[str] = field(default_factory=list)

    @property
    def is_suspended(self) -> bool:
        """Whether no rank is known to run, as when a scheduler has stopped them all."""
        states = (record.state.get("process") for record in self.run.records.values())
        return not self.answered and processes.RUNNING not in states


class Inquiry:
    """A monitor's part in a snapshot."""

    def __init__(self, number: int, question: Json, ranks: Mapping[int, Rank], now: float) -> None:
        self._number, self._question, self._ranks = number, question, ranks
        self._deadline = now + _RANK_PATIENCE + _FOR_EACH_RANK * len(ranks)
        self._asked: set[int] = set()

    def result(self, now: float) -> Json | None:
        """The host's answer, once its ranks have answered or the time is up."""
        expected = {
            number: rank for number, rank in self._ranks.items() if rank.is_there and not self._has_answer(rank)
        }
        for number, rank in expected.items():
            # Questions would only pile up at a rank that has not answered the last one.
            if rank.question is None and number not in self._asked:
                self._asked.add(number)
                rank.question = self._number
                ask = {"kind": "ask", "run": rank.identity["run_id"], "wanted": self._question["wanted"]}
                rank.process.tell(ask)
        if now < self._deadline and any(rank.silence() < FRESH for rank in expected.values()):
            return None
        answered = [number for number, rank in self._ranks.items() if self._has_answer(rank)]
        records = {number: Record.from_json(self._ranks[number].answer or {}) for number in answered}
        mute = {number: rank for number, rank in self._ranks.items() if number not in records}
        records |= {number: read for number, rank in mute.items() if (read := rank.read(self._question["wanted"]))}
        if self._question["purpose"] != FOR_A_LOOK:
            self._observe(records, set(answered))
        else:
            # They are bulky, and only a text needs them.
            for record in records.values():
                record.lines = {}
        return {
            "records": [record.to_json() for record in records.values()],
            # A rank that has closed its run has nothing more to say.
            "answered": answered
            + [number for number, rank in mute.items() if not rank.is_open and not rank.process.end],
            "settled": not any(rank.is_there and FRESH < rank.silence() < _RANK_SILENCE for rank in mute.values()),
        }

    def _has_answer(self, rank: Rank) -> bool:
        return rank.answer is not None and rank.answered >= self._number

    def _observe(self, records: Mapping[int, Record], answered: set[int]) -> None:
        there = {number: record for number, record in records.items() if self._ranks[number].is_there}
        subjects = [self._ranks[number].subject(record, number in answered) for number, record in there.items()]
        observe(subjects, has_failed=self._question["purpose"] == FOR_A_VERDICT)
        for (number, record), subject in zip(there.items(), subjects, strict=True):
            self._ranks[number].keep_observation(record, subject)


class Gatherer:
    """The coordinator's part. `epoch` is the run's start on this host's clock."""

    def __init__(self, channel: HostChannel, folder: Path | None, epoch: int) -> None:
        self._channel, self._folder, self._epoch = channel, folder, epoch
        self._world_size = sum(map(len, channel.hosts))
        self._question: Json = {"kind": "ask", "snapshot": 0}
        self._began: float | None = None
        self._asked: dict[int, float] = {}
        self._answers: dict[int, Json] = {}
        # The ranks that have ended. A launcher soon ends the rest of their host, which then answers no more.
        self._ended: dict[int, Record] = {}

    @property
    def is_open(self) -> bool:
        return self._began is not None

    def begin(self, now: float, wanted: Iterable[tuple[str, int]], purpose: int) -> None:
        """A rank that has gone on past one of the collectives that are `wanted` is asked what it called there."""
        number = self._question["snapshot"] + 1
        self._question = {"kind": "ask", "snapshot": number, "wanted": list(wanted), "purpose": purpose}
        self._began, self._answers = now, {}
        for host in range(len(self._channel.hosts)):
            if host not in self._asked:
                self._ask(host, now)

    def take(self, host: int, answer: Json, now: float) -> None:
        self._asked.pop(host, None)
        if self.is_open and answer["snapshot"] == self._question["snapshot"]:
            self._answers[host] = answer
        elif self.is_open:
            self._ask(host, now)

    def result(self, now: float) -> Snapshot | None:
        """The snapshot, once all hosts have answered or the time is up."""
        if self._began is None or self._channel.own not in self._answers:
            return None
        patience = _HOST_PATIENCE + _FOR_EACH_RANK * self._world_size
        if self._asked and now < max(self._began + _MUTE_HOST_PATIENCE, max(self._asked.values()) + patience):
            return None
        self._began, answers, self._answers = None, self._answers, {}
        records = {
            record.rank: record for answer in answers.values() for record in map(Record.from_json, answer["records"])
        }
        afar = [rank for host in self._asked for rank in self._channel.hosts[host]][:_FILES_READ]
        since_start = (time.monotonic_ns() - self._epoch) / 1e9
        if self._folder:
            records |= {rank: read for rank in afar if (read := read_from_afar(self._folder, rank, since_start))}
        self._ended |= {rank: kept for rank, kept in records.items() if kept.has_exited or kept.presence == KILLED}
        records = self._ended | records
        run = Run(self._world_size, dict(sorted(records.items())))
        for record in records.values():
            if record.ending.get("how") == "crashed":
                record.presence = KILLED
        mark_deaths(run)
        run.silent = {rank for rank in range(run.world_size) if rank not in records or records[rank].presence == SILENT}
        return Snapshot(
            run,
            {rank for answer in answers.values() for rank in answer["answered"]},
            set(answers),
            all(answer["settled"] for answer in answers.values())
            and all(now - asked >= _HOST_SILENCE for asked in self._asked.values()),
            self._question["purpose"],
            [key for answer in answers.values() for key in answer["said"]],
        )

    def _ask(self, host: int, now: float) -> None:
        self._asked[host] = now
        self._channel.send(host, self._question)
