"""What the timeline and the graph have in common: each rank's part in the verdict, and which ranks are alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from refcomm.analysis import wording
from refcomm.analysis.finding import Finding
from refcomm.analysis.timing.lateness import Timing
from refcomm.analysis.timing.stragglers import Straggler
from refcomm.analysis.timing.table import DONE, FAILED
from refcomm.analysis.timing.unfinished import find_awaited
from refcomm.ranks import fold
from refcomm.records import layout
from refcomm.records.frames import place
from refcomm.records.model import KILLED, SILENT
from refcomm.report.folding import fold_alike

_SINGLED_OUT = 6
_DEEPEST = 3
# A rank that waits for less of the time than this is not held up.
_NOTABLE_SHARE = 0.02
_ENDINGS = {"raised": "raised an exception", "finished": "finished", "crashed": "crashed"}


@dataclass
class Fold:
    """Ranks that are drawn as one."""

    ranks: list[int]
    # "culprit", "straggler" or "".
    role: str
    # The one that stands for them all.
    typical: int

    def name(self, room: int) -> str:
        if len(self.ranks) == 1:
            return f"rank {self.typical}"
        text = fold(self.ranks)
        if len(text) + 6 <= room:
            return f"ranks {text}"
        count = f"{len(self.ranks)} ranks"
        head = text[: max(0, room - len(count) - 3)].rpartition(",")[0]
        return f"{count}: {head},…" if head else count


class Scene:
    def __init__(self, timing: Timing, findings: list[Finding], stragglers: list[Straggler]) -> None:
        table = timing.table
        self.timing, self.size = timing, table.run.world_size
        self.stragglers = [straggler.rank for straggler in stragglers]
        self.roles = dict.fromkeys(self.stragglers, "straggler")
        self.roles |= {rank: "culprit" for finding in findings for rank in finding.culprits if rank < self.size}
        self.shares = timing.per_rank(timing.waited) / max(timing.end - timing.start, 1e-9)
        self.waits = timing.waits()
        # By row. Those that waited in one collective share one list.
        self.awaited = find_awaited(timing)
        # For each rank, the call that it was stuck in or that failed.
        self.stuck: dict[int, int] = {}
        if findings:
            unfinished = np.flatnonzero((table.state != DONE) & ((table.blocked < table.ended) | ~table.timed))
            for row in [*reversed(self.awaited), *unfinished[::-1].tolist()]:
                self.stuck.setdefault(int(table.rank[row]), row)
        self.stalls = {rank: self.awaited[row] for rank, row in self.stuck.items() if row in self.awaited}
        # The members of a group whose calls disagreed, and those among them that differ.
        members = {group.name: group.ranks for group in table.groups}
        self.disputes = [
            (finding.waiting or members.get(finding.group or "", ()), finding.culprits)
            for finding in findings
            if finding.kind == "mismatch" and finding.culprits
        ]
        self.states = [self._state(rank) if findings else "" for rank in range(self.size)]
        self._depths = self._distances()

    def folds(self, most: int, unfolded: int) -> list[Fold]:
        """At most `most` folds, in the order of their ranks. Up to `unfolded` ranks stand alone."""
        alone = set(
            range(self.size) if self.size <= unfolded else self.roles if len(self.roles) <= _SINGLED_OUT else ()
        )
        depths, states, shares = self._depths, self.states, self.shares
        usual = float(np.median(shares))
        likenesses: list[Callable[[int], Hashable]] = [
            lambda rank: (depths.get(rank), states[rank], round(8 * (shares[rank] - usual))),
            lambda rank: (depths.get(rank), states[rank], round(3 * (shares[rank] - usual))),
            lambda rank: (depths.get(rank), states[rank]),
            lambda rank: (depths.get(rank), rank in self.stuck),
            lambda rank: rank in self.stuck,
            lambda rank: None,
        ]
        alike = fold_alike(
            range(self.size),
            lambda rank: rank if rank in alone else self.roles.get(rank),
            likenesses,
            max(most, len(alone)),
        )
        return [
            Fold(ranks, self.roles.get(ranks[0], ""), sorted(ranks, key=lambda rank: shares[rank])[len(ranks) // 2])
            for ranks in alike
        ]

    def state_of(self, ranks: Sequence[int]) -> str:
        states = {self.states[rank] for rank in ranks}
        return states.pop() if len(states) == 1 else "in different places"

    def _state(self, rank: int) -> str:
        table = self.timing.table
        record = table.run.records.get(rank)
        if record is None:
            return "left no record"
        if record.presence in (KILLED, SILENT):
            return "killed" if record.presence == KILLED else "unresponsive"
        if rank in self.stuck:
            call = table.call(row := self.stuck[rank])
            what = wording.call_name(call) if call.kind == layout.COLLECTIVE else call.op
            return f"{what}{' failed' * (int(table.state[row]) == FAILED)} at {place(call.site)}"
        if ending := _ENDINGS.get(record.ending.get("how", "")):
            return ending
        frame = wording.program_frame(record)
        return f"in no call, at {place(frame)}" if frame else "in no call"

    def _distances(self) -> dict[int, int]:
        """How many waits lie between each rank and one that is to blame, up to a limit."""
        depths = dict.fromkeys(self.roles, 0)
        for depth in range(1, _DEEPEST):
            depths = dict.fromkeys(self._held_by(set(depths)), depth) | depths
        return depths

    def _held_by(self, ranks: set[int]) -> list[int]:
        if self.stragglers:
            seconds = np.zeros(self.size)
            for rank, peer, waited in self.waits:
                seconds[rank] += waited * (peer in ranks)
            shares = seconds / (self.timing.end - self.timing.start)
            return np.flatnonzero(shares > np.maximum(_NOTABLE_SHARE, 0.6 * self.shares)).tolist()
        distinct = {id(awaited): awaited for awaited in self.stalls.values()}
        held = {key for key, awaited in distinct.items() if not ranks.isdisjoint(awaited)}
        return [rank for rank, awaited in self.stalls.items() if id(awaited) in held]
