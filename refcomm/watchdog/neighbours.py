"""Speaks for ranks that do not answer, from their files. Where records are node-local, only a neighbour has those."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

from refcomm.records import processes
from refcomm.records.folder import record_files, record_path
from refcomm.records.model import SILENT, Json, Record
from refcomm.records.reader import UnreadableRecord, read_file

_FRESH_HEARTBEAT = 0.5


def read_mute(folder: Path, rank: int, now: float) -> Record | None:
    """A rank's file as a live snapshot needs it. `now` counts from the run's start."""
    try:
        record = read_file(record_path(folder, rank))
    except UnreadableRecord:
        return None
    # A file does not say which threads are alive now, so it never proves a cycle.
    record.state |= {"threads": float("inf"), "process": processes.process_state(record.identity)}
    if record.state.get("exiting") and record.state["process"] == processes.RUNNING:
        # Python is running its finalizers, and has stopped every thread but that one.
        record.state["threads"], record.heartbeat = 1, max(record.heartbeat, int(1e9 * now))
    elif now - record.heartbeat / 1e9 > _FRESH_HEARTBEAT:
        record.presence = SILENT
    return record


def speak_for(mute: Collection[int], folder: Path, own_rank: int, now: float) -> list[Json]:
    """The records of those of `mute` that are in `folder`, if this is the first rank there that is not one of them."""
    here = set()
    with contextlib.suppress(ValueError):
        here = {int(path.stem.partition("-")[2]) for path in record_files(folder)}
    if own_rank != min(here.difference(mute), default=None):
        return []
    records = (read_mute(folder, rank, now) for rank in here.intersection(mute))
    return [record.to_json() | {"presence": record.presence} for record in records if record]
