"""Follows one test on its ranks, until all are through with it or it is clear that they will not be."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pytest

from refcomm.integrations.pytest.job import Job
from refcomm.integrations.pytest.stream import LONGEST_PAUSE
from refcomm.integrations.pytest.verdicts import STALL_AGE
from refcomm.records.model import Json
from refcomm.runtime.polling import poll, polling

# Once a rank has failed, the others have so long to fail too, or to come to a call that waits.
_AFTER_A_FAILURE = 5.0
_FOR_STACKS = 3.0
_VERDICTS_SHOWN = 3


class Attempt:
    def __init__(self, job: Job, config: pytest.Config) -> None:
        self._job, self._records, self._config = job, job.records, config
        self.reports: dict[int, list[pytest.TestReport]] = defaultdict(list)
        # Each rank's word on what the test has left behind.
        self.reviews: dict[int, Json] = {}
        # What refcomm has found, and a line for each rank that only waited for one that had failed.
        self.verdicts: list[str] = []
        self.bystanders: dict[int, str] = {}
        # Whether the job has ended for no reason that is on record.
        self.is_unexplained = False
        # Each as its class's module and name, its text, and if it has them its file and line.
        self.warnings: list[list[Any]] = []
        # How often each rank has come to a meeting, and those that have a thread which could still act.
        self._meetings = dict.fromkeys(range(job.size), 0)
        self._threaded: set[int] = set()
        self._failed_at: float | None = None

    @property
    def is_complete(self) -> bool:
        return len(self.reviews) == self._job.size

    def follow(self, timeout: float, meanwhile: Callable[[], object]) -> None:
        next_look = 2 * STALL_AGE
        for waited in polling(LONGEST_PAUSE):
            status = self._job.status
            self._read()
            meanwhile()
            if self.is_complete or self.verdicts:
                return
            if status is not None:
                self.is_unexplained, cause = self._records.cause_of_the_end()
                self.verdicts.append(cause or f"the launcher exited with status {status}.")
                return
            if waited > timeout:
                self._time_out(timeout)
                return
            if waited > next_look:
                if self._is_hopeless():
                    return
                next_look = waited + max(STALL_AGE, min(waited / 10, 2.0), 0.01 * self._job.size)

    def review(self) -> bool:
        """Once all ranks are through: add the faults that let them get there. Whether they are fit for another test."""
        reviews = [self.reviews[rank] for rank in sorted(self.reviews)]
        self.warnings += map(list, dict.fromkeys(tuple(one) for review in reviews for one in review["warnings"]))
        self.verdicts += [text for review in reviews for text in review["findings"]][:_VERDICTS_SHOWN]
        loose_ends = [text for review in reviews for text in review["unanswered"]]
        pending: list[str] = []
        in_flight, self._job.in_flight = self._job.in_flight, sum(review["in_flight"] for review in reviews)
        have_messages = {(group, rank) for rank, review in self.reviews.items() for group in review["with_messages"]}
        wants_a_look = any(review["wants_a_look"] for review in reviews) or self._records.has_new_runs()
        if wants_a_look or have_messages or in_flight != self._job.in_flight:
            faults, pending = self._records.loose_ends(have_messages)
            loose_ends += faults
        # What a rank that has failed or skipped leaves undone is no fault of its own.
        if not self.verdicts and all(report.passed for own in self.reports.values() for report in own):
            self.verdicts += loose_ends[:_VERDICTS_SHOWN]
            text = "\n".join(["requests were left pending, so the ranks are started anew.", *pending])
            self.warnings += [["pytest", "PytestWarning", text]] * bool(pending)
        is_spoilt = any(review["is_spoilt"] for review in reviews)
        return not (self.verdicts or loose_ends or pending or have_messages or is_spoilt)

    def _read(self) -> None:
        for rank, event in self._job.events():
            if "report" in event:
                self.reports[rank].append(report := deserialized(self._config, event["report"]))
                if has_raised(report):
                    self._failed_at = self._failed_at or time.monotonic()
            elif "meets" in event:
                self._meetings[rank] += 1
                self._threaded = self._threaded | {rank} if event["meets"]["has_threads"] else self._threaded - {rank}
            elif "done" in event:
                self.reviews[rank] = event["done"]
            elif "left" in event:
                self.verdicts.append(f"rank {rank} left pytest with {event['left']}")
            elif "unknown" in event and not self.verdicts:
                errors = [deserialized(self._config, one) for one in self._job.ranks[rank].collect_reports]
                head = f"rank {rank} has not collected this test. Its id must be the same in every process."
                self.verdicts.append("\n".join([head, *(error.longreprtext for error in errors[:1])]))

    def _through(self) -> dict[int, str]:
        """The ranks that wait at a meeting for others, each with how its part of the test has ended."""
        behind = min(self._meetings.values())
        ahead = [rank for rank, count in self._meetings.items() if count > behind]
        skipped = {rank for rank in ahead if any(report.skipped for report in self.reports[rank])}
        end = "torn its fixtures down" if behind else "reached the end of the test"
        return {rank: "has skipped the test" if rank in skipped else f"has {end}" for rank in ahead}

    def _is_hopeless(self) -> bool:
        meetings, through, verdict, bystanders = self._meetings.copy(), self._through(), None, {}
        # Once all have met, they are tearing down, and may take their time.
        if self._failed_at is not None and not min(meetings.values()):
            waits, others = self._records.waits(), [rank for rank in meetings if rank not in through]
            if time.monotonic() > self._failed_at + _AFTER_A_FAILURE or all(rank in waits for rank in others):
                bystanders = {
                    rank: f"waiting in {waits[rank]}" if rank in waits else "still running" for rank in others
                }
        elif certain := {rank: how for rank, how in through.items() if rank not in self._threaded}:
            verdict = self._records.stall(certain)
        # The records may be newer than what the ranks had last said.
        self._read()
        if meetings != self._meetings or not (verdict or bystanders):
            return False
        self.verdicts += [verdict] if verdict else []
        self.bystanders = bystanders
        return True

    def _time_out(self, timeout: float) -> None:
        self._job.log.text()
        self._job.ask_for_stacks()
        # The monitor prints once it has the stacks.
        poll(self._job.log.text, _FOR_STACKS)
        self.verdicts.append(self._records.overdue(timeout, self._through()))


def has_raised(report: pytest.TestReport) -> bool:
    """A strict xfail that has passed is a failure too, and a skip raises too."""
    return bool(getattr(report, "error_type", None)) and (report.failed or hasattr(report, "wasxfail"))


def deserialized(config: pytest.Config, data: Json) -> Any:
    report = config.hook.pytest_report_from_serializable(config=config, data=data)
    # JSON has made lists of these.
    if isinstance(report.longrepr, list):
        report.longrepr = tuple(report.longrepr)
    if isinstance(report, pytest.TestReport):
        report.location = tuple(report.location)  # type: ignore[assignment]
    return report
