"""Decides when a job that can no longer end by itself is to be ended."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from refcomm.analysis.waits import Wait
from refcomm.config import NO_TIMEOUT, Settings
from refcomm.monitor.snapshot import Snapshot
from refcomm.ranks import name_ranks, unfold
from refcomm.records import layout, processes
from refcomm.records.model import BY_EACH_OTHER, BY_WAITS, JUST_CAUGHT, Record

# After a rank has raised: time for the others to reach a call, get the error and start to deal with it.
AFTER_AN_EXCEPTION = 4.0
# After all others have finished: time for a rank that was blamed to arrive and be told.
FOR_A_CULPRIT = 10.0
FOR_A_STOPPED_RANK = 15.0
# For a program that caught the error, to save what it can.
FOR_A_HANDLER = 1800.0
# Past the timeout, for a rank that may be computing and not waiting.
FOR_NATIVE_CODE = 8.0


@dataclass
class Ending:
    """A reason to end the job, and for how many seconds it must hold first."""

    reason: str
    grace: float
    # Where no earlier verdict says why: the kind of finding, and the ranks that it describes.
    kind: str = ""
    ranks: list[int] = field(default_factory=list)
    # How long it is known to have held already, and whether a healthy job is unlikely to look like this.
    held_for: float = 0.0
    deserves_a_warning: bool = True


def pending_end(snapshot: Snapshot, timeout: float, patient: bool = False) -> Ending | None:
    """`patient` waits for a stopped rank until the timeout."""
    records = snapshot.run.records
    staying = [
        rank for rank in range(snapshot.run.world_size) if rank not in records or not records[rank].state.get("leaving")
    ]
    raised = [rank for rank, record in records.items() if record.ending.get("how") == "raised"]
    blamed = {
        rank for record in records.values() for text in record.state.get("broken", {}).values() for rank in unfold(text)
    }
    # Ranks that are ready to leave still cannot, if one of them is frozen or the link to it is cut.
    holding = staying or _frozen(snapshot)
    if not holding:
        return _unable_to_close(snapshot, timeout)
    ending = (
        _after_a_failure(snapshot, holding, raised, blamed)
        or _held_up_at_the_end(snapshot, holding, bool(staying), timeout, patient)
        or _in_native_code(snapshot, staying, timeout)
    )
    handlers = [rank for rank in staying if rank in records and _is_handling(records[rank])]
    # An exception that has nothing to do with an earlier error is not what those who went on are dealing with.
    if any("culprits" not in records[rank].ending and rank not in blamed for rank in raised):
        handlers = [rank for rank in handlers if records[rank].state["handling"] == JUST_CAUGHT]
    if ending and handlers:
        reason = f"{ending.reason}, and {name_ranks(handlers)} went on after catching the error"
        return replace(ending, reason=reason, grace=max(ending.grace, FOR_A_HANDLER))
    return ending


def _unable_to_close(snapshot: Snapshot, timeout: float) -> Ending:
    """All ranks have finished and answer. That lasts only for a moment, unless MPI no longer connects them."""
    if any(record.state.get("broken") for record in snapshot.run.records.values()):
        return Ending("a group has failed, and the ranks cannot reach each other to finish", FOR_A_CULPRIT)
    reason = "every rank has finished, but they cannot reach each other through MPI"
    return Ending(reason, timeout + FOR_NATIVE_CODE, "unknown", list(snapshot.run.records))


def _frozen(snapshot: Snapshot) -> list[int]:
    """Those that do not answer. If some are stopped or dead, the others may only be inside MPI, waiting for them."""
    records = snapshot.run.records
    mute = [rank for rank in range(snapshot.run.world_size) if rank not in snapshot.answered]
    return [rank for rank in mute if rank not in records or records[rank].state["process"] != processes.RUNNING] or mute


def _after_a_failure(snapshot: Snapshot, holding: list[int], raised: list[int], blamed: set[int]) -> Ending | None:
    run = snapshot.run
    if stuck := [rank for rank, record in run.records.items() if record.state.get("stuck")]:
        return Ending(f"{name_ranks(stuck)} cannot be given the error inside a blocking MPI call", 0.0)
    gone = {rank for rank, record in run.records.items() if record.state.get("finalizing")}
    for rank, record in run.records.items():
        if missed := sorted(gone.intersection(unfold(record.state.get("restarting", "")))):
            reason = f"rank {rank} waits in init_process_group for {name_ranks(missed)}, which will not call it again"
            return Ending(reason, 0.5, "exited", missed)
    if raised:
        return Ending(f"{name_ranks(raised)} raised an exception", AFTER_AN_EXCEPTION)
    # A program may be written to survive a rank that is killed, but no launcher is meant to go on after an exit.
    if exited := [rank for rank, record in run.records.items() if "status" in record.death]:
        return Ending(f"{name_ranks(exited)} exited without finishing", AFTER_AN_EXCEPTION)
    is_broken = any(record.state.get("broken") for record in run.records.values())
    if is_broken and len(holding) < run.world_size and all(rank in blamed or rank in run.silent for rank in holding):
        return Ending(f"a group has failed, and all but {name_ranks(holding)} have finished", FOR_A_CULPRIT)
    return None


def _held_up_at_the_end(
    snapshot: Snapshot, holding: list[int], are_unfinished: bool, timeout: float, patient: bool
) -> Ending | None:
    run, records = snapshot.run, snapshot.run.records
    soon = timeout if patient else min(timeout, FOR_A_STOPPED_RANK)
    held_by = {
        records[rank].state.get("main_ended", {}).get("held_by") if rank in records else None for rank in holding
    }
    if held_by == {BY_EACH_OTHER}:
        reason = f"the program has ended, but a thread that nothing will wake keeps {name_ranks(holding)} from exiting"
        return Ending(reason, soon, "missing", holding)
    if all(held_by) and run.silent.isdisjoint(holding):
        # Native code may yet release a lock, so it takes a timeout that the user has chosen.
        is_stuck = BY_WAITS not in held_by and timeout != Settings.timeout
        reason = f"the program has ended, but a thread that waits keeps {name_ranks(holding)} from exiting"
        held_for = min(records[rank].state.get("held_for", 0.0) for rank in holding)
        return Ending(reason, timeout if is_stuck else NO_TIMEOUT, "missing", holding, held_for)
    if len(holding) < run.world_size and all(rank in records and records[rank].death for rank in holding):
        return Ending(f"all other ranks have finished, and {name_ranks(holding)} died", 1.0)
    if are_unfinished and (len(holding) == run.world_size or not run.silent.issuperset(holding)):
        return None
    states = [records[rank].state.get("process") if rank in records else None for rank in holding]
    # Without THREAD_MULTIPLE, a host whose ranks compute can be reached only through a shared folder.
    unthreaded = not all(record.state.get("carries", True) for record in records.values())
    # A rank that holds the GIL in a long computation is mute too, and healthy.
    if are_unfinished and (processes.RUNNING in states or (unthreaded and None in states)):
        return None
    reason = f"all other ranks have finished, and there is no answer from {name_ranks(holding)}"
    kind = "unresponsive" if len(holding) < run.world_size else "unknown"
    return Ending(reason, timeout if None in states or processes.RUNNING in states else soon, kind, holding)


def _in_native_code(snapshot: Snapshot, staying: list[int], timeout: float) -> Ending | None:
    """A rank that holds the GIL keeps no deadline. It may be waiting, in a call or in a C library's MPI."""
    records = snapshot.run.records
    mute = [
        rank
        for rank, record in records.items()
        if rank in snapshot.run.silent and record.state.get("process") == processes.RUNNING
        if record.may_use_mpi_unseen or any(call.blocks_now for call in record.calls)
    ]
    if not mute:
        return None
    longest = max(records[rank].state.get("mute_for", 0.0) for rank in mute)
    held_for = min([longest, *(record.state["quiet"] for record in records.values() if "quiet" in record.state)])
    reason = f"no rank makes a call, and native code holds the GIL on {name_ranks(mute)}"
    ranks = [*mute, *sorted(set(records).difference(mute))]
    return Ending(reason, timeout + FOR_NATIVE_CODE, "unknown", ranks, held_for, set(mute).issuperset(staying))


def strands_a_thread(wait: Wait) -> bool:
    """Whether a collective that an exited rank will never join keeps some process from ever ending.

    Python waits at exit for every thread but the daemons, whatever the others do. A request is no proof, since
    another thread than the one that made it may be waiting for it.
    """
    calls = wait.calls.values() if wait.lost and wait.call.kind == layout.COLLECTIVE else ()
    return any(call.blocks and call.waited == call.created and not call.site.get("daemon") for call in calls)


def _is_handling(record: Record) -> bool:
    return bool(record.state.get("handling")) and record.ending.get("how") != "raised" and not record.state.get("stuck")
