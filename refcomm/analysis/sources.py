"""Reads whatever a command is pointed at: refcomm's records, or PyTorch's dumps."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from refcomm.analysis.dump_run import to_run
from refcomm.analysis.wording import plural
from refcomm.records.dump_folder import read_dumps
from refcomm.records.folder import Pulse, UnreadableRun, find_run, load_run
from refcomm.records.model import Run


def open_run(
    path: Path, progress: Callable[[int, int], None] | None = None, pulse: Pulse | None = None
) -> tuple[Path, Run]:
    """The run, and the folder that it was found in. Raises `UnreadableRun`."""
    try:
        folder = find_run(path)
    except UnreadableRun:
        if not path.is_dir():
            raise
        return path, to_run(read_dumps(path, progress))
    return folder, load_run(folder, progress, may_fork=True, pulse=pulse)


def count_calls(run: Run) -> int:
    """All calls of all ranks, overwritten ones included."""
    return sum(record.calls_made for record in run.records.values())


def headline(run: Run) -> str:
    status = "from PyTorch dumps" if run.gaps else "ended" if run.over else "still running"
    return f"{plural(run.world_size, 'rank')}, {plural(count_calls(run), 'call')}, {status}"
