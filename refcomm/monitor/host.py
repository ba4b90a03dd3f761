"""The processes that have joined a monitor: what they say, and when and how each one ends."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from refcomm.clock import Clock
from refcomm.monitor.connection import BEFORE, FINALIZING, STARTING, Connection, Message
from refcomm.monitor.placement import Placement
from refcomm.records import processes
from refcomm.records.cgroup import OutOfMemoryKills
from refcomm.records.usage import Series

LONGEST_STEP = 0.5
# Seconds between two samples of the processes' usage: at first, and as a share of the time so far up to the usual.
# A host with more than a few ranks is sampled more rarely.
_FIRST_PERIOD, _PERIOD_GROWTH, _USUAL_PERIOD, _FEW_RANKS = 0.04, 1 / 16, 1.0, 32
_PIDFD_OPEN, _PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 434, 0xC040FF0B, 8


@dataclass(eq=False)
class Process:
    connection: Connection
    identity: Message = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)
    # The job's stderr, the file that faulthandler writes stacks to, the pipe that Python writes signals to, and others.
    files: dict[str, int] = field(default_factory=dict)
    # What it has said of itself outside any run, and since when its phase has been what it is.
    status: Message = field(default_factory=lambda: {"phase": BEFORE})
    since: float = 0.0
    # The verdict on its latest start-up, if there was one.
    verdict: Message | None = None
    # The runs that it has opened, and not closed.
    runs: set[str] = field(default_factory=set)
    # Once it has ended: `time` on the monotonic clock, and `signal` or `status` if the kernel has told.
    end: Message | None = None
    usage: Series = field(default_factory=Series)

    @property
    def has_died(self) -> bool:
        """Whether it has ended, and not in good order."""
        if self.end is None:
            return False
        return bool(self.runs or self.status["phase"] == STARTING or self.end.get("signal") or self.end.get("status"))

    @property
    def state(self) -> str | None:
        return processes.GONE if self.end else processes.process_state(self.identity)

    def tell(self, message: Message) -> None:
        if not self.connection.is_lost:
            self.connection.put(message)
            self.connection.flush()

    def let_the_launcher_see(self) -> None:
        """MPICH's launcher ignores this socket's closing once another event has shown it the exit, so it goes first."""
        if "launcher" in self.files:
            os.close(self.files.pop("launcher"))

    def close(self) -> None:
        self.let_the_launcher_see()
        self.connection.end.close()
        while self.files:
            os.close(self.files.popitem()[1])


def by_rank(joined: Iterable[Process]) -> dict[int, Process]:
    """A rank's helpers, and the programs that a script ran before it, have its number too. They give way to it."""
    ordered = sorted(
        joined, key=lambda process: (bool(process.runs), not process.placement.is_wrapped, not process.end)
    )
    return {process.placement.rank: process for process in ordered}


