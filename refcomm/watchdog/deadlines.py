"""When a call's time is up."""

from __future__ import annotations

import math
from time import monotonic_ns

from refcomm.records.layout import COLLECTIVE, CREATED_WORD, POLLED, UNWATCHED, WAITED_WORD
from refcomm.tracker.entries import CallRecord

_POLLING_LASTS = 2_000_000_000


def is_no_longer_polled(entry: CallRecord) -> bool:
    return entry.mode == POLLED and monotonic_ns() - entry.polled > _POLLING_LASTS


def timing(entry: CallRecord, raises: bool, quiet: float) -> tuple[float, float]:
    """The seconds for which a call has been waited for, and by which it is past its deadline.

    `raises` is the policy's, and `quiet` the seconds since the rank last began a call.
    """
    kind, mode, now = entry.kind, entry.mode, monotonic_ns()
    if not entry.is_open or (mode == UNWATCHED and (kind != COLLECTIVE or not raises)):
        return 0.0, -math.inf
    created, began = entry.words[entry.base + CREATED_WORD], entry.words[entry.base + WAITED_WORD]
    age, waited = (now - created) / 1e9, (now - (began or created)) / 1e9
    if not raises:
        # Only a wait times out. Polling is one only while the rank makes no other call.
        return waited, (min(waited, quiet) if mode == POLLED else waited) - entry.timeout
    if kind == COLLECTIVE:
        # A queue that moves is no fault, however long it is. A barrier's own timeout is a promise, though.
        if entry.turn is not None and entry.timeout == entry.counters.timeout:
            age = (now - entry.turn) / 1e9
        return waited, age - entry.timeout
    # A receive may be posted long before its send, so only the wait for it can time out.
    return waited, -math.inf if mode == POLLED else waited - entry.timeout
