"""The part in pytest's own process: keeps a job for each number of ranks, and runs the tests on them."""

from __future__ import annotations

import os
import re
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Generator
from functools import partial
from typing import Any

import pytest

from refcomm.integrations.pytest import coverage_data, reports
from refcomm.integrations.pytest.attempt import Attempt, has_raised
from refcomm.integrations.pytest.cases import Case, case_of, is_not_to_run
from refcomm.integrations.pytest.job import Job
from refcomm.integrations.pytest.launcher import LaunchError

NAME = "refcomm-controller"
# Importing a project on more ranks than cores takes a while, however short a test's own limit is.
_TO_START_OR_STOP, _AFTER_A_FAILURE = 60.0, 10.0
# Options whose default each process would draw for itself.
_CHOSEN_AT_START = ("randomly_seed",)


def take_control(config: pytest.Config) -> None:
    if not any(map(config.pluginmanager.has_plugin, (NAME, "refcomm-rank"))):
        config.pluginmanager.register(Controller(config), NAME)


class Controller:
    def __init__(self, config: pytest.Config, collects: bool = True) -> None:
        """Unless this process `collects`, the ranks do, from its arguments."""
        self._config, self._collects = config, collects
        self._patience = max(_TO_START_OR_STOP, config.getoption("ranks_timeout"))
        # As they are before any fixture of this process has changed them.
        self._environ, self._path = dict(os.environ), [entry for entry in sys.path if isinstance(entry, str)]
        # For each test that is for ranks, in order: its case, or what is wrong with its marker.
        self.cases: dict[pytest.Item, Case | str] = {}
        self._following: dict[pytest.Item, Case] = {}
        self._jobs: dict[int, Job] = {}
        self._cannot_start: dict[int, LaunchError] = {}

    def pytest_unconfigure(self) -> None:
        for job in self._jobs.values():
            job.kill()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Inside pytest-cov's, which must find the ranks' data when it reports."""
        for item in session.items if self._collects else ():
            try:
                if (case := case_of(item)) and not is_not_to_run(item):
                    self.cases[item] = case
            except (TypeError, ValueError, pytest.fail.Exception) as error:
                self.cases[item] = str(error)
        later: dict[int, Case] = {}
        for item, planned in reversed(self.cases.items()):
            if isinstance(planned, Case):
                self._following |= {item: later[planned.size]} if planned.size in later else {}
                later[planned.size] = planned
        try:
            return (yield)
        finally:
            for size in list(self._jobs):
                self._stop(size)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if (case := self.cases.get(item)) is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        # pytest-timeout's limit would count the start-up. It holds on the ranks.
        if cancel := getattr(item.ihook, "pytest_timeout_cancel_timer", None):
            cancel(item=item)
        try:
            made = self._refuse(item, case) if isinstance(case, str) else self._run(item, case, nextitem)
        except LaunchError as error:
            made = self._refuse(item, str(error))

        def tear_down() -> None:
            # Earlier tests of this process have kept their fixtures for this one.
            item.session._setupstate.teardown_exact(nextitem)
            self._end_jobs(nextitem is None)

        if (own := pytest.CallInfo.from_call(tear_down, "teardown", KeyboardInterrupt)).excinfo and made[-1].passed:
            made[-1] = pytest.TestReport.from_item_and_call(item, own)
        for report in made:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> Generator[None, Any, None]:
        """For a test of this process."""
        yield
        self._end_jobs(nextitem is None)

    def job(self, size: int) -> Job:
        if size in self._cannot_start:
            raise self._cannot_start[size]
        if size not in self._jobs:
            try:
                self._jobs[size] = self._launch(size)
                self._jobs[size].wait_until_ready(self._patience)
            except BaseException as error:
                self._kill(size)
                self._cannot_start |= {size: error} if isinstance(error, LaunchError) else {}
                raise
        return self._jobs[size]

    def _launch(self, size: int) -> Job:
        config = self._config
        files = [str(item.path) for item, case in self.cases.items() if isinstance(case, Case) and case.size == size]
        orders = {
            "arguments": list(map(str, config.invocation_params.args)),
            "cwd": str(config.invocation_params.dir),
            "path": self._path,
            "options": {name: value for name, value in vars(config.option).items() if name in _CHOSEN_AT_START},
            "files": list(dict.fromkeys(files)) if self._collects else None,
            "coverage": coverage_data.settings(),
        }
        folder = config._tmp_path_factory.mktemp(f"ranks-{size}-")  # type: ignore[attr-defined]
        return Job(folder, size, config.getoption("ranks_launcher"), self._environ, orders)

    def _refuse(self, item: pytest.Item, why: str) -> list[pytest.TestReport]:
        return [reports.plain_report(item, "setup", why), reports.plain_report(item, "teardown")]

    def _next_for(self, item: pytest.Item, case: Case, nextitem: pytest.Item | None) -> str | None:
        """The test that these ranks will run next: None if there is none, and empty if that is not known."""
        if not hasattr(self._config, "workerinput"):
            return self._following[item].key if item in self._following else None
        # xdist tells a worker only of its next test.
        if nextitem is None:
            return None
        following = self.cases.get(nextitem)
        return following.key if isinstance(following, Case) and following.size == case.size else ""

    def _run(self, item: pytest.Item, case: Case, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        if (job := self._jobs.get(case.size)) and (job.status is not None or job.expects not in ("", case.key)):
            self._stop(case.size)
        job, began = self.job(case.size), time.time()
        job.expects = self._next_for(item, case, nextitem)
        job.commands.send({"test": case.key, "next": job.expects})
        attempt = Attempt(job, self._config)
        shows_output = self._config.getoption("capture") == "no"
        try:
            attempt.follow(case.timeout, partial(_show_output, job) if shows_output else tuple)
            may_go_on = attempt.is_complete and attempt.review()
            sections = self._sections(job, attempt)
        except BaseException:
            self._kill(case.size)
            raise
        made = reports.merge(item, attempt, case.xfail)
        if not attempt.is_complete:
            made[-2].start, made[-2].stop, made[-2].duration = began, time.time(), time.time() - began
        for report in made:
            report.sections += sections
        for module, name, *details in attempt.warnings:
            self._warn(item.nodeid, getattr(sys.modules.get(module), name, UserWarning), *details)
        has_failed = any(has_raised(report) for own in attempt.reports.values() for report in own)
        if not attempt.is_complete:
            self._kill(case.size)
        elif has_failed or not may_go_on:
            self._stop(case.size, _AFTER_A_FAILURE)
        else:
            job.records.discard_ended()
        return made

    def _sections(self, job: Job, attempt: Attempt) -> reports.Sections:
        texts: dict[str, dict[int, str]] = defaultdict(dict)
        for rank, process in enumerate(job.ranks):
            texts["Captured stdout"][rank] = process.stdout.text()
            texts["Captured stderr"][rank] = process.stderr.text()
            for title, text in attempt.reports[rank][-1].sections if attempt.reports[rank] else ():
                texts[title][rank] = text
        log = job.log.text(whole_lines=True)
        attempt.warnings += [["pytest", "PytestWarning", text] for text in _warnings_in(log)]
        return reports.folded_sections(texts) + [("The launcher's output", log)] * bool(log and attempt.is_unexplained)

    def _stop(self, size: int, limit: float | None = None) -> str:
        """Says what has gone wrong, if anything has."""
        job = self._jobs[size]
        try:
            trouble = job.stop(limit or self._patience)
        finally:
            self._kill(size)
        return f"the {size} ranks {trouble}.\n{job.log.text()}{job.ranks[0].stderr.text()}" if trouble else ""

    def _end_jobs(self, is_last: bool) -> None:
        """Those that have no test left. As with a session's fixtures, trouble is an error of the test before."""
        ended = [size for size, job in self._jobs.items() if is_last or job.expects is None]
        if troubles := "".join(map(self._stop, ended)):
            pytest.fail(troubles, pytrace=False)

    def _kill(self, size: int) -> None:
        if job := self._jobs.pop(size, None):
            job.kill()
            coverage_data.merge(job.folder)

    def _warn(self, nodeid: str, kind: type[Warning], text: str, filename: str = "refcomm", line: int = 0) -> None:
        message = warnings.WarningMessage(text, kind, filename, line)
        self._config.hook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "nodeid": nodeid, "when": "runtest", "location": None}
        )


def _show_output(job: Job) -> None:
    for rank, process in enumerate(job.ranks):
        for stream, own in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            for line in stream.text(whole_lines=True).splitlines():
                print(f"rank {rank}: {line}", file=own, flush=True)


def _warnings_in(log: str) -> list[str]:
    """Such as a suspicion, which the host monitor prints."""
    return re.findall(r"^refcomm: warning: (.*(?:\n  .*)*)", log, re.MULTILINE)
