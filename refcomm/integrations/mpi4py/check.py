"""`--check`: the ranks compare a blocking collective before any of them makes it."""

from __future__ import annotations

import json
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from refcomm.analysis import agreement
from refcomm.analysis.finding import Finding
from refcomm.analysis.lines import parting
from refcomm.core.progress import keep_for_ever
from refcomm.integrations.mpi4py.calls import TrackedCall
from refcomm.records.lines import unpack
from refcomm.records.spec import Spec
from refcomm.tracker.exceptions import brief
from refcomm.transports.patching import original


class CallCheck:
    """Fingerprints travel on the program's communicator, as collectives that every rank adds at the same places."""

    def __init__(self, end_job: Callable[[Finding, bool], NoReturn]) -> None:
        self._end_job = end_job
        self._gather = original(MPI.Comm, "Iallgather")
        self._wait, self._test = original(MPI.Request, "Wait"), original(MPI.Request, "Test")
        self._unread: deque[tuple[Any, ...]] = deque()
        keep_for_ever(self._unread)

    def post(self, comm: Any, entry: TrackedCall, blocking: bool) -> None:
        group, signature = entry.plan.group, entry.signature
        if group.is_inter:
            return
        own = np.array([signature.fingerprint, signature.balance, blocking], np.int64)
        everyones = np.empty((len(group.peers), 3), np.int64)
        request = self._gather(comm, own, everyones)
        if not blocking:
            # It may not wait, but a peer that wrongly makes a blocking call here needs its fingerprint.
            self._unread.append((request, own, everyones))
            self.tidy()
            return
        self._wait(request)
        prints, balances, modes = everyones.T.tolist()
        while not all(modes):
            # Those ranks have gone on, and cannot be asked. The watchdog compares the records, and ends the job.
            time.sleep(1)
        if len(set(prints)) > 1 or sum(balances) % agreement.MODULUS:
            self._compare(comm, entry)

    def tidy(self) -> None:
        for _ in range(len(self._unread)):
            try:
                unread = self._unread.popleft()
            except IndexError:
                return
            if not self._test(unread[0]):
                self._unread.appendleft(unread)
                return

    def _compare(self, comm: Any, entry: TrackedCall) -> None:
        counters = entry.counters
        shown = self._share(comm, [entry.signature.fields, entry.site.frame, brief(sys.exc_info()[1])])
        sides = {
            rank: agreement.Side(Spec(**spec), *at) for rank, (spec, *at) in zip(counters.ranks, shown, strict=True)
        }
        if finding := agreement.compare(sides, counters.ranks, counters.name, counters.about, entry.seq):
            pages = map(unpack, self._share(comm, counters.lines.pages(entry.seq)))
            finding.message += parting(dict(zip(counters.ranks, pages, strict=True))) + "\n  no rank has made the call"
            self._end_job(finding, entry.plan.group.rank == 0)

    def _share(self, comm: Any, document: object) -> list[Any]:
        own = json.dumps(document).encode()
        own_size, sizes = np.array([len(own)]), np.empty(comm.Get_size(), int)
        self._wait(self._gather(comm, own_size, sizes))
        # Padded, because mpi4py frees the counts of an Iallgatherv while MPI may still read them.
        padded, texts = own.ljust(max(sizes)), np.empty((len(sizes), max(sizes)), np.uint8)
        self._wait(self._gather(comm, [padded, MPI.BYTE], [texts, MPI.BYTE]))
        return [json.loads(text.tobytes()) for text in texts]
