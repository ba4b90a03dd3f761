"""Reads a folder of PyTorch dumps, one table for each rank, and says what it left out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path

from refcomm.records.dump_entries import Catalogue, Table, tabulate
from refcomm.records.dump_files import MAX_BYTES, TOO_LARGE, NotADump, is_named_as_a_dump, parse, ranks_of
from refcomm.records.folder import UnreadableRun, children, skip_notes
from refcomm.records.workers import map_batches

_MAX_FILES = 200_000
_WORTH_WORKERS = 8 << 20
_HOW_TO_GET_DUMPS = (
    "To get dumps from an NCCL job when a call times out, start it with TORCH_FR_BUFFER_SIZE=2000, "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_FR_DUMP_TEMP_FILE=FOLDER/rank_.\n"
    "Without the last, PyTorch writes them to ~/.cache/torch on each host. "
    "docs/guides/dumps.md has other ways, and gloo's."
)

# For each file its table, or why it has none.
Batch = tuple[Catalogue, dict[Path, Table | str]]


@dataclass
class Dumps:
    catalogue: Catalogue = field(default_factory=Catalogue)
    tables: dict[int, Table] = field(default_factory=dict)
    # Ranks that lived to write a file which cannot be read.
    damaged: set[int] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def read_dumps(folder: Path, progress: Callable[[int, int], None] | None = None) -> Dumps:
    """The dumps in `folder`, or else those in its subfolders, of which there may be one for each host."""
    dumps = Dumps()
    skipped: dict[str, list[str]] = defaultdict(list)
    listed = children(folder)
    paths = [path for path in listed if path.is_file()]
    read = _read_files(paths, dumps.catalogue, skipped, progress)
    if not read:
        paths = [path for below in listed for path in children(below) if path.is_file()]
        read = _read_files(paths, dumps.catalogue, skipped, progress)

    origins: dict[int, Path] = {}
    ranked = zip(ranks_of(list(read)), read, strict=True)
    # Of two dumps of one rank, the later one counts, and then the one with lines in it.
    for rank, path in sorted(ranked, key=lambda item: _worth(read[item[1]]), reverse=True):
        if rank is None:
            skipped["its name has no rank in it"].append(path.name)
        elif rank not in origins:
            origins[rank] = path
        elif origins[rank].parent == path.parent:
            skipped["a second dump of a rank"].append(path.name)
        else:
            raise UnreadableRun(
                f"{folder}: expected the dumps of one job, but {origins[rank].parent.name} and {path.parent.name} "
                f"both have rank {rank}; name one of them"
            )
    dumps.tables, dumps.notes = {rank: read[origins[rank]] for rank in sorted(origins)}, skip_notes(skipped)
    if not origins:
        lead = f"{folder}: no refcomm records and no PyTorch dumps in it or in its subfolders"
        raise UnreadableRun("; ".join([lead, *dumps.notes[:5]]) + f".\n{_HOW_TO_GET_DUMPS}")
    unread = [path for path in paths if path not in read and is_named_as_a_dump(path)]
    dumps.damaged = {rank for rank in ranks_of([*read, *unread])[len(read) :] if rank is not None} - origins.keys()
    return dumps


def _worth(table: Table) -> tuple[int, bool]:
    return int(table.rows["created"].max(initial=0)), table.has_frames


def _read_files(
    paths: list[Path], catalogue: Catalogue, skipped: dict[str, list[str]], progress: Callable[[int, int], None] | None
) -> dict[Path, Table]:
    if len(paths) > _MAX_FILES:
        raise UnreadableRun(f"{paths[0].parent}: more than the limit of {_MAX_FILES} files")
    sizes = [_size(path) for path in paths]
    for path, size in zip(paths, sizes, strict=True):
        if size > MAX_BYTES and is_named_as_a_dump(path):
            raise UnreadableRun(f"{path}: {TOO_LARGE}")
    read: dict[Path, Table] = {}
    done = 0
    for own, outcomes in _read_batches(paths, sum(size for size in sizes if size <= MAX_BYTES)):
        tables = {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, Table)}
        catalogue.absorb(own, tables.values())
        read |= tables
        for path, outcome in outcomes.items():
            if isinstance(outcome, str):
                skipped[outcome].append(path.name)
        if progress:
            progress(done := done + len(outcomes), len(paths))
    return read


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _read_batches(paths: list[Path], size: int) -> Iterator[Batch]:
    try:
        yield from map_batches(_read_batch, paths, size >= _WORTH_WORKERS)
    except BrokenProcessPool:
        raise UnreadableRun(f"{paths[0].parent}: a process that read the dumps was killed; is memory short?") from None


def _read_batch(paths: Sequence[Path]) -> Batch:
    catalogue = Catalogue()
    outcomes: dict[Path, Table | str] = {}
    for path in paths:
        try:
            outcomes[path] = tabulate(parse(path), catalogue)
        except NotADump as error:
            outcomes[path] = str(error)
    return catalogue, outcomes
