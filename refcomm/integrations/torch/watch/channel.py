"""Carries the host monitors' messages through PyTorch's store, on threads and connections of their own."""

from __future__ import annotations

import contextlib
import json
import queue
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta

from torch.distributed import Store

from refcomm.records.model import Json
from refcomm.transports.base import Steps
from refcomm.watchdog.threads import start_thread

# Each listener takes a connection from the store's host, so a large job's ranks must not all listen.
_LISTENERS_ON_A_HOST = 2
_FOR_EVER = timedelta(days=20)
_STOP = b"null"
_PATIENCE = 1.0


class StoreChannel:
    """Without a `store`, or if it fails, nothing is carried, and the monitors meet in the run's folder."""

    def __init__(self, store: Store | None, rank: int, hosts: Sequence[Sequence[int]], keeps_the_store: bool) -> None:
        self._store, self._rank = store if len(hosts) > 1 else None, rank
        self._listener_for = {
            peer: ranks[index % _LISTENERS_ON_A_HOST] for ranks in hosts for index, peer in enumerate(ranks)
        }
        # PyTorch logs an error for each client that is waiting when the store goes.
        self._to_stop = {*self._listener_for.values()} if keeps_the_store else {rank} & {self._listener_for[rank]}
        self._arrived: deque[tuple[int, Json]] = deque()
        self._to_send: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()
        self._threads = [start_thread("sender", self._send)] if self._store else []
        if self._store and self._listener_for[rank] == rank:
            self._threads.append(start_thread("listener", self._listen))

    def send(self, rank: int, message: Json) -> None:
        if self._store:
            self._to_send.put((self._listener_for[rank], json.dumps([self._rank, message]).encode()))

    def collect(self) -> Iterator[tuple[int, Json]]:
        while self._arrived:
            yield self._arrived.popleft()

    def close_with_peers(self, flag: bool, any_flag: list[bool]) -> Steps:
        """A rank of a PyTorch job waits for no other as it ends."""
        any_flag.append(flag)
        for listener in self._to_stop if self._store else ():
            self._to_send.put((listener, _STOP))
        self._to_send.put(None)
        for thread in self._threads:
            thread.join(_PATIENCE)
        self._store = None
        yield self

    def Test(self) -> bool:
        return True

    def _send(self) -> None:
        connection = None
        with contextlib.suppress(RuntimeError):
            while (message := self._to_send.get()) and (store := self._store):
                connection = connection or store.clone()
                connection.queue_push(f"messages/{message[0]}", message[1])

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):
            assert self._store is not None
            connection = self._store.clone()
            connection.set_timeout(_FOR_EVER)
            while (message := connection.queue_pop(f"messages/{self._rank}")) != _STOP:
                self._arrived.append(tuple(json.loads(message)))
        self._store = None
