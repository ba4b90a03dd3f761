"""A record as the analysis sees it, whether it came from a file or from a live peer."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refcomm.clock import seconds_run
from refcomm.ranks import fold, name_ranks, unfold
from refcomm.records import layout
from refcomm.records.packed import PackedEntries
from refcomm.records.spec import Spec

Json = dict[str, Any]

# Whether a rank kept up with the others to the end of the record, fell silent, or died before them.
ALIVE, SILENT, KILLED = "alive", "silent", "killed"
# What holds the threads of a process whose program has ended: each other, locks without a timeout, or any other waits.
BY_EACH_OTHER, BY_LOCKS, BY_WAITS = "each other", "locks", "waits"
# A rank that was handed an error has made no call since, or has gone on to use other groups.
JUST_CAUGHT, WENT_ON = "caught", "went on"


@dataclass(slots=True)
class RecordedCall:
    """One entry. Times are nanoseconds since the run's start, so that they compare across hosts."""

    id: int
    group: str
    kind: int
    mode: int
    state: str
    collective_seq: int
    p2p_seq: int
    op_id: int
    peer: int
    tag: int
    # For a message, its number among those with the same sender, receiver and tag; 0 if not known.
    pairing: int
    # Whether a receive took any source or any tag. `peer` and `tag` are then those of the message that it got.
    wildcard: bool
    created: int
    started: int | None
    ended: int | None
    waited: int
    spec: Spec
    site: Json

    @property
    def op(self) -> str:
        return str(self.spec.op or ("collective", "send", "recv")[self.kind])

    @property
    def is_open(self) -> bool:
        return self.state in ("scheduled", "started")

    @property
    def blocks(self) -> bool:
        return self.mode in (layout.BLOCKED, layout.BOUNDED)

    @property
    def blocks_now(self) -> bool:
        """Whether a thread is waiting in it."""
        return self.is_open and self.blocks


_plain_fields: Callable[[RecordedCall], Any] = attrgetter(*(item.name for item in fields(RecordedCall)[:-2]))


class GroupKey(NamedTuple):
    """PyTorch gives one name to the groups that ranks make at the same point of a program, whoever is in them."""

    name: str
    ranks: tuple[int, ...]

    def __hash__(self) -> int:
        # To hash every member for every member would take time in the square of a group's size.
        return hash((self.name, self.ranks[:2], len(self.ranks)))


@dataclass(slots=True)
class GroupRecord:
    name: str
    desc: str
    pg_id: int
    ranks: tuple[int, ...]
    timeout: float
    closed: bool = False
    collectives: int = 0

    @property
    def key(self) -> GroupKey:
        return GroupKey(self.name, self.ranks)


