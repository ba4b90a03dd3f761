"""Reads a folder of PyTorch dumps, one table for each rank, and says what it left out."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from refcomm.records.dump_entries import Catalogue, Table, tabulate
from refcomm.records.dump_files import NotADump, TooLarge, is_named_as_a_dump, parse, ranks_of
from refcomm.records.folder import UnreadableRun, children, skip_notes

_MAX_FILES = 200_000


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
        raise UnreadableRun("; ".join([lead, *dumps.notes[:5]]))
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
    read = {}
    # A dump is a great many containers and no cycle. Collecting would take longer than reading.
    collecting = gc.isenabled()
    gc.disable()
    try:
        for done, path in enumerate(paths, 1):
            try:
                read[path] = tabulate(parse(path), catalogue)
            except NotADump as error:
                if isinstance(error, TooLarge) and is_named_as_a_dump(path):
                    raise UnreadableRun(f"{path}: {error}") from None
                skipped[str(error)].append(path.name)
            if progress:
                progress(done, len(paths))
    finally:
        if collecting:
            gc.enable()
    return read
