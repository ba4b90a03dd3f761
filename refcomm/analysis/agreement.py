"""What must agree across the ranks of one collective, and who is at fault when it does not.

A call is described by a spec, a JSON object. The fingerprint of equal specs is equal, and comparing it is
all that a healthy job pays. Where fingerprints differ, `compare` decides.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from refcomm.analysis import transfers, wording
from refcomm.analysis.finding import Finding
from refcomm.ranks import name_ranks
from refcomm.records.model import Json, place

MODULUS = 1 << 61
_FIELDS = ("op", "label", "dtype", "root", "reduce_op", "splits", "shape", "ranks", "group_backend")
_PAIRS_SHOWN = 3


def digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "little") % MODULUS


def fingerprint(spec: Json) -> int:
    return digest(*(spec.get(key) for key in (*_FIELDS, "backend", "by_ucc_pointer", "rides")))


def balance(spec: Json, rank: int) -> int:
    """For an uneven all_to_all, a number that sums to zero over the group if all pairs agree."""
    sent = sum(digest(rank, peer, count) for peer, count in enumerate(spec.get("sends", ())))
    expected = sum(digest(peer, rank, count) for peer, count in enumerate(spec.get("expects", ())))
    sent += sum(digest(rank, peer, dtype, size) for peer, dtype, _, size in spec.get("to", ()))
    expected += sum(digest(peer, rank, dtype, size) for peer, dtype, _, size in spec.get("from", ()))
    # A rank whose own two buffers differ upsets the balance alone.
    return (sent - expected + (digest(rank) if "other_buffer" in spec else 0)) % MODULUS


@dataclass
class Side:
    """One rank's view of a collective."""

    spec: Json
    site: Json


def compare(sides: Mapping[int, Side], members: Sequence[int], group: str, about: str, seq: int) -> Finding | None:
    """The first difference among `sides`, by global rank. `about` names the group in the message."""
    specs = {rank: side.spec for rank, side in sides.items() if side.spec and not side.spec.get("abridged")}
    if len(specs) < 2:
        return None
    uneven = any("splits" in spec or "sends" in spec for spec in specs.values())
    is_mpi4py = any(transfers.is_typed(spec) for spec in specs.values())
    for field in _FIELDS:
        if is_mpi4py and field in ("dtype", "splits", "shape"):
            culprits, lines = _compare_typed(specs, sides, field, members)
        elif field == "splits" and any("sends" in spec for spec in specs.values()):
            culprits, lines = _compare_pairs(specs, sides, members)
        elif field == ("shape" if uneven else "splits"):
            continue
        else:
            culprits, lines = _compare_values(specs, sides, _value_of(field, len(members)), field, members)
        if lines:
            op = Counter(spec["op"] for spec in specs.values()).most_common(1)[0][0]
            name = "backend" if field == "group_backend" else field
            blame = f"; {name_ranks(culprits)} {'differs' if len(culprits) == 1 else 'differ'}" if culprits else ""
            what = "count" if is_mpi4py and field in ("splits", "shape") else name
            head = f"mismatch in {what} at {'collective' if field == 'op' else op} #{seq} on {about}{blame}."
            shown = [*culprits[:64], *[rank for rank in specs if rank not in set(culprits[:64])][:8]]
            where = {str(rank): place(sides[rank].site) for rank in shown}
            message = "\n".join([head, *lines])
            return Finding("mismatch", culprits, message, [], group, seq, op, where, name, proof="mismatch")
    return None


def _compare_typed(
    specs: dict[int, Json], sides: Mapping[int, Side], field: str, members: Sequence[int]
) -> tuple[list[int], list[str]]:
    value_of: Callable[[Json], object] = transfers.compared_type if field == "dtype" else lambda spec: spec.get("bytes")
    even = {rank: spec for rank, spec in specs.items() if value_of(spec) is not None}
    if even and field != "splits" and (found := _compare_values(even, sides, value_of, field, members))[1]:
        return found
    counted = {rank: spec for rank, spec in specs.items() if "splits" in spec}
    if field == "splits" and (even or counted):
        return _compare_values(counted, sides, operator.itemgetter("splits"), field, members) if counted else ([], [])
    pairs = transfers.disputes(specs, members, field)
    lines = [
        f"  rank {source} sends {sent} to rank {target} at {place(sides[source].site)}, "
        f"which expects {expected} at {place(sides[target].site)}"
        for source, target, sent, expected in pairs[:_PAIRS_SHOWN]
    ]
    return _blame_pairs([pair[:2] for pair in pairs], lines, members)


