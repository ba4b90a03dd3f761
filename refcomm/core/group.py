"""This rank's side of a group, and the one path of its collectives: begin, check, start, end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from refcomm.analysis import agreement
from refcomm.analysis.lines import parting
from refcomm.buffers.device import on_device
from refcomm.buffers.views import owners_in
from refcomm.core.call import CALLER, Abandoned, Call, Queue
from refcomm.core.context import Context
from refcomm.core.plan import Plan, Planner, labelled
from refcomm.core.point_to_point import NO_PEER, PointToPoint
from refcomm.records.layout import COLLECTIVE, UNWATCHED
from refcomm.records.lines import unpack
from refcomm.records.spec import Spec
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.entries import Signature
from refcomm.tracker.exceptions import brief, handled_by
from refcomm.transports.base import Request, Steps
from refcomm.verify.calls import Subject

if TYPE_CHECKING:
    from refcomm.transports.team import Team


class Group:
    def __init__(self, context: Context, counters: GroupCounters, team: Team, backend: str) -> None:
        self.context = context
        self.counters = counters
        self.team = team
        self.backend = backend
        self.ranks: Sequence[int] = counters.ranks
        self.group_ranks = {rank: index for index, rank in enumerate(self.ranks)}
        self.rank, self.size = self.group_ranks[context.tracker.rank], len(self.ranks)
        self.no_peers: tuple[int, ...] = (NO_PEER,)
        self.planner = Planner(team, self.ranks, self.rank, context.settings, context.progress.oversubscribed)
        self.plans = self.planner.plans
        self.point_to_point = PointToPoint(context, counters, team, self.planner)
        self._tracker, self._watchdog, self._check = context.tracker, context.watchdog, team.check
        self._queue = Queue(context, counters, team.check)

    def accept_proc_null(self) -> None:
        """Take MPI.PROC_NULL for `NO_PEER`. Not every group does, since -1 or -2 is as likely to be a slip."""
        self.no_peers = (NO_PEER, self.team.PROC_NULL)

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
        tracker, counters, queue = self._tracker, self.counters, self._queue
        call = Call()
        steps: Iterable[Request] = ()
        signature = plan.signature if label is None else labelled(plan.signature, label)
        # Only a watchdog thread could end a stall inside the library.
        may_block = plan.may_block
        if counters.failure is not None or not self._watchdog.threaded:
            self.context.admit(counters, signature.spec)
            may_block = False
        if queue.turn <= counters.collectives and not async_op:
            queue.refuse_reentry()
        try:
            tracker.begin(call, counters, signature, tracker.find_site(CALLER), UNWATCHED if async_op else plan.mode)
            if call.seq == queue.turn and plan.gpu is None:
                steps = self._check_and_start(call, plan, send, recv, may_block and not async_op)
            else:
                has_turn = call.seq == queue.turn
                steps = self._deferred(call, plan, send, recv, may_block and has_turn and not async_op, owners)
                if not has_turn:
                    return call.attach(self.context, queue, (send, recv, owners)).pend(steps, None, async_op)
            if steps:
                for request in (steps := iter(steps)):
                    if not request.Test() and (async_op or not self.context.progress.spin(request)):
                        return call.attach(self.context, queue, (send, recv, owners)).pend(steps, request, async_op)
            tracker.end(call)
            queue.turn += 1
            if queue.pending:
                queue.wake_head()
        except BaseException as raised:
            return call.attach(self.context, queue, (send, recv, owners, steps)).give_up(raised, async_op)
        return call

    def _check_and_start(
        self, call: Call, plan: Plan, send: Any, recv: Any, blocking: bool, has_passed: bool = False
    ) -> Iterable[Request]:
        if plan.checked and not has_passed:
            if (fill := plan.fill) is not None:
                fill(send)
            if not self._check.post(call.signature.fingerprint, call.signature.balance, blocking):
                return self._await_check(call, plan, send, recv)
        if self._tracker.start(call) > self._watchdog.fresh_until and blocking:
            # Nothing gets a rank out of a blocking call, so after a pause, see first whether its peers have given up.
            self._watchdog.catch_up()
            if self.counters.failure is not None:
                raise Abandoned
        start = plan.start
        return start(send, recv, blocking)

    def _await_check(self, call: Call, plan: Plan, send: Any, recv: Any) -> Steps:
        total, blocking = yield from self._check.tally()
        if total != call.signature.fingerprint * self.size % agreement.MODULUS:
            yield from self._compare(call)
            plan = plan.on_mpi()
        yield from self._check_and_start(call, plan, send, recv, blocking, has_passed=True)

    def _deferred(self, call: Call, plan: Plan, send: Any, recv: Any, blocking: bool, owners: object) -> Steps:
        """For a call that must first wait for its turn, or for the GPU to finish with its arrays."""

        def steps() -> Steps:
            yield from self._check_and_start(call, plan, send, recv, blocking)

        return steps() if plan.gpu is None else on_device(plan.gpu, steps(), owners_in(owners))

    def _compare(self, call: Call) -> Steps:
        """The fingerprints differ, so every rank shows its call, and all come to the same conclusion."""
        fields, counters, tracker = call.signature.fields, self.counters, self._tracker
        shown = yield from self.team.share([fields, call.site.frame, brief(handled_by(call.site.thread))])
        sides = {rank: agreement.Side(Spec(**own), *at) for rank, (own, *at) in zip(self.ranks, shown, strict=True)}
        if finding := agreement.compare(sides, self.ranks, counters.name, counters.about, call.seq):
            pages = yield from self.team.share(counters.lines.pages(call.seq))
            finding.message += parting(dict(zip(self.ranks, map(unpack, pages), strict=True)))
            raise tracker.error_for(finding)
        fields = {key: value for key, value in fields.items() if key != "transport"}
        tracker.amend(call, Signature(fields | {"backend": "mpi"}, self.rank))

    def running_call(self) -> Subject:
        """The collective whose turn it is."""
        own = (self.counters, COLLECTIVE, self._queue.turn)
        calls = (call for call in self._tracker.open_entries() if (call.counters, call.kind, call.seq) == own)
        return Subject.of(self._tracker.rank, next(calls))

    def pending(self) -> list[Call]:
        """The collectives in their order, then the messages."""
        moving = [call for call in self.context.progress.active.copy() if isinstance(call, Call)]
        messages = [call for call in moving if call.counters is self.counters and call.queue is None]
        return [call for call in (*self._queue.pending.copy().values(), *messages) if not call.is_done]
