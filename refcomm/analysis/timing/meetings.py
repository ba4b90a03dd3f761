"""Sorts calls into meetings: one collective on all of its ranks, or a send with its receive."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from refcomm.analysis import transfers
from refcomm.analysis.evidence import is_uncertain
from refcomm.analysis.queues import needs_every_rank
from refcomm.analysis.timing.pairing import find_sends
from refcomm.analysis.timing.table import DONE, CallTable, Column
from refcomm.records import layout
from refcomm.records.spec import Spec

_FROM_THE_ROOT, _TO_THE_ROOT = ("broadcast", "bcast", "scatter"), ("reduce", "gather")


@dataclass
class Meetings:
    """Columns beside a table's. In a meeting, a row that `needs` cannot end before one that `gives` is created."""

    count: int
    # -1 for a row whose partners are not known.
    number: Column
    # Whether every party to the row's meeting is in the table.
    whole: Column
    gives: Column
    needs: Column
    # For a receive or a probe, the row of its send, or -1.
    send: Column
    peeks: Column

    def forget(self, receives: Column) -> None:
        rows = np.concatenate([receives, self.send[receives]])
        self.number[rows], self.whole[rows], self.send[receives] = -1, False, -1


def find_meetings(table: CallTable) -> Meetings:
    number, whole = np.full(len(table), -1), np.zeros(len(table), bool)
    gives, needs = table.kind == layout.SEND, table.kind == layout.RECV

    usable = np.array([not is_uncertain(table.run, group) for group in table.groups], bool)
    rows = np.flatnonzero((table.kind == layout.COLLECTIVE) & usable[table.group])
    keys = table.group[rows].astype(np.int64) << 44 | table.collective_seq[rows] % (1 << 44)
    _, number[rows], present = np.unique(keys, return_inverse=True, return_counts=True)
    whole[rows] = present[number[rows]] == np.array([len(group.ranks) for group in table.groups])[table.group[rows]]

    checked = ~np.isnan(table.passed)
    gives[checked] = needs[checked] = True
    if len(rows := rows[~checked[rows] & (table.state[rows] == DONE)]):
        calls, like = table.by_fingerprint(rows)
        everyone, source, sink = np.array([_flow(call.spec) for call in calls])[like].T
        gives[rows] = (everyone == 1) | (source == table.rank[rows]) | (sink >= 0)
        needs[rows] = (everyone == 1) | (sink == table.rank[rows]) | (source >= 0)

    send, peeks = find_sends(table)
    receives = np.flatnonzero((send >= 0) & ~peeks)
    number[receives] = number[send[receives]] = len(present) + np.arange(len(receives))
    whole[receives] = whole[send[receives]] = True
    needs &= table.timed & (table.state == DONE)
    return Meetings(len(present) + len(receives), number, whole, gives, needs, send, peeks)


def _flow(spec: Spec) -> tuple[int, int, int]:
    """Whether every rank needs every other; the root that all need; the root that needs all. -1 for no root."""
    op, root = spec.op, spec.root
    if (
        spec.bytes == 0
        or any(0 in shape for shape in (spec.shape or ()))
        or spec.splits is not None
        or spec.to is not None
    ):
        # A library may skip a rank that has nothing to give or to get.
        return 0, -1, -1
    if op.startswith("I"):
        op = op[1:].capitalize()
    if needs_every_rank(op) or transfers.synchronises(spec.replace(op=op)):
        return 1, -1, -1
    if not isinstance(root, int):
        return 0, -1, -1
    op = op.lower()
    return 0, root if op.startswith(_FROM_THE_ROOT) else -1, root if op.startswith(_TO_THE_ROOT) else -1
