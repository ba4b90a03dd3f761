"""How the checks speak of one rank's call, which may not have been numbered yet."""

from __future__ import annotations

from typing import NamedTuple

from refcomm.analysis.finding import Finding
from refcomm.records.frames import file_and_line, place
from refcomm.records.layout import COLLECTIVE
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import CallRecord
from refcomm.tracker.sites import Site


class Subject(NamedTuple):
    rank: int
    counters: GroupCounters
    op: str
    site: Site
    # For a collective.
    seq: int | None = None

    @classmethod
    def of(cls, rank: int, call: CallRecord) -> Subject:
        seq = call.seq if call.kind == COLLECTIVE else None
        return cls(rank, call.counters, call.signature.fields["op"], call.site, seq)

    @property
    def name(self) -> str:
        """As in "all_reduce #41 on group 0 (8 ranks)"."""
        return f"{self.op}{f' #{self.seq}' * (self.seq is not None)} on {self.counters.about}"

    def finding(self, kind: str, culprits: list[int], message: str, where: dict[str, str]) -> Finding:
        return Finding(kind, culprits, message, [], self.counters.name, self.seq, self.op, where)

    def misuse(self, field: str, what: str) -> Finding:
        """`what` goes on from "rank 0's Isend at a.py:3"."""
        message = f"rank {self.rank}'s {self.op} at {place(self.site.frame)} {what}."
        finding = self.finding("misuse", [self.rank], message, {str(self.rank): file_and_line(self.site.frame)})
        finding.differs = field
        return finding
