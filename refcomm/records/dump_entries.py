"""One PyTorch dump as a compact table. Descriptions and lines are stored once for all the dumps of a job."""

from __future__ import annotations

import marshal
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refcomm.ops import ROOTED_SHARES
from refcomm.ranks import MAX_WORLD_SIZE
from refcomm.records import layout
from refcomm.records.dump_files import NotADump
from refcomm.records.flight_recorder import OTHER_ENTRIES, TORCH_DTYPES
from refcomm.records.frames import is_surely_users, site_of
from refcomm.records.model import Json
from refcomm.records.spec import Spec

# Beside layout's kinds: the entry that closes a batch of NCCL calls.
BATCH_END = 3
# A call that PyTorch has retired unfinished has timed out or was aborted, at a moment that is not on record.
OPEN, COMPLETED, GIVEN_UP = range(3)

_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
# Ranks may spell one operation in different ways, so each name is reduced to its pattern.
_PATTERNS = {
    "barrier": "barrier",
    "sparse": "sparse_all_reduce",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter")},
}
_NAME = re.compile(r"(?:(\w+):)?(\S*)(?: \d+(?:->|<-)(\d+))?")
_FRAMEWORK = re.compile(r"(^|[/\\])(torch[/\\]|(contextlib|typing_extensions|warnings)\.py$)|^\?\?$|\.(cpp|cc|c|h|so)$")
_DESCRIBING = ("profiling_name", "input_sizes", "output_sizes", "input_dtypes", "output_dtypes")
# Only refcomm's dumps have these.
_DETAILS = ("root", "reduce_op", "label", "peer", "tag")
# What is read of an entry, and what stands in where it is lacking.
_COLUMNS: Json = {
    **dict.fromkeys((*_DESCRIBING, *_DETAILS, "collective_seq_id", "seq_id", "record_id", "call_id", "process_group")),
    **dict.fromkeys(("p2p_seq_id", "op_id", "pg_id", "time_created_ns", "timeout_ms", "retired", "state", "frames"), 0),
    "time_discovered_completed_ns": None,
}
_MAX_ARRAYS, _MAX_AXES = 100_000, 64


@dataclass(frozen=True)
class DumpedCall:
    spec: Spec
    kind: int
    # For a message: the peer as a rank in the group, or as a global one; None where the dump does not say.
    group_peer: int | None = None
    peer: int | None = None
    tag: int = 0


class Catalogue:
    """What the tables' `spec` and `site` columns point to."""

    def __init__(self) -> None:
        self.descriptions: list[DumpedCall] = []
        self.sites: list[Json] = [{}]
        self._described: dict[bytes, int] = {}
        self._placed: dict[Hashable, int] = {}

    def absorb(self, other: Catalogue, tables: Iterable[Table]) -> None:
        """Take in another catalogue, and point its tables at this one."""
        specs = [
            _intern(self._described, self.descriptions, *item)
            for item in zip(other._described, other.descriptions, strict=True)
        ]
        sites = [
            0,
            *(_intern(self._placed, self.sites, *item) for item in zip(other._placed, other.sites[1:], strict=True)),
        ]
        for table in tables:
            table.rows["spec"], table.rows["site"] = (
                np.take(specs, table.rows["spec"]),
                np.take(sites, table.rows["site"]),
            )

    def describe(self, row: tuple[Any, ...]) -> int:
        key = marshal.dumps(row)
        known = self._described.get(key)
        return _intern(self._described, self.descriptions, key, _description(*row)) if known is None else known

    def place(self, frames: Any) -> int:
        """The user's frame, or else the innermost outside PyTorch."""
        if not frames:
            return 0
        callers = []
        for frame in frames:
            if not _is_framework(name := frame["filename"]):
                callers.append((name, frame["line"], frame.get("name")))
                if is_surely_users(name):
                    break
        key = tuple(callers or [(frames[0]["filename"], frames[0]["line"], frames[0].get("name"))])
        if key not in self._placed:
            stack = [
                {"filename": _text(file), "line": int(line), "name": name and _text(name)} for file, line, name in key
            ]
            self.sites.append(site_of(stack))
            self._placed[key] = len(self.sites) - 1
        return self._placed[key]


def _intern(numbers: dict[Any, int], items: list[Any], key: Hashable, item: object) -> int:
    if key not in numbers:
        numbers[key] = len(items)
        items.append(item)
    return numbers[key]


@dataclass
class Table:
    """In `rows`, `pg_id` indexes `groups`, `failed` is a state, and `waited` is the timeout in nanoseconds."""

    rows: NDArray[np.void]
    # Each group's name and description. A name that starts with "?" means nothing to other ranks.
    groups: list[tuple[str, str]]
    members: dict[str, tuple[int, ...]]
    # How many collectives each group has had, where the dump says so apart from its entries.
    counts: dict[str, int]
    wrapped: bool
    single_counter: bool
    has_frames: bool
    # By the rank's own `pg_id`, the numbers of the last calls that were queued and completed.
    status: dict[int, tuple[int, int]]
    pg_ids: dict[str, int]
    # Whether completed calls are left out, as with `onlyActive=True`.
    only_active: bool
    # The serial of the last call that is known to have completed.
    last_completed: int
    # The groups whose `pg_id` is taken from other ranks.
    guessed: set[str] = field(default_factory=set)


