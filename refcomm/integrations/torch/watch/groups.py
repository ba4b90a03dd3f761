"""The record's group for each of PyTorch's process groups."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup, distributed_c10d

from refcomm.integrations.torch.watch import streams
from refcomm.integrations.torch.watch.operators import Arguments, Operator
from refcomm.records.layout import BLOCKED, BOUNDED, RECEIVED_WORD
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import Signature
from refcomm.tracker.log import say
from refcomm.tracker.tracker import Tracker

_SIGNATURES_KEPT = 2048
_LONGEST_NAME = 8
# A program that gives a group no more time than this may mean to catch the error, so its waits prove no deadlock.
_SHORT_TIMEOUT = 20.0


def is_watched(backend: str) -> bool:
    """PyTorch's fake backend moves no data, and refcomm's tracks its own calls. A device may lead, as in "cpu:fake"."""
    return backend.rpartition(":")[2] not in ("fake", "refcomm")


class WatchedGroup:
    def __init__(self, counters: GroupCounters, rank: int) -> None:
        self.counters = counters
        self.ranks = counters.ranks
        self._index = self.ranks.index(rank)
        self._signatures: dict[tuple[Any, ...], tuple[Signature, torch.device | None]] = {}
        self.timeout = math.inf
        # The mode of a call that is waited for.
        self.waiting = BLOCKED
        # The receives that are open, by peer and tag.
        self.receiving: Counter[tuple[int, int]] = Counter()

    def read_timeout(self, owner: ProcessGroup) -> None:
        # Not every backend has options.
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):
            backends = map(owner._get_backend, owner._device_types)
            self.timeout = min(backend.options._timeout for backend in backends).total_seconds()
        self.waiting = BOUNDED if self.timeout <= _SHORT_TIMEOUT else BLOCKED

    def describe(
        self, operator: Operator, arguments: Sequence[Any], owner: ProcessGroup
    ) -> tuple[Signature, torch.device | None]:
        """A call's signature, and its GPU if it returns once it is queued there."""
        key = (operator, values := operator.read(arguments))
        if (known := self._signatures.get(key)) is None:
            if len(self._signatures) >= _SIGNATURES_KEPT:
                self._signatures.clear()
            given = Arguments(*values)
            fields, queued = operator.describe(given, self.ranks), streams.queues_calls(owner, given.device)
            signature = Signature(fields | ({"queued": True} if queued else {}), self._index)
            known = self._signatures[key] = signature, given.device if queued else None
        return known

    def next_receive(self, tracker: Tracker, peer: int, tag: int) -> int:
        """The number of the message that a receive will get, or 0 if that cannot be known yet."""
        if peer < 0 or (-1, tag) in self.receiving:
            return 0
        received = tracker.count(self.counters, peer, tag, RECEIVED_WORD, 0)
        return received + self.receiving[peer, tag] + 1 if (peer, tag) in self.counters.channels else 0


class WatchedGroups:
    """`ranks` gives the run's rank for each of PyTorch's, and every group's name begins with `prefix`."""

    def __init__(self, tracker: Tracker, ranks: Sequence[int], prefix: str, timeout: float) -> None:
        self._tracker, self._ranks, self._prefix, self._timeout = tracker, ranks, prefix, timeout
        self._by_owner: dict[ProcessGroup, WatchedGroup | None] = {}
        self._by_name: dict[str, WatchedGroup] = {}
        self._uses: Counter[str] = Counter()
        self._has_warned = False

    def open(self, name: str, desc: str | None, members: Sequence[int]) -> WatchedGroup:
        # A group that only its members make is named by a hash, and the same one again once it has been destroyed.
        self._uses[short := name[:_LONGEST_NAME] if len(name) > 2 * _LONGEST_NAME else name] += 1
        shown = self._prefix + short + (f".{self._uses[short]}" if self._uses[short] > 1 else "")
        counters = self._tracker.open_group(shown, desc or "undefined", self.in_the_run(members), self._timeout)
        group = self._by_name[name] = WatchedGroup(counters, self._tracker.rank)
        return group

    def in_the_run(self, members: Sequence[int]) -> list[int]:
        return [self._ranks[member] for member in members]

    def find(self, owner: ProcessGroup) -> WatchedGroup | None:
        """A process group may have been made before the watch began, or by splitting another."""
        if owner in self._by_owner:
            return self._by_owner[owner]
        world = distributed_c10d._world
        if owner not in world.pg_group_ranks:
            self.warn_of_unseen("was not made by torch.distributed's functions")
            return None
        group = None
        if is_watched(world.pg_map[owner][0]):
            name, places = owner.group_name, world.pg_group_ranks[owner]
            group = self._by_name.get(name) or self.open(name, owner.group_desc, sorted(places, key=places.get))
            group.read_timeout(owner)
            # The analysis takes an abort after this long for PyTorch's own.
            if group.timeout < self._tracker.state["torch_timeout"]:
                self._tracker.note(torch_timeout=group.timeout)
        self._by_owner[owner] = group
        return group

    def warn_of_unseen(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            say(f"warning: rank {self._tracker.rank} has a process group whose calls are not tracked: it {why}.")

    def close(self, name: str) -> None:
        if group := self._by_name.pop(name, None):
            self._tracker.close_group(group.counters)
        self._by_owner = {owner: kept for owner, kept in self._by_owner.items() if owner.group_name != name}

    def close_all(self) -> None:
        self._by_owner = {}
        for name in list(self._by_name):
            self.close(name)
