"""How far the records of a run can be relied on for what a rank has done, and has not."""

from __future__ import annotations

from itertools import islice

from refcomm.records.model import GroupRecord, Record, Run


def is_intercepted(run: Run) -> bool:
    """Whether the run is that of an unchanged mpi4py or PyTorch program, whose calls cannot be given an error."""
    return any(record.identity.get("intercepted") for record in islice(run.records.values(), 1))


def is_uncertain(run: Run, group: GroupRecord) -> bool:
    """Whether a rank has lost count of the group's collectives."""
    records = filter(None, map(run.records.get, group.ranks)) if is_intercepted(run) else ()
    return any(record.missed or group.name in record.state.get("uncertain", ()) for record in records)


def has_entered(record: Record, group: str, seq: int) -> bool:
    return group in record.groups and record.groups[group].collectives >= seq


def known(run: Run, rank: int) -> Record | None:
    """A rank's record, if it is whole enough to say what the rank has not done."""
    record = run.records.get(rank)
    return None if record is None or record.partial else record
