"""The end of a record: a run in which nothing went wrong leaves no file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

from refcomm.config import Settings
from refcomm.records.folder import record_path
from refcomm.tracker.log import log_path
from refcomm.tracker.tracker import Tracker


def close_record(tracker: Tracker, settings: Settings, clean: bool) -> None:
    tracker.totals.pauses.stop()
    tracker.note_totals()
    tracker.note(closing=False)
    writer = tracker.writer
    if writer.is_remote():
        writer.flush()
    writer.close()
    if clean and not settings.keep_records:
        remove_records(settings.directory / tracker.identity["run_id"], [tracker.rank])


def remove_records(folder: Path, ranks: Iterable[int]) -> None:
    for rank in ranks:
        for path in (record_path(folder, rank), log_path(folder, rank)):
            with contextlib.suppress(OSError):
                path.unlink()
    # The last to get here finds both empty.
    with contextlib.suppress(OSError):
        folder.rmdir()
        folder.parent.rmdir()
