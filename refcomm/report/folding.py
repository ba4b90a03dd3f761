"""Groups ranks that are alike, so that a job of any size fits a page or a screen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def fold_alike(
    items: Sequence[Item], apart: Callable[[int], Hashable], likenesses: Iterable[Callable[[Item], Hashable]], most: int
) -> list[list[int]]:
    """Group ranks by the first of `likenesses` that gives at most `most` groups, or else by the last.

    `items` has one item for each rank. Ranks that differ in `apart` never share a group.
    """
    alike: dict[Hashable, list[int]] = {}
    for likeness in likenesses:
        alike = defaultdict(list)
        for rank, item in enumerate(items):
            alike[apart(rank), likeness(item)].append(rank)
        if len(alike) <= most:
            break
    return list(alike.values())
