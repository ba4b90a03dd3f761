"""Reads the records of a PyTorch job's ranks, which compare nothing themselves and end without each other."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from refcomm.analysis import history
from refcomm.analysis.diagnosis import diagnose, suspicions
from refcomm.analysis.finding import Finding
from refcomm.monitor.channel import HostChannel
from refcomm.monitor.ranks import Rank
from refcomm.records.deaths import mark_deaths
from refcomm.records.folder import UnreadableRun, load_run
from refcomm.records.model import Run
from refcomm.tracker.closing import remove_records

# Reading a record takes about 2 ms, so this is under 1% of a processor.
_SECONDS_FOR_EACH_RANK, _SHORTEST_PERIOD = 0.3, 1.0
# In a larger job, only the last host to finish reads the other hosts' records.
_READ_BY_EVERY_HOST = 256


class Review:
    def __init__(self, ranks: Mapping[int, Rank], channel: HostChannel, folder: str | None) -> None:
        self._ranks, self._channel, self._folder = ranks, channel, Path(folder) if folder else None
        self._world_size = sum(map(len, channel.hosts))
        # The groups to compare are those whose names begin so.
        self._prefix = ""
        self.due = math.inf

    @property
    def has_begun(self) -> bool:
        return self.due < math.inf

    def begin(self, prefix: str, now: float) -> None:
        self._prefix, self.due = prefix, min(self.due, now + _SHORTEST_PERIOD)

    def compare(self, now: float) -> Finding | None:
        """A call that has completed on this host's ranks though they disagreed. One that hangs is a stall."""
        self.due = now + max(_SHORTEST_PERIOD, _SECONDS_FOR_EACH_RANK * len(self._ranks))
        run = self.own_run()
        for record in run.records.values():
            for receive, finding in history.message_mismatches(run, record):
                # NCCL pairs the messages of batches apart from the others, so only a stall shows these to be a pair.
                if receive.state == "completed" and not receive.spec.queued:
                    return finding
        for _, finding in history.collective_mismatches(run):
            name, seq = finding.group or "", finding.collective_seq_id
            calls = [record.find_collective(name, seq) for record in run.records.values()] if seq else []
            if name.startswith(self._prefix) and {call.state for call in calls if call} == {"completed"}:
                return finding
        return None

    def conclude(self, keeps_records: bool, now: float) -> Finding | None:
        """Once this host's ranks have left or died: what went wrong. The last host tidies up if nothing did."""
        self._channel.close()
        run, is_last = self.own_run(), self._channel.have_all_closed()
        if not is_last and _has_ended_well(run):
            return self.compare(now)
        if self._folder and (is_last or self._world_size <= _READ_BY_EVERY_HOST):
            try:
                run = load_run(self._folder)
            except UnreadableRun:
                self._folder = None
        finding = next((finding for finding in diagnose(run) if finding.kind != "unknown"), None)
        keeps_records |= bool(suspicions(run))
        if finding is None and self._folder and _has_ended_well(run) and not keeps_records:
            remove_records(self._folder, run.records)
        return finding

    def own_run(self) -> Run:
        records = {number: record for number, rank in self._ranks.items() if (record := rank.read_whole())}
        run = Run(self._world_size, records, over=not any(rank.is_there for rank in self._ranks.values()))
        mark_deaths(run)
        return run


def _has_ended_well(run: Run) -> bool:
    return all(
        record.ending.get("how") == "finished" and not any(map(record.state.get, ("ended", "failed", "verdicts")))
        for record in run.records.values()
    )
