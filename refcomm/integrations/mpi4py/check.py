"""`--check`: the ranks compare a blocking collective before any of them makes it."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from refcomm.analysis import agreement
from refcomm.analysis.finding import Finding
from refcomm.core.progress import keep_for_ever
from refcomm.integrations.mpi4py.patching import original
from refcomm.integrations.mpi4py.plans import TrackedCall


class Check:
    """Votes travel on the program's communicator, as collectives that every rank adds at the same places."""

    def __init__(self, end_job: Callable[[Finding, bool], NoReturn]) -> None:
        self._end_job = end_job
        self._gather = original(MPI.Comm, "Iallgather")
        self._gather_unevenly = original(MPI.Comm, "Iallgatherv")
        self._wait, self._test = original(MPI.Request, "Wait"), original(MPI.Request, "Test")
        self._unread: deque[tuple[Any, ...]] = deque()
        keep_for_ever(self._unread)

    def vote(self, comm: Any, entry: TrackedCall, blocking: bool) -> None:
        group, signature = entry.plan.group, entry.signature
        if group.is_inter:
            return
        own = np.array([signature.fingerprint, signature.balance, blocking], np.int64)
        votes = np.empty((len(group.peers), 3), np.int64)
        request = self._gather(comm, own, votes)
        if not blocking:
            # It may not wait, but a peer that wrongly makes a blocking call here needs its vote.
            self._unread.append((request, own, votes))
            self.tidy()
            return
        self._wait(request)
        prints, balances, modes = votes.T.tolist()
        while not all(modes):
            # Those ranks have gone on, and cannot be asked. The watchdog compares the records, and ends the job.
            time.sleep(1)
        if len(set(prints)) > 1 or sum(balances) % agreement.MODULUS:
            self._compare(comm, entry)

    def tidy(self) -> None:
        for _ in range(len(self._unread)):
            try:
                vote = self._unread.popleft()
            except IndexError:
                return
            if not self._test(vote[0]):
                self._unread.appendleft(vote)
                return

    def _compare(self, comm: Any, entry: TrackedCall) -> None:
        counters = entry.counters
        own = json.dumps([entry.signature.spec, entry.site.frame]).encode()
        own_size, sizes = np.array([len(own)]), np.empty(len(counters.ranks), int)
        self._wait(self._gather(comm, own_size, sizes))
        everyone = np.empty(sizes.sum(), np.uint8)
        self._wait(self._gather_unevenly(comm, [own, MPI.BYTE], [everyone, sizes.tolist(), MPI.BYTE]))
        parts = np.split(everyone, np.cumsum(sizes)[:-1])
        sides = {
            rank: agreement.Side(*json.loads(part.tobytes())) for rank, part in zip(counters.ranks, parts, strict=True)
        }
        if finding := agreement.compare(
            sides, counters.ranks, counters.name, counters.about, entry.read("collective_seq")
        ):
            finding.message += "\n  no rank has made the call"
            self._end_job(finding, entry.plan.group.rank == 0)
