"""Looks for suspicions in the ranks' lines, and says each suspicion once for the job."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

from refcomm.analysis.agreement import digest
from refcomm.analysis.finding import Finding
from refcomm.analysis.lines import find_swaps
from refcomm.monitor.channel import HostChannel
from refcomm.monitor.ranks import Rank
from refcomm.records.folder import record_path
from refcomm.records.model import Run
from refcomm.records.reader import UnreadableRecord, read_file
from refcomm.tracker.failure import suspicion_text
from refcomm.tracker.log import say

# The ranks keep their lines for a long time, so looking ever more rarely loses nothing.
_FIRST_PERIOD, _LONGEST_PERIOD, _SECONDS_FOR_EACH_RANK = 2.0, 120.0, 0.1


class Suspicions:
    def __init__(self, ranks: Mapping[int, Rank], channel: HostChannel, folder: str | None) -> None:
        self._ranks, self._channel, self._folder = ranks, channel, Path(folder) if folder else None
        self._said: set[str] = set()
        self._period = max(_FIRST_PERIOD, _SECONDS_FOR_EACH_RANK * len(channel.hosts[channel.own]))
        self._due: float | None = None

    def tick(self, now: float) -> None:
        if self._due is not None and now >= self._due:
            self._due, self._period = None, min(2 * self._period, _LONGEST_PERIOD)
            self.look()
        if self._due is None:
            self._due = now + self._period

    def look(self) -> None:
        """At this host's ranks, and at one of the host before, which ties the hosts together."""
        hosts, there = self._channel.hosts, [rank for rank in self._ranks.values() if rank.is_there]
        if not there or not there[0].identity["suspects"]:
            return
        records = {number: record for number, rank in self._ranks.items() if (record := rank.read_whole())}
        if self._folder and len(hosts) > 1:
            neighbour = hosts[self._channel.own - 1][0]
            with contextlib.suppress(UnreadableRecord):
                records[neighbour] = read_file(record_path(self._folder, neighbour))
        for finding in find_swaps(Run(sum(map(len, hosts)), records)):
            if self.say(finding):
                # Any rank that has a suspicion on record keeps the run's records from being removed.
                for rank in there:
                    message = {"kind": "warning", "run": rank.identity["run_id"], "finding": finding.to_stored_json()}
                    rank.process.tell(message)

    def say(self, finding: Finding) -> bool:
        """False if it has been said before."""
        if finding.topic in self._said:
            return False
        self._said.add(finding.topic)
        if is_first := self._claim(finding.topic):
            say(suspicion_text(finding))
        return is_first

    def _claim(self, topic: str) -> bool:
        """Hosts that share the run's folder leave a suspicion to the first of them that has it."""
        try:
            if self._folder and len(self._channel.hosts) > 1:
                (self._folder / f"warning-{digest(topic):x}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True
