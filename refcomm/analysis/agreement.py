"""What must agree across the ranks of one collective, and who is at fault when it does not.

The fingerprint of equal specs is equal, and comparing it is all that a healthy job pays.
Where fingerprints differ, `compare` decides.
"""

from __future__ import annotations

import hashlib
import marshal
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from refcomm.analysis import shares, transfers, wording
from refcomm.analysis.finding import Finding
from refcomm.ranks import name_ranks
from refcomm.records.frames import file_and_line, place
from refcomm.records.model import Json
from refcomm.records.spec import Shapes, Spec

MODULUS = 1 << 61
_FIELDS = ("op", "label", "dtype", "root", "reduce_op", "splits", "shape", "ranks", "group_backend", "line")
_FINGERPRINTED = (*_FIELDS, "backend", "by_ucc_pointer")
_PAIRS_SHOWN = 3


def digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "little") % MODULUS


def fingerprint(fields: Json) -> int:
    """Of a spec's fields. Marshal's version 2 depends on values alone."""
    packed = marshal.dumps([*map(fields.get, _FINGERPRINTED)], 2)
    return int.from_bytes(hashlib.blake2s(packed).digest()[:8], "little") >> 3


def balance(spec: Spec, rank: int) -> int:
    """For an uneven all_to_all, a number that sums to zero over the group if all pairs agree."""
    sent = sum(digest(rank, peer, count) for peer, count in enumerate(spec.sends or ()))
    expected = sum(digest(peer, rank, count) for peer, count in enumerate(spec.expects or ()))
    sent += sum(digest(rank, peer, dtype, size) for peer, dtype, _, size in (spec.to or ()))
    expected += sum(digest(peer, rank, dtype, size) for peer, dtype, _, size in (spec.from_ or ()))
    # A rank whose own two buffers differ upsets the balance alone.
    return (sent - expected + (digest(rank) if spec.other_buffer is not None else 0)) % MODULUS


def share_balance(spec: Spec, rank: int, root: int, size: int) -> int:
    """The same for a gather or a scatter: each rank adds a term for its share, and the root takes them all away."""
    if rank != root:
        return _term(rank, (spec.shape or ())[0])
    return -sum(_term(peer, shape) for peer, shape in enumerate(shares.at_root(spec, size)) if peer != root) % MODULUS


def _term(rank: int, shape: Sequence[int]) -> int:
    """Cheaper than a digest. A tuple's hash is nearly linear, so without the cube, two ranks' errors could cancel."""
    return hash((rank, *shape)) ** 3 % (MODULUS - 1)


@dataclass
class Side:
    """One rank's view of a collective."""

    spec: Spec
    site: Json
    # The exception that the rank is handling or unwinding, which may be why it makes this call.
    exception: str | None = None
    # How the rank's program had ended, if a library makes this call on the way out.
    ended: str | None = None


def compare(sides: Mapping[int, Side], members: Sequence[int], group: str, about: str, seq: int) -> Finding | None:
    """The first difference among `sides`, by global rank. `about` names the group in the message."""
    specs = {rank: side.spec for rank, side in sides.items() if side.spec.op and not side.spec.abridged}
    if len(specs) < 2:
        return None
    uneven = any(spec.splits is not None or spec.sends is not None for spec in specs.values())
    is_mpi4py = any(spec.typed for spec in specs.values())
    # The PyTorch backend compares element counts, so its spec differs from refcomm's own for the very same arrays.
    same_arrays = len({repr((spec.inputs, spec.outputs)) for spec in specs.values()}) == 1
    same_arrays &= all(spec.inputs for spec in specs.values())
    for field in _FIELDS:
        if is_mpi4py and field in ("dtype", "splits", "shape"):
            culprits, lines = _compare_typed(specs, sides, field, members)
        elif field == "splits" and any(spec.sends is not None for spec in specs.values()):
            culprits, lines = _compare_pairs(specs, sides, members)
        elif field in ("splits", "shape") and _may_be_uneven_at_root(specs):
            culprits, lines = _compare_with_root(specs, sides, field, members)
        elif field == "line":
            placed = {rank: spec for rank, spec in specs.items() if spec.line}
            culprits, lines = _compare_values(placed, sides, operator.attrgetter(field), field, members)
        elif field == ("shape" if uneven else "splits") or (field == "shape" and same_arrays):
            continue
        else:
            culprits, lines = _compare_values(specs, sides, _value_of(field, len(members)), field, members)
        if lines:
            op = Counter(spec.op for spec in specs.values()).most_common(1)[0][0]
            name = "backend" if field == "group_backend" else field
            blame = f"; {name_ranks(culprits)} {'differs' if len(culprits) == 1 else 'differ'}" if culprits else ""
            what = "count" if is_mpi4py and field in ("splits", "shape") else name
            head = f"mismatch in {what} at {'collective' if field == 'op' else op} #{seq} on {about}{blame}."
            shown = [*culprits[:64], *[rank for rank in specs if rank not in set(culprits[:64])][:8]]
            where = {str(rank): file_and_line(sides[rank].site) for rank in shown}
            handling = {rank: f"is handling {side.exception}" for rank, side in sides.items() if side.exception}
            handling |= {rank: f"made the call after it {side.ended}" for rank, side in sides.items() if side.ended}
            message = "\n".join([head, *lines, *wording.folded_lines(handling)])
            return Finding("mismatch", culprits, message, [], group, seq, op, where, name, proof="mismatch")
    return None


