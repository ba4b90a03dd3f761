"""System V shared memory that is marked for removal as soon as it exists, so that not even SIGKILL leaves it behind.

Linux lets others attach such a segment by its number. Unlike a file in /dev/shm, it takes no room that MPI or a data
loader counts on, and its pages come into being as they are touched.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

_IPC_PRIVATE = _IPC_RMID = 0
_MAP_FIXED = 0x10
# The segment starts with a random number, since in another IPC namespace its id may be that of another.
_HEAD = 128

_libc = ctypes.CDLL(None, use_errno=True)
_libc.shmat.restype = _libc.mmap.restype = ctypes.c_ssize_t


class Segment:
    """`memory` is zeros at first. `name` is what another process needs to attach it."""

    def __init__(self, size: int, name: tuple[int, int] | None = None) -> None:
        """Make a segment, or attach the one that has this name. Raises OSError."""
        self._length = length = ctypes.c_size_t(_HEAD + size)
        number, token = name or (_checked(_libc.shmget(_IPC_PRIVATE, length, 0o600)), hash(os.urandom(8)))
        try:
            self._address = address = ctypes.c_void_p(_checked(_libc.shmat(number, None, 0)))
        finally:
            if name is None:
                _libc.shmctl(number, _IPC_RMID, None)
        whole = (ctypes.c_char * length.value).from_address(address.value or 0)
        head = ctypes.c_int64.from_buffer(whole)
        if name is None:
            head.value = token
        elif head.value != token:
            _libc.shmdt(address)
            raise OSError("the ranks are in different IPC namespaces")
        weakref.finalize(whole, _libc.munmap, address, length).atexit = False
        self.name, self.memory = (number, token), memoryview(whole).cast("B")[_HEAD:]

    def release(self) -> None:
        """Give the pages up now. Empty ones take their place, since views of them live until they are collected."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _libc.mmap(self._address, self._length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(os.strerror(ctypes.get_errno()))
    return result
