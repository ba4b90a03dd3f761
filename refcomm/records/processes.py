"""Finds out what became of a recorded process, where it ran on this machine."""

from __future__ import annotations

import contextlib
import os
from functools import cache
from pathlib import Path

from refcomm.records.model import Json

RUNNING, STOPPED, GONE = "running", "stopped", "gone"


def own_identity() -> Json:
    stat = _stat(os.getpid())
    return {"pid": os.getpid(), "pid_space": _pid_space(), "pid_start": stat[1] if stat else None}


def process_state(identity: Json) -> str | None:
    """RUNNING, STOPPED or GONE; None if the process belongs to another machine or container."""
    if not _pid_space() or identity.get("pid_space") != _pid_space():
        return None
    stat = _stat(identity["pid"])
    # The start time tells the process from a later one that was given its id.
    if stat is None or stat[1] != identity.get("pid_start") or stat[0] in "ZX":
        return GONE
    return STOPPED if stat[0] == "T" else RUNNING


def children(pid: int) -> list[int]:
    found: list[int] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, listing.read_text().split())
    return found


def descendants(pid: int) -> list[int]:
    own = children(pid)
    return own + [grandchild for child in own for grandchild in descendants(child)]


@cache
def _pid_space() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _stat(pid: int) -> tuple[str, str] | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return fields[0], fields[19]
