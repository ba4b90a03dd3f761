"""Waits for what nothing announces, by asking again after pauses that are short against the wait so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

# By name, since a user's test may mock the functions of `time`.
from time import monotonic, sleep
from typing import TypeVar

T = TypeVar("T")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02


def polling(longest_pause: float = _LONGEST_PAUSE) -> Iterator[float]:
    """Yields the seconds since it began, for ever."""
    began = monotonic()
    while True:
        yield (waited := monotonic() - began)
        sleep(min(longest_pause, _SHORTEST_PAUSE + waited / 20))


def poll(attempt: Callable[[], T], limit: float = math.inf, longest_pause: float = _LONGEST_PAUSE) -> T:
    """The first true result, or the last one once `limit` seconds are up."""
    waits = polling(longest_pause)
    while True:
        is_late = next(waits) >= limit
        if (result := attempt()) or is_late:
            return result
