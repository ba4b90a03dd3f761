"""Calls that return once they are queued on a GPU: which of them hold a rank up, and which ranks have fallen behind.

A program runs ahead of its GPU, so a stalled rank has many open calls. It waits only in those at the front of its
queue. To its peers, a call further back has not been made yet.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from refcomm.analysis.evidence import is_uncertain, known
from refcomm.analysis.messages import last_message, unreceived
from refcomm.analysis.mismatches import compare_collective
from refcomm.analysis.waits import Wait, find_waits
from refcomm.records import layout
from refcomm.records.model import ALIVE, GroupRecord, Record, RecordedCall, Run

_ALL_NEEDED = ("allreduce", "allgather", "reducescatter", "barrier")


def needs_every_rank(op: str) -> bool:
    """Whether a collective cannot end well on one rank before every rank has run it."""
    return op.replace("_", "").startswith(_ALL_NEEDED)


def find_all_waits(run: Run, min_age: float) -> list[Wait]:
    """As `find_waits`, with the calls at the front of each rank's queue."""
    return _Queues(run, min_age).waits()


def _is_same_batch(one: RecordedCall, other: RecordedCall) -> bool:
    are_messages = layout.COLLECTIVE not in (one.kind, other.kind)
    return one is other or (are_messages and one.group == other.group and one.p2p_seq == other.p2p_seq != 0)


def _front(calls: list[RecordedCall]) -> list[RecordedCall]:
    """The first call or batch that the stream waits for, after each group's first collective that is ahead of it."""
    firsts: dict[str, RecordedCall] = {}
    for call in calls:
        if call.kind == layout.COLLECTIVE:
            first = firsts.setdefault(call.group, call)
            if call.blocks:
                # A group's collectives run in order, so to wait for one is to wait for the first.
                firsts[call.group] = replace(first, mode=call.mode)
                break
        elif call.blocks:
            return [*firsts.values(), *(other for other in calls if other.blocks and _is_same_batch(call, other))]
    return list(firsts.values())


@dataclass
class _Progress:
    """Of one group, by the numbers of its collectives."""

    entered_by_all: int
    # The last that each rank has completed, and the highest of those.
    completed: dict[int, int]
    furthest: int


