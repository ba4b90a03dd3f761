"""One rank asks all the others for their records: two messages for each rank."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from refcomm.ranks import fold
from refcomm.records.model import SILENT, Json, Record, Run
from refcomm.watchdog.channel import Channel
from refcomm.watchdog.neighbours import read_mute

_PATIENCE = 0.3
_PATIENCE_FOR_EACH_RANK = 0.001
_FILES_READ = 1024


@dataclass
class Snapshot:
    """The job at one moment. `answered` are the ranks that spoke for themselves."""

    run: Run
    answered: set[int]
    # For each of the others, the seconds since it was asked.
    silence: dict[int, float] = field(default_factory=dict)


class Gatherer:
    def __init__(self, channel: Channel, world_size: int, folder: Path | None) -> None:
        self._channel = channel
        self._world_size = world_size
        self._folder = folder
        self._number = 0
        self._began: float | None = None
        self._asked: dict[int, float] = {}
        self._answers: dict[int, Record] = {}
        # Ranks that have not answered the snapshot before, and their files as their neighbours have read them.
        self._mute = ""
        self._relayed: list[Record] = []
        # Stalled collectives, by group and number. A rank that has gone on past one is asked what it called there.
        self.wanted: list[tuple[str, int]] = []

    @property
    def is_open(self) -> bool:
        return self._began is not None

    def begin(self, now: float) -> None:
        self._number += 1
        self._began, self._answers = now, {}
        self._mute, self._relayed = fold(sorted(self._asked)[:_FILES_READ]), []
        for rank in range(self._world_size):
            # Letters would only pile up at a rank that has not answered the last one.
            if rank not in self._asked:
                self._ask(rank, now)

    def take(self, rank: int, message: Json, now: float) -> None:
        self._asked.pop(rank, None)
        if self.is_open and message["snapshot"] == self._number:
            self._answers[rank] = Record.from_json(message["record"])
            self._relayed += map(Record.from_json, message["neighbours"])
        elif self.is_open:
            self._ask(rank, now)

    def result(self, now: float) -> Snapshot | None:
        """The snapshot, once all have answered or the time is up. `now` counts from the run's start."""
        patience = _PATIENCE + _PATIENCE_FOR_EACH_RANK * self._world_size
        if self._began is None or (len(self._answers) < self._world_size and now - self._began < patience):
            return None
        self._began = None
        snapshot = snapshot_from(self._answers, self._world_size, self._folder, now, self._relayed)
        snapshot.silence = {rank: now - self._asked.get(rank, now) for rank in snapshot.run.silent}
        return snapshot

    def _ask(self, rank: int, now: float) -> None:
        self._asked[rank] = now
        self._channel.send(rank, {"kind": "ask", "snapshot": self._number, "wanted": self.wanted, "mute": self._mute})


def snapshot_from(
    answers: dict[int, Record], world_size: int, folder: Path | None, now: float, relayed: Iterable[Record] = ()
) -> Snapshot:
    """Complete the answers with the files of those that gave none, as read here or else by their neighbours."""
    records = {record.rank: record for record in relayed} | answers
    mute = [rank for rank in range(world_size) if rank not in answers]
    for rank in mute[:_FILES_READ]:
        if folder and (record := read_mute(folder, rank, now)):
            records[rank] = record
    silent = {rank for rank in mute if rank not in records or records[rank].presence == SILENT}
    return Snapshot(Run(world_size, dict(sorted(records.items())), silent=silent), set(answers))
