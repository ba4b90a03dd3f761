"""Finds all sides of one collective or message in the records of a run, and compares them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from refcomm.analysis import agreement, transfers, wording
from refcomm.analysis.evidence import is_uncertain, known
from refcomm.analysis.finding import Finding
from refcomm.analysis.lines import parting_in
from refcomm.analysis.messages import last_message
from refcomm.ranks import unfold
from refcomm.records import layout
from refcomm.records.frames import NO_CALLERS_FILE, file_and_line, place
from refcomm.records.model import GroupRecord, Record, RecordedCall, Run


def compare_collective(run: Run, group: GroupRecord, seq: int) -> Finding | None:
    if is_uncertain(run, group):
        return None
    if seq == 0:
        # Ranks that give PyTorch's new_group different lists each have their own idea of who is in it.
        lists = (run.records[rank].groups.get(group.name, group).ranks for rank in group.ranks if rank in run.records)
        group = replace(group, ranks=tuple(sorted(set(group.ranks).union(*set(lists)))))
    sides, met_in = {}, set()
    for rank in group.ranks:
        record = run.records.get(rank)
        if record and (call := record.find_collective(group.name, seq)):
            exception = record.state.get("exception") if call.is_open else None
            ended = wording.end_of_program(record) if call.site.get("filename") == NO_CALLERS_FILE else None
            sides[rank] = agreement.Side(call.spec, call.site, exception, ended)
            if call.state == "completed" and transfers.synchronises(call.spec):
                met_in.add(call.op)
    if met_in and any(side.spec.op not in met_in for side in sides.values()):
        # That call cannot have ended without the others, so they made it through MPI that is not on record.
        return None
    about = wording.group_text(group.name, group.desc, len(group.ranks))
    if finding := agreement.compare(sides, group.ranks, group.name, about, seq):
        finding.message += parting_in(run, group)
    return finding


def compare_message(receiver: Record, send: RecordedCall, receive: RecordedCall) -> Finding | None:
    field = next((name for name in ("dtype", "shape") if getattr(send.spec, name) != getattr(receive.spec, name)), None)
    if field is None or not (send.spec.op and receive.spec.op):
        return None
    group, sides = receiver.groups[receive.group], {receive.peer: send, receiver.rank: receive}
    about = wording.group_text(group.name, group.desc, len(group.ranks))
    texts = {rank: f"{wording.spec_text(call.spec)} at {place(call.site)}" for rank, call in sides.items()}
    head = f"mismatch in {field} at {wording.call_name(receive)} on {about}."
    where = {str(rank): file_and_line(call.site) for rank, call in sides.items()}
    message = "\n".join([head, *wording.folded_lines(texts)])
    return Finding("mismatch", [receive.peer], message, [], group.name, None, receive.op, where, field, "mismatch")


def compare_receive(run: Run, receiver: Record, receive: RecordedCall) -> Finding | None:
    """For a receive that PyTorch has failed."""
    sender = known(run, receive.peer)
    if receive.kind != layout.RECV or not receive.pairing or sender is None or receive.group not in sender.groups:
        return None
    send = last_message(sender, layout.SEND, receive.group, receiver.rank, receive.tag, pairing=receive.pairing)
    return compare_message(receiver, send, receive) if send else None


def victim_of(run: Run, rank: int) -> Sequence[int] | None:
    """Whom to blame, if a rank ended on refcomm's own error, or on MPI's error for a call that was a mismatch."""
    record = run.records.get(rank)
    if record is None or record.ending.get("how") != "raised":
        return None
    if "culprits" in record.ending:
        return unfold(record.ending["culprits"])
    for call in record.calls:
        has_raised_it = call.state == "failed" and file_and_line(call.site) == record.ending["where"]
        group = record.groups.get(call.group) if has_raised_it and call.kind == layout.COLLECTIVE else None
        if group and (mismatch := compare_collective(run, group, call.collective_seq)):
            return mismatch.culprits
    return None