class Host:
    """`is_stand_in` is set where a rank does a monitor's work, for lack of one."""

    def __init__(self, listener: socket.socket | None, is_stand_in: bool = False) -> None:
        self.is_stand_in = is_stand_in
        self.clock = Clock(2 * LONGEST_STEP)
        self.processes: list[Process] = []
        # In the order of their deaths.
        self.dead: list[Process] = []
        self.inbox: deque[tuple[Process, Message]] = deque()
        self.kills = OutOfMemoryKills()
        # The signals that this process has got.
        self.signals: list[int] = []
        # The kernel lists events in the order in which they came, however late it is asked.
        self._events = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._strangers: list[Process] = []
        self._listener = listener
        # On the monotonic clock: when a run was last opened, and when the next samples are due.
        self._opened = self._samples_due = 0.0
        if listener is not None:
            listener.setblocking(False)
            self._watch(listener.fileno(), self._accept)

    @property
    def alive(self) -> list[Process]:
        return [process for process in self.processes if process.end is None]

    @property
    def is_empty(self) -> bool:
        return not self._strangers and not self.alive

    def poll(self, timeout: float) -> None:
        timeout = min(timeout, self._sample())
        backlog = [process.connection for process in self.processes if process.connection.has_unsent]
        for connection in backlog:
            connection.flush()
        for descriptor, _ in self._events.poll(min(timeout, 0.01) if backlog else timeout):
            if handle := self._handlers.get(descriptor):
                handle()

    def forget(self) -> None:
        """Let go of the processes that have ended, and above all of their stderr, for which a launcher waits."""
        for process in self.processes:
            if process.end is not None:
                self._release(process)
        if self.is_empty:
            self.processes, self.dead = [], []

    def close(self) -> None:
        for process in (*self.processes, *self._strangers):
            process.close()
        if self._listener is not None:
            self._listener.close()
        self._events.close()

    def note_end(self, process: Process, found: processes.Stat | None = None) -> None:
        if process.end is not None:
            return
        process.end = {"time": time.monotonic_ns()}
        status = found.wait_status if found else None
        status = _reaped_status(process.files.get("pidfd")) if status is None else status
        if status is not None:
            code = os.waitstatus_to_exitcode(status)
            process.end |= {"signal": -code} if code < 0 else {"status": code}
        if "status" in process.end:
            process.let_the_launcher_see()
        if process.has_died:
            self.dead.append(process)
        else:
            self._release(process)

    def _sample(self) -> float:
        """Returns the seconds until the next samples."""
        now, ranks = time.monotonic(), [process for process in self.alive if process.runs]
        if ranks and now >= self._samples_due:
            for process in ranks:
                process.usage.take(process.identity["pid"])
            period = min(max(_FIRST_PERIOD, _PERIOD_GROWTH * (now - self._opened)), _USUAL_PERIOD)
            self._samples_due = now + period * max(1.0, len(ranks) / _FEW_RANKS)
        return self._samples_due - now if ranks else LONGEST_STEP

    def _watch(self, descriptor: int, handle: Callable[[], None]) -> None:
        self._handlers[descriptor] = handle
        self._events.register(descriptor, select.EPOLLIN)
        if not self.is_stand_in:
            # A monitor that was stopped with the job, and not continued with it, is woken by its ranks.
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGCONT)
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def _unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._events.unregister(descriptor)

    def _release(self, process: Process) -> None:
        for descriptor in (process.connection.end.fileno(), *process.files.values()):
            self._unwatch(descriptor)
        process.close()

    def _accept(self) -> None:
        assert self._listener is not None
        with contextlib.suppress(OSError):
            while True:
                self._strangers.append(process := Process(Connection(self._listener.accept()[0])))
                self._watch(process.connection.end.fileno(), lambda process=process: self._read(process))  # type: ignore[misc]

    def _read(self, process: Process) -> None:
        for message in process.connection.receive():
            self._take(process, message)
        if not process.connection.is_lost:
            return
        self._unwatch(process.connection.end.fileno())
        if process in self._strangers:
            self._strangers.remove(process)
            process.close()
            return
        # A process closes its socket as it exits, a moment before its launcher can know.
        found = processes.stat(process.identity["pid"])
        if found is None or found.wait_status is not None or found.start != process.identity["pid_start"]:
            self.note_end(process, found if found and found.start == process.identity["pid_start"] else None)

    def _take(self, process: Process, message: Message) -> None:
        kind = message["kind"]
        if kind == "hello":
            self._welcome(process, message)
        elif kind == "status":
            if message["status"].get("phase", process.status["phase"]) != process.status["phase"]:
                process.since = self.clock.now()
            if message["status"].get("phase") == STARTING:
                process.verdict = None
            process.status |= message["status"]
            process.files |= message["files"]
            if "signals" in message["files"]:
                self._watch(process.files["signals"], lambda: self._read_signals(process))
        else:
            if kind == "open":
                self._opened, self._samples_due = (
                    time.monotonic(),
                    min(self._samples_due, time.monotonic() + _FIRST_PERIOD),
                )
            if kind in ("open", "close"):
                (process.runs.add if kind == "open" else process.runs.discard)(message["run"])
            if kind == "close" and not process.runs and process.status["phase"] == FINALIZING:
                process.let_the_launcher_see()
            self.inbox.append((process, message))

    def _welcome(self, process: Process, hello: Message) -> None:
        process.identity, process.files = hello["identity"], hello["files"]
        process.placement = Placement(**hello["placement"])
        for name in process.files.keys() - {"stacks"} if self.is_stand_in else ():
            os.close(process.files.pop(name))
        self._strangers.remove(process)
        # `refcomm run` joins before it starts the program, which joins again.
        for earlier in [other for other in self.alive if other.identity == process.identity]:
            self.processes.remove(earlier)
            self._release(earlier)
        self.processes.append(process)
        self.kills.watch(process.identity["pid"])
        if (pidfd := ctypes.CDLL(None).syscall(_PIDFD_OPEN, process.identity["pid"], 0)) >= 0:
            process.files["pidfd"] = pidfd
        process.tell({"kind": "welcome", "stand_in": self.is_stand_in})

    def _read_signals(self, process: Process) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (numbers := os.read(process.files["signals"], 256)):
                self._unwatch(process.files["signals"])
            for number in set(numbers) & {signal.SIGUSR1, signal.SIGTERM}:
                self.inbox.append((process, {"kind": "signal", "number": number}))


def _reaped_status(pidfd: int | None) -> int | None:
    """Since Linux 6.15, the kernel keeps a process's wait status for others than its parent."""
    if pidfd is not None:
        with contextlib.suppress(OSError):
            info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            known, status = struct.unpack("Q52xi", info)
            return int(status) if known & _PIDFD_INFO_EXIT else None
    return None
