"""A gate is a trampoline to a C function. It tells Python of the call before and after, and makes the call itself.

So whatever Python does, the function gets the caller's arguments, with the GIL as the caller had it, and the caller
gets the function's result. Gates are never freed, since a library may keep one's address until the process ends.
"""

from __future__ import annotations

import _thread
import ctypes
import mmap
import os
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_void_p, py_object

from refcomm.core.progress import keep_for_ever
from refcomm.integrations.native import x86_64
from refcomm.integrations.native.elf import libc, protect
from refcomm.watchdog.threads import own_threads

# Gets the call's arguments. It may return a function, which then gets the call's result and must return None.
Before = Callable[..., Callable[[int], None] | None]

_GATES_IN_A_PAGE = mmap.PAGESIZE // x86_64.ENTRY_BYTES
_PYTHON_API = (
    *("PyGILState_GetThisThreadState", "PyGILState_Check", "PyGILState_Ensure", "PyGILState_Release"),
    *("PyErr_Fetch", "PyErr_Restore", "PyErr_WriteUnraisable", "PyGC_Disable", "PyGC_Enable"),
    *("PyObject_Size", "PyObject_IsTrue", "PyObject_CallNoArgs", "PyObject_CallFunction", "PyLong_AsLong"),
    *("Py_DecRef", "Py_AddPendingCall"),
)


class Shared(ctypes.Structure):
    _fields_ = (
        ("is_open", c_size_t),
        # An object whose `__bool__` is to be called once the library has returned.
        ("put_off", c_void_p),
        ("none", c_void_p),
        ("own_threads", py_object),
        ("count_threads", py_object),
        ("result_format", c_char_p),
        *((name, c_void_p) for name in _PYTHON_API),
    )


class Gate(ctypes.Structure):
    """The pairs are for a caller without the GIL, and for one with it."""

    _fields_ = (
        ("code", c_void_p),
        ("shared", c_void_p),
        ("real", c_void_p),
        # The word in which bits are set for calls that Python is not told of.
        ("missed", c_void_p),
        # The arguments' types, as Py_BuildValue spells them.
        ("format", c_char_p),
        ("before", py_object * 2),
        ("must_be_alone", c_size_t * 2),
    )

    def bind(self, format_: str, before: tuple[Before, Before], must_be_alone: tuple[bool, bool], missed: int) -> None:
        """Until this is done, calls pass straight through."""
        self.format, self.missed, self.must_be_alone = format_.encode(), missed, must_be_alone
        # The machine code looks at the first to see whether the rest is there.
        self.before[1] = before[1]
        self.before[0] = before[0]


class Gates:
    """Raises OSError where the system does not let a process make code."""

    def __init__(self) -> None:
        api = (ctypes.cast(ctypes.pythonapi[name], c_void_p).value for name in _PYTHON_API)
        self.shared = Shared(True, None, id(None), own_threads, _thread._count, b"i", *api)
        self._code = _executable(x86_64.CODE)
        self._spare: list[tuple[Gate, int]] = []
        keep_for_ever(self.shared)

    def make(self, real: int) -> tuple[Gate, int]:
        """A gate to the function at `real`, and the address at which it is called."""
        if not self._spare:
            keep_for_ever(gates := (Gate * _GATES_IN_A_PAGE)())
            page = _executable(b"".join(x86_64.entry(ctypes.addressof(gate)) for gate in gates))
            self._spare = [(gate, page + index * x86_64.ENTRY_BYTES) for index, gate in enumerate(gates)]
        gate, address = self._spare.pop()
        gate.code, gate.shared, gate.real = self._code, ctypes.addressof(self.shared), real
        return gate, address

    def close(self) -> None:
        """From now on, every call passes straight through, and nothing of Python's is touched."""
        self.shared.is_open = False


def _executable(code: bytes) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = libc.mmap(None, len(code), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    if address == c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    ctypes.memmove(address, code, len(code))
    protect(address, mmap.PROT_READ | mmap.PROT_EXEC)
    return address
