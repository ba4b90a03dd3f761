"""Times the garbage collector's pauses."""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from time import monotonic_ns
from typing import Any

# A shorter pause holds no other rank up for long enough to matter.
_LONG, _LONG_KEPT = 2_000_000, 64
# More than a program can cause between two readings.
_UNREAD_KEPT = 1 << 17


class CollectorPauses:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._count = self._total = self._long_count = self._long_total = 0
        self._long: deque[tuple[float, float]] = deque(maxlen=_LONG_KEPT)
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

    def read(self, first: int, last: int) -> None:
        """Count the pauses between the first call and the latest. Imports come before those, and the exit after."""
        unread = self._unread
        while unread:
            start, end = pause = unread.popleft()
            if start > last:
                unread.appendleft(pause)
                return
            if start >= first:
                self._count += 1
                self._total += end - start
                if end - start >= _LONG:
                    self._long_count += 1
                    self._long_total += end - start
                    self._long.append(((start - self._epoch) / 1e9, (end - start) / 1e9))

    def to_json(self) -> dict[str, Any]:
        long = {"long_count": self._long_count, "long_seconds": self._long_total / 1e9, "long": list(self._long.copy())}
        return {"count": self._count, "seconds": self._total / 1e9} | long

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
