"""Decides when a job that can no longer end by itself is to be ended."""

from __future__ import annotations

from refcomm.analysis.waits import Wait
from refcomm.ranks import name_ranks, unfold
from refcomm.records import layout, processes
from refcomm.records.model import Record
from refcomm.watchdog.snapshot import Snapshot

# After a rank has raised: time for the others to reach a call, get the error and start to deal with it.
AFTER_AN_EXCEPTION = 4.0
# After all others have finished: time for a rank that was blamed to arrive and be told.
FOR_A_CULPRIT = 10.0
FOR_A_STOPPED_RANK = 15.0
# For a program that caught the error, to save what it can.
FOR_A_HANDLER = 1800.0

# A rank that was handed an error has made no call since, or has gone on to use other groups.
JUST_CAUGHT, WENT_ON = "caught", "went on"


def pending_end(snapshot: Snapshot, timeout: float, patient: bool = False) -> tuple[str, float] | None:
    """A reason to end the job, and for how many seconds it must hold first. `patient` waits for a stopped rank."""
    run = snapshot.run
    records = run.records
    staying = [rank for rank in range(run.world_size) if rank not in records or not records[rank].state.get("leaving")]
    raised = [rank for rank, record in records.items() if record.ending.get("how") == "raised"]
    stuck = [rank for rank, record in records.items() if record.state.get("stuck")]
    handlers = [rank for rank in staying if rank in records and _is_handling(records[rank])]
    blamed = {
        rank for record in records.values() for text in record.state.get("broken", {}).values() for rank in unfold(text)
    }
    # Ranks that are ready to leave still cannot, if the link to one of them is cut.
    holding = staying or [rank for rank in range(run.world_size) if rank not in snapshot.answered]
    mute = run.silent if staying else set(holding)
    broken = any(record.state.get("broken") for record in records.values())
    if not holding or (len(staying) == run.world_size and not raised and not stuck):
        return None

    if stuck:
        reason, grace = f"{name_ranks(stuck)} cannot be given the error inside a blocking MPI call", 0.0
    elif raised:
        reason, grace = f"{name_ranks(raised)} raised an exception", AFTER_AN_EXCEPTION
    elif broken and all(rank in blamed or rank in mute for rank in holding):
        reason, grace = f"a group has failed, and all but {name_ranks(holding)} have finished", FOR_A_CULPRIT
    elif mute.issuperset(holding):
        # A rank that holds the GIL in a long computation is mute too, and healthy.
        states = [records[rank].state.get("process") if rank in records else None for rank in holding]
        # Without THREAD_MULTIPLE, so is every rank that computes.
        unthreaded = not all(record.state.get("background", True) for record in records.values())
        if processes.RUNNING in states or (unthreaded and None in states):
            return None
        reason = f"all other ranks have finished, and there is no answer from {name_ranks(holding)}"
        grace = timeout if patient or None in states else min(timeout, FOR_A_STOPPED_RANK)
    else:
        return None
    # An exception that has nothing to do with an earlier error is not what those who went on are dealing with.
    if any("culprits" not in records[rank].ending and rank not in blamed for rank in raised):
        handlers = [rank for rank in handlers if records[rank].state["handling"] == JUST_CAUGHT]
    if handlers:
        return f"{reason}, and {name_ranks(handlers)} went on after catching the error", FOR_A_HANDLER
    return reason, grace


def strands_a_thread(wait: Wait) -> bool:
    """Whether a collective that an exited rank will never join keeps some process from ever ending.

    Python waits at exit for every thread but the daemons, whatever the others do. A request is no proof, since
    another thread than the one that made it may be waiting for it.
    """
    calls = wait.calls.values() if wait.lost and wait.call.kind == layout.COLLECTIVE else ()
    return any(call.blocks and call.waited == call.created and not call.site.get("daemon") for call in calls)


def _is_handling(record: Record) -> bool:
    return bool(record.state.get("handling")) and record.ending.get("how") != "raised" and not record.state.get("stuck")
