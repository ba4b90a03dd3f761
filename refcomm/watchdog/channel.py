"""What the watchdogs need of whatever carries their messages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from refcomm.records.model import Json
from refcomm.transports.base import Steps


class Receipt(Protocol):
    @property
    def delivered(self) -> bool: ...


class Channel(Protocol):
    rank: int

    @property
    def is_receiving(self) -> bool: ...

    def send(self, rank: int, message: Json) -> Receipt: ...

    def collect(self) -> Iterator[tuple[int, Json]]: ...

    def close_with_peers(self, flag: bool, any_flag: list[bool]) -> Steps: ...

    def abort(self, status: int) -> None: ...
