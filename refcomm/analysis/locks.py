"""Who holds the lock that a call on a window needs. A lock that is held is an open entry that nobody waits in."""

from __future__ import annotations

from refcomm.records.model import GroupRecord, RecordedCall, Run


def holders(run: Run, rank: int, call: RecordedCall) -> dict[int, RecordedCall]:
    """The other ranks whose locks conflict with the one that `call` needs, each with the call that took it."""
    found = {}
    for holder, record in run.records.items():
        alike = [other for other in record.calls if other.is_open and _share_a_target(call, other)]
        conflicting = [other for other in alike if "exclusive" in (call.spec.lock, other.spec.lock)]
        # Two ranks that both wait for one lock do not wait for each other, whichever has it.
        if conflicting and holder != rank and not any(other.blocks for other in alike):
            found[holder] = conflicting[0]
    return found


def busy_targets(run: Run, group: GroupRecord, call: RecordedCall, besides: list[int]) -> list[int]:
    """The ranks whose lock `call` needs, and that are outside MPI, which may have to run there to grant it."""

    def is_busy(rank: int) -> bool:
        record = run.records.get(rank)
        return not record or not (record.has_exited or any(own.blocks_now for own in record.calls))

    return [rank for rank in (group.ranks if call.peer < 0 else [call.peer]) if rank not in besides and is_busy(rank)]


def _share_a_target(call: RecordedCall, other: RecordedCall) -> bool:
    is_a_lock = other.group == call.group and other.spec.lock is not None
    return is_a_lock and (call.peer == other.peer or min(call.peer, other.peer) < 0)
