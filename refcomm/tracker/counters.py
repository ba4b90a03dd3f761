"""The counters of one group on one rank. They live outside the ring, so a wrapped ring still aligns."""

from __future__ import annotations

from collections.abc import Sequence

from refcomm.analysis.wording import group_text
from refcomm.ranks import fold
from refcomm.records import layout
from refcomm.tracker.failure import Failure
from refcomm.tracker.line_history import LineHistory


class GroupCounters:
    __slots__ = (
        *("about", "channels", "closed", "collectives", "desc", "failure", "lines", "messages", "name"),
        *("operations", "pg_id", "ranks", "row", "timeout"),
    )

    def __init__(self, pg_id: int, name: str, desc: str, ranks: Sequence[int], timeout: float) -> None:
        self.pg_id = pg_id
        self.name = name
        self.desc = desc[:200]
        self.ranks = ranks
        self.timeout = timeout
        self.about = group_text(name, desc, len(ranks))
        self.collectives = self.messages = self.operations = 0
        self.lines = LineHistory()
        self.closed = False
        self.failure: Failure | None = None
        # Where the record counts the collectives, and the messages of each peer and tag.
        self.row = layout.SPARE_ROW
        self.channels: dict[tuple[int, int], int] = {}

    def listing(self) -> bytes:
        """The group as the record's table of groups has it."""
        about = {"name": self.name, "desc": self.desc, "pg_id": self.pg_id, "ranks": fold(self.ranks)}
        return layout.encode(about | {"timeout": self.timeout, "closed": self.closed})