def _value_of(field: str, size: int) -> Callable[[Json], object]:
    if field == "splits":
        return lambda spec: spec.get("splits") or [math.prod(spec["shape"][0])] * size
    return lambda spec: spec.get(field)


def _compare_values(
    specs: dict[int, Json],
    sides: Mapping[int, Side],
    value_of: Callable[[Json], object],
    field: str,
    members: Sequence[int],
) -> tuple[list[int], list[str]]:
    camps = defaultdict(list)
    for rank, spec in specs.items():
        camps[repr(value_of(spec))].append(rank)
    if len(camps) == 1:
        return [], []
    ordered = sorted(camps.values(), key=len)
    # The largest camp is right only if the ranks whose view is not known could not change that.
    decided = len(ordered[-1]) > len(ordered[-2]) + len(members) - len(specs)
    culprits = sorted(rank for camp in ordered[:-1] for rank in camp) if decided else []
    texts = {}
    for camp in (ordered[0], ordered[-1], *ordered[1:-1]):
        for rank in camp:
            spec = specs[rank]
            detail = {"splits": " with element counts {}", "group_backend": " with backend {}"}.get(field, "")
            detail = wording.clip(detail.format(value_of(spec)))
            texts[rank] = f"{wording.spec_text(spec)}{detail} at {place(sides[rank].site)}"
    lines = wording.folded_lines(texts)
    if field == "shape" and len(specs[ordered[0][0]]["shape"]) > 1:
        lines.append(_first_odd_array(specs[ordered[0][0]], specs[ordered[-1][0]]))
    return culprits, lines


def _first_odd_array(one: Json, other: Json) -> str:
    for index, (mine, theirs) in enumerate(zip(one["shape"], other["shape"], strict=False)):
        if mine != theirs:
            return f"  the first difference is in array {index}: {mine} against {theirs}"
    return f"  one side has {len(one['shape'])} arrays, the other {len(other['shape'])}"


def _compare_pairs(
    specs: dict[int, Json], sides: Mapping[int, Side], members: Sequence[int]
) -> tuple[list[int], list[str]]:
    def counts(spec: Json, key: str) -> list[int]:
        return list(spec.get(key) or [math.prod(spec["shape"][0]) // len(members)] * len(members))

    present = [(index, rank) for index, rank in enumerate(members) if rank in specs]
    sends = {rank: counts(specs[rank], "sends") for _, rank in present}
    expects = {rank: counts(specs[rank], "expects") for _, rank in present}
    pairs = [
        (source, target, sends[source][j], expects[target][i])
        for i, source in present
        for j, target in present
        if sends[source][j] != expects[target][i]
    ]
    lines = [
        f"  rank {source} sends {sent} elements to rank {target} at {place(sides[source].site)}, "
        f"which expects {expected} at {place(sides[target].site)}"
        for source, target, sent, expected in pairs[:_PAIRS_SHOWN]
    ]
    return _blame_pairs([pair[:2] for pair in pairs], lines, members)


def _blame_pairs(pairs: list[tuple[int, int]], lines: list[str], members: Sequence[int]) -> tuple[list[int], list[str]]:
    if len(pairs) > _PAIRS_SHOWN:
        lines.append(f"  and {len(pairs) - _PAIRS_SHOWN} more pairs")
    involved = {rank for pair in pairs for rank in pair}
    common = involved.intersection(*pairs)
    culprits = common if len(common) == 1 else involved
    return sorted(culprits) if len(culprits) < len(members) else [], lines
