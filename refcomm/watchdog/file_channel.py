"""The watchdogs' channel as files in the run's folder, for a program in which no second thread may call MPI."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from refcomm.records.model import Json
from refcomm.transports.base import Steps


class FileReceipt:
    """Tells whether the addressee has taken a message. One that could not be written never arrives."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    @property
    def delivered(self) -> bool:
        return self._path is not None and not os.path.exists(self._path)


class FileChannel:
    """Does what a `MpiChannel` does, except that the ranks must have met by other means before they close it."""

    is_receiving = False

    def __init__(self, folder: Path, rank: int) -> None:
        self.rank = rank
        self._folder = folder
        self._sent = 0
        self._to_self: list[str] = []
        with contextlib.suppress(OSError):
            self._box(rank).mkdir()

    def reaches(self, rank: int) -> bool:
        return os.path.isdir(self._box(rank))

    def send(self, rank: int, message: Json) -> FileReceipt:
        self._sent += 1
        path = self._box(rank) / f"{self.rank}-{self._sent:012}.json"
        if rank == self.rank:
            self._to_self.append(json.dumps(message))
            return FileReceipt(path)
        try:
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps(message))
            draft.rename(path)
        except OSError:
            return FileReceipt(None)
        return FileReceipt(path)

    def collect(self) -> Iterator[tuple[int, Json]]:
        messages = []
        with contextlib.suppress(OSError):
            for path in sorted(self._box(self.rank).glob("*.json")):
                messages.append((int(path.name.partition("-")[0]), path.read_text()))
                path.unlink()
        own, self._to_self = self._to_self, []
        for sender, body in (*messages, *((self.rank, body) for body in own)):
            yield sender, json.loads(body)

    def close_with_peers(self, flag: bool, any_flag: list[bool]) -> Steps:
        any_flag.append(flag)
        yield self

    def Test(self) -> bool:
        return True

    def remove(self) -> None:
        # Renamed first, so that no message can arrive while it is being emptied.
        with contextlib.suppress(OSError):
            shutil.rmtree(self._box(self.rank).rename(self._folder / f"closed-{self.rank}"))

    def abort(self, status: int) -> None:
        os._exit(status)

    def _box(self, rank: int) -> Path:
        return self._folder / f"channel-{rank}"
