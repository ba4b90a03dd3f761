"""Compares the data of an mpi4py program's calls, by MPI's rules rather than by refcomm's stricter ones.

Such a spec is `typed`, and only type signatures must match. Where all ranks move the same amount, it has `dtype`,
`shape` and `bytes` for one rank's share, and `other_buffer` if the rank's own two buffers differ. Elsewhere `to`
and `from` list [group rank, dtype, count, bytes] for each peer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from refcomm.records.model import Json

# Untyped memory, which programs exchange with every type. So does an empty buffer.
RAW = "byte"
_PARTS = {"complex64": "float32", "complex128": "float64", "complex256": "float128"}
# No rank can leave one of these before all have entered it, if it moves anything.
_SYNCHRONISING = {"Barrier", "allreduce", "allgather", "alltoall", "Dup", "Split"}
_SYNCHRONISING_WITH_DATA = {"Allreduce", "Allgather", "Alltoall"}

# The sender, the receiver, and how each describes what passes between them.
Dispute = tuple[int, int, str, str]


def is_typed(spec: Json) -> bool:
    return bool(spec.get("typed"))


def synchronises(spec: Json) -> bool:
    op = spec.get("op")
    return op in _SYNCHRONISING or (op in _SYNCHRONISING_WITH_DATA and bool(spec.get("bytes")))


def moved_as(dtype: str) -> str:
    """A complex number may be moved as two real ones."""
    return _PARTS.get(dtype, dtype)


def compared_type(spec: Json) -> str | None:
    """None if it agrees with every type."""
    dtype = spec.get("dtype", RAW)
    return None if dtype == RAW else str(dtype) if spec.get("reduce_op") else moved_as(dtype)


def disputes(specs: Mapping[int, Json], members: Sequence[int], field: str) -> list[Dispute]:
    """The transfers whose two ends differ in "dtype", or in size."""
    ends: dict[tuple[int, int], tuple[list[Json], list[Json]]] = defaultdict(lambda: ([], []))
    for rank, spec in specs.items():
        if "other_buffer" in spec:
            shares = [[spec["dtype"], spec["shape"][0][0], spec["bytes"]], spec["other_buffer"]]
            for side, share in enumerate(shares if "catter" in spec["op"] else shares[::-1]):
                ends[rank, rank][side].append(_end(*share))
        for side, key in enumerate(("to", "from")):
            for index, *share in spec.get(key, ()):
                if "to" in specs.get(peer := members[index], ()):
                    ends[(peer, rank) if side else (rank, peer)][side].append(_end(*share))
    return [
        (*pair, _text(sent), _text(expected))
        for pair, (sent, expected) in sorted(ends.items())
        if _differ(sent, expected, field)
    ]


def _end(dtype: str, count: int, size: int) -> Json:
    return {"dtype": dtype, "count": count, "bytes": size}


def _differ(sent: list[Json], expected: list[Json], field: str) -> bool:
    # Neighbours can be linked more than once, and MPIs differ in how they pair those links up.
    if field != "dtype":
        return sorted(end["bytes"] for end in sent) != sorted(end["bytes"] for end in expected)
    one, other = ({compared_type(end) for end in side} for side in (sent, expected))
    return bool(one and other) and None not in one | other and one != other


def _text(ends: list[Json]) -> str:
    return " and ".join(f"{end['dtype']}[{end['count']}]" for end in ends) or "nothing"
