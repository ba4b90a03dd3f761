"""For each open call in a run, the ranks that it is waiting for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from refcomm.analysis import locks, wording
from refcomm.analysis.evidence import has_entered, is_uncertain, known
from refcomm.analysis.finding import Finding
from refcomm.analysis.messages import is_being_received, stray_message, takes_a_message, unreceived
from refcomm.analysis.mismatches import compare_collective, compare_receive
from refcomm.ranks import name_ranks, unfold
from refcomm.records import layout
from refcomm.records.model import ALIVE, BY_EACH_OTHER, KILLED, GroupKey, GroupRecord, Record, RecordedCall, Run

_UNMATCHED = "cannot be matched with the other ranks' calls, since"


@dataclass(eq=False)
class Wait:
    """One collective, shared by the ranks that are in it, or one rank's send or receive."""

    group: GroupRecord
    calls: dict[int, RecordedCall] = field(default_factory=dict)
    awaited: list[int] = field(default_factory=list)
    # Those of `awaited` that can never come.
    lost: list[int] = field(default_factory=list)
    # Whether one of `awaited` is enough, as for a receive from any source.
    any_of: bool = False
    # Whether every party has made its call, as far as the records show.
    met: bool = False
    mismatch: Finding | None = None
    # A message between the same two ranks that would match but for its tag.
    stray: str | None = None
    # Why the records cannot say whom it waits for, if they cannot.
    unseen: str | None = None
    # The peers on which a queued call has completed, if that shows its own rank to be at fault.
    completed_on: list[int] = field(default_factory=list)

    @property
    def call(self) -> RecordedCall:
        return next(iter(self.calls.values()))

    @property
    def about(self) -> str:
        return wording.group_text(self.group.name, self.group.desc, len(self.group.ranks))

    def age(self, run: Run) -> float:
        """Seconds, on the rank that has waited longest."""
        return max(run.records[rank].age(call) for rank, call in self.calls.items())


def find_waits(run: Run, min_age: float, fronts: Mapping[tuple[int, int], RecordedCall]) -> list[Wait]:
    """The open calls that are at least `min_age` seconds old. Nobody waits for an unwatched send or receive.

    Of the calls that are queued on a GPU, only `fronts` count, which are keyed by rank and id.
    """
    collectives: dict[tuple[GroupKey, int], Wait] = {}
    messages = []
    for rank, record in run.records.items():
        if record.presence != ALIVE or record.partial:
            continue
        receives_ahead: Counter[tuple[str, int, int]] = Counter()
        queued: set[str] = set()
        for call in record.calls:
            group = record.groups.get(call.group)
            if group is None or not call.is_open:
                continue
            channel = (call.group, call.peer, call.tag)
            ahead = receives_ahead[channel]
            receives_ahead[channel] += takes_a_message(call) and call.state == "scheduled"
            if call.spec.queued:
                if (rank, call.id) not in fronts:
                    continue
                call = fronts[rank, call.id]
            is_young = record.age(call) < min_age and call.id != record.failed_call
            if is_young or record.has_exited or record.is_diverted(call):
                continue
            if call.kind != layout.COLLECTIVE:
                if call.mode != layout.UNWATCHED:
                    messages.append(_own_wait(run, record, group, call, ahead))
            # Unwatched collectives in a queue share the fate of the first.
            elif call.mode != layout.UNWATCHED or call.group not in queued:
                queued.add(call.group)
                collectives.setdefault((group.key, call.collective_seq), Wait(group)).calls[rank] = call
    for wait in collectives.values():
        _fill_collective(run, wait)
    for wait in (*collectives.values(), *messages):
        wait.lost = [rank for rank in wait.awaited if _is_lost(run, run.records.get(rank), wait)]
    return [*collectives.values(), *messages]


def _why_uncounted(run: Run, ranks: Iterable[int]) -> str | None:
    blind = [rank for rank in ranks if rank in run.records and run.records[rank].missed]
    if not blind:
        return None
    reasons = (text for bit, text in wording.WHY_MISSED.items() if bit & run.records[blind[0]].missed)
    return f"{_UNMATCHED} on {name_ranks(blind)} a compiled library {next(reasons, 'has made calls unseen')}"


def _is_lost(run: Run, record: Record | None, wait: Wait) -> bool:
    if record is None:
        return False
    group = record.groups.get(wait.group.name)
    left = record.has_exited or (group is not None and group.closed) or _has_given_up(run, record, wait)
    return record.presence == KILLED or (left and not wait.met)


def _has_given_up(run: Run, record: Record, wait: Wait) -> bool:
    """Whether a rank's program has ended, and only a thread or an exit handler keeps its process from following."""
    ended = record.state.get("main_ended")
    if not ended or any(call.blocks_now for call in record.calls):
        return False
    # Ranks that have all called sys.exit(1) may still meet, to finish a checkpoint.
    others_work = not any(run.records[rank].state.get("main_ended") for rank in wait.calls)
    return ended.get("held_by") == BY_EACH_OTHER or bool(ended.get("status") and others_work)


def _is_out_of_reach(run: Run, rank: int) -> bool:
    """Whether a rank that has made its call may not be moving its data."""
    record = known(run, rank)
    return record is None or record.presence != ALIVE or bool(record.state.get("diverted"))


