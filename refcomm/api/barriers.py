"""The plain and the monitored barrier."""

from __future__ import annotations

import time
from collections.abc import Sequence
from threading import get_ident

from refcomm import ops
from refcomm.algorithms.transfer import Buffers
from refcomm.api import dispatch
from refcomm.config import Timeout, seconds
from refcomm.core.group import Group
from refcomm.core.plan import Plan, plan_barrier
from refcomm.core.work import Work
from refcomm.records.model import Json
from refcomm.runtime.world import GroupLike, member
from refcomm.shortcuts.lookup import repeat_listed
from refcomm.transports.base import Steps


def barrier(
    group: GroupLike = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: Timeout | None = None,
) -> Work | None:
    """Return once every rank has called this. `timeout` replaces the group's; `device_ids` has no effect."""
    if (target := member(group)) is None:
        return None
    if not async_op and timeout is None and repeat_listed(target, ops.BARRIER, None, None, None, None, None):
        return None
    if dispatch.needed():
        return dispatch.work(ops.BARRIER, barrier, locals())
    spec = _limited(timeout)
    key = (ops.BARRIER, *spec.values())
    return target.run(target.cached(key) or target.remember(key, plan_barrier(target.setting, spec)), async_op)


def monitored_barrier(group: GroupLike = None, timeout: Timeout | None = None, wait_all_ranks: bool = False) -> None:
    """A barrier that raises `MonitoredBarrierError` on every rank that came, naming those that did not.

    The first timeout to run out ends it for all. With `wait_all_ranks` it always waits that long and names
    every absent rank; without, it fails as soon as one is known never to come.
    """
    if (target := member(group)) is None:
        return
    if dispatch.needed():
        dispatch.take(ops.MONITORED_BARRIER, monitored_barrier, locals())
        return
    spec = _limited(timeout) | {"wait_all_ranks": bool(wait_all_ranks)}
    # A thread is in one barrier at a time, so its deadline can be kept with the plan.
    key = (ops.MONITORED_BARRIER, get_ident(), *spec.values())
    monitor: _Monitor = target.cached(key) or target.remember(key, _Monitor(target, spec))
    monitor.deadline = time.monotonic() + spec.get("timeout", target.counters.timeout)
    target.run(monitor.plan)


class _Monitor:
    def __init__(self, group: Group, spec: Json) -> None:
        self._ballot, self._has_peers = group.ballot, group.size > 1
        self.deadline = 0.0
        self.plan = Plan(group.setting, ops.MONITORED_BARRIER, spec, self._confirm)

    def _confirm(self, inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
        """The check has shown that all have come. A second round shows that none had given up by then."""
        if time.monotonic() > self.deadline and self._has_peers:
            yield _UntilTheVerdict()
        self._ballot.cast(0, 0, False)
        yield self._ballot


class _UntilTheVerdict:
    def Test(self) -> bool:
        return False


def _limited(timeout: Timeout | None) -> Json:
    return {} if timeout is None else {"timeout": seconds(timeout)}
