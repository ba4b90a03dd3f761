"""Sets of ranks as short text."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import lru_cache

MAX_WORLD_SIZE = 1 << 20
_RANGES_IN_A_MESSAGE = 12


def fold(ranks: Iterable[int]) -> str:
    """Write ranks in their given order, with runs as ranges: "0-4,6-7"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


@lru_cache(maxsize=4096)
def unfold(text: str) -> tuple[int, ...]:
    """Invert `fold`. Cached, so that thousands of records share one tuple for each group."""
    ranks: list[int] = []
    for run in filter(None, text.split(",")):
        first, _, last = run.partition("-")
        span = range(int(first), int(last or first) + 1)
        if len(ranks) + len(span) > MAX_WORLD_SIZE:
            raise ValueError(f"more than {MAX_WORLD_SIZE} ranks")
        ranks.extend(span)
    return tuple(ranks)


def name_ranks(ranks: Collection[int]) -> str:
    """Name ranks for a message: "rank 5", "ranks 0-4,6-7"."""
    if not ranks:
        return "no rank"
    runs = fold(sorted(ranks)).split(",")
    text = ",".join(runs[:_RANGES_IN_A_MESSAGE])
    if len(runs) > _RANGES_IN_A_MESSAGE:
        text += f",... ({len(ranks)} in all)"
    return f"rank {text}" if len(ranks) == 1 else f"ranks {text}"
