"""A run's folder: its name, and reading all of its records."""

from __future__ import annotations

import math
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from refcomm.ranks import name_ranks
from refcomm.records import layout, processes
from refcomm.records.bulk_reader import read_records
from refcomm.records.deaths import MAX_DRIFT, mark_deaths
from refcomm.records.model import KILLED, SILENT, Record, Run
from refcomm.records.reader import UnreadableRecord, read_file

SILENT_AFTER = 2.0
# An empty file in a run's folder: the job was told to end, as at its time limit, and not ended for a death.
CANCELLED = "cancelled"
# Longer than the gap between two flushes to a shared filesystem.
_REMOTE_SILENT_AFTER = 6.0
_REMOTE_FLUSH_WAIT = 2.5
_MAX_CLOCK_SKEW = 3600.0


class UnreadableRun(Exception):
    """The path holds no run that can be read."""


def new_run_id(environ: Mapping[str, str] = os.environ, tag: str = "") -> str:
    """A name that no earlier run has, led by the scheduler's job, step and restart."""
    job = environ.get("SLURM_JOB_ID") or environ.get("PBS_JOBID", "").partition(".")[0].replace("]", "")
    name = "run"
    if job:
        step, restart = environ.get("SLURM_STEP_ID"), environ.get("SLURM_RESTART_COUNT")
        name = f"job-{job}" + (f".{step}" if step else "") + (f"-restart{restart}" if restart else "")
    return re.sub(r"[^\w.-]", "_", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{tag}{os.urandom(3).hex()}")


def tagged_runs(folder: Path, tag: str) -> list[Path]:
    """The runs in `folder` that were named with `tag`, oldest first."""
    runs = [child for child in children(folder) if child.name[:-6].endswith(f"-{tag}")]
    return sorted(runs, key=lambda run: run.name.split("-")[-3:-1])


def name_folder(run: Path, working_folder: str | None, control: str | None) -> str:
    """Where a run's records will be after the job, which is not where they are if a supervisor collects them."""
    folder = Path(control).parent / run.name if control else run
    return str(
        folder.relative_to(working_folder) if working_folder and folder.is_relative_to(working_folder) else folder
    )


def working_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def record_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}{layout.SUFFIX}"


def find_run(path: Path) -> Path:
    """`path` itself if it holds records, or else the newest run below it."""
    if not path.is_dir():
        raise UnreadableRun(f"{path}: " + ("expected a run's folder" if path.exists() else "no such folder"))
    if record_files(path):
        return path
    runs = {child: files for child in children(path) if child.is_dir() and (files := record_files(child))}
    if not runs:
        raise UnreadableRun(f"{path}: no records (*{layout.SUFFIX}) in it or in its subfolders")
    return max(runs, key=lambda child: _start_time(runs[child]))


def load_run(
    folder: Path, progress: Callable[[int, int], None] | None = None, may_fork: bool = False, pulse: Pulse | None = None
) -> Run:
    """Read every record in a folder, and work out which ranks were still alive at its end."""
    files = record_files(folder)
    read: list[tuple[Path, Record]] = []
    skipped: dict[str, list[str]] = defaultdict(list)
    try:
        for done, (path, outcome) in enumerate(zip(files, read_records(files, may_fork), strict=True), 1):
            if isinstance(outcome, Record):
                read.append((path, outcome))
            else:
                skipped[outcome].append(path.name)
            if progress:
                progress(done, len(files))
    except BrokenProcessPool:
        raise UnreadableRun(f"{folder}: a process that read the records was killed; is memory short?") from None
    if not read:
        raise UnreadableRun(f"{folder}: no readable record; " + "; ".join(skip_notes(skipped)))

    def run_of(record: Record) -> tuple[str, int]:
        return str(record.identity.get("run_id")), record.identity["world_size"]

    ours = Counter(run_of(record) for _, record in read).most_common(1)[0][0]
    run = Run(ours[1], {})
    paths = {}
    # Of two copies of one rank's record, the later one counts.
    for path, record in sorted(read, key=lambda item: (item[1].partial, -item[1].heartbeat)):
        if run_of(record) != ours:
            skipped["belongs to another run"].append(path.name)
        elif record.rank in run.records:
            skipped["a second copy of a rank's record"].append(path.name)
        else:
            run.records[record.rank], paths[record.rank] = record, path
    run.records = dict(sorted(run.records.items()))
    lacking = [rank for rank in range(run.world_size) if rank not in run.records]
    run.notes = skip_notes(skipped) + ([f"no record of {name_ranks(lacking)}"] if lacking else [])
    _judge_presence(run, paths, (folder / CANCELLED).exists(), pulse or Pulse())
    return run


