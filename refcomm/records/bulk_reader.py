"""Reads many records, and keeps one copy of what they have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from refcomm.records.model import GroupKey, Record
from refcomm.records.reader import UnreadableRecord, read_file
from refcomm.records.workers import map_batches

_WORTH_WORKERS = 512


def read_records(paths: Sequence[Path], may_fork: bool) -> Iterator[Record | str]:
    """For each file its record, or why it has none. Raises `BrokenProcessPool`."""
    # Once glibc has freed a block this large, it no longer hands each ring's buffers back to the kernel, and so does
    # not fault them in again for the next ring. That takes as long as all the rest of reading.
    np.empty(16 << 20, np.uint8)
    common = _Common()
    for batch in map_batches(_read_batch, paths, may_fork and len(paths) >= _WORTH_WORKERS):
        yield from common.share(batch)


def _read_batch(paths: Sequence[Path]) -> list[Record | str]:
    batch: list[Record | str] = []
    for path in paths:
        try:
            batch.append(read_file(path))
        except UnreadableRecord as error:
            batch.append(str(error))
    # What is shared leaves a worker once.
    return _Common().share(batch)


class _Common:
    def __init__(self) -> None:
        self._columns: dict[bytes, bytes] = {}
        self._members: dict[GroupKey, tuple[int, ...]] = {}

    def share(self, batch: list[Record | str]) -> list[Record | str]:
        records = [record for record in batch if isinstance(record, Record)]
        groups = [group for record in records for group in record.groups.values()]
        # A batch has one tuple for each group, so thousands of members are compared once for all of its records.
        keys = {id(group.ranks): group.key for group in groups}
        members = {copy: self._members.setdefault(key, key.ranks) for copy, key in keys.items()}
        for group in groups:
            group.ranks = members[id(group.ranks)]
        for record in records:
            record.packed.share(self._columns)
        return batch
