"""A run of an unchanged program, whose own library makes the calls: mpi4py, PyTorch, or both on one tracker."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, NoReturn

from refcomm.analysis.finding import Finding
from refcomm.config import Settings, read_settings
from refcomm.records.folder import record_path
from refcomm.records.model import Json
from refcomm.runtime.departures import departures
from refcomm.runtime.polling import polling
from refcomm.tracker.failure import verdict_text
from refcomm.tracker.log import Log, say
from refcomm.tracker.tracker import Tracker
from refcomm.transports.base import Channel
from refcomm.watchdog.policy import Policy
from refcomm.watchdog.termination import abort_job, flush_output
from refcomm.watchdog.watchdog import Watchdog

_REVIEW_PATIENCE = _END_PATIENCE = 10.0


def run_settings(overrides: dict[str, str]) -> Settings:
    """`overrides` are the settings from the command line."""
    given = {name: text for name, text in os.environ.items() if text.strip()}
    settings = read_settings({"REFCOMM_TIMEOUT": "inf", "REFCOMM_CHECK": "0", **given, **overrides})
    # The program's data never passes through refcomm's backends.
    return replace(settings, backend="mpi", topology="network")


class Interception(Policy):
    raises = False
    # The run of an mpi4py program, which PyTorch's calls are to join.
    on_mpi: ClassVar[Interception | None] = None

    def __init__(self, identity: Json, settings: Settings, channel: Channel, threaded: bool) -> None:
        self.rank: int = identity["rank"]
        self.settings = settings
        path = record_path(settings.directory / identity["run_id"], self.rank)
        self.tracker = Tracker(path, identity | {"intercepted": True}, settings.buffer_size)
        self.log = Log(self.tracker)
        self.watchdog = Watchdog(channel, self.tracker, self.log, settings, self, threaded)
        # PyTorch's calls, once there are any.
        self.torch: Policy | None = None

    def look(self) -> None:
        if self.torch:
            self.torch.look()

    def ways_out(self) -> int:
        return self.torch.ways_out() if self.torch else 0

    def finish(self, by: str, drain: bool = False) -> None:
        if not self.tracker.has_ended:
            self.look()
            self.log.status()
            self.tracker.note(ending={"how": "finished", "by": by} | departures.exit, **self.report())
            self.watchdog.leave()

    def end_job(self, finding: Finding, speaks: bool = True) -> NoReturn:
        """For a fault in the call that this thread is in. Of the ranks that find the same one, one `speaks`."""
        flush_output()
        self.tracker.keep_verdicts([finding.to_stored_json()])
        if speaks:
            self.watchdog.ask_for_the_end(finding)
        self.until(lambda: False, _END_PATIENCE)
        # The monitor has not answered.
        self.tracker.note(ending={"how": "aborted"})
        if speaks:
            say(verdict_text(finding, self.tracker.folder_name))
        abort_job(at_once=speaks)

    def end_for(self, finding: Finding | None) -> None:
        if finding:
            self.end_job(finding)

    def report_misuse(self, finding: Finding) -> None:
        """For one that is probably a bug, and under the `buffers` check an error."""
        if "buffers" in self.settings.verify:
            self.end_job(finding)
        self.watchdog.suspect(finding)

    def has_mismatch_on_review(self) -> bool:
        """Have the monitor compare this host's calls a last time. It waits for no other rank."""
        self.watchdog.ask_for_review()
        self.until(lambda: self.watchdog.review, _REVIEW_PATIENCE)
        return bool(self.watchdog.review and self.watchdog.review["mismatch"])

    def until(self, condition: Callable[[], object], patience: float = math.inf) -> None:
        """Wait, and keep the watchdog ticking, since its own thread may be gone or may not call MPI."""
        for waited in polling():
            if condition() or waited >= patience:
                return
            self.watchdog.tick()