def tabulate(dump: Json, catalogue: Catalogue) -> Table:
    try:
        return _tabulate(dump, catalogue)
    except KeyError as error:
        raise NotADump(f"an entry lacks {error}") from error
    except (AttributeError, IndexError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise NotADump(f"malformed contents: {str(error)[:100]}") from error


def _tabulate(dump: Json, catalogue: Catalogue) -> Table:
    version = dump["version"]
    if not isinstance(version, (str, int, float)) or str(version).strip().partition(".")[0] not in ("1", "2"):
        shown = repr(version[:20]) if isinstance(version, str) else f"of type {type(version).__name__}"
        raise NotADump(f"format version {shown}, and refcomm reads 1.x and 2.x")
    entries = dump.get("entries") or []
    if exported := OTHER_ENTRIES in dump:
        entries = sorted([*entries, *dump[OTHER_ENTRIES]], key=itemgetter("call_id"))
    first = entries[0] if entries else {}

    # One pass for all columns, since a dump is larger than the processor's cache.
    keys = [key for key in _COLUMNS if key in first]
    try:
        values: list[Any] = list(map(itemgetter(*keys, *keys[:1]), entries)) if keys else []
    except KeyError:
        values = [[entry.get(key, _COLUMNS[key]) for key in keys] for entry in entries]
    columns = dict(zip(keys, zip(*values, strict=True), strict=False))

    def column(key: str) -> Sequence[Any]:
        return columns.get(key) or [_COLUMNS[key]] * len(entries)

    single_counter = "seq_id" in first and "collective_seq_id" not in first
    rows = np.zeros(len(entries), layout.ENTRY)
    rows["collective_seq"] = columns["seq_id" if single_counter else "collective_seq_id"] if entries else 0
    ids = column("call_id" if exported else "record_id") if "record_id" in first else range(len(entries))
    rows["serial"] = np.array(ids, np.int64) + 1
    rows["p2p_seq"], rows["op_id"] = column("p2p_seq_id"), column("op_id")
    rows["created"] = column("time_created_ns")
    rows["ended"] = [moment or 0 for moment in column("time_discovered_completed_ns")]
    rows["waited"] = np.array(column("timeout_ms"), np.int64) * 1_000_000
    describing = map(column, _DESCRIBING + _DETAILS * ("root" in first))
    rows["spec"] = list(map(catalogue.describe, zip(*describing, strict=True)))
    rows["site"] = list(map(catalogue.place, column("frames")))

    if "process_group" in first:
        named = list(map(tuple, column("process_group")))
    else:
        named = [(f"?{pg_id}", "") if pg_id else ("0", "default_pg") for pg_id in map(int, column("pg_id"))]
    index = {group: number for number, group in enumerate(dict.fromkeys(named))}
    rows["pg_id"] = list(map(index.__getitem__, named))
    groups = [(_text(name), _text(desc) or "undefined") for name, desc in index]

    completed = np.array([state == "completed" for state in column("state")], bool)
    retired = np.array(column("retired"), bool)
    specs, spec_of_row = np.unique(rows["spec"], return_inverse=True)
    descriptions = [catalogue.descriptions[spec] for spec in specs]
    rows["kind"] = np.array([description.kind for description in descriptions], np.uint8)[spec_of_row]
    # Gloo never reports a state, so all that it has retired counts as completed.
    gloo = np.array([description.spec.backend == "gloo" for description in descriptions], bool)[spec_of_row]
    rows["failed"] = np.where(completed | (retired & gloo), COMPLETED, np.where(retired, GIVEN_UP, OPEN))

    wrapped = bool(len(rows)) and int(rows["serial"][0] if "record_id" in first else rows["collective_seq"][0]) > 1
    members, counts = _configuration(dump)
    # Gloo's counters take in calls that it does not record.
    status = {} if gloo.any() else _status(dump)
    pg_ids = {_text(name): int(pg_id) for (name, _), pg_id in dict(zip(named, column("pg_id"), strict=True)).items()}
    serials, done = rows["serial"], rows["failed"] == COMPLETED
    after_gaps = serials[1:][np.diff(serials) > 1]
    has_completed = len(after_gaps) > 0 or any(last > 0 for _, last in status.values())
    only_active = has_completed and not done.any() and not exported and not gloo.any()
    last_completed = int((after_gaps - 1 if only_active else serials[done]).max(initial=0))
    if only_active and len(rows):
        queued, last = status.get(int(column("pg_id")[-1]), (0, -1))
        if queued == last or sum(queued for queued, _ in status.values()) > serials[-1]:
            last_completed = int(serials[-1]) + 1
    known = (wrapped or only_active, single_counter, bool(rows["site"].any()))
    return Table(rows, groups, members, counts, *known, status, pg_ids, only_active, last_completed)


def _status(dump: Json) -> dict[int, tuple[int, int]]:
    """In JSON the numbers are strings."""
    status = {}
    for pg_id, counters in (dump.get("pg_status") or {}).items():
        queued, last = (np.int64(counters.get(f"last_{stage}_collective", 0)) for stage in ("enqueued", "completed"))
        status[int(pg_id)] = max(0, int(queued)), max(0, int(last))
    # Under TORCH_NCCL_BLOCKING_WAIT nothing is counted.
    return status if any(queued for queued, _ in status.values()) else {}


def _configuration(dump: Json) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    config = dump.get("pg_config") or {}
    members, counts = {}, {}
    for key, group in config.items() if isinstance(config, dict) else ((item["name"], item) for item in config):
        ranks = group.get("ranks", "")
        members[_text(key)] = _ranks(ranks if isinstance(ranks, str) else " ".join(str(int(rank)) for rank in ranks))
        if "collectives" in group:
            counts[_text(key)] = int(group["collectives"])
    return members, counts


@cache
def _ranks(text: str) -> tuple[int, ...]:
    ranks = tuple(map(int, re.findall(r"\d+", text)))
    if len(ranks) > MAX_WORLD_SIZE or max(ranks, default=0) >= MAX_WORLD_SIZE:
        raise ValueError(f"a group has ranks beyond the limit of {MAX_WORLD_SIZE}")
    return ranks


def _description(name: Any, ins: Any, outs: Any, in_dtypes: Any, out_dtypes: Any, *details: Any) -> DumpedCall:
    if name is None:
        raise KeyError("profiling_name")
    match = _NAME.match(_text(name))
    assert match is not None
    backend, spelled, group_peer = match.groups()
    squashed = spelled.lower().replace("_", "")
    op = next((pattern for part, pattern in _PATTERNS.items() if part in squashed), spelled)
    inputs, outputs = _shapes(ins), _shapes(outs)
    if op == "scatter" and _as_share(inputs) <= _as_share(outputs) and not details:
        # NCCL records a scatter's sides the other way round.
        inputs, outputs, in_dtypes, out_dtypes = outputs, inputs, out_dtypes, in_dtypes
    spec = Spec(op=op, backend=backend, inputs=inputs, outputs=outputs)
    if backend not in ("gloo", "mpi", "ucc") and not details:
        spec.queued = True
    root, reduce_op, label, peer, tag = details or (None,) * 5
    spec.root, spec.reduce_op, spec.label = root and int(root), reduce_op and _text(reduce_op), label and _text(label)

    # Off the root, the other side of a gather or a scatter is absent, or a placeholder.
    is_receive = spelled.startswith("recv") or (spelled == "sendrecv" and not inputs)
    receives = op in ("scatter", "reduce_scatter") or is_receive
    own, whole, dtypes = (outputs, inputs, out_dtypes) if receives else (inputs, outputs, in_dtypes)
    if op in ROOTED_SHARES and details and len(set(counts := [*map(math.prod, whole)])) > 1:
        spec.splits = counts
    if op in ("scatter", "reduce_scatter") and (len(inputs) != 1 or inputs == [[0]]):
        spec.inputs = []
    # A batch of mixed calls has only one of them on record, and NCCL's barrier is an all_reduce of a scratch array.
    if op != "barrier" and spelled != "coalesced" and own:
        if dtypes:
            spec.dtype = _DTYPES.get(_text(dtypes[0]), _text(dtypes[0]))
        # With uneven shares, what all ranks have in common is the list of them.
        uneven = op in ("all_gather", "reduce_scatter") and len(own) == 1 and len(set(map(math.prod, whole))) > 1
        if op not in ("all_to_all", "sparse_all_reduce", "exact_sum"):
            spec.shape = [[math.prod(shape)] for shape in (whole if uneven else own)]

    if spelled.startswith(("send", "recv")):
        kind = layout.RECV if is_receive else layout.SEND
        peer = int(peer) if peer is not None else layout.ANY_SOURCE if details and kind == layout.RECV else None
        return DumpedCall(spec, kind, int(group_peer) if group_peer else None, peer, int(tag or 0))
    return DumpedCall(spec, BATCH_END if spelled == "coalesced" else layout.COLLECTIVE)


def _as_share(side: list[list[int]]) -> tuple[bool, bool, int]:
    """Of a scatter's two sides, this is less for the rank's own share than for the root's list or its placeholder."""
    elements = sum(map(math.prod, side))
    return len(side) != 1, elements == 0, elements


def _shapes(shapes: Any) -> list[list[int]]:
    if len(shapes or ()) > _MAX_ARRAYS or any(len(shape) > _MAX_AXES for shape in shapes or ()):
        raise ValueError(f"an entry has more than {_MAX_ARRAYS} arrays, or an array more than {_MAX_AXES} axes")
    return [[np.int64(length).item() for length in shape] for shape in shapes or ()]


def _text(value: object) -> str:
    if not isinstance(value, (str, int)):
        raise TypeError(f"expected text, got a {type(value).__name__}")
    return str(value)[-400:]


@cache
def _is_framework(filename: str) -> bool:
    return bool(_FRAMEWORK.search(filename))
