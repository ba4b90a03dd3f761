"""The plain and the monitored barrier."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from refcomm import ops
from refcomm.api.dispatch import hand_out, is_tracing, record, tracers
from refcomm.buffers.dtypes import UINT8
from refcomm.config import Timeout, seconds
from refcomm.core.group import Group
from refcomm.core.plan import Plan
from refcomm.core.work import Work
from refcomm.ops import Op
from refcomm.runtime.world import GroupLike, member
from refcomm.transports.base import Arguments, Never, Steps


def barrier(
    group: GroupLike = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: Timeout | None = None,
) -> Work | None:
    """Wait until every rank of the group has called `barrier`.

    Args:
        group: The group; by default the world.
        async_op: Return at once, without waiting for the call to end.
        device_ids: Accepted as in PyTorch, and has no effect.
        timeout: How long to wait, in place of the group's timeout.

    Returns:
        A `Work` if `async_op` is set, and otherwise None.

    Raises:
        DistTimeoutError: A rank has not come in time.
        CollectiveMismatchError: A rank makes another collective at this point.

    Examples:
        >>> from pathlib import Path
        >>> if rank == 0:
        ...     Path("ready").touch()
        >>> dist.barrier()
        >>> Path("ready").exists()
        True
    """
    return _barrier(ops.BARRIER, group, async_op, timeout)


def monitored_barrier(group: GroupLike = None, timeout: Timeout | None = None, wait_all_ranks: bool = False) -> None:
    """Wait for every rank of the group, or raise on all ranks that came, naming those that did not.

    It works whichever ranks are missing, rank 0 included. The first timeout to run out ends the barrier for all, and
    the error comes within a second of that. A rank that comes later is told that it was late.

    Args:
        group: The group; by default the world.
        timeout: How long to wait, in place of the group's timeout.
        wait_all_ranks: Always wait for the whole timeout, and name every absent rank. By default, the barrier fails as
            soon as one rank is known never to come.

    Raises:
        MonitoredBarrierError: Some ranks have not come. The group is broken afterwards.
        CollectiveMismatchError: A rank makes another collective at this point.

    Examples:
        >>> dist.monitored_barrier(timeout=60)
        >>> if rank == 0:  # Rank 1 finishes without a second barrier.
        ...     try:
        ...         dist.monitored_barrier(timeout=60)
        ...     except dist.MonitoredBarrierError as error:
        ...         print(error.missing_ranks)
        [1]  # rank 0
    """
    _barrier(ops.MONITORED_BARRIER, group, False, timeout, bool(wait_all_ranks))


def _barrier(op: Op, group: GroupLike, async_op: bool, timeout: Any, wait_all_ranks: bool | None = None) -> Work | None:
    if (target := member(group)) is None:
        return None
    if tracers and is_tracing():
        shown = {"group": group, "async_op": async_op, "timeout": timeout, "wait_all_ranks": wait_all_ranks}
        work: Work | None = record(op.node, [(op, shown)], partial(_replay, op))
        return work
    key = (op, None if timeout is None else seconds(timeout), wait_all_ranks)
    plan = target.plans.get(key) or target.planner.keep(key, _plan(target, *key))
    deadline = time.monotonic() + (key[1] or target.counters.timeout) if op.always_checked else None
    call = target.run(plan, deadline, None, None, async_op)
    return hand_out(call) if async_op else None


def _replay(op: Op, given: dict[str, Any]) -> Work | None:
    return _barrier(op, **given)


def _plan(group: Group, op: Op, timeout: float | None, wait_all_ranks: bool | None) -> Plan:
    fields = {} if timeout is None else {"timeout": timeout}
    if op is ops.BARRIER:
        route = group.planner.route(pattern=op.pattern, on_mpi=False)
        return group.planner.plain(op, route.bind(Arguments(op.pattern, UINT8.storage)), route.transport.name, **fields)
    check, has_peers = group.team.check, group.size > 1

    def confirm(deadline: float, recv: None, blocking: bool) -> Steps:
        """The check has shown that all have come. A second round shows that none had given up by then."""
        if time.monotonic() > deadline and has_peers:
            yield Never()
        if not check.post(0, 0, False):
            yield from check.tally()

    return group.planner.plain(op, confirm, "mpi", wait_all_ranks=wait_all_ranks, **fields)
