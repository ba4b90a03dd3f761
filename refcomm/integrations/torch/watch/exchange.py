"""An all_gather through PyTorch's store, which may still hold the keys of a job that torchrun has restarted."""

from __future__ import annotations

import json
import os
import time
import zlib
from collections.abc import Callable
from typing import Any

from torch.distributed import PrefixStore, Store

from refcomm.runtime.polling import poll

_LEADER = "refcomm/leader"
# One store answers every rank.
_LONGEST_PAUSE = 0.25


class RanksMissing(Exception):
    """Not every rank has come."""


class StoreExchange:
    """Rank 0 picks a prefix at random, gathers what the ranks write under it, and writes the whole list back."""

    def __init__(self, store: Store, rank: int, size: int, patience: float) -> None:
        self._outer, self.rank, self._size = store, rank, size
        self._deadline = time.monotonic() + patience
        self._nonce, self._prefix, self._rounds = os.urandom(8).hex(), "", 0
        self.store = store

    def begin(self, value: Any) -> list[Any]:
        """The first exchange. After it, `store` is this run's alone."""
        if self.rank == 0:
            self._outer.set(_LEADER, self._nonce)
        self._until(lambda: self._outer.check([_LEADER]))
        while True:
            self._prefix, self._rounds = self._outer.get(_LEADER).decode(), 0
            self.store = PrefixStore(f"refcomm/{self._prefix}", self._outer)
            if (everyone := self._exchange(value, self._has_a_new_leader)) is not None:
                return everyone
            # That prefix was an earlier run's.
            self._until(self._has_a_new_leader)

    def share(self, value: Any) -> list[Any]:
        if (everyone := self._exchange(value, lambda: False)) is None:
            raise RanksMissing
        return everyone

    def _has_a_new_leader(self) -> bool:
        return bool(self._outer.get(_LEADER).decode() != self._prefix)

    def _exchange(self, value: Any, is_stale: Callable[[], bool]) -> list[Any] | None:
        self._rounds += 1
        store = PrefixStore(str(self._rounds), self.store)
        store.append("given", json.dumps([self.rank, self._nonce, value]) + "\n")
        store.add("count", 1)
        if self.rank == 0:
            try:
                self._until(lambda: store.add("count", 0) >= self._size)
            finally:
                store.set("all", zlib.compress(store.get("given")))
        self._until(lambda: store.check(["all"]) or is_stale())
        lines = zlib.decompress(store.get("all")).splitlines() if store.check(["all"]) else []
        given = {rank: (nonce, value) for rank, nonce, value in map(json.loads, lines)}
        if given.get(self.rank, [None])[0] != self._nonce:
            return None
        if len(given) < self._size:
            raise RanksMissing
        return [given[rank][1] for rank in range(self._size)]

    def _until(self, condition: Callable[[], object]) -> None:
        """The store's own wait would log an error at its timeout, and could not be interrupted."""
        if not poll(condition, self._deadline - time.monotonic(), _LONGEST_PAUSE):
            raise RanksMissing
