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
    """Raise on every rank unless all ranks hold the same value, bit for bit.

    An array's dtype and shape count. Its layout, device and library do not, and nor does the order of a dict's keys.
    Ranks that agree exchange 8 bytes each.

    Args:
        value: An array, number, string, bytes object, set or None, or lists, tuples and dicts of those, such as a
            `state_dict`.
        group: The group; by default the world.
        label: A name for the call, which must be the same on all ranks.

    Raises:
        CollectiveMismatchError: The values differ. The message names the first entry that does, `field` is `"value"`,
            and `culprits` are the ranks in the minority. With two ranks there is no minority, so it is empty.
        TypeError: `value` holds something that cannot be compared.

    Examples:
        On 4 ranks:

        >>> state = {"dt": 0.2, "weights": np.ones(3)}
        >>> dist.assert_replicated(state)
        >>> if rank == 2:
        ...     state["weights"][1] = 1.5
        >>> dist.assert_replicated(state)
        Traceback (most recent call last):
        refcomm.errors.CollectiveMismatchError: mismatch in value at assert_replicated #2 ...; rank 2 differs.
          rank 2: ['weights'][1] is 1.5, at ...
          ranks 0-1,3: ['weights'][1] is 1.0, at ...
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