class _Queues:
    def __init__(self, run: Run, min_age: float) -> None:
        self._run, self._min_age = run, min_age
        self._open: dict[int, list[RecordedCall]] = {}
        # By rank and group, the number of the first collective that has not completed.
        self._unfinished: dict[tuple[int, str], int] = {}
        # By rank, kind, group, peer and tag.
        self._messages: dict[tuple[int, int, str, int, int], list[RecordedCall]] = defaultdict(list)
        self._progress: dict[tuple[str, int], _Progress | None] = {}
        for rank, record in run.records.items():
            queued = (call for call in record.calls if call.spec.queued and call.state != "completed")
            for call in sorted(queued, key=lambda call: call.id):
                if call.kind == layout.COLLECTIVE:
                    self._unfinished.setdefault((rank, call.group), call.collective_seq)
                if call.is_open and call.group in record.groups:
                    self._open.setdefault(rank, []).append(call)
                    if call.kind != layout.COLLECTIVE:
                        self._messages[rank, call.kind, call.group, call.peer, call.tag].append(call)
        self._fronts = {rank: _front(calls) for rank, calls in self._open.items()}

    def waits(self) -> list[Wait]:
        lags = {rank: lag for rank in self._open if (lag := self._lag(self._run.records[rank]))}
        fronts = {(rank, call.id): call for rank, calls in self._fronts.items() if rank not in lags for call in calls}
        waits = find_waits(self._run, self._min_age, fronts)
        if not self._open:
            return waits
        # For each stalled rank, the last call that it can have begun.
        reached = dict.fromkeys(lags, -1)
        for wait in waits:
            for rank, call in wait.calls.items():
                if call.spec.queued and call.blocks:
                    reached[rank] = max(reached.get(rank, -1), call.id)
        unmet = [wait for wait in waits if not wait.met and wait.call.kind == layout.COLLECTIVE]
        for wait in waits:
            if wait.call.spec.queued and wait.met and (behind := self._behind(wait, reached)):
                wait.met, wait.awaited = False, behind
                # A rank that has skipped the call ahead is missing from that one, and no victim of this one.
                skipped = {rank for ahead in unmet if ahead.calls.keys() & behind for rank in ahead.awaited}
                wait.calls = {rank: call for rank, call in wait.calls.items() if rank not in skipped}
        waits = [wait for wait in waits if wait.calls]
        # A batch ends as a whole, so a member that has been served does not free its rank.
        messages = [wait for wait in waits if wait.call.spec.queued and wait.call.kind != layout.COLLECTIVE]
        unserved = {rank for wait in messages if wait.awaited for rank in wait.calls}
        served = {wait for wait in messages if not wait.awaited and unserved.issuperset(wait.calls)}
        return [*lags.values(), *(wait for wait in waits if wait not in served)]

    def _behind(self, wait: Wait, reached: dict[int, int]) -> list[int]:
        """The ranks that have queued their side of a call behind a stall."""
        call = wait.call
        if call.kind != layout.COLLECTIVE:
            other, _ = self._other_end(next(iter(wait.calls)), call)
            return [call.peer] if other and other.id > reached.get(call.peer, other.id) else []
        return [
            rank
            for rank in wait.group.ranks
            if rank in reached and rank not in wait.calls
            if any(
                (other.kind, other.group, other.collective_seq) == (call.kind, call.group, call.collective_seq)
                and other.id > reached[rank]
                for other in self._open[rank]
            )
        ]

    def _other_end(self, rank: int, call: RecordedCall) -> tuple[RecordedCall | None, bool]:
        """The peer's open call that matches a message, and whether the matching call has completed instead."""
        is_send = call.kind == layout.SEND
        source, target = (rank, call.peer) if is_send else (call.peer, rank)
        under_way = unreceived(self._run, call.group, source, target, call.tag)
        if under_way is None or any(self._run.records[one].state.get("unlisted") for one in (source, target)):
            return None, False
        sends = self._messages[source, layout.SEND, call.group, target, call.tag]
        receives = self._messages[target, layout.RECV, call.group, source, call.tag]
        own, others = (sends, receives) if is_send else (receives, sends)
        # How many more sends than receives have completed.
        lead = under_way - len(sends)
        index = sum(other.id < call.id for other in own) + (lead if is_send else -lead)
        return others[index] if 0 <= index < len(others) else None, index < 0

    def _lag(self, record: Record) -> Wait | None:
        """A call that the rank's peers have completed, so that it has nobody left to wait for."""
        if record.presence != ALIVE or record.partial or record.has_exited:
            return None
        rank, front = record.rank, self._fronts[record.rank]
        if front and front[0].kind != layout.COLLECTIVE and all(self._is_served(record, call) for call in front):
            return _lag_wait(record, front[0], sorted({call.peer for call in front}))
        # Where nothing tells how the oldest call went on its peers, a later one may.
        for call in self._open[rank]:
            group = record.groups[call.group]
            if call.kind != layout.COLLECTIVE or (progress := self._progress_of(group)) is None:
                continue
            if call.collective_seq > progress.entered_by_all or record.age(call) < self._min_age:
                break
            if call.collective_seq > progress.furthest:
                continue
            done = [peer for peer, last in progress.completed.items() if last >= call.collective_seq]
            if self._is_left_behind(rank, call, group, done, progress.furthest):
                theirs = self._run.records[done[0]].find_collective(group.name, call.collective_seq)
                if self._is_recent(record, theirs) or compare_collective(self._run, group, call.collective_seq):
                    break
                return _lag_wait(record, call, done)
        return None

    def _progress_of(self, group: GroupRecord) -> _Progress | None:
        """None if a rank has lost count."""
        # Groups that have no rank in common may share a name.
        if (key := (group.name, group.ranks[0])) not in self._progress:
            counts, completed = [], {}
            for rank in group.ranks:
                if record := known(self._run, rank):
                    counts.append(count := record.groups[group.name].collectives if group.name in record.groups else 0)
                    # A rank with very many open calls does not list them all.
                    if not record.state.get("unlisted"):
                        completed[rank] = self._unfinished.get((rank, group.name), count + 1) - 1
            progress = _Progress(min(counts, default=0), completed, max(completed.values(), default=0))
            self._progress[key] = None if is_uncertain(self._run, group) else progress
        return self._progress[key]

    def _is_left_behind(
        self, rank: int, call: RecordedCall, group: GroupRecord, done: list[int], furthest: int
    ) -> bool:
        """Whether the ranks that are `done` show that this one's call could have ended too."""
        left = set(group.ranks).difference(done)
        is_oldest = self._is_oldest(rank, call)
        if len(left) == 1:
            return is_oldest or needs_every_rank(call.op)
        # Data is passed from rank to rank, so one that has failed can leave others unfinished with it.
        is_exchange = needs_every_rank(call.op) or (is_oldest and call.op.replace("_", "").startswith("alltoall"))
        if not is_exchange or len(left) > len(done):
            return False
        have_gone_on = furthest > call.collective_seq
        return have_gone_on or not is_oldest or all(self._is_oldest(other, call) for other in left)

    def _is_oldest(self, rank: int, collective: RecordedCall) -> bool:
        place = (collective.kind, collective.group, collective.collective_seq)
        return any((call.kind, call.group, call.collective_seq) == place for call in self._fronts.get(rank, [])[:1])

    def _is_served(self, record: Record, call: RecordedCall) -> bool:
        if record.age(call) < self._min_age or not self._other_end(record.rank, call)[1]:
            return False
        peer, kind = self._run.records[call.peer], layout.RECV if call.kind == layout.SEND else layout.SEND
        end = last_message(peer, kind, call.group, record.rank, call.tag, True) if call.group in peer.groups else None
        # A receive that expects more than was sent never ends either.
        differs = end is not None and (end.spec.dtype, end.spec.shape) != (call.spec.dtype, call.spec.shape)
        return not differs and not self._is_recent(record, end)

    def _is_recent(self, record: Record, theirs: RecordedCall | None) -> bool:
        """Whether a peer's call has ended so recently that the rank may yet notice the end of its own."""
        return bool(self._min_age and theirs and theirs.ended and record.heartbeat - theirs.ended < self._min_age * 1e9)


def _lag_wait(record: Record, call: RecordedCall, done: list[int]) -> Wait:
    calls = {record.rank: replace(call, mode=layout.BLOCKED)}
    return Wait(record.groups[call.group], calls, met=True, completed_on=done)
