"""The one path of every call: number and record it, check it, move its data, complete it, log its failure."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from refcomm.algorithms.transfer import Buffers
from refcomm.analysis import agreement
from refcomm.analysis.stalls import STALL_AGE
from refcomm.buffers.buffer import Buffer
from refcomm.buffers.device import on_device
from refcomm.buffers.scratch import Scratch
from refcomm.core.group_failure import break_here, broken_error, is_from_library, refuse_reentry
from refcomm.core.plan import Plan, Setting, Splits, plan_collective
from refcomm.core.point_to_point import MessagePlan, Post
from refcomm.core.progress import keep_for_ever
from refcomm.core.work import Work
from refcomm.errors import DistBackendError, DistError
from refcomm.ops import Op
from refcomm.records.layout import ANY_SOURCE, BLOCKED, COLLECTIVE, POLLED, RECV, SEND, UNWATCHED
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.failure import mismatch_error
from refcomm.tracker.tracker import CallRecord, Signature
from refcomm.transports.base import Steps

if TYPE_CHECKING:
    from refcomm.runtime.runtime import Runtime

_PLANS_KEPT = 1024
_getframe = sys._getframe


class Group:
    """This rank's side of a group. Its collectives run one at a time, in the order in which they were called."""

    def __init__(self, runtime: Runtime, counters: GroupCounters, setting: Setting, backend: str) -> None:
        self.runtime = runtime
        self.counters = counters
        self.setting = setting
        self.backend = backend
        self.ranks = setting.ranks
        self.rank = setting.rank
        self.size = len(setting.ranks)
        self.group_ranks = {rank: index for index, rank in enumerate(setting.ranks)}
        self.tracker = runtime.tracker
        self.lock = runtime.tracker.lock
        self.progress = runtime.progress
        self.watchdog = runtime.watchdog
        self.ballot = setting.team.ballot
        self.post = Post(setting, runtime.tracker, counters.name)
        self.max_tag = self.post.max_tag
        self._plans: dict[object, Any] = {}
        self.shortcuts: dict[object, Callable[..., Any]] = {}
        self.scratch = Scratch()
        self.queue: deque[Work] = deque()
        # Whether a collective is running, either as the head of the queue or on its caller's own stack.
        self.busy = False
        self._turn: Work | None = None
        self.messages: dict[Work, None] = {}

    def collective(
        self, op: Op, inputs: Buffers, outputs: Buffers, async_op: bool, label: Any,
        reduce_op: Any = None, root: int | None = None, splits: Splits | None = None,
    ) -> Work | None:  # fmt: skip
        """Run a collective on arrays."""
        return self.run(self.plan(op, inputs, outputs, label, reduce_op, root, splits), async_op, inputs, outputs)

    def plan(
        self,
        op: Op,
        inputs: Buffers,
        outputs: Buffers,
        label: Any,
        reduce_op: Any,
        root: int | None,
        splits: Splits | None,
    ) -> Plan:
        """Making a plan validates the arguments, so that too is done only once."""
        key = (op, label, reduce_op, root, splits, len(inputs), *[array.key for array in (*inputs, *outputs)])
        try:
            plan: Plan | None = self._plans.get(key)
        except TypeError:
            plan = None
        if plan is None:
            plan = self.remember(
                key, plan_collective(self.setting, op, inputs, outputs, label, reduce_op, root, splits)
            )
        return plan

    def run(self, plan: Plan, async_op: bool = False, inputs: Buffers = (), outputs: Buffers = ()) -> Work | None:
        """Number and record a collective, then run it here if it is the group's turn, or else queue it."""
        if self.counters.failure is not None or not self.watchdog.threaded:
            self._admit(plan)
        if self.busy and not async_op:
            refuse_reentry(self)
        entry = None
        try:
            with self.lock:
                entry = self.tracker.prepare(self.counters, plan, _getframe(1))
                self.tracker.enter(entry, UNWATCHED if async_op else plan.mode, COLLECTIVE, -1, -1, plan.balance)
                work = self._enqueue(entry, plan, inputs, outputs) if async_op or self.busy else None
                self.busy = True
            if work is None:
                self.run_here(entry, self.steps(entry, plan, inputs, outputs, self.may_block(plan)), True)
            elif async_op:
                work._advance()
                return work
            else:
                work._wait_as_caller()
            return None
        except BaseException as raised:
            self.give_up(entry, raised, (inputs, outputs), True)
            raise

    def may_block(self, plan: Plan) -> bool:
        """Whether this rank is willing to wait inside the library, where only a watchdog thread could end a stall.

        Some libraries spin there, which on a oversubscribed host starves the very ranks that they wait for.
        """
        return self.watchdog.threaded and (plan.is_bulky or not self.progress.oversubscribed)

    def cached(self, key: object) -> Any:
        return self._plans.get(key)

    def remember(self, key: object, plan: Any) -> Any:
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _enqueue(self, entry: CallRecord, plan: Plan, inputs: Buffers, outputs: Buffers) -> Work:
        work = Work(self, entry, self.steps(entry, plan, inputs, outputs, False), outputs, True)
        self.queue.append(work)
        entry.turn = math.inf
        if not self.busy:
            self.next_turn()
        return work

    def steps(
        self, entry: CallRecord, plan: Plan, inputs: Buffers, outputs: Buffers, may_block: bool, voted: bool = False
    ) -> Steps:
        steps = self._check_and_move(entry, plan, inputs, outputs, may_block, voted)
        return steps if plan.gpu is None else on_device(plan.gpu, steps, (*inputs, *outputs))

    def _check_and_move(
        self,
        entry: CallRecord,
        plan: Plan,
        inputs: Buffers,
        outputs: Buffers,
        may_block: bool,
        voted: bool,
    ) -> Steps:
        """Check the call with the other ranks, then move its data."""
        move, blocking, ballot = plan.move, False, self.ballot
        if plan.checked:
            if not voted:
                if plan.ride:
                    plan.ride.board(inputs[0])
                ballot.cast(plan.fingerprint, plan.balance, may_block)
            if not ballot.Test():
                yield ballot
            blocking = ballot.blocking
            if not ballot.agreed:
                yield from self._compare(entry)
                move = plan.move_anyway
                self.tracker.amend(entry, plan.spec | {"backend": "mpi"})
        if self.tracker.start(entry) > self.watchdog.fresh_until and blocking:
            self.catch_up()
        yield from move(inputs, outputs, blocking)

    def catch_up(self) -> None:
        """Nothing gets a rank out of a blocking call, so after a pause, see first whether its peers have given up."""
        self.watchdog.catch_up()
        if self.counters.failure is not None:
            raise _Abandoned

    def _compare(self, entry: CallRecord) -> Steps:
        """The fingerprints differ, so every rank shows its call, and all come to the same conclusion."""
        views = yield from self.setting.team.share([entry.signature.spec, entry.site.frame])
        sides = {rank: agreement.Side(*view) for rank, view in zip(self.ranks, views, strict=True)}
        counters = self.counters
        finding = agreement.compare(sides, self.ranks, counters.name, counters.about, entry.read("collective_seq"))
        if finding is not None:
            self.tracker.keep_verdicts([finding.to_stored_json()])
            raise mismatch_error(finding, self.tracker.folder)

    def message_plan(self, op: Op, buffer: Buffer | None) -> MessagePlan:
        key = (op, buffer and buffer.key)
        plan: MessagePlan = self._plans.get(key) or self.remember(key, MessagePlan(self.setting, op, buffer))
        return plan

    def send(
        self, plan: MessagePlan, data: Buffer, peer: int, tag: int, async_op: bool, numbered: bool = True
    ) -> Work | None:
        """`peer` is a group rank. The members of a batch after the first are not `numbered` again."""
        if self.counters.failure is not None or not self.watchdog.threaded:
            self._admit(plan)
        counters, target, entry, steps = self.counters, self.ranks[peer], None, None
        try:
            with self.lock:
                counters.messages += numbered
                pairing = self.tracker.count_sent(counters, target, tag)
                entry = self.tracker.prepare(counters, plan, _getframe(1))
                self.tracker.enter(entry, UNWATCHED if async_op else BLOCKED, SEND, target, tag, pairing)
                steps = self.post.send(entry, plan, data, peer, tag, pairing)
            if async_op:
                return self._adopt(entry, steps, (), [])
            self.run_here(entry, steps, False)
            return None
        except BaseException as raised:
            self.give_up(entry, raised, (steps, data), False)
            raise

    def receive(
        self, plan: MessagePlan, target: Callable[[int], Buffer], outputs: Buffers, peer: int | None, tag: int,
        async_op: bool, numbered: bool = True,
    ) -> Work | int:  # fmt: skip
        """Returns the Work, or else the sender's global rank."""
        if self.counters.failure is not None or not self.watchdog.threaded:
            self._admit(plan)
        source: list[int] = []
        sender, entry, steps = ANY_SOURCE if peer is None else self.ranks[peer], None, None
        try:
            with self.lock:
                self.counters.messages += numbered
                entry = self.tracker.prepare(self.counters, plan, _getframe(1))
                self.tracker.enter(entry, UNWATCHED if async_op else BLOCKED, RECV, sender, tag, 0)
                steps = self.post.receive(entry, plan, target, outputs, peer, tag, source)
            if async_op:
                return self._adopt(entry, steps, outputs, source)
            self.run_here(entry, steps, False)
            return source[0]
        except BaseException as raised:
            self.give_up(entry, raised, (steps, outputs), False)
            raise

    def _adopt(self, entry: CallRecord, steps: Steps, outputs: Buffers, source: list[int]) -> Work:
        work = Work(self, entry, steps, outputs, False)
        work._source = source
        work._advance()
        if not work._done:
            self.messages[work] = None
            self.progress.add(work)
        return work

    def run_here(self, entry: CallRecord, steps: Steps, is_collective: bool) -> None:
        """Run a synchronous call on the caller's stack. It becomes a Work only if it has to wait for long."""
        request = None
        try:
            for request in steps:
                if not self.progress.spin(request):
                    break
            else:
                with self.lock:
                    self.retire(entry, is_collective, False)
                return
        except BaseException as raised:
            self.give_up(entry, raised, (steps, request), is_collective)
            raise
        work = Work(self, entry, steps, (), is_collective)
        # The wait began with the call, so the record must not start it afresh.
        work._request, work._watched, work._resumes_until = request, True, math.inf
        with self.lock:
            if is_collective:
                work._owner, self._turn = get_ident(), work
                self.queue.appendleft(work)
            else:
                self.messages[work] = None
            self.progress.add(work)
        work._wait_as_caller()

    def give_up(self, entry: CallRecord | None, raised: BaseException, buffers: object, is_collective: bool) -> None:
        """End a call that has raised. A signal handler can raise at any step, even with nothing left to end."""
        if not entry or not self.tracker.is_open(entry) or any(work._entry is entry for work in self.pending()):
            return
        error = self.fail(entry, raised, buffers)
        with self.lock:
            self.retire(entry, is_collective, True)
        self.hand_over(error)
        # An interrupt or a lack of memory stays what it is, on the rank where it happened.
        if isinstance(raised, _Abandoned) or is_from_library(raised):
            raise error from error.__cause__

    def retire(self, entry: CallRecord, is_collective: bool, failed: bool, work: Work | None = None) -> None:
        """End a call, and start the collective that was waiting for its turn. Needs the lock."""
        self.tracker.leave(entry, failed)
        if work is not None:
            self.progress.active.pop(work, None)
            self.messages.pop(work, None)
        if is_collective:
            if work is not None:
                self.queue.popleft()
            self.busy, self._turn = False, None
            if self.queue:
                self.next_turn()

    def next_turn(self) -> None:
        self.busy, self._turn = True, self.queue[0]
        self.queue[0]._entry.turn = monotonic_ns()
        self.progress.add(self.queue[0])

    def has_turn(self, work: Work) -> bool:
        return work is self._turn or not work._is_collective

    def oldest_collective(self) -> Work | None:
        return self._turn

    def pending(self) -> list[Work]:
        with self.lock:
            return [*self.queue, *self.messages]

    def poll(self, work: Work) -> None:
        self.ensure_usable_here()
        if not self.watchdog.threaded:
            self.progress.sweep()
        while work._first()._advance() and not work._done:
            pass
        work._watch(POLLED)

    def fail(self, entry: CallRecord, raised: BaseException | None, buffers: object) -> BaseException:
        """The logged error of a call that raised, or whose group broke if it did not."""
        error: BaseException
        if isinstance(raised, DistError):
            error = raised
        else:
            keep_for_ever((buffers, raised))
            cause = None if isinstance(raised, _Abandoned) else raised
            if cause is not None:
                break_here(self, entry, cause)
            if isinstance(entry.signature, Plan) and entry.signature.checked:
                self.ballot.withdraw()
            error = broken_error(self, entry.signature, entered=True)
            error.__cause__ = cause
        self.runtime.log_failure(entry, error)
        return error

    def interrupt(self, entry: CallRecord, raised: BaseException) -> None:
        """A signal handler's exception has ended a synchronous call that was waiting."""
        if isinstance(entry.signature, Plan) and self._turn and self._turn._entry is entry:
            self.ballot.withdraw()
        if monotonic_ns() - entry.read("created") < 1e9 * STALL_AGE:
            break_here(self, entry, raised)
            return
        # It was stalled, so the verdict on the group is to name who held it up.
        entry.expired = True
        self.shortcuts.clear()
        self.tracker.watch(entry, BLOCKED)

    def hand_over(self, error: BaseException) -> BaseException:
        """Note that the program is about to get an error, and so may be dealing with it."""
        self.runtime.note_handed_over(error, broken=self.counters.failure is not None)
        return error

    def count_callback(self, change: int) -> None:
        with self.lock:
            self.watchdog.callbacks += change

    def ensure_usable_here(self) -> None:
        if self.runtime.is_forked:
            raise DistBackendError(FORKED)
        if not self.watchdog.threaded and get_ident() != self.runtime.thread:
            raise DistBackendError(
                "MPI runs without THREAD_MULTIPLE, so only the thread that started refcomm can use it"
            )

    def _admit(self, signature: Signature) -> None:
        """Refuse a call on a broken group at once, without numbering it."""
        self.ensure_usable_here()
        if not self.watchdog.threaded:
            self.watchdog.tick_if_due()
        if self.counters.failure is not None:
            error = broken_error(self, signature, entered=False)
            numbers = {"collective_seq_id": self.counters.collectives, "p2p_seq_id": self.counters.messages}
            self.runtime.log.failure(self.counters, signature.spec, numbers, error)
            raise self.hand_over(error)


FORKED = "refcomm cannot be used in a forked child process, which shares its parent's MPI state"


class _Abandoned(Exception):
    """The peers gave up on a call before this rank came to it."""
