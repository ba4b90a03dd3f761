"""Messages between the monitors of one run. Ranks carry them over MPI. Where none can, they go as files."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from refcomm.records.model import Json

_FIRST_RETRY, _LAST_RETRY = 0.25, 8.0
# The folder is listed often only for so long after the last message, so that a shared filesystem does not feel it.
_ALERT_FOR, _ALERT_LISTING, _IDLE_LISTING = 5.0, 0.05, 1.0
_IDS_KEPT = 65_536


@dataclass
class Receipt:
    """Tells whether the other monitor has taken a message, and so that it is alive."""

    delivered: bool = False


@dataclass
class _Unconfirmed:
    host: int
    packet: Json
    receipt: Receipt
    due: float
    tries: int = 1


class HostChannel:
    """A host is known by its place in `hosts`, which lists each one's ranks.

    `carry(target, packet, tries)` has a rank of this host send a packet to a rank of another.
    """

    def __init__(
        self, own: int, hosts: Sequence[Sequence[int]], carry: Callable[[int, Json, int], None], folder: Path | None
    ) -> None:
        self.own, self.hosts, self._carry = own, hosts, carry
        self._folder = folder if len(hosts) > 1 else None
        self._arrived: deque[tuple[int, Json]] = deque()
        self._unconfirmed: dict[str, _Unconfirmed] = {}
        self._seen: dict[str, None] = {}
        # For each host, the rank that brought its last message, or None if that came as a file.
        self._routes: dict[int, int | None] = {}
        self._now = self._listed = 0.0
        self._last_message = -_ALERT_FOR
        if self._folder:
            with contextlib.suppress(OSError):
                self._folder_of(own).mkdir()

    @property
    def is_alert(self) -> bool:
        return self._now - self._last_message < _ALERT_FOR

    @property
    def has_arrivals(self) -> bool:
        return bool(self._arrived)

    def send(self, host: int, message: Json) -> Receipt:
        if host == self.own:
            self._arrived.append((host, message))
            return Receipt(True)
        packet: Json = {"host": self.own, "id": os.urandom(8).hex(), "message": message}
        self._unconfirmed[packet["id"]] = sent = _Unconfirmed(host, packet, Receipt(), self._now + _FIRST_RETRY)
        self._transmit(host, packet)
        return sent.receipt

    def take(self, packet: Json, carrier: int | None) -> None:
        """`carrier` is the other host's rank that has sent the packet, if one has."""
        host, self._last_message = packet["host"], self._now
        self._routes[host] = carrier
        if "confirms" in packet:
            if sent := self._unconfirmed.pop(packet["confirms"], None):
                sent.receipt.delivered = True
            return
        self._transmit(host, {"host": self.own, "confirms": packet["id"]})
        if packet["id"] not in self._seen:
            self._seen[packet["id"]] = None
            self._arrived.append((host, packet["message"]))
            if len(self._seen) > _IDS_KEPT:
                del self._seen[next(iter(self._seen))]

    def collect(self, now: float) -> Iterator[tuple[int, Json]]:
        """The messages that have come, each with its sender."""
        self._now = now
        for sent in list(self._unconfirmed.values()):
            if now >= sent.due:
                self._retry(sent)
        if self._folder and now - self._listed >= (_ALERT_LISTING if self.is_alert else _IDLE_LISTING):
            self._listed = now
            with contextlib.suppress(OSError):
                for path in sorted(self._folder_of(self.own).glob("*.json")):
                    text = path.read_text()
                    path.unlink()
                    self.take(json.loads(text), None)
        while self._arrived:
            yield self._arrived.popleft()

    def close(self) -> None:
        if self._folder:
            # Renamed first, so that no message can arrive while it is being emptied.
            with contextlib.suppress(OSError):
                shutil.rmtree(self._folder_of(self.own).rename(self._folder_of(self.own).with_suffix(".closed")))

    def have_all_closed(self) -> bool:
        """As far as the folder shows. One that is not shared shows no other host."""
        return not self._folder or not any(self._folder.glob("host-*[0-9]"))

    def _transmit(self, host: int, packet: Json) -> None:
        self._last_message = self._now
        route = self._routes.get(host, self.hosts[host][0])
        self._write(host, packet) if route is None else self._carry(route, packet, 0)

    def _retry(self, sent: _Unconfirmed) -> None:
        ranks = self.hosts[sent.host]
        self._carry(ranks[sent.tries % len(ranks)], sent.packet, sent.tries)
        self._write(sent.host, sent.packet)
        sent.due = self._now + min(_FIRST_RETRY * 1.5**sent.tries, _LAST_RETRY)
        sent.tries = min(sent.tries + 1, 1000)

    def _write(self, host: int, packet: Json) -> None:
        if self._folder:
            with contextlib.suppress(OSError):
                draft = self._folder_of(host) / f"{packet.get('id') or packet['confirms']}.draft"
                draft.write_text(json.dumps(packet))
                draft.rename(draft.with_suffix(".json"))

    def _folder_of(self, host: int) -> Path:
        assert self._folder is not None
        return self._folder / f"host-{host}"
