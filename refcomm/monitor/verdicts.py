"""Decides, from a snapshot of the job, which groups fail and with what error."""

from __future__ import annotations

from collections import defaultdict

from refcomm.analysis import wording
from refcomm.analysis.evidence import has_entered, is_intercepted, known
from refcomm.analysis.graph import WaitGraph, reach
from refcomm.analysis.stalls import STALL_AGE, explain
from refcomm.analysis.waits import Wait
from refcomm.ops import MONITORED_BARRIER
from refcomm.ranks import fold, name_ranks
from refcomm.records import layout
from refcomm.records.model import ALIVE, Record, RecordedCall, Run
from refcomm.tracker.failure import Failure, report

CallKey = tuple[int, int]

_LAST_MOMENT = 20_000_000
_PROVEN_ERRORS = {"mismatch": "CollectiveMismatchError", "exited": "PeerExitedError", "deadlock": "DeadlockError"}


def call_keys(wait: Wait) -> set[CallKey]:
    return {(rank, call.id) for rank, call in wait.calls.items()}


def live_graph(run: Run, warn_after: float) -> WaitGraph:
    """Waits count as stalls after a second, or sooner where a timeout or the warning is due sooner."""
    due = [
        record.age(call)
        for record in run.records.values()
        for call in record.calls
        if call.id in record.state.get("expired", ())
    ]
    return WaitGraph(run, min(STALL_AGE, warn_after / 2, *(age / 2 for age in due)))


def is_barrier(wait: Wait) -> bool:
    return any(call.op == MONITORED_BARRIER.name for call in wait.calls.values())


def has_failed(run: Run, wait: Wait) -> bool:
    """Whether PyTorch has failed the call on every rank that is in it."""
    return all(call.id == run.records[rank].failed_call for rank, call in wait.calls.items())


def has_expired(run: Run, wait: Wait) -> bool:
    if wait.call.kind != layout.COLLECTIVE and wait.call.mode == layout.POLLED:
        # A rank may poll while it works, for a message from a peer that is working too.
        peers = [run.records.get(rank) for rank in wait.awaited]
        if wait.met or not all(
            peer and (peer.has_exited or peer.presence != ALIVE or _is_waiting(peer)) for peer in peers
        ):
            return False
    return any(call.id in run.records[rank].state.get("expired", ()) for rank, call in wait.calls.items())


def _is_waiting(record: Record) -> bool:
    return any(call.is_open and call.mode != layout.UNWATCHED for call in record.calls)


def confirmed(graph: WaitGraph, earlier: set[CallKey]) -> list[Wait]:
    """The waits that are to fail before their time.

    Ranks answer at different moments, so a wait is taken as hopeless only if it, and all that it hangs on,
    was so in the snapshot before too.
    """
    new = [wait for wait in graph.hopeless if call_keys(wait).isdisjoint(earlier)]
    unsure = set(reach(new, graph.sources))
    return [wait for wait in graph.waits if may_fail_early(graph, wait) and wait not in unsure]


def may_fail_early(graph: WaitGraph, wait: Wait) -> bool:
    if wait not in graph.hopeless or any(call.spec.wait_all_ranks for call in wait.calls.values()):
        return False
    if is_intercepted(graph.run) and not wait.mismatch:
        return any(_is_pinned(graph, rank, call) for rank, call in wait.calls.items())
    if wait.call.kind == layout.COLLECTIVE or wait.call.blocks:
        return True
    # A program that polls a message may have other things to do, so it gets the whole timeout.
    ((rank, call),) = wait.calls.items()
    return graph.run.records[rank].age(call) >= wait.group.timeout


def _is_pinned(graph: WaitGraph, rank: int, call: RecordedCall) -> bool:
    """Whether a hopeless call keeps its rank from ever finishing, since failing it means ending the job.

    It does not if it is one of several that will do, or if it is a background thread's, listening for more work.
    """
    if not call.blocks:
        return call.kind == layout.COLLECTIVE and call.mode == layout.POLLED
    if not graph.hopeless.issuperset(graph.blocked[rank]):
        return False
    return call.site.get("thread_name") == "MainThread" or graph.way_out(rank) is None


def failures(graph: WaitGraph, proven: list[Wait], expired: list[Wait], folder: str | None) -> list[Failure]:
    """One failure for each group that has such a wait."""
    by_group = defaultdict(list)
    for wait in (*proven, *expired):
        by_group[wait.group.name].append(wait)
    certain, waits_in = set(proven), defaultdict(list)
    for wait in graph.waits:
        waits_in[wait.group.name].append(wait)
    return [
        _failure(
            graph, [wait for wait in waits if wait in certain] or waits, waits[0] in certain, waits_in[name], folder
        )
        for name, waits in by_group.items()
    ]


def _failure(graph: WaitGraph, causes: list[Wait], proven: bool, in_group: list[Wait], folder: str | None) -> Failure:
    findings = explain(graph, causes)
    proof = next((finding.proof for finding in findings if finding.proof), None) if proven else None
    error = _PROVEN_ERRORS.get(proof or "", "DistTimeoutError")
    culprits = sorted({rank for finding in findings for rank in finding.culprits})
    barrier = next((wait for wait in (*causes, *in_group) if is_barrier(wait) and not wait.mismatch), None)
    seq, missing, line = None, [], ""
    if barrier is not None:
        timed_out = not proven and barrier in causes
        error = "MonitoredBarrierError" if timed_out else error
        seq, missing = barrier.call.collective_seq, _missing(graph, barrier, timed_out)
        who = f"{name_ranks(missing)} did not arrive" if missing else "it did not complete"
        limit = barrier.call.spec.timeout or barrier.group.timeout
        when = f" within {wording.duration(limit)}" if timed_out else ""
        line = f"monitored_barrier #{seq} on {barrier.about} failed: {who}{when}; missing ranks: [{_listed(missing)}]."
        culprits = culprits or missing
    stored = [finding.to_stored_json() for finding in findings[:2]]
    message, incident = report(findings, folder), findings[0].incident
    return Failure(causes[0].group.name, error, message, incident, fold(culprits), stored, seq, fold(missing), line)


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:16])) + (", ..." if len(ranks) > 16 else "")


def _missing(graph: WaitGraph, barrier: Wait, timed_out: bool) -> list[int]:
    run, group, seq = graph.run, barrier.group, barrier.call.collective_seq
    # A rank that died inside the barrier had arrived. One that is mute and has no record to say so had not.
    absent = [
        rank
        for rank in group.ranks
        if rank not in barrier.calls and not ((record := known(run, rank)) and has_entered(record, group.name, seq))
    ]
    if not timed_out:
        # Before the deadline, a rank that is merely slow has missed nothing.
        lost = set(graph.targets(barrier)) if barrier in graph.hopeless else set(absent)
        return [rank for rank in absent if rank in lost]
    arrivals = {
        rank: call
        for rank in group.ranks
        if rank in run.records and (call := run.records[rank].find_collective(group.name, seq))
    }
    deadline = min(call.created + 1e9 * (call.spec.timeout or group.timeout) for call in arrivals.values())
    strangers = [rank for rank, call in arrivals.items() if call.op != MONITORED_BARRIER.name]
    missing = {*absent, *strangers, *(rank for rank, call in arrivals.items() if call.created > deadline)}
    # An arrival at the very deadline can be too late for a peer to see it in time.
    return sorted(missing or (rank for rank, call in arrivals.items() if call.created > deadline - _LAST_MOMENT))
