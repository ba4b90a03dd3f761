"""One rank asks all the others for their records: two letters for each rank."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from refcomm.records.folder import record_path
from refcomm.records.model import SILENT, Json, Record, Run
from refcomm.records.reader import UnreadableRecord, read_file

if TYPE_CHECKING:
    from refcomm.monitor.post import Post

_PATIENCE = 0.3
_PATIENCE_FOR_EACH_RANK = 0.001
_FRESH_HEARTBEAT = 0.5
_FILES_READ = 1024


@dataclass
class View:
    """The job at one moment. `answered` are the ranks that spoke for themselves."""

    run: Run
    answered: set[int]
    # For each of the others, the seconds since it was asked.
    silence: dict[int, float] = field(default_factory=dict)


class Survey:
    def __init__(self, mailbox: Post, world_size: int, folder: Path | None) -> None:
        self._mailbox = mailbox
        self._world_size = world_size
        self._folder = folder
        self._number = 0
        self._began: float | None = None
        self._asked: dict[int, float] = {}
        self._answers: dict[int, Record] = {}
        # Stalled collectives, by group and number. A rank that has gone on past one is asked what it called there.
        self.wanted: list[tuple[str, int]] = []

    @property
    def is_open(self) -> bool:
        return self._began is not None

    def begin(self, now: float) -> None:
        self._number += 1
        self._began, self._answers = now, {}
        for rank in range(self._world_size):
            # Letters would only pile up at a rank that has not answered the last one.
            if rank not in self._asked:
                self._ask(rank, now)

    def take(self, rank: int, letter: Json, now: float) -> None:
        self._asked.pop(rank, None)
        if self.is_open and letter["survey"] == self._number:
            self._answers[rank] = Record.from_json(letter["record"])
        elif self.is_open:
            self._ask(rank, now)

    def result(self, now: float) -> View | None:
        """The view, once all have answered or the time is up. `now` counts from the run's start."""
        patience = _PATIENCE + _PATIENCE_FOR_EACH_RANK * self._world_size
        if self._began is None or (len(self._answers) < self._world_size and now - self._began < patience):
            return None
        self._began = None
        view = view_from(self._answers, self._world_size, self._folder, now)
        view.silence = {rank: now - self._asked.get(rank, now) for rank in view.run.silent}
        return view

    def _ask(self, rank: int, now: float) -> None:
        self._asked[rank] = now
        self._mailbox.send(rank, {"kind": "ask", "survey": self._number, "wanted": self.wanted})


def view_from(answers: dict[int, Record], world_size: int, folder: Path | None, now: float) -> View:
    """Complete the answers with the files of those that gave none, where the folder is shared."""
    records = dict(answers)
    silent = {rank for rank in range(world_size) if rank not in answers}
    for rank in sorted(silent)[:_FILES_READ] if folder else ():
        with contextlib.suppress(UnreadableRecord):
            records[rank] = record = read_file(record_path(folder or Path(), rank))
            # A file does not say which threads are alive now, so it never proves a cycle.
            record.state["threads"] = float("inf")
            if now - record.heartbeat / 1e9 > _FRESH_HEARTBEAT:
                record.presence = SILENT
            else:
                silent.remove(rank)
    return View(Run(world_size, dict(sorted(records.items())), silent=silent), set(answers))
