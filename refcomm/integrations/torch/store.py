"""The key-value store of "mpi://": a dictionary on the first rank, which the others reach over MPI."""

from __future__ import annotations

import math
import pickle
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from refcomm.core.group import Group
from refcomm.core.progress import keep_for_ever
from refcomm.integrations.torch.errors import DistStoreError
from refcomm.runtime.polling import poll
from refcomm.runtime.world import current

if TYPE_CHECKING:
    from mpi4py import MPI

_QUESTION = 0


class MpiStore(dist.Store):  # type: ignore[misc]
    """It serves until every rank has left the run, so the first rank may finish before the others."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group
        self._comm = group.team.control.Dup()
        self._table = _Table()
        self._asked = 0
        self._closed = False
        self._is_threaded = group.context.watchdog.threaded
        self._server = _Server(self._comm, self._table)
        if group.rank == 0 and group.size > 1 and self._is_threaded:
            group.context.progress.add(self._server)
        # This also keeps the object alive, which a PrefixStore around it does not.
        current.require().closers.append(self._close)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        value: bytes | None = self._ask("get", key)
        return self.get(key) if value is None else value

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value))

    def append(self, key: str, value: str | bytes) -> None:
        self._ask("append", key, _bytes(value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return bytes(self._ask("compare_set", key, _bytes(expected_value), _bytes(desired_value)))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", key))

    # The name under which a PrefixStore looks for it.
    deleteKey = delete_key

    def check(self, keys: list[str]) -> bool:
        return not self._ask("lacking", list(keys))

    def list_keys(self) -> list[str]:
        return list(self._ask("keys"))

    def num_keys(self) -> int:
        return len(self.list_keys())

    getNumKeys = num_keys

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        limit = self._limit(timeout)
        if not poll(lambda: self.check(keys), limit):
            lacking = ", ".join(map(repr, self._ask("lacking", list(keys)) or keys))
            raise DistStoreError(f"wait timeout: rank {self._group.rank} waited {limit:g} s for the key {lacking}")

    def clone(self) -> MpiStore:
        return self

    def _limit(self, timeout: timedelta | None = None) -> float:
        if timeout is None and self.timeout == dist.constants.default_pg_timeout:
            return self._group.counters.timeout
        return (self.timeout if timeout is None else timeout).total_seconds() or math.inf

    def _ask(self, *question: object) -> Any:
        self._group.context.ensure_usable_here()
        if self._closed:
            raise DistStoreError("the store has closed, with the process group that it was made for")
        if self._group.size > 1 and not self._is_threaded:
            raise DistStoreError('the store of "mpi://" needs MPI to run with THREAD_MULTIPLE')
        answer = self._table.answer(question) if self._group.rank == 0 else self._ask_server(question)
        if isinstance(answer, ValueError):
            raise answer
        return answer

    def _ask_server(self, question: Sequence[object]) -> Any:
        # Each answer has a tag of its own, so that one that comes too late is never taken for the next.
        self._asked = tag = self._asked % 32767 + 1
        sent = self._comm.isend((tag, question), 0, _QUESTION)
        # A store's timeout may be too short for a round trip, so it is the group's that bounds one.
        limit = self._group.counters.timeout
        message = poll(lambda: self._comm.improbe(0, tag), limit)
        if message is None:
            keep_for_ever(sent)
            raise DistStoreError(f"rank 0, which keeps the store, has not answered for {limit:g} s", [0])
        sent.wait()
        return pickle.loads(message.recv())

    def _close(self, clean: bool) -> None:
        self._closed = True
        self._group.context.progress.active.pop(self._server, None)
        if clean:
            self._comm.Free()


class _Server:
    """A call that never ends, so whoever advances the pending calls answers the other ranks."""

    is_done = has_started = False

    def __init__(self, comm: MPI.Intracomm, table: _Table) -> None:
        from mpi4py import MPI

        self._comm, self._table, self._any_source = comm, table, MPI.ANY_SOURCE
        self._status = MPI.Status()
        self._replies: list[MPI.Request] = []
        self._serving = threading.Lock()

    def first(self) -> _Server:
        return self

    def advance(self) -> bool:
        if not self._serving.acquire(blocking=False):
            return False
        try:
            self._replies = [reply for reply in self._replies if not reply.Test()]
            if message := self._comm.improbe(self._any_source, _QUESTION, self._status):
                tag, question = message.recv()
                answer = pickle.dumps(self._table.answer(question))
                self._replies.append(self._comm.isend(answer, self._status.Get_source(), tag))
            return bool(message)
        finally:
            self._serving.release()


class _Table:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = threading.RLock()

    def answer(self, question: Sequence[Any]) -> object:
        with self._lock:
            try:
                return getattr(self, question[0])(*question[1:])
            except (TypeError, ValueError) as error:
                return ValueError(f"the store cannot {question[0]} {question[1]!r}: {error}")

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, b"0")) + amount
        self._values[key] = b"%d" % total
        return total

    def append(self, key: str, value: bytes) -> None:
        self._values[key] = self._values.get(key, b"") + value

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(key, b"") == expected:
            self._values[key] = desired
        return self._values.get(key, expected)

    def delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def lacking(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key not in self._values]

    def keys(self) -> list[str]:
        return list(self._values)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(memoryview(value))
