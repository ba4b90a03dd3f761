"""One rank's record file, mapped into memory so that it survives SIGKILL and costs no system call."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from refcomm.records import layout

_COUNTER = struct.Struct(f"<{layout.COUNTER_WORDS}q")
_LOCAL_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "overlay"}


class RecordWriter:
    """Owns the mapping. If the file cannot be made, `problem` says why and the record lives in memory.

    Like the tracker it takes no lock: each method claims its room in one atomic step, and then fills it.
    """

    def __init__(self, path: Path | None, identity: dict[str, Any], capacity: int) -> None:
        self.path = path
        self.capacity = capacity
        self.sections = layout.plan_sections(capacity, identity["world_size"])
        self.problem: str | None = None
        self.descriptor: int | None = None
        self.memory = self._map(sum(self.sections["texts"]))
        self.octets = memoryview(self.memory)
        self.words = self.octets.cast("q")

        self._stamps = {"state": 0, "groups": 0}
        first, size = (place // 8 for place in self.sections["counters"])
        self._first_counter = first
        self.free_counters = list(range(first, first + size, layout.COUNTER_WORDS)[::-1])
        # Positions in the text ring only ever grow. One that is below the floor is due to be overwritten.
        self._text_end = 0
        self.text_floor = 0
        self.text_limit = self.sections["texts"][1] // 8

        header = layout.frame(0, layout.encode({**identity, "sections": self.sections}))
        self.memory[layout.IDENTITY_AT : layout.IDENTITY_AT + len(header)] = header
        layout.PREAMBLE.pack_into(self.memory, 0, layout.MAGIC, *layout.VERSION)

    def _map(self, size: int) -> mmap.mmap:
        if self.path is None:
            return mmap.mmap(-1, size)
        try:
            self.descriptor = _create(self.path)
            # Reserving the blocks now turns a full disk into an error here, not a SIGBUS later.
            os.posix_fallocate(self.descriptor, 0, size)
            # faulthandler adds a dying rank's stack after the mapped part.
            os.lseek(self.descriptor, size, os.SEEK_SET)
            return mmap.mmap(self.descriptor, size)
        except OSError as error:
            self.problem = f"cannot write records to {self.path.parent} ({error.strerror})"
            if self.descriptor is not None:
                self.close()
                with contextlib.suppress(OSError):
                    self.path.unlink()
            self.path = None
            return mmap.mmap(-1, size)

    def room_for_note(self, section: str) -> int:
        return self.sections[section][1] // 2 - layout.FRAME.size

    def note(self, section: str, body: bytes) -> None:
        """Replace a section's document. The older copy stays until this one is whole."""
        offset, size = self.sections[section]
        self._stamps[section] = stamp = self._stamps[section] + 1
        offset += stamp % 2 * (size // 2)
        self.memory[offset : offset + layout.FRAME.size + len(body)] = layout.frame(stamp, body)

    def add_text(self, body: bytes) -> int:
        """Append a document to the text ring, and return its position."""
        offset, size = self.sections["texts"]
        length = layout.FRAME.size + len(body)
        # Atomic to the frame, as in the tracker's ring. A text that would pass the end goes to the start.
        room = size - self._text_end % size
        position = self._text_end + room * (length > room)
        self._text_end = end = position + length
        self.text_floor = (end - size // 2) * (end > size // 2)
        offset += position % size
        self.memory[offset : offset + length] = layout.frame(position, body)
        return position

    def add_counter(self, pg_id: int, peer: int, tag: int) -> int | None:
        """Start a row of counters at zero, and return the index of its first word, or None if there is no room."""
        if not self.free_counters:
            return None
        row, words = self.free_counters.pop(), self.words
        _COUNTER.pack_into(words, 8 * row, pg_id, peer, tag, 0, 0)
        used = (row - self._first_counter) // layout.COUNTER_WORDS + 1
        if used > words[layout.COUNTERS_USED_WORD]:
            words[layout.COUNTERS_USED_WORD] = used
        return row

    def drop_counters(self, rows: Iterable[int]) -> None:
        for row in rows:
            self.words[row] = -1
            self.free_counters.append(row)

    def is_remote(self) -> bool:
        """Whether other hosts see the file's pages only after `flush`."""
        if self.path is None:
            return False
        try:
            mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
        except OSError:
            return True
        folder = self.path.parent.resolve()
        above = [mount for mount in reversed(mounts) if folder.is_relative_to(mount[1])]
        return not above or max(above, key=lambda mount: len(mount[1]))[2] not in _LOCAL_FILESYSTEMS

    def flush(self) -> None:
        # fsync covers mapped pages too, and unlike mmap.flush it releases the GIL.
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                os.fsync(self.descriptor)

    def close(self) -> None:
        """Close the file. The mapping stays valid for as long as anything refers to it."""
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _create(path: Path) -> int:
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    for _ in range(3):
        # Another job that ends cleanly removes the folder above when it finds it empty.
        with contextlib.suppress(FileNotFoundError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, flags, 0o666)
    return os.open(path, flags, 0o666)
