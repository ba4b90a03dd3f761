"""Times the garbage collector's pauses."""

from __future__ import annotations

import gc
from collections import Counter, deque
from functools import partial
from time import monotonic_ns
from typing import Any

# A shorter pause holds no other rank up for long enough to matter.
_LONG, _LONG_KEPT = 0.002, 64
# More than a program can cause between two readings.
_UNREAD_KEPT = 1 << 17


class CollectorPauses:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        # The pauses before the latest call, and those that count once another call follows.
        self._counted: Any = Counter()
        self._later: Any = Counter()
        self._last = 0
        self._long: deque[tuple[int, float]] = deque(maxlen=_LONG_KEPT)
        self._unread: deque[tuple[int, int]] = deque(maxlen=_UNREAD_KEPT)
        # The collector calls `callback("start" or "stop", info)` and drops what that raises. In a callback written in
        # Python, that would be any KeyboardInterrupt that came during the pause. So this one is made of C functions:
        # it gets the attribute of that name, which takes one step of an iterator.
        now, began = iter(monotonic_ns, None), deque([0], maxlen=1)
        spans = zip(iter(partial(began.__getitem__, 0), None), now, strict=False)
        steps = {"start": map(began.append, now), "stop": map(self._unread.append, spans)}
        phases = type("Phases", (), {phase: property(partial(next, step)) for phase, step in steps.items()})
        self._callback: Any = partial(getattr, phases())

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def read(self, first: int, last: int) -> dict[str, Any]:
        """The pauses between the first call and the latest. Imports come before those, and the exit after."""
        if last != self._last:
            self._last, self._counted, self._later = last, self._counted + self._later, Counter()
        while self._unread:
            start, end = self._unread.popleft()
            if start >= first:
                sums, length = self._counted if start <= last else self._later, (end - start) / 1e9
                sums["count"] += 1
                sums["seconds"] += length
                if length >= _LONG:
                    sums["long_count"] += 1
                    sums["long_seconds"] += length
                    self._long.append((start, length))
        long = [((start - self._epoch) / 1e9, length) for start, length in self._long.copy() if start <= last]
        return {key: self._counted[key] for key in ("count", "seconds", "long_count", "long_seconds")} | {"long": long}

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
