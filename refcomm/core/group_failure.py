"""The errors of a group that is broken, or that a call would break."""

from __future__ import annotations

from sys import _getframe
from typing import TYPE_CHECKING

from refcomm.analysis.finding import Finding
from refcomm.errors import DistBackendError, DistError
from refcomm.ops import MONITORED_BARRIER, NEW_GROUP
from refcomm.ranks import unfold
from refcomm.records.model import place
from refcomm.tracker.failure import local_failure
from refcomm.tracker.sites import is_own
from refcomm.tracker.tracker import CallRecord, Signature

if TYPE_CHECKING:
    from refcomm.core.group import Group


def break_here(group: Group, entry: CallRecord, cause: BaseException) -> None:
    """Break the group for what has gone wrong on this rank, and tell the others."""
    counters, op, from_library = group.counters, entry.signature.spec["op"], is_from_library(cause)
    what = f"{type(cause).__name__}: {cause}".removesuffix(": ")
    if from_library and op == NEW_GROUP.name:
        what += "\n  MPI may be out of communicators; destroy_process_group(group) frees a group's two"
    message = f"{op} on {counters.about} failed on rank {group.tracker.rank} at {place(entry.site.frame)}: {what}"
    culprits = [] if from_library else [group.tracker.rank]
    finding = Finding("transport" if from_library else "unknown", culprits, message, group=counters.name)
    group.watchdog.tell_peers(local_failure(counters.name, "DistBackendError", finding, group.tracker.folder))


def refuse_reentry(group: Group) -> None:
    """A signal handler's call would queue for ever behind the call that the handler has interrupted."""
    turn, frame = group.oldest_collective(), _getframe().f_back
    while frame is not None:
        name = frame.f_code.co_name
        if name in ("shortcut", "run_here", "_advance") and is_own(frame.f_code.co_filename):
            owner = frame.f_locals.get("self") or frame.f_locals.get("group")
            runs_here = turn is None and owner is group and frame.f_locals.get("is_collective", True)
            if runs_here or (owner is turn and turn is not None and turn._lock.locked()):
                raise DistBackendError(
                    f"a collective on {group.counters.about} was called inside another on the same thread, as from a "
                    "signal handler. Let the handler set a flag, and make the call from the program's loop"
                )
        frame = frame.f_back


def broken_error(group: Group, signature: Signature, entered: bool) -> DistError:
    failure, rank = group.counters.failure, group.tracker.rank
    assert failure is not None
    in_barrier = signature.spec["op"] == MONITORED_BARRIER.name and failure.barrier_seq is not None
    lead = "" if entered else f"{group.counters.about} is broken: "
    if rank in unfold(failure.missing) or (not entered and rank in unfold(failure.culprits)):
        lead = f"rank {rank} (this one) came too late, and {group.counters.about} is broken: "
    return failure.to_error(lead, in_barrier)


def is_from_library(error: BaseException) -> bool:
    return type(error).__module__.startswith(("mpi4py", "refcomm.transports"))
