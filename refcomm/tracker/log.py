"""Structured log records, delivered to callbacks, to `logging`, and to a file beside the rank's record."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import select
import time
from collections.abc import Callable
from dataclasses import dataclass
from logging import DEBUG, ERROR
from pathlib import Path

from refcomm.analysis.wording import printable
from refcomm.records import layout
from refcomm.records.flight_recorder import group_status
from refcomm.records.spec import Spec
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.tracker import Tracker

_MAX_STATUS_BYTES = 4 << 20
_READER_PATIENCE_MS = 2000

_job_log = 2
_standard = logging.getLogger("refcomm")
# Without a handler, Python would print each failure on every rank.
_standard.addHandler(logging.NullHandler())
_callbacks: dict[object, Callable[[LogRecord], object]] = {}


@dataclass(frozen=True)
class LogRecord:
    """One event. `strings["event"]` is "failure" or "status"."""

    strings: dict[str, str]
    integers: dict[str, int]


def register_logger(fn: Callable[[LogRecord], object]) -> Callable[[], None]:
    """Have a function called with each structured log record of this rank: failures, and the status of groups.

    The function may run on one of refcomm's threads. If it raises, that is reported once and otherwise ignored. It can
    be registered before `init_process_group`.

    Args:
        fn: A function that takes one record, whose attributes `strings` and `integers` are dicts.

    Returns:
        A function that unregisters `fn`.

    Raises:
        TypeError: `fn` is not callable.

    Examples:
        >>> records = []
        >>> unregister = dist.register_logger(records.append)
        >>> try:
        ...     dist.all_reduce(np.ones(rank + 1))
        ... except dist.DistError:
        ...     unregister()
        >>> [(r.strings["op"], r.integers["global_rank"]) for r in records if r.strings["event"] == "failure"]
        [('all_reduce', 0)]  # rank 0
        [('all_reduce', 1)]  # rank 1
    """
    if not callable(fn):
        raise TypeError(f"fn: expected a function that takes one record, got {fn!r}")
    key = object()
    _callbacks[key] = fn

    def unregister() -> None:
        _callbacks.pop(key, None)

    return unregister


def write_to(descriptor: int) -> None:
    """Name the stderr that the job started with, which the program or a test runner may since have replaced."""
    global _job_log
    _job_log = descriptor


def say(text: str) -> None:
    """Write to the job's log, past any buffer or lock that a stuck thread may hold. Give up if nobody reads it."""
    data, reader = f"refcomm: {printable(text)}\n".encode(), select.poll()
    reader.register(_job_log, select.POLLOUT)
    with contextlib.suppress(OSError):
        while data and reader.poll(_READER_PATIENCE_MS):
            data = data[os.write(_job_log, data[: select.PIPE_BUF]) :]


def log_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.jsonl"


class Log:
    """One rank's log."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._status_bytes = 0
        self._last_status: dict[str, dict[str, int]] = {}
        self._complained: set[object] = set()
        self._has_listeners = True

    def go_on_alone(self) -> None:
        """Tell the listeners the last status and let go of them, so that Python can finalize what they hold."""
        self.status()
        self._has_listeners = False
        _callbacks.clear()

    def failure(self, counters: GroupCounters, spec: Spec, numbers: dict[str, int], error: BaseException) -> None:
        strings = {
            "event": "failure",
            # The key that consumers of PyTorch's logs query, whatever the backend.
            "work_nccl_exception": str(error),
            "exception_type": type(error).__name__,
            "backend": str(spec.backend),
            "op": spec.op,
        }
        self._emit(ERROR, str(error), counters, strings, numbers)

    def status(self) -> None:
        """A record for each group that has moved since its last one."""
        record = self._tracker.read(whole=False)
        for name, group in record.groups.items():
            status = group_status(group, [call for call in record.calls if call.group == name])
            integers = {key.replace("collective", "work"): value for key, value in status.items()}
            counters = self._tracker.groups.get(name)
            stalled = any(
                call.is_open and call.kind == layout.COLLECTIVE for call in record.calls if call.group == name
            )
            if counters and (name == "0" or stalled or integers != self._last_status.get(name)):
                self._last_status[name] = integers
                self._emit(DEBUG, f"status of group {name}: {integers}", counters, {"event": "status"}, integers)
        self._last_status = {name: last for name, last in self._last_status.items() if name in record.groups}

    def _emit(
        self, level: int, text: str, counters: GroupCounters, strings: dict[str, str], integers: dict[str, int]
    ) -> None:
        rank = self._tracker.rank
        strings = {**strings, "pg_name": counters.name, "pg_desc": counters.desc}
        integers = {
            **integers,
            "pg_id": counters.pg_id,
            "rank": counters.ranks.index(rank),
            "global_rank": rank,
            "time_ns": time.time_ns(),
        }
        self._append(json.dumps({"strings": strings, "integers": integers}), level)

        def to_standard(record: LogRecord) -> None:
            _standard.log(level, "%s", text, extra={"strings": record.strings, "integers": record.integers})

        for key, deliver in [("logging", to_standard), *_callbacks.copy().items()] if self._has_listeners else ():
            try:
                deliver(LogRecord(dict(strings), dict(integers)))
            except (Exception, SystemExit) as error:
                if key not in self._complained:
                    self._complained.add(key)
                    say(f"warning: on rank {rank}, a logger raised {error!r}; its errors are ignored")

    def _append(self, line: str, level: int) -> None:
        if level == DEBUG:
            self._status_bytes += len(line)
        if self._tracker.folder is None or (level == DEBUG and self._status_bytes > _MAX_STATUS_BYTES):
            return
        with contextlib.suppress(OSError), log_path(self._tracker.folder, self._tracker.rank).open("a") as file:
            file.write(line + "\n")
