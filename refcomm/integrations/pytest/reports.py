"""Makes one report for each phase of a test out of its ranks' reports and refcomm's verdicts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from refcomm.analysis.wording import clip, folded_lines, printable
from refcomm.integrations.pytest.attempt import Attempt, has_raised
from refcomm.ranks import name_ranks

Phase = Literal["setup", "call", "teardown"]
Reports = Mapping[int, pytest.TestReport]
Sections = list[tuple[str, str]]

_TRACEBACKS_SHOWN = 3


@dataclass
class Crash:
    """What pytest's short summary and JUnit's message show."""

    path: str
    lineno: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.lineno}: {self.message}"


@dataclass
class Explanation:
    """A report's `longrepr`. Its parts are lines of refcomm's, and the ranks' tracebacks as pytest has made them."""

    reprcrash: Crash
    parts: list[Any]

    def __str__(self) -> str:
        return "\n".join(map(str, self.parts))

    def toterminal(self, writer: Any) -> None:
        for part in self.parts:
            part.toterminal(writer) if hasattr(part, "toterminal") else writer.line(str(part))


def plain_report(item: pytest.Item, when: Phase, text: str | None = None) -> pytest.TestReport:
    """One that no rank has made. With a `text`, it is a failure."""
    longrepr: Any = text and _explain(item, {}, [text], {})
    keywords: Any = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, "failed" if text else "passed", longrepr, when)


def merge(item: pytest.Item, attempt: Attempt, xfail: str | None) -> list[pytest.TestReport]:
    """As in pytest, there is no call after a setup that has not passed. A verdict fails the call."""
    setup = _merge_phase(item, attempt, "setup", [], None)
    if setup.failed:
        setup = _merge_phase(item, attempt, "setup", attempt.verdicts, None)
    elif setup.skipped and attempt.verdicts and not hasattr(setup, "wasxfail"):
        setup = plain_report(item, "setup")
    has_call = attempt.verdicts or any(report.when == "call" for own in attempt.reports.values() for report in own)
    call = [_merge_phase(item, attempt, "call", attempt.verdicts, xfail)] if setup.passed and has_call else []
    return [setup, *call, _merge_phase(item, attempt, "teardown", [], None)]


def _merge_phase(
    item: pytest.Item, attempt: Attempt, when: Phase, verdicts: Sequence[str], xfail: str | None
) -> pytest.TestReport:
    # A subtest has a report of its own, so a rank may have several. Its first failure stands for it.
    reports = {
        rank: next((report for report in own if report.failed), own[-1])
        for rank, every in sorted(attempt.reports.items())
        if (own := [report for report in every if report.when == when])
    }
    failures = {rank: report for rank, report in reports.items() if report.failed and has_raised(report)}
    expected = [report for report in reports.values() if report.skipped and has_raised(report)]
    merged = plain_report(item, when)
    if failures or (verdicts and not expected):
        merged.outcome = "failed"
        merged.longrepr = _explain(item, failures, verdicts, attempt.bystanders)  # type: ignore[assignment]
        if xfail is not None and not failures:
            merged.outcome, merged.wasxfail = "skipped", xfail
    elif reports:
        # A skip on any rank means that the test has not run whole.
        first = min(expected or reports.values(), key=lambda report: (not report.failed, not report.skipped))
        merged.outcome, merged.longrepr = first.outcome, first.longrepr
        if hasattr(first, "wasxfail"):
            merged.wasxfail = first.wasxfail
    if reports:
        # A teardown includes the wait for the slowest rank's call.
        timed = (min if when == "teardown" else max)(reports.values(), key=lambda report: report.duration)
        merged.duration, merged.start, merged.stop = timed.duration, timed.start, timed.stop
        merged.user_properties = [tuple(pair) for pair in next(iter(reports.values())).user_properties]  # type: ignore[misc]
    return merged


def _explain(
    item: pytest.Item, failures: Reports, verdicts: Sequence[str], bystanders: Mapping[int, str]
) -> Explanation:
    """Ranks that have failed at one line share a traceback. One whose error blames a failed rank has only waited."""
    lines = dict(bystanders)
    alike: dict[object, dict[int, pytest.TestReport]] = defaultdict(dict)
    causes = {rank for rank, report in failures.items() if not report.culprits}
    for rank, report in failures.items():
        crash = _crash_of(item, report)
        if causes.intersection(report.culprits):
            lines[rank] = f"got {report.error_type} for {name_ranks(report.culprits)}"
        else:
            alike[crash.path, crash.lineno, report.error_type][rank] = report
    parts: list[Any] = []
    heads = []
    for reports in alike.values():
        crashes = {rank: _crash_of(item, report) for rank, report in reports.items()}
        first = next(iter(reports))
        same = [rank for rank, crash in crashes.items() if crash.message == crashes[first].message]
        heads.append(Crash(crashes[first].path, crashes[first].lineno, f"{name_ranks(same)}: {crashes[first].message}"))
        others = {rank: clip(crash.message.partition("\n")[0]) for rank, crash in crashes.items()}
        if len(heads) > _TRACEBACKS_SHOWN:
            lines |= {rank: f"failed with {text}" for rank, text in others.items()}
            continue
        parts += [f"{name_ranks(same)} failed:", reports[first].longrepr]
        if rest := {rank: text for rank, text in others.items() if rank not in same}:
            parts += ["", "At the same line:", *map(printable, folded_lines(rest))]
        parts.append("")
    parts += [printable(text) for text in (*verdicts, *(line.strip() for line in folded_lines(lines)))]
    if not heads:
        heads.append(Crash(str(item.path), (item.location[1] or 0) + 1, printable(verdicts[0]).partition("\n")[0]))
    return Explanation(heads[0], parts)


def _crash_of(item: pytest.Item, report: pytest.TestReport) -> Crash:
    if crash := getattr(report.longrepr, "reprcrash", None):
        return Crash(crash.path, crash.lineno, crash.message)
    # Such as a fixture that does not exist.
    return Crash(str(item.path), (item.location[1] or 0) + 1, f"{report.error_type}\n{report.longrepr}")


def folded_sections(texts: Mapping[str, Mapping[int, str]]) -> Sections:
    """From each title, such as "Captured stdout", and each rank's text under it."""
    sharing: dict[tuple[str, str], list[int]] = defaultdict(list)
    for title, by_rank in texts.items():
        for rank, text in sorted(by_rank.items()):
            sharing[title, text] += [rank] * bool(text)
    return [(f"{title} on {name_ranks(ranks)}", text) for (title, text), ranks in sharing.items() if ranks]
