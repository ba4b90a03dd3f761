"""Asserts that ranks hold the same value."""

from __future__ import annotations

from typing import Any

import numpy as np

from refcomm import ops
from refcomm.api.dispatch import refuse_in_trace
from refcomm.core.group import Group
from refcomm.runtime.world import GroupLike, member
from refcomm.transports.base import Arguments, Start, Steps
from refcomm.verify.replicas import Replica


def assert_replicated(value: Any, group: GroupLike = None, *, label: str | None = None) -> None:
    """Raise `CollectiveMismatchError` on every rank unless all hold the same logical value, bit for bit.

    `value` is an array, a number, a string, or lists and dicts of those, such as a `state_dict`. The error names the
    odd rank and the first entry that differs. Ranks that agree exchange 8 bytes each.
    """
    _compare(value, group, label)


def _compare(value: Any, group: GroupLike, label: str | None) -> None:
    """The search for the user's line skips a public function and its helper."""
    if (target := member(group)) is None:
        return
    refuse_in_trace(op := ops.ASSERT_REPLICATED)
    plan = target.plans.get(op) or target.planner.keep(op, target.planner.plain(op, _bind(target)))
    target.run(plan, (Replica(value), label), None, None, False, label)


def _bind(group: Group) -> Start:
    gather = group.planner.route().bind(Arguments("all_gather", np.dtype(np.uint8)))

    def run(given: tuple[Replica, str | None], recv: None, blocking: bool) -> Steps:
        replica, label = given
        own = np.frombuffer(bytes.fromhex(replica.digest), np.uint8)
        yield from gather(own, digests := np.empty(group.size * len(own), np.uint8), blocking)
        if digests.tobytes() == own.tobytes() * group.size:
            return
        call = group.running_call()
        everyones = [row.tobytes().hex() for row in digests.reshape(group.size, -1)]
        if finding := (
            yield from replica.compare(everyones, call, f"of {label} at" if label else "at", group.team.share)
        ):
            raise group.context.tracker.error_for(finding)

    return run
