"""The counters of one group on one rank. They live outside the ring, so a wrapped ring still aligns."""

from __future__ import annotations

from collections.abc import Sequence

from refcomm.analysis.wording import group_text
from refcomm.ranks import fold
from refcomm.records import layout
from refcomm.records.model import Json
from refcomm.records.writer import RecordWriter
from refcomm.tracker.failure import Failure

# Rows that single tags may not take, so that groups and whole peers always find one.
_RESERVED_ROWS = 4096


class GroupCounters:
    __slots__ = (
        *("_channels", "_reserve", "_writer", "about", "closed", "collectives", "entry", "failure", "incomplete"),
        *("messages", "name", "operations", "pg_id", "ranks", "row", "rows", "timeout"),
    )

    def __init__(
        self,
        writer: RecordWriter,
        world_size: int,
        pg_id: int,
        name: str,
        desc: str,
        ranks: Sequence[int],
        timeout: float,
    ) -> None:
        self._writer = writer
        self._reserve = _RESERVED_ROWS + world_size
        self._channels: dict[tuple[int, int], int] = {}
        self.pg_id = pg_id
        self.name = name
        self.ranks = ranks
        self.timeout = timeout
        self.about = group_text(name, desc, len(ranks))
        self.entry: Json = {"name": name, "desc": desc[:200], "pg_id": pg_id, "ranks": fold(ranks), "timeout": timeout}
        self.collectives = self.messages = self.operations = 0
        self.closed = self.incomplete = False
        self.failure: Failure | None = None
        self.rows: list[int] = []
        self.row = self._new_row(layout.COLLECTIVES, 0)

    def count_message(self, peer: int, tag: int, word: int) -> int:
        """Add one to a channel's sent or received. Returns the new count, or 0 if the tag has no counter of its own."""
        row = self._channels.get((peer, tag))
        own = row is not None
        if row is None:
            # Once a peer's tags are pooled, a new row would miss that tag's earlier messages.
            row = self._channels.get((peer, layout.OTHER_TAGS))
        if row is None:
            own = self._writer.counters_left > self._reserve
            key = (peer, tag if own else layout.OTHER_TAGS)
            row = self._channels[key] = self._new_row(*key)
        words = self._writer.words
        words[row + word] = count = words[row + word] + 1
        return count if own else 0

    def channel_row(self, peer: int, tag: int) -> int | None:
        """Where a channel's counters are, if it has its own."""
        row = self._channels.get((peer, tag))
        return None if row == layout.SPARE_ROW else row

    def _new_row(self, peer: int, tag: int) -> int:
        if not self._writer.counters_left:
            self.incomplete = True
            return layout.SPARE_ROW
        self.rows.append(self._writer.add_counter(self.pg_id, peer, tag))
        return self.rows[-1]