def _compare_typed(
    specs: dict[int, Spec], sides: Mapping[int, Side], field: str, members: Sequence[int]
) -> tuple[list[int], list[str]]:
    value_of: Callable[[Spec], object] = transfers.compared_type if field == "dtype" else lambda spec: spec.bytes
    even = {rank: spec for rank, spec in specs.items() if value_of(spec) is not None}
    if even and field != "splits" and (found := _compare_values(even, sides, value_of, field, members))[1]:
        return found
    counted = {rank: spec for rank, spec in specs.items() if spec.splits is not None}
    if field == "splits" and (even or counted):
        return _compare_values(counted, sides, operator.attrgetter("splits"), field, members) if counted else ([], [])
    pairs = transfers.disputes(specs, members, field)
    lines = [
        f"  rank {source} sends {sent} to rank {target} at {place(sides[source].site)}, "
        f"which expects {expected} at {place(sides[target].site)}"
        for source, target, sent, expected in pairs[:_PAIRS_SHOWN]
    ]
    return _blame_pairs([pair[:2] for pair in pairs], lines, members)


def _elements(spec: Spec) -> int:
    return math.prod(spec.shape[0]) if spec.shape else 0


def _value_of(field: str, size: int) -> Callable[[Spec], object]:
    if field == "splits":
        return lambda spec: spec.splits or [_elements(spec)] * size
    return transfers.compared_op if field == "op" else operator.attrgetter(field)


def _compare_values(
    specs: dict[int, Spec],
    sides: Mapping[int, Side],
    value_of: Callable[[Spec], object],
    field: str,
    members: Sequence[int],
) -> tuple[list[int], list[str]]:
    camps = defaultdict(list)
    for rank, spec in specs.items():
        camps[repr(value_of(spec))].append(rank)
    if len(camps) < 2:
        return [], []
    ordered = sorted(camps.values(), key=len)
    culprits = outvoted(ordered, len(members))
    texts = {}
    for camp in (ordered[0], ordered[-1], *ordered[1:-1]):
        for rank in camp:
            spec = specs[rank]
            detail = {"splits": " with element counts {}", "group_backend": " with backend {}"}.get(field, "")
            detail = wording.clip(detail.format(value_of(spec)))
            texts[rank] = f"{wording.spec_text(spec)}{detail} at {place(sides[rank].site)}{_callers(spec, field)}"
    lines = wording.folded_lines(texts)
    if field == "shape" and len(specs[ordered[0][0]].shape or ()) > 1:
        lines.append(_first_odd_array(*(specs[ordered[camp][0]].shape or () for camp in (0, -1))))
    return culprits, lines


def outvoted(camps: Iterable[list[int]], size: int) -> list[int]:
    """The ranks outside the largest camp, if those whose view is not known could not make another the largest."""
    *rest, largest = sorted(camps, key=len)
    is_decided = len(largest) > len(rest[-1]) + size - len(largest) - sum(map(len, rest))
    return sorted(rank for camp in rest for rank in camp) if is_decided else []


def _callers(spec: Spec, field: str) -> str:
    callers = (spec.line or "").split(" < ")[1:] if field == "line" else ()
    return wording.clip("".join(f", from {line}" for line in callers), 400)


def _first_odd_array(one: Shapes, other: Shapes) -> str:
    for index, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        if mine != theirs:
            return f"  the first difference is in array {index}: {mine} against {theirs}"
    return f"  one side has {wording.plural(len(one), 'array')}, the other {len(other)}"


def _compare_pairs(
    specs: dict[int, Spec], sides: Mapping[int, Side], members: Sequence[int]
) -> tuple[list[int], list[str]]:
    def counts(spec: Spec, key: str) -> list[int]:
        return list(getattr(spec, key) or [_elements(spec) // len(members)] * len(members))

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
        f"  rank {source} sends {wording.plural(sent, 'element')} to rank {target} "
        f"at {place(sides[source].site)}, which expects {expected} at {place(sides[target].site)}"
        for source, target, sent, expected in pairs[:_PAIRS_SHOWN]
    ]
    return _blame_pairs([pair[:2] for pair in pairs], lines, members)


def _may_be_uneven_at_root(specs: dict[int, Spec]) -> bool:
    """For specs that agree in their op and root."""
    spec = next(iter(specs.values()))
    return shares.is_rooted(spec) and (spec.root not in specs or specs[spec.root].splits is not None)


def _compare_with_root(
    specs: dict[int, Spec], sides: Mapping[int, Side], field: str, members: Sequence[int]
) -> tuple[list[int], list[str]]:
    root = next(iter(specs.values())).root
    if root is None or root not in specs:
        return [], []
    has, due = ("sends", "expects") if specs[root].op == "gather" else ("expects", "sends")
    pairs, lines = [], []
    for rank, listed in zip(members, shares.at_root(specs[root], len(members)), strict=False):
        if rank == root or rank not in specs or not (own := specs[rank].shape):
            continue
        if math.prod(own[0]) != math.prod(listed) if field == "splits" else not shares.are_alike(own[0], listed):
            pairs.append((rank, root))
            lines.append(
                f"  rank {rank} {has} {list(own[0]) or [1]} at {place(sides[rank].site)}, "
                f"and for it the root, rank {root}, {due} {list(listed) or [1]} at {place(sides[root].site)}"
            )
    return _blame_pairs(pairs, lines[:_PAIRS_SHOWN], members)


def _blame_pairs(pairs: list[tuple[int, int]], lines: list[str], members: Sequence[int]) -> tuple[list[int], list[str]]:
    if len(pairs) > _PAIRS_SHOWN:
        lines.append(f"  and {wording.plural(len(pairs) - _PAIRS_SHOWN, 'more pair')}")
    involved = {rank for pair in pairs for rank in pair}
    common = involved.intersection(*pairs)
    culprits = common if len(common) == 1 else involved
    return sorted(culprits) if len(culprits) < len(members) else [], lines