def children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def record_files(folder: Path, known: Container[Path] = ()) -> list[Path]:
    return [path for path in children(folder) if path.suffix == layout.SUFFIX and path not in known and path.is_file()]


def _start_time(files: list[Path]) -> int:
    # A copy of the folder has new modification times, so ask the record first.
    try:
        return int(read_file(files[0]).identity["start_time"])
    except (UnreadableRecord, KeyError):
        return files[0].stat().st_mtime_ns


def skip_notes(skipped: dict[str, list[str]]) -> list[str]:
    return [
        f"skipped {names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''}: {why}"
        for why, names in skipped.items()
    ]


def _judge_presence(run: Run, paths: dict[int, Path], cancelled: bool, pulse: Pulse) -> None:
    records = [record for record in run.records.values() if not record.has_exited or record.state.get("closing")]
    states = {record.rank: processes.process_state(record.identity) for record in records}
    elsewhere = [record for record in records if states[record.rank] is None and not record.ending]
    run.over = not (
        any(state in (processes.RUNNING, processes.STOPPED) for state in states.values())
        or pulse.still_beats(elsewhere, paths)
    )
    newest = max(record.heartbeat for record in run.records.values())
    terminated = sum(record.ending.get("how") == "terminated" for record in records)
    one_host = len({record.identity.get("host") for record in run.records.values()}) == 1
    limit = SILENT_AFTER if one_host else _REMOTE_SILENT_AFTER + MAX_DRIFT * newest / 1e9
    is_suspended = set(states.values()) == {processes.STOPPED}
    if is_suspended:
        run.notes.append("every rank is stopped, so the job is suspended")
    for record in records:
        how = record.ending.get("how")
        if how == "crashed" or (not run.over and states[record.rank] == processes.GONE and not record.death):
            record.presence = KILLED
        elif is_suspended or record.has_aborted:
            continue
        elif (newest - record.heartbeat) / 1e9 > limit or states[record.rank] == processes.STOPPED:
            record.presence = SILENT
    mark_deaths(run, cancelled)
    # Where the monitor died with the job: a launcher sends SIGTERM to the survivors of a death, so the rank without
    # that mark died first. SIGKILL may follow before a survivor has run, so this holds only if it singles one rank out.
    unmarked = [record for record in records if not record.ending]
    explained = cancelled or any(
        record.presence == KILLED or record.death.get("with_the_job") or "ended" in record.state for record in records
    )
    if run.over and terminated and len(unmarked) == 1 and unmarked[0].presence != SILENT and not explained:
        unmarked[0].presence = KILLED


class Pulse:
    """Tells whether a rank on another host is alive. Its clock may be off, so this watches its heartbeat move."""

    def __init__(self) -> None:
        self._heartbeat: int | None = None
        self._moved_at = -math.inf

    def still_beats(self, records: list[Record], paths: dict[int, Path]) -> bool:
        """The first time, this waits for a beat. After that it compares with the time before."""
        if not records:
            return False
        record = max(records, key=lambda record: record.heartbeat)
        if time.time() - (record.identity.get("start_time", 0) + record.heartbeat) / 1e9 > _MAX_CLOCK_SKEW:
            return False
        if self._heartbeat is None:
            has_moved = _moves(paths[record.rank], record.heartbeat)
        else:
            has_moved = record.heartbeat != self._heartbeat
        self._heartbeat, self._moved_at = record.heartbeat, time.monotonic() if has_moved else self._moved_at
        return time.monotonic() - self._moved_at < _REMOTE_SILENT_AFTER


def _moves(path: Path, heartbeat: int) -> bool:
    deadline = time.monotonic() + _REMOTE_FLUSH_WAIT
    while time.monotonic() < deadline:
        try:
            if read_file(path).heartbeat != heartbeat:
                return True
        except UnreadableRecord:
            return False
        time.sleep(0.1)
    return False
