"""A job's ranks and records on this host."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from refcomm.records import processes
from refcomm.records.folder import children, record_files, tagged_runs
from refcomm.records.model import Json
from refcomm.records.reader import UnreadableRecord, read_file

_BLOCK = 1 << 16


class Host:
    def __init__(self, folder: Path, tag: str) -> None:
        self._folder = folder
        self._tag = tag
        self._seen: set[Path] = set()
        self._ranks: dict[Path, Json] = {}
        self._death: str | None = None

    def death(self) -> str | None:
        """Names a rank that is gone without having finished. No job recovers from that."""
        self._find_ranks()
        for path, identity in list(self._ranks.items()):
            if processes.process_state(identity) != processes.GONE:
                continue
            del self._ranks[path]
            # A clean run removes its records. A world of one may be a worker that its parent meant to kill.
            with contextlib.suppress(UnreadableRecord):
                if identity["world_size"] > 1 and read_file(path).ending.get("how") != "finished":
                    self._death = self._death or f"rank {identity['rank']} on {identity['host']}"
        return self._death

    def end_ranks(self, deadline: float) -> None:
        """Ranks can outlive their launcher. Kill those that are still there at `deadline`."""
        self._find_ranks()
        if not wait_until(lambda: not self._alive(), deadline):
            kill(self._alive())
            wait_until(lambda: not self._alive(), time.monotonic() + 2)

    def collect(self, shared: Path) -> None:
        """Move the records to `shared`, and leave nothing here. After an OSError, the rest is still here."""
        for run in tagged_runs(self._folder, self._tag):
            for path in filter(Path.is_file, children(run)):
                (shared / run.name).mkdir(parents=True, exist_ok=True)
                # Another host monitor may have taken it, if several run on this host.
                with contextlib.suppress(FileNotFoundError):
                    _copy(path, shared / run.name / path.name)
                    path.unlink()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _alive(self) -> list[int]:
        return [rank["pid"] for rank in self._ranks.values() if processes.process_state(rank) != processes.GONE]

    def _find_ranks(self) -> None:
        for run in tagged_runs(self._folder, self._tag):
            for path in record_files(run, self._seen):
                # One that is still being made is read the next time.
                with contextlib.suppress(UnreadableRecord):
                    identity = read_file(path).identity
                    self._seen.add(path)
                    if processes.process_state(identity) is not None:
                        self._ranks[path] = identity


def wait_until(condition: Callable[[], object], deadline: float) -> bool:
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def kill(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _copy(source: Path, target: Path) -> None:
    """Most of a record is zeros, which are left as holes. The copy appears whole or not at all."""
    draft = target.with_name(f".{target.name}-{os.urandom(4).hex()}")
    try:
        with source.open("rb") as reading, draft.open("wb") as writing:
            while block := reading.read(_BLOCK):
                if block.count(0) == len(block):
                    writing.seek(len(block), os.SEEK_CUR)
                else:
                    writing.write(block)
            writing.truncate()
        draft.rename(target)
    finally:
        draft.unlink(missing_ok=True)
