"""This rank's side of a group, and the one path of its collectives: begin, check, start, end."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from refcomm.analysis import agreement
from refcomm.buffers.blocks import copy_to
from refcomm.buffers.device import on_device
from refcomm.buffers.views import owners_in
from refcomm.core.call import Abandoned, Call, Queue
from refcomm.core.context import Context
from refcomm.core.plan import Plan, Planner, labelled
from refcomm.core.point_to_point import PointToPoint
from refcomm.records.layout import UNWATCHED
from refcomm.records.spec import Spec
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import Signature
from refcomm.tracker.failure import mismatch_error
from refcomm.transports.base import Steps

if TYPE_CHECKING:
    from refcomm.transports.team import Team


class Group:
    def __init__(self, context: Context, counters: GroupCounters, team: Team, backend: str, one_host: bool) -> None:
        self.context = context
        self.counters = counters
        self.team = team
        self.backend = backend
        self.ranks: Sequence[int] = counters.ranks
        self.group_ranks = {rank: index for index, rank in enumerate(self.ranks)}
        self.rank, self.size = self.group_ranks[context.tracker.rank], len(self.ranks)
        self.planner = Planner(team, self.ranks, self.rank, context.settings, one_host, context.progress.oversubscribed)
        self.plans = self.planner.plans
        self.point_to_point = PointToPoint(context, counters, team, self.planner)
        self._tracker, self._watchdog, self._check = context.tracker, context.watchdog, team.check
        self._queue = Queue(context, counters, team.check)

    def run(
        self,
        plan: Plan,
        send: Any = None,
        recv: Any = None,
        owners: object = None,
        async_op: bool = False,
        label: Any = None,
    ) -> Call:
        """Number and record a collective, then run it here if it is the group's turn, or else leave it pending."""
        counters, queue, tracker, threaded = self.counters, self._queue, self._tracker, self._watchdog.threaded
        signature = plan.signature if label is None else labelled(plan.signature, label, self.rank)
        if counters.failure is not None or not threaded:
            self.context.admit(counters, signature.spec)
        if queue.turn <= counters.collectives and not async_op:
            queue.refuse_reentry()
        call = Call()
        call.context, call.queue, call.kept = self.context, queue, (send, recv, owners)
        try:
            # The two frames above are a public function's and its helper's.
            tracker.begin(call, counters, signature, tracker.find_site(3), UNWATCHED if async_op else plan.mode)
            runs_here = call.seq == queue.turn and not async_op
            # Only a watchdog thread could end a stall inside the library.
            steps = self._check_and_start(call, plan, send, recv, runs_here and threaded and plan.may_block)
            if plan.gpu is not None:
                steps = on_device(plan.gpu, steps, owners_in(owners))
            if runs_here:
                call.run(steps)
            elif async_op:
                call.leave_pending(steps)
            else:
                call.run_pending(steps)
        except BaseException as raised:
            call.give_up(raised)
            raise
        return call

    def _check_and_start(self, call: Call, plan: Plan, send: Any, recv: Any, may_block: bool) -> Steps:
        start, check, signature = plan.start, self._check, call.signature
        if not plan.checked:
            blocking = False
        else:
            if plan.slot is not None:
                copy_to(send, plan.slot())
            blocking = may_block
            if not check.post(signature.fingerprint, signature.balance, may_block):
                yield check.request
                agreed, blocking = check.outcome()
                if not agreed:
                    yield from self._compare(call)
                    start = plan.on_mpi() if plan.on_mpi else start
        self._tracker.start(call, now := monotonic_ns())
        if blocking and now > self._watchdog.fresh_until:
            # Nothing gets a rank out of a blocking call, so after a pause, see first whether its peers have given up.
            self._watchdog.catch_up()
            if self.counters.failure is not None:
                raise Abandoned
        yield from start(send, recv, blocking)

    def _compare(self, call: Call) -> Steps:
        """The fingerprints differ, so every rank shows its call, and all come to the same conclusion."""
        spec, counters, tracker = call.signature.spec, self.counters, self._tracker
        shown = yield from self.team.share([vars(spec), call.site.frame])
        sides = {rank: agreement.Side(Spec(**own), at) for rank, (own, at) in zip(self.ranks, shown, strict=True)}
        if finding := agreement.compare(sides, self.ranks, counters.name, counters.about, call.seq):
            tracker.keep_verdicts([finding.to_stored_json()])
            raise mismatch_error(finding, tracker.folder)
        tracker.amend(call, Signature(spec.replace(backend="mpi"), self.rank))

    def pending(self) -> list[Call]:
        """The collectives in their order, then the messages."""
        moving = [call for call in self.context.progress.active.copy() if isinstance(call, Call)]
        messages = [call for call in moving if call.counters is self.counters and call.queue is None]
        return [call for call in (*self._queue.pending.copy().values(), *messages) if not call.is_done]
