"""Compares the data of an mpi4py program's calls, by MPI's rules rather than by refcomm's stricter ones.

Such a spec is `typed`, and only type signatures must match. Where all ranks move the same amount, it has `dtype`,
`shape` and `bytes` for one rank's share, and `other_buffer` if the rank's own two buffers differ. Elsewhere `to`
and `from` list [group rank, dtype, count, bytes] for each peer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from refcomm.records.spec import Spec

# Untyped memory, which programs exchange with every type. So does an empty buffer.
RAW = "byte"
_PARTS = {"complex64": "float32", "complex128": "float64", "complex256": "float128"}
# No rank can leave one of these before all have entered it, if it moves anything.
_SYNCHRONISING = {"Barrier", "allreduce", "allgather", "alltoall", "Dup", "Split"}
_SYNCHRONISING_WITH_DATA = {"Allreduce", "Allgather", "Alltoall"}

# The sender, the receiver, and how each describes what passes between them.
Dispute = tuple[int, int, str, str]
# A dtype, a count of it, and the bytes.
Share = tuple[str, int, int]


def synchronises(spec: Spec) -> bool:
    op = spec.op
    return op in _SYNCHRONISING or (op in _SYNCHRONISING_WITH_DATA and bool(spec.bytes))


def compared_op(spec: Spec) -> str:
    """Libraries let a rank join a collective read or write with or without an offset of its own, and MPIs allow it."""
    return spec.op.replace("_at_all", "_all")


def moved_as(dtype: str) -> str:
    """A complex number may be moved as two real ones."""
    return _PARTS.get(dtype, dtype)


def basic_types(dtype: str) -> list[str]:
    """Those of one item, such as "{int32,complex64}", with a complex number as two real ones."""
    return [part for name in dtype.strip("{}").split(",") for part in [moved_as(name)] * (1 + (name in _PARTS))]


def compared_type(spec: Spec) -> str | None:
    """None if it agrees with every type."""
    dtype = spec.dtype or RAW
    return None if dtype == RAW else dtype if spec.reduce_op else moved_as(dtype)


def disputes(specs: Mapping[int, Spec], members: Sequence[int], field: str) -> list[Dispute]:
    """The transfers whose two ends differ in "dtype", or in size."""
    ends: dict[tuple[int, int], tuple[list[Share], list[Share]]] = defaultdict(lambda: ([], []))
    for rank, spec in specs.items():
        if spec.other_buffer and spec.shape:
            shares = [(spec.dtype or RAW, spec.shape[0][0], spec.bytes or 0), spec.other_buffer]
            for side, share in enumerate(shares if "catter" in spec.op else shares[::-1]):
                ends[rank, rank][side].append(share)
        for side, listed in enumerate((spec.to, spec.from_)):
            for index, dtype, count, size in listed or ():
                if (peer := members[index]) in specs and specs[peer].to is not None:
                    ends[(peer, rank) if side else (rank, peer)][side].append((dtype, count, size))
    return [
        (*pair, _text(sent), _text(expected))
        for pair, (sent, expected) in sorted(ends.items())
        if _differ(sent, expected, field)
    ]


def _differ(sent: list[Share], expected: list[Share], field: str) -> bool:
    # Neighbours can be linked more than once, and MPIs differ in how they pair those links up.
    if field != "dtype":
        return sorted(size for _, _, size in sent) != sorted(size for _, _, size in expected)
    one, other = ({moved_as(dtype) for dtype, _, _ in side} for side in (sent, expected))
    return bool(one and other) and RAW not in one | other and one != other


def _text(shares: list[Share]) -> str:
    return " and ".join(f"{dtype}[{count}]" for dtype, count, _ in shares) or "nothing"
