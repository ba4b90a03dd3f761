"""Finds a rank to investigate, without relying on any one of them.

All ranks try the same candidates in the same order, and the first whose watchdog takes the message serves.
The order is spread over the world, so that the loss of a whole host costs one step.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from refcomm.watchdog.channel import Channel, Receipt

_PATIENCE = 0.2


def candidates(world_size: int) -> Iterator[int]:
    """0, then the middle, then the quarters, and so on."""
    yield 0
    step = 1 << (world_size - 1).bit_length()
    while step > 1:
        yield from range(step // 2, world_size, step)
        step //= 2


@dataclass
class _Attempt:
    receipt: Receipt
    request: int
    sent: float


class Election:
    def __init__(self, channel: Channel, world_size: int) -> None:
        self._channel = channel
        self._world_size = world_size
        self._attempts: dict[int, _Attempt] = {}
        self._request = 0
        self.pending = False

    def request(self) -> None:
        """Ask for the job to be looked at."""
        self._request += 1
        self.pending = True

    def tick(self, now: float) -> None:
        mute = waiting = 0
        for rank in candidates(self._world_size) if self.pending else ():
            attempt = self._attempts.get(rank)
            if attempt is None or (attempt.receipt.delivered and attempt.request != self._request):
                attempt = self._attempts[rank] = _Attempt(
                    self._channel.send(rank, {"kind": "look"}), self._request, now
                )
            if attempt.receipt.delivered:
                self.pending = False
                return
            if now - attempt.sent > _PATIENCE:
                mute += 1
                continue
            # The number tried at once doubles with each failure, so any number of mute ranks is passed quickly.
            waiting += 1
            if waiting > mute:
                return