@dataclass
class Record:
    """What one rank did. `state` holds what changes rarely: its ending, its stack, verdicts."""

    identity: Json
    state: Json = field(default_factory=dict)
    heartbeat: int = 0
    calls_made: int = 0
    # Not 0 if the rank has made MPI calls that are not on record, so that its counters prove nothing.
    missed: int = 0
    groups: dict[str, GroupRecord] = field(default_factory=dict)
    # (group, peer) -> tag -> (sent, received)
    channels: dict[tuple[str, int], dict[int, tuple[int, int]]] = field(default_factory=dict)
    # The open calls and the last few, oldest first.
    calls: list[RecordedCall] = field(default_factory=list)
    # For each group, the lines of its collectives, as `lines.pack` gives their pages.
    lines: dict[str, list[Any]] = field(default_factory=dict)
    # The JSON of its totals, which few readers need; and the host monitor's samples. Records before 1.6 have neither.
    totals: bytes = b""
    usage: Json = field(default_factory=dict)
    presence: str = ALIVE
    # What was unreadable. A record with `partial` set lacks counters or entries, and proves nothing.
    damage: list[str] = field(default_factory=list)
    partial: bool = False
    # The whole ring, oldest first, and the means to decode one row. A live peer sends neither.
    packed: PackedEntries = field(default_factory=PackedEntries)
    decode: Callable[[np.void], RecordedCall] | None = None

    @property
    def entries(self) -> NDArray[np.void]:
        """The whole ring, unpacked anew on each use."""
        return self.packed.take(np.arange(len(self.packed)))

    @entries.setter
    def entries(self, rows: NDArray[np.void]) -> None:
        self.packed = PackedEntries(rows)

    @property
    def rank(self) -> int:
        return int(self.identity["rank"])

    @property
    def ending(self) -> Json:
        return self.state.get("ending") or {}

    @property
    def death(self) -> Json:
        """How the process ended, if its host monitor saw it die."""
        return self.state.get("death") or {}

    @property
    def has_exited(self) -> bool:
        return self.ending.get("how") in ("finished", "raised") or self.has_aborted

    @property
    def has_aborted(self) -> bool:
        """Whether the program ended the rank on the spot. Where refcomm has ended the job, there is no `by`."""
        return self.ending.get("how") == "aborted" and "by" in self.ending

    @property
    def watches_pytorch(self) -> bool:
        """Whether its calls are those of PyTorch's own backend, alone or beside mpi4py's."""
        return "torch_timeout" in self.state

    @property
    def may_use_mpi_unseen(self) -> bool:
        return bool(self.identity.get("intercepted") and not self.identity.get("torch"))

    @property
    def waits_with_the_gil(self) -> bool:
        """Whether a compiled library waits in a call and has kept the GIL, so that the rank cannot speak."""
        return any(call.blocks_now and call.site.get("holds_gil") for call in self.calls)

    @property
    def failed_call(self) -> int | None:
        """The id of the call that PyTorch has failed. It stays open until a later one completes."""
        return self.state.get("failed", {}).get("call")  # type: ignore[no-any-return]

    def age(self, call: RecordedCall) -> float:
        """Seconds for which a call had been waited for when the rank last gave a sign of life, pauses aside."""
        return seconds_run(call.waited, self.heartbeat, self.state.get("pauses", ()))

    def is_diverted(self, call: RecordedCall) -> bool:
        """Whether a call's thread was running the program's code inside it, such as a signal handler."""
        return call.id in self.state.get("diverted", ())

    def find_collective(self, group: str, seq: int) -> RecordedCall | None:
        for call in self.calls:
            if call.kind == layout.COLLECTIVE and call.collective_seq == seq and call.group == group:
                return call
        if self.decode is None or group not in self.groups:
            return None
        found = np.flatnonzero(self.is_collective(group) & (self.packed["collective_seq"] == seq))
        return next(iter(self.calls_at(found[:1])), None)

    def calls_at(self, indices: NDArray[np.intp]) -> list[RecordedCall]:
        """By their places in the ring."""
        return list(map(self.decode, self.packed.take(indices))) if self.decode and len(indices) else []

    def is_collective(self, group: str) -> NDArray[np.bool_]:
        """For each entry, whether it is one of a group's collectives."""
        return np.asarray(
            (self.packed["kind"] == layout.COLLECTIVE) & (self.packed["pg_id"] == self.groups[group].pg_id)
        )

    def collectives_key(self, group: str, *fields: str) -> Hashable:
        """Equal only for ranks whose collectives on a group have the same numbers and `fields`."""
        return self.groups[group].pg_id, self.packed.key("kind", "pg_id", "collective_seq", *fields)

    def message_rows(self, kind: int, group: str, peer: int, tag: int) -> NDArray[np.void]:
        rows = self.packed.take(np.flatnonzero((self.packed["kind"] == kind) & (self.packed["peer"] == peer)))
        return rows.compress((rows["tag"] == tag) & (rows["pg_id"] == self.groups[group].pg_id))

    def to_json(self) -> Json:
        return {
            "identity": self.identity,
            "state": self.state,
            "heartbeat": self.heartbeat,
            "calls_made": self.calls_made,
            "missed": self.missed,
            "presence": self.presence,
            "partial": self.partial,
            "lines": self.lines,
            "usage": self.usage if self.death else {},
            "groups": [
                [g.name, g.desc, g.pg_id, fold(g.ranks), g.timeout, g.closed, g.collectives]
                for g in self.groups.values()
            ],
            "channels": [[*key, list(tags.items())] for key, tags in self.channels.items()],
            "calls": [[*_plain_fields(call), vars(call.spec), call.site] for call in self.calls],
        }

    @classmethod
    def from_json(cls, data: Json) -> Record:
        decoded: Json = {
            "groups": {row[0]: GroupRecord(*row[:3], unfold(row[3]), *row[4:]) for row in data["groups"]},  # type: ignore[call-arg]
            "channels": {
                (group, peer): {tag: tuple(counts) for tag, counts in tags} for group, peer, tags in data["channels"]
            },
            "calls": [RecordedCall(*row, spec=Spec(**spec), site=site) for *row, spec, site in data["calls"]],  # type: ignore[misc]
        }
        return cls(**(data | decoded))


@dataclass
class Gaps:
    """What a run that was read from PyTorch's dumps does not show."""

    # For a rank, why it cannot be blamed for being absent.
    doubts: dict[int, str] = field(default_factory=dict)
    # Groups whose members are not on record.
    unlisted: list[str] = field(default_factory=list)
    # What keeps the run from being called healthy, and the ranks that it is true of.
    loose_ends: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class Run:
    """The records of one run. A rank whose record is lacking is absent from `records`."""

    world_size: int
    records: dict[int, Record]
    # Whether the job has ended, so that no wait in it can still be served.
    over: bool = False
    # Ranks that were asked and did not answer.
    silent: set[int] = field(default_factory=set)
    # What could not be read or known.
    notes: list[str] = field(default_factory=list)
    # Set if the records were made from PyTorch's dumps.
    gaps: Gaps | None = None

    def all_notes(self) -> list[str]:
        """`notes`, and the damage that has been found so far. Ask last, since most calls are decoded on demand."""
        damaged: dict[str, list[int]] = {}
        for rank, record in self.records.items():
            for what in record.damage:
                damaged.setdefault(what, []).append(rank)
        return self.notes + [f"{name_ranks(ranks)}: {what}" for what, ranks in damaged.items()]
