"""Whom the calls that failed or are still open were waiting for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from refcomm.analysis.diagnosis import wait_graph
from refcomm.analysis.evidence import has_entered, known
from refcomm.analysis.timing.lateness import Timing
from refcomm.analysis.timing.table import FAILED, OPEN
from refcomm.records import layout

_LOOKED_AT = 50_000


def find_awaited(timing: Timing) -> dict[int, Sequence[int]]:
    """The ranks that each such row waited for in vain, where there are any."""
    table, meetings, run = timing.table, timing.meetings, timing.table.run
    graph = wait_graph(run, 0.0)
    holders: dict[tuple[int, int], Sequence[int]] = {}
    for wait in graph.waits:
        ranks = [node for node in graph.targets(wait) if isinstance(node, int)]
        holders |= {(rank, call.id): ranks for rank, call in wait.calls.items()}
    awaited: dict[int, Sequence[int]] = {}
    failed = defaultdict(list)
    for row in np.flatnonzero((table.state == OPEN) | (table.state == FAILED))[-_LOOKED_AT:].tolist():
        rank = int(table.rank[row])
        if table.state[row] == OPEN or run.gaps:
            serial = int(table.entries["serial"][row])
            awaited[row] = holders.get((rank, serial - 1), ())
        elif table.kind[row] == layout.COLLECTIVE:
            failed[int(table.group[row]), int(table.collective_seq[row])].append(row)
        elif not meetings.whole[row] and table.peer[row] >= 0:
            awaited[row] = [int(table.peer[row])]
    for (number, seq), rows in failed.items():
        group = table.groups[number]
        records = ((rank, known(run, rank)) for rank in group.ranks)
        absent = [rank for rank, record in records if record is None or not has_entered(record, group.name, seq)]
        awaited |= dict.fromkeys(rows, absent)
    return {row: ranks for row, ranks in awaited.items() if ranks}
