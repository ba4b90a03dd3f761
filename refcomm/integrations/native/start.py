"""Decides, as libraries are loaded and MPI starts, which gates tell Python of their calls."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
from typing import TYPE_CHECKING

from refcomm.integrations.mpi4py.start import Starter
from refcomm.integrations.native.elf import Library
from refcomm.integrations.native.functions import STARTS, THREAD_STARTS, tracked_name
from refcomm.integrations.native.gates import Gates
from refcomm.integrations.native.hooks import process
from refcomm.integrations.native.libraries import MARK_OF_MPI, Import, Libraries, is_a_caller
from refcomm.integrations.native.signals import put_off_handlers
from refcomm.records.layout import AFTER_AN_ERROR, BY_ADDRESS, MISSED_WORD
from refcomm.runtime.teardown import after_exit_handlers
from refcomm.tracker.exceptions import summary
from refcomm.tracker.log import say
from refcomm.watchdog.link import link

if TYPE_CHECKING:
    from refcomm.integrations.mpi4py.session import Session
    from refcomm.integrations.native.hooks.table import Hooks


def watch_libraries(starter: Starter) -> Native | Absent:
    if (platform.machine(), sys.maxsize, platform.libc_ver()[0]) != ("x86_64", 2**63 - 1, "glibc"):
        return Absent("refcomm can follow them only on x86-64 with glibc")
    try:
        return Native(starter, Gates())
    except OSError as error:
        return Absent(f"this system does not let refcomm make code ({error.strerror})")


class Absent:
    """Where there can be no gates, says so for the first library that would have needed one."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def add_library(self, handle: int) -> None:
        # Python's own handle finds every global symbol, and mpi4py loads Open MPI 4 as global.
        if handle == ctypes.pythonapi._handle:
            return
        if self._reason and (library := Library(handle)).find(MARK_OF_MPI) and is_a_caller(library):
            _warn(library.name, self._reason)
            self._reason = ""


class Native:
    def __init__(self, starter: Starter, gates: Gates) -> None:
        self._starter, self._gates = starter, gates
        self._libraries = Libraries(gates, self._bind)
        self._hooks: Hooks | None = None
        # The gates that wait for MPI to start.
        self._waiting: list[Import] = []
        # What has been missed goes in the record, once there is one. Gates that record no call write to a spare.
        self._missed, self._spare = ctypes.c_int32(), ctypes.c_int32()
        self._guard_signals = functools.cache(lambda: put_off_handlers(gates.shared))
        self._has_warned = False
        starter.on_begin = self._begin
        self._libraries.watch_ctypes()
        os.register_at_fork(after_in_child=gates.close)
        after_exit_handlers(lambda: None if starter.session else gates.close())

    def add_library(self, handle: int) -> None:
        """`handle` is from dlopen."""
        try:
            if self._gates.shared.is_open:
                self._libraries.add(Library(handle))
        except Exception as error:
            # The program must get its library all the same.
            self._missed.value |= AFTER_AN_ERROR
            self._warn(Library(handle).name, f"refcomm has failed to redirect them ({summary(error)})")

    def _begin(self, session: Session) -> None:
        from refcomm.integrations.native.hooks.table import Hooks

        earlier = self._missed.value
        self._missed = ctypes.c_int32.from_buffer(session.tracker.writer.memory, 8 * MISSED_WORD)
        self._missed.value = earlier
        self._hooks, session.interceptor.close_gates = Hooks(session), self._gates.close
        while self._waiting:
            self._bind(self._waiting.pop())

    def _bind(self, imported: Import) -> None:
        self._guard_signals()
        gate, spare = imported.gate, ctypes.addressof(self._spare)
        if imported.symbol == "dlsym":
            hook = process.look_up(self.add_library, self._note_address)
            gate.bind("nn", (hook, hook), (False, imported.library != "_cffi_backend"), spare)
        elif tracked_name(imported.symbol) in STARTS:
            # Whatever its threads, since the other ranks will wait for this one.
            hook = process.start(self._starter)
            gate.bind("", (hook, hook), (False, False), spare)
        elif self._hooks is None:
            self._waiting.append(imported)
        elif reason := self._hooks.why_not(imported):
            self._warn(imported.library, reason)
        elif imported.symbol in THREAD_STARTS:
            self._hooks.bind_thread_start(imported, spare)
        else:
            link.set_status(waits_mutely=True)
            self._hooks.bind(imported, ctypes.addressof(self._missed))

    def _note_address(self) -> None:
        self._missed.value |= BY_ADDRESS

    def _warn(self, library: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn(library, reason)


def _warn(library: str, reason: str) -> None:
    if link.placement.rank == 0:
        say(f"warning: the MPI calls of {library} are not tracked, because {reason}.")
