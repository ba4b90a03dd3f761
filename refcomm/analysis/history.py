"""Faults in calls that have ended: collectives that disagreed, and messages that nobody received."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from refcomm.analysis import agreement, wording
from refcomm.analysis.evidence import is_uncertain
from refcomm.analysis.finding import Finding
from refcomm.analysis.messages import last_message, unreceived
from refcomm.analysis.mismatches import compare_collective, compare_message
from refcomm.analysis.near_misses import never_started
from refcomm.records import layout
from refcomm.records.frames import file_and_line, place
from refcomm.records.model import GroupKey, GroupRecord, Record, RecordedCall, Run

_SUSPECTS_IN_A_GROUP = 100
_MISMATCHES_IN_A_GROUP = 3
_MESSAGES_SHOWN = 5


def find_mismatches(run: Run) -> list[Finding]:
    """Each rank's first in a message, and those in collectives, oldest first."""
    found = [
        (receive.created, finding)
        for record in run.records.values()
        for receive, finding in islice(message_mismatches(run, record), 1)
    ]
    return [finding for _, finding in sorted(found + collective_mismatches(run), key=itemgetter(0))]


def collective_mismatches(run: Run) -> list[tuple[int, Finding]]:
    """Align each group's collectives by their number, and compare them. Each comes with its time, oldest first."""
    members: dict[GroupKey, list[Record]] = defaultdict(list)
    found: list[tuple[int, Finding]] = []
    for record in run.records.values():
        for group in record.groups.values():
            members[group.key].append(record)
    for (name, _), records in members.items():
        group = records[0].groups[name]
        reported = 0
        for seq in _suspects(group, records)[:_SUSPECTS_IN_A_GROUP].tolist():
            finding = compare_collective(run, group, seq)
            if finding is None:
                continue
            calls = [call for record in records if (call := record.find_collective(name, seq))]
            found.append((min(call.created for call in calls), finding))
            reported += 1
            if done := sum(call.state == "completed" for call in calls):
                finding.message += f"\n  it completed without an error on {done} of them, whose results may be wrong"
            # Unless the check stopped it, the group is out of step from here on, and the rest are echoes.
            if reported == _MISMATCHES_IN_A_GROUP or any(call.state != "failed" for call in calls):
                break
    return sorted(found, key=itemgetter(0))


def message_mismatches(run: Run, receiver: Record) -> Iterator[tuple[RecordedCall, Finding]]:
    """The sends and receives of a PyTorch job that pair up and differ. refcomm's own calls raise an error at once."""
    if not receiver.watches_pytorch:
        return
    packed = receiver.packed
    rows = packed.take(np.flatnonzero((packed["kind"] == layout.RECV) & (packed["pairing"] > 0)))
    names = {group.pg_id: name for name, group in receiver.groups.items()}
    for pg_id, peer, tag in np.unique(rows[["pg_id", "peer", "tag"]]).tolist():
        sender, name = run.records.get(peer), names.get(pg_id, "")
        if sender is None or name not in sender.groups or is_uncertain(run, receiver.groups[name]):
            continue
        sends = _numbered(sender.message_rows(layout.SEND, name, receiver.rank, tag))
        receives = _numbered(receiver.message_rows(layout.RECV, name, peer, tag))
        _, here, there = np.intersect1d(sends["pairing"], receives["pairing"], return_indices=True)
        _, firsts = np.unique(np.stack([sends["spec"][here], receives["spec"][there]]), axis=1, return_index=True)
        assert sender.decode and receiver.decode
        for index in sorted(firsts):
            send, receive = sender.decode(sends[here[index]]), receiver.decode(receives[there[index]])
            if finding := compare_message(receiver, send, receive):
                yield receive, finding


def _numbered(rows: NDArray[np.void]) -> NDArray[np.void]:
    return rows.compress(rows["pairing"] > 0)


def _suspects(group: GroupRecord, records: list[Record]) -> NDArray[np.int64]:
    """The numbers of the collectives whose fingerprints differ, or whose splits do not balance."""
    alike: dict[Hashable, list[Record]] = defaultdict(list)
    for record in records:
        alike[record.collectives_key(group.name, "fingerprint", "pairing")].append(record)
    # Rings hold different stretches of the sequence, so merge them one by one, in memory for one ring.
    seqs = prints = balances = seen = np.empty(0, np.int64)
    differs = np.empty(0, np.bool_)
    for same in alike.values():
        entries, mine = same[0].packed, same[0].is_collective(group.name)
        own_seqs, own_prints, own_balances = (
            entries[key][mine] for key in ("collective_seq", "fingerprint", "pairing")
        )
        if np.array_equal(own_seqs, seqs):
            at: NDArray[np.intp] | slice = slice(None)
        else:
            merged = np.union1d(seqs, own_seqs)
            old, at = np.searchsorted(merged, seqs), np.searchsorted(merged, own_seqs)
            columns = np.zeros((4, len(merged)), np.int64)
            columns[0, at] = own_prints
            columns[:, old] = prints, balances, seen, differs
            seqs, (prints, balances, seen), differs = merged, columns[:3], columns[3].astype(np.bool_)
        differs[at] |= prints[at] != own_prints
        # The product may wrap round, by a multiple of the modulus.
        balances[at] = (balances[at] + own_balances * len(same)) % agreement.MODULUS
        seen[at] += len(same)
    return seqs.compress(differs | ((balances != 0) & (seen == len(group.ranks))))


def find_unreceived(run: Run) -> list[Finding]:
    """Messages whose receiver finished without taking them."""
    lines: list[str] = []
    where = {}
    first_group = None
    for source, record in run.records.items():
        for (group, target), tags in record.channels.items():
            receiver = run.records.get(target)
            if receiver is None or receiver.ending.get("how") != "finished" or receiver.state.get("broken"):
                continue
            # In an mpi4py program a C library may have taken them, so the receiver looks before it leaves.
            if receiver.identity.get("intercepted") and not receiver.state.get("unreceived"):
                continue
            for tag in tags:
                count = tag != layout.OTHER_TAGS and unreceived(run, group, source, target, tag)
                if not count or count < 0:
                    continue
                if len(lines) < _MESSAGES_SHOWN:
                    first_group = first_group or group
                    site = call.site if (call := last_message(record, layout.SEND, group, target, tag)) else None
                    where[str(source)] = file_and_line(site)
                    what = f"{wording.plural(count, 'message')} with tag {tag} on group {group}"
                    lines.append(f"  rank {source} sent rank {target} {what} at {place(site)}")
                    lines += [f"  {hint}" for hint in never_started(receiver, group, source, tag, sends=False)][:1]
    if not lines:
        return []
    # Whether the send or the missing receive is the mistake, the records cannot say.
    message = "\n".join(["messages were sent and never received.", *map(wording.clip, lines)])
    return [Finding("unmatched_p2p", [], message, group=first_group, op="send", where=where)]
