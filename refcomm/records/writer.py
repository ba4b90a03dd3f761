"""One rank's record file, mapped into memory so that it survives SIGKILL and costs no system call."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from refcomm.records import layout

_COUNTER = struct.Struct(f"<{layout.COUNTER_WORDS}q")
_CLOSE_ON_EXEC = 1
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

        self._stamps = {"state": 0, "groups": 0, "lines": 0, "totals": 0}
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
        try:
            if self.path is not None:
                return self._map_file(_create(self.path), size)
        except OSError as error:
            assert self.path is not None
            self.problem = f"cannot write records to {self.path.parent} ({error.strerror})"
            if self.descriptor is not None:
                self.close()
                with contextlib.suppress(OSError):
                    self.path.unlink()
            self.path = None
        try:
            return self._map_file(memory_file("record"), size)
        except OSError:
            # A limit on the size of files holds for those in memory too.
            self.close()
            return mmap.mmap(-1, size)

    def _map_file(self, descriptor: int, size: int) -> mmap.mmap:
        self.descriptor = descriptor
        # Reserving the blocks now turns a full disk into an error here, not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, size)
        # faulthandler adds a dying rank's stack after the mapped part.
        os.lseek(descriptor, size, os.SEEK_SET)
        # Truncating the file would kill the rank with SIGBUS.
        set_writable(descriptor, False)
        return mmap.mmap(descriptor, size)

    def room_for_note(self, section: str) -> int:
        return layout.room_for_note(self.sections[section])

    def note(self, section: str, body: bytes) -> None:
        """Replace a section's document."""
        self._stamps[section] = stamp = self._stamps[section] + 1
        offset = layout.note_offset(self.sections[section], stamp)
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
            set_writable(descriptor, True)
            os.close(descriptor)


def set_writable(descriptor: int, writable: bool) -> None:
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, os.fstat(descriptor).st_mode & 0o555 | 0o200 * writable)


def memory_file(name: str) -> int:
    """A file without a path. Some builds of Python lack os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(f"refcomm-{name}".encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _create(path: Path) -> int:
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    for _ in range(3):
        # Another job that ends cleanly removes the folder above when it finds it empty.
        with contextlib.suppress(FileNotFoundError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, flags, 0o666)
    return os.open(path, flags, 0o666)