def _raised_in(record: Record | None, group: str) -> bool:
    """Whether a rank of an mpi4py program has exited, and its last collective on the group had raised an error."""
    if record is None or not record.identity.get("intercepted") or not record.has_exited:
        return False
    own = [call for call in record.calls if (call.group, call.kind) == (group, layout.COLLECTIVE)]
    return any(call.state == "failed" and call.collective_seq == record.groups[group].collectives for call in own)


def _fill_collective(run: Run, wait: Wait) -> None:
    name, seq = wait.group.name, wait.call.collective_seq
    others = [rank for rank in wait.group.ranks if rank not in wait.calls]
    if raised := [rank for rank in others if _raised_in(run.records.get(rank), name)]:
        wait.mismatch = compare_collective(run, wait.group, seq)
        wait.awaited = raised
        return
    if is_uncertain(run, wait.group):
        # Whichever call this is, nobody is left to make it.
        if others and all(rank in run.records and run.records[rank].has_exited for rank in others):
            wait.awaited = others
            return
        cause = "some of them are in a CUDA graph" if wait.call.spec.queued else "one of them raised an error"
        wait.met, wait.unseen = True, _why_uncounted(run, wait.group.ranks) or f"{_UNMATCHED} {cause}"
        return
    records = {rank: known(run, rank) for rank in others}
    absent = [rank for rank, record in records.items() if record and not has_entered(record, name, seq)]
    if absent:
        # A rank of which nothing is known is not blamed while another is known to be absent, unless it is mute.
        wait.awaited = absent + [rank for rank in others if records[rank] is None and rank in run.silent]
        return
    wait.met = True
    wait.mismatch = compare_collective(run, wait.group, seq)
    wait.unseen = wait.call.spec.unseen
    for rank, record in records.items():
        inside = record is None or any(
            call.is_open and call.group == name and call.kind == layout.COLLECTIVE and call.collective_seq <= seq
            for call in record.calls
        )
        # Without a progress thread, an async call moves only while its rank waits.
        idle = record is not None and not record.state.get("background", True) and not wait.call.spec.queued
        if inside and (idle or _is_out_of_reach(run, rank)):
            wait.awaited.append(rank)


def _own_wait(run: Run, record: Record, group: GroupRecord, call: RecordedCall, ahead: int) -> Wait:
    """For a call that no other rank shares."""
    calls = {record.rank: call}
    if doubt := _why_uncounted(run, group.ranks if call.peer < 0 or call.spec.lock else (record.rank, call.peer)):
        return Wait(group, calls, met=True, unseen=doubt)
    if call.spec.lock:
        holders = list(locks.holders(run, record.rank, call))
        if not holders:
            return Wait(group, calls, met=True, unseen="waits for no lock that another rank is known to hold")
        # MPI may put off taking a lock, so the holder may not have it yet, and only a busy target be in the way.
        busy = locks.busy_targets(run, group, call, holders)
        return Wait(group, calls, holders + busy, any_of=bool(busy))
    if call.spec.awaits:
        peers = unfold(call.spec.sources or "")
        late = [peer for peer in peers if unreceived(run, group.name, peer, record.rank, call.tag) == 0]
        return Wait(group, calls, late, met=not late, unseen=None if late else "waits for MPI on another rank")
    wait = _message_wait(run, record, group, call, ahead)
    return _sending_half(run, record, wait) or wait


def _message_wait(run: Run, record: Record, group: GroupRecord, call: RecordedCall, ahead: int) -> Wait:
    rank = record.rank
    wait = Wait(group, {rank: call}, any_of=call.peer == layout.ANY_SOURCE)
    peers = [peer for peer in group.ranks if peer != rank] if wait.any_of else [call.peer]
    if wait.any_of and record.identity.get("intercepted"):
        peers = list(unfold(call.spec.sources)) if call.spec.sources is not None else peers
        # MPI lets a rank send to itself, from another thread or beforehand.
        if not peers or _has_idle_thread(record) or unreceived(run, group.name, rank, rank, call.tag) != 0:
            peers.append(rank)
    if call.kind == layout.SEND:
        partners = peers if is_being_received(run, rank, call) else []
    elif call.state == "started":
        partners = peers
    else:
        under_way = {peer: unreceived(run, group.name, peer, rank, call.tag) for peer in peers}
        partners = [peer for peer, count in under_way.items() if known(run, peer) and (count is None or count > ahead)]
    wait.met = bool(partners)
    wait.mismatch = compare_receive(run, record, call) if call.id == record.failed_call else None
    wait.awaited = [peer for peer in partners if _is_out_of_reach(run, peer)] if partners else peers
    if not partners and call.kind == layout.RECV and call.tag != layout.ANY_TAG:
        wait.stray = next(filter(None, (stray_message(run, peer, rank, call) for peer in peers)), None)
    return wait


def _has_idle_thread(record: Record) -> bool:
    return bool(record.state.get("threads", 1) > sum(call.blocks_now for call in record.calls))


def _sending_half(run: Run, record: Record, wait: Wait) -> Wait | None:
    """If a Sendrecv has its message and still goes on, then what holds it up is its send, the entry before."""
    receive = wait.call
    if not wait.met or receive.kind != layout.RECV or "sendrecv" not in receive.op.lower():
        return None
    for call in record.calls:
        if (call.id, call.kind, call.op) == (receive.id - 1, layout.SEND, receive.op) and call.is_open:
            send = _message_wait(run, record, wait.group, replace(call, mode=receive.mode, waited=receive.waited), 0)
            return None if send.met else send
    return None
