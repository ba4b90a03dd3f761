"""Sees past PyTorch's own errors. It fails or aborts the ranks that wait, and those are victims, not culprits."""

from __future__ import annotations

import signal
from dataclasses import replace

from refcomm.analysis.evidence import known
from refcomm.analysis.mismatches import compare_collective, compare_receive
from refcomm.records import layout
from refcomm.records.model import ALIVE, KILLED, Record, RecordedCall, Run

# A call that fails sooner than this has not timed out. The backend may simply not support it.
_A_TIMEOUT = 0.5
# NCCL's clock and the record's do not start at quite the same moment.
_NEARLY = 0.95
_HOW_IT_ENDED = ("death", "ending", "exiting", "left", "main_ended", "stack")


def rewind(run: Run) -> Run:
    """The run with each rank that PyTorch failed for another's fault as it was while it still waited."""
    failed = {rank: call for rank, record in run.records.items() if (call := _failed_call(record))}
    aborted = {rank: call for rank, record in run.records.items() if (call := _aborted_in(run, record))}
    victims = {rank: _waiting(run.records[rank], call) for rank, call in (aborted | failed).items()}
    if not aborted and not any(_has_a_cause(run, victims, rank, call) for rank, call in failed.items()):
        return run
    return replace(run, records=run.records | victims, silent=run.silent.difference(victims))


def unrecorded_peers(run: Run, record: Record) -> list[int]:
    """Ranks with no whole record, any of which may be why PyTorch has failed this rank's call."""
    call = _failed_call(record)
    members = record.groups[call.group].ranks if call and call.group in record.groups else ()
    return [member for member in members if known(run, member) is None]


def _failed_call(record: Record) -> RecordedCall | None:
    return next((call for call in record.calls if call.id == record.failed_call and call.is_open), None)


def _aborted_in(run: Run, record: Record) -> RecordedCall | None:
    """Gloo aborts a process that is sent too much, and NCCL one whose call has timed out."""
    has_aborted = record.death.get("signal") == signal.SIGABRT or record.ending.get("error") == "Aborted"
    if not has_aborted or not record.watches_pytorch:
        return None
    for call in record.calls:
        is_overdue = record.age(call) >= _NEARLY * record.state["torch_timeout"]
        if call.is_open and (_is_a_mismatch(run, record, call) or (is_overdue and call.spec.queued)):
            return call
    return None


def _is_a_mismatch(run: Run, record: Record, call: RecordedCall) -> bool:
    if call.kind != layout.COLLECTIVE:
        return bool(compare_receive(run, record, call))
    return call.group in record.groups and bool(compare_collective(run, record.groups[call.group], call.collective_seq))


def _has_a_cause(run: Run, victims: dict[int, Record], rank: int, call: RecordedCall) -> bool:
    """Whether a call has timed out, has lost a peer, or disagrees with its peers'."""
    record = victims[rank]
    members = record.groups[call.group].ranks if call.group in record.groups else ()
    for peer in (run.records[member] for member in members if member in run.records and member not in victims):
        has_closed = call.group in peer.groups and peer.groups[call.group].closed
        if peer.has_exited or peer.presence == KILLED or peer.death or has_closed:
            return True
    return record.age(call) >= _A_TIMEOUT or _is_a_mismatch(run, record, call)


def _waiting(record: Record, call: RecordedCall) -> Record:
    failure = record.state.get("failed") or {"call": call.id, "time": record.heartbeat, "error": None}
    state = {key: value for key, value in record.state.items() if key not in _HOW_IT_ENDED}
    return replace(
        record,
        state=state | {"failed": failure, "exception": None, "threads": 1},
        heartbeat=failure["time"],
        groups={name: replace(group, closed=False) for name, group in record.groups.items()},
        # Its wait has had an end, so it is no part of a deadlock that could be proven.
        calls=[replace(other, mode=layout.BOUNDED) if other is call else other for other in record.calls],
        presence=ALIVE,
    )
