"""Lets one rank on each host report, when the ranks cannot use MPI to agree on who does."""

from __future__ import annotations

import errno
import os
import socket


class ReportLock:
    """An abstract socket name serves as a lock that leaves no file. Nothing is ever sent to it."""

    def __init__(self, launcher_pid: int) -> None:
        self._name = f"\0refcomm-doctor-{os.stat('/proc/self/ns/pid').st_ino}-{launcher_pid}"
        self._held: socket.socket | None = None

    def take(self) -> bool:
        """Whether no other rank has it. It is held until this process ends."""
        try:
            self._held = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._held.bind(self._name)
        except OSError as error:
            return error.errno != errno.EADDRINUSE
        return True

    def is_taken(self) -> bool:
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
                probe.connect(self._name)
        except OSError:
            return False
        return True
