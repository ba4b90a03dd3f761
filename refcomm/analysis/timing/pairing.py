"""Finds the send that each receive took."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from refcomm.analysis.timing.table import DONE, CallTable, Column
from refcomm.records import layout

# Probes that look at a message and leave it where it is.
_PEEKING = ("probe", "iprobe")
# For a group and a sender: how many messages with each tag a rank has taken.
_Taken = dict[tuple[int, int], dict[int, int]]


def find_sends(table: CallTable) -> tuple[Column, Column]:
    """For each row, the row of the send that it received or probed, or -1; and whether it only probed.

    refcomm's own receives note the sender and the message's number. Those of an mpi4py program or in a dump do not,
    and are numbered here by MPI's rule that messages do not overtake each other.
    """
    sends, peeks = np.full(len(table), -1), np.zeros(len(table), bool)
    sent = np.flatnonzero((table.kind == layout.SEND) & (table.pairing > 0))
    receives = np.flatnonzero((table.kind == layout.RECV) & ((table.pairing > 0) | (table.state == DONE)))
    if not len(sent) or not len(receives):
        return sends, peeks
    numbered = table.pairing[receives] > 0
    _join(table, sent, receives[numbered], sends)
    if len(unnumbered := receives[~numbered]):
        calls, like = table.by_fingerprint(unnumbered)
        peeks[unnumbered] = np.array([call.op.lower() in _PEEKING for call in calls])[like]
        sent = sent[np.argsort(table.peer[sent], kind="stable")]
        ranks, peers = table.rank[unnumbered].astype(np.int64), table.peer[sent].astype(np.int64)
        for rank in np.unique(ranks).tolist():
            own = unnumbered[slice(*np.searchsorted(ranks, [rank, rank + 1]))]
            inbound = sent[slice(*np.searchsorted(peers, [rank, rank + 1]))]
            _count_back(table, rank, own, inbound, sends, peeks)
    return sends, peeks


def _join(table: CallTable, sent: Column, receives: Column, sends: Column) -> None:
    rows = np.concatenate([sent, receives])
    is_send = np.arange(len(rows)) < len(sent)
    rank, peer = table.rank[rows], table.peer[rows]
    ends = np.where(is_send, rank, peer), np.where(is_send, peer, rank)
    keys = (table.pairing[rows], table.tag[rows], *ends, table.group[rows])
    order = np.lexsort(keys)
    same = np.logical_and.reduce([np.diff(key[order]) == 0 for key in keys])
    at = np.flatnonzero(same & is_send[order[:-1]] & ~is_send[order[1:]])
    sends[rows[order[at + 1]]] = rows[order[at]]


def _count_back(table: CallTable, rank: int, receives: Column, sent: Column, sends: Column, peeks: Column) -> None:
    """Walk back from the rank's counters, which is right even if the ring has lost the first calls."""

    def listed(rows: Column, *columns: Column) -> list[tuple[int, ...]]:
        return list(zip(*(column[rows].tolist() for column in columns), strict=True))

    rows = dict(zip(listed(sent, table.group, table.rank, table.tag, table.pairing), sent.tolist(), strict=True))
    wanted = listed(receives, table.group, table.peer, table.tag, peeks)
    taken, senders = _counters(table, rank, {group for group, *_ in wanted})
    # What earlier receives have asked for by name is theirs.
    claimed = Counter((group, peer, tag) for group, peer, tag, peek in wanted if not peek)
    unsure: set[tuple[int, int]] = set()
    following: dict[tuple[int, int], int] = {}
    for row, (group, peer, tag, peek) in zip(receives[::-1].tolist(), reversed(wanted), strict=True):
        if peek:
            send = following.get((group, peer), -1)
            sends[row] = send if send >= 0 and tag in (layout.ANY_TAG, table.tag[send]) else -1
            continue
        claimed[group, peer, tag] -= 1
        options = [
            (rows.get((group, source, own, count), -1), source, own)
            for source in (senders[group] if peer == layout.ANY_SOURCE else (peer,))
            for own, count in _with_tag(taken.get((group, source), {}), tag)
            if count > claimed[group, source, own]
        ]
        sources = {(group, source) for _, source, _ in options}
        if len(sources) > 1:
            # Which sender came first is not on record, and so all their earlier messages have lost their numbers.
            unsure |= sources
            if len(unsure) == len(taken):
                return
        elif options:
            send, source, own = max(options)
            taken[group, source][own] -= 1
            sends[row] = following[group, peer] = -1 if sources <= unsure else send


def _with_tag(counts: dict[int, int], tag: int) -> list[tuple[int, int]]:
    return list(counts.items()) if tag == layout.ANY_TAG else [(tag, counts.get(tag, 0))]


def _counters(table: CallTable, rank: int, groups: set[int]) -> tuple[_Taken, dict[int, list[int]]]:
    numbers = {table.groups[group].name: group for group in groups}
    taken: _Taken = {}
    senders = defaultdict(list)
    for (name, peer), tags in table.run.records[rank].channels.items():
        counts = {tag: received for tag, (_, received) in tags.items() if received}
        if name in numbers and counts and layout.OTHER_TAGS not in counts:
            taken[numbers[name], peer] = counts
            senders[numbers[name]].append(peer)
    return taken, senders
