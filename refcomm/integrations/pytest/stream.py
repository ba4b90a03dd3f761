"""Files through which the controller and the ranks talk. They need no MPI, and outlast a rank that crashes."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from refcomm.records.model import Json

# Between two looks at a file. Each test waits for several such messages.
LONGEST_PAUSE = 0.004


class Outbox:
    """A file of messages. It holds all that it needs from the start, since a test may mock `open`, `os` or `json`."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("ab", buffering=0)
        self._encode = json.JSONEncoder(default=repr, skipkeys=True).encode
        self._dup, self._close = os.dup, os.close

    def send(self, message: Json) -> None:
        self._file.write(f"{self._encode(message)}\n".encode())
        # NFS passes a write on when a descriptor is closed.
        self._close(self._dup(self._file.fileno()))

    def close(self) -> None:
        self._file.close()


class Stream:
    """Follows a file that another process appends to. It is opened each time, so that NFS shows what is new."""

    def __init__(self, path: Path) -> None:
        self.path, self._position = path, 0
        self._open: Callable[[], Any] = partial(open, str(path), "rb", buffering=0)
        self._decode = json.JSONDecoder().decode

    def receive(self) -> list[Json]:
        return [self._decode(line.decode()) for line in self._read(whole_lines=True).splitlines()]

    def text(self, whole_lines: bool = False) -> str:
        """What has been written since the last time."""
        return self._read(whole_lines).decode(errors="replace")

    def _read(self, whole_lines: bool) -> bytes:
        try:
            with self._open() as file:
                file.seek(self._position)
                data: bytes = file.read()
        except FileNotFoundError:
            return b""
        data = data[: data.rfind(b"\n") + 1] if whole_lines else data
        self._position += len(data)
        return data
