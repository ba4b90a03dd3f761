"""Says on stderr how far a long step has come."""

from __future__ import annotations

import sys
from time import monotonic

# Seconds before the first count, and between two.
_ON_A_TERMINAL, _IN_A_LOG = (0.2, 0.2), (2.0, 5.0)


class Progress:
    """Silent if the step is short. A terminal gets a counter that leaves nothing behind, and a log whole lines."""

    def __init__(self, step: str) -> None:
        self._step, self._in_place, self._has_shown = step, sys.stderr.isatty(), False
        delay, self._period = _ON_A_TERMINAL if self._in_place else _IN_A_LOG
        self._next = monotonic() + delay

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._in_place and self._has_shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def __call__(self, done: int, total: int) -> None:
        if self._has_shown if done == total else monotonic() >= self._next:
            self._next, self._has_shown = monotonic() + self._period, True
            text = f"{self._step}: {done}/{total}"
            print(f"\r{text}" if self._in_place else f"{text}\n", end="", file=sys.stderr, flush=True)
