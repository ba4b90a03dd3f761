"""Files through which the controller and the ranks talk. They need no MPI, and outlast a rank that crashes."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from pathlib import Path

from refcomm.records.model import Json

_LONGEST_PAUSE = 0.004


class Stream:
    """A file that one process appends to, and others follow. It is opened each time, so that NFS shows what is new."""

    def __init__(self, path: Path) -> None:
        self.path, self._name, self._position = path, str(path), 0

    def send(self, message: Json) -> None:
        with open(self._name, "ab") as file:
            file.write(f"{json.dumps(message, default=repr)}\n".encode())

    def receive(self) -> list[Json]:
        return [json.loads(line) for line in self._read(whole_lines=True).splitlines()]

    def text(self, whole_lines: bool = False) -> str:
        """What has been written since the last time."""
        return self._read(whole_lines).decode(errors="replace")

    def _read(self, whole_lines: bool) -> bytes:
        try:
            with open(self._name, "rb", buffering=0) as file:
                file.seek(self._position)
                data = file.read()
        except FileNotFoundError:
            return b""
        data = data[: data.rfind(b"\n") + 1] if whole_lines else data
        self._position += len(data)
        return data


def polling() -> Iterator[float]:
    """The seconds since it began, with pauses that are short against those."""
    began = time.monotonic()
    while True:
        yield (waited := time.monotonic() - began)
        time.sleep(min(_LONGEST_PAUSE, 0.0003 + waited / 20))
