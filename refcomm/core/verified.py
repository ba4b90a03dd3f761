"""A group under REFCOMM_VERIFY. Without a check, none of this is on a call's path."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from refcomm.buffers.blocks import HOST, Elements, Form, Space, arrays_of, copy_to
from refcomm.buffers.cuda import Gpu
from refcomm.buffers.device import fetch
from refcomm.buffers.footprints import Footprint, footprint
from refcomm.buffers.views import owners_in
from refcomm.core.call import CALLER, Call
from refcomm.core.context import Context
from refcomm.core.group import Group
from refcomm.core.plan import Plan
from refcomm.core.point_to_point import PointToPoint
from refcomm.core.shapes import Shapes
from refcomm.ops import Op
from refcomm.records.model import Json
from refcomm.tracker.counters import GroupCounters
from refcomm.transports.base import Arguments, Request, Start, Steps
from refcomm.verify import finite, pytorch
from refcomm.verify.calls import Subject
from refcomm.verify.lines import with_lines
from refcomm.verify.loans import Seal, Use, meet

if TYPE_CHECKING:
    from refcomm.transports.team import Team


class Loans:
    """The arrays of one rank's pending calls, on all of its groups."""

    def __init__(self, context: Context) -> None:
        self._tracker = context.tracker
        self._uses: WeakKeyDictionary[Call, Use] = WeakKeyDictionary()
        # For a call that works in place, and so can be checked only until it starts.
        self.seals: WeakKeyDictionary[Call, Seal] = WeakKeyDictionary()

    def admit(self, counters: GroupCounters, op: str, send: Any, recv: Any, is_queued: bool, lends: bool) -> Use | None:
        """Refuse a call that overlaps a pending one. A group's collectives run in their order, and so may."""
        pending = self._pending()
        if not (pending or lends):
            return None
        subject = Subject(self._tracker.rank, counters, op, self._tracker.find_site(CALLER))
        use = Use(subject, _footprints(send), _footprints(recv))
        others = [
            other
            for call, other in pending
            if not (is_queued and call.steps and call.queue and call.counters is counters)
        ]
        if finding := use.overlap(others):
            raise self._tracker.error_for(finding)
        return use

    def lend(self, call: Call, use: Use, send: Elements | None, space: Space, owners: object, in_place: bool) -> None:
        awaits_input = any(meet(use.reads, other.writes) for _, other in self._pending())
        if call.steps is not None or not use.reads:
            self._uses[call] = use
        if call.steps is None or send is None or awaits_input or call.is_done:
            return
        is_overwritten = in_place or meet(use.reads, use.writes)
        if is_overwritten and call.has_started:
            return
        # The first reading waits for the GPU's work so far, and the second for all that has been queued since.
        readings = itertools.chain([owners_in(owners)], _after_synchronizing(space))
        seal = Seal(use.call, lambda: [fetch(send, space, next(readings))])
        if is_overwritten:
            self.seals[call] = seal
        else:
            call.steps = itertools.chain(call.steps, self.checking(seal))

    def _pending(self) -> list[tuple[Call, Use]]:
        calls = [call for reference in self._uses.keyrefs() if (call := reference())]
        for call in calls:
            if not _holds_its_arrays(call):
                self._uses.pop(call, None)
                self.seals.pop(call, None)
        return [(call, use) for call in calls if (use := self._uses.get(call))]

    def checking(self, seal: Seal) -> Steps:
        """The last of a call's steps, so that its peers are not left waiting."""
        if finding := seal.broken():
            raise self._tracker.error_for(finding)
        yield from ()


class VerifiedGroup(Group):
    def __init__(self, context: Context, counters: GroupCounters, team: Team, backend: str, loans: Loans) -> None:
        super().__init__(context, counters, team, backend)
        self._checks, self._loans = context.settings.verify, loans
        self.planner.verified = self._verified
        self.point_to_point = _VerifiedPointToPoint(self, loans)

    def run(
        self, plan: Plan, send: Any = None, recv: Any = None, owners: object = None, async_op: bool = False,
        label: Any = None,
    ) -> Call:  # fmt: skip
        use = None
        if "buffers" in self._checks and plan.is_on_arrays:
            use = self._loans.admit(self.counters, plan.signature.fields["op"], send, recv, True, async_op)
        if "lines" in self._checks and label is None:
            plan = plan.signed(with_lines(plan.signature, self._tracker.find_site(CALLER)))
        call = super().run(plan, send, recv, owners, async_op, label)
        if use and async_op and call.steps is not None:
            self._loans.lend(call, use, send, plan.gpu or HOST, owners, send is recv)
        return call

    def _verified(self, start: Start, space: Space, fields: Json, inputs: Shapes, outputs: Shapes) -> Start:
        if "finite" in self._checks and fields["dtype"] in finite.FLOATS:
            start = self._finite(start, space, fields, inputs, outputs)
        return partial(self._sealed, start) if "buffers" in self._checks else start

    def _sealed(self, start: Start, send: Any, recv: Any, blocking: bool) -> Steps:
        call = self._queue.pending.get(self._queue.turn)
        seal = call and self._loans.seals.pop(call, None)
        finding = seal and seal.broken()
        yield from start(send, recv, blocking)
        if finding:
            raise self._tracker.error_for(finding)

    def _finite(self, start: Start, space: Space, fields: Json, inputs: Shapes, outputs: Shapes) -> Start:
        """The ranks tell each other what they have found before any data moves, so all raise, and nothing changes."""
        dtype, reduce_op = fields["dtype"], fields.get("reduce_op")
        combine = self.planner.route().bind(Arguments("all_reduce", np.dtype(np.int32), "MAX"))

        def run(send: Elements | None, recv: Elements | None, blocking: bool) -> Steps:
            is_excused = pytorch.expects_overflow()
            found = finite.Scan()
            if send is not None and not is_excused:
                found = finite.scan(fetch(send, space), dtype, reduce_op, self.size)
            flags = np.array([found.first is not None, found.may_overflow, is_excused], np.int32)
            yield from combine(flags, flags, blocking)
            is_at_fault, may_overflow, is_excused = flags.tolist()
            if is_at_fault:
                raise self._tracker.error_for(
                    finite.brought(self.running_call(), (yield from self._show(found, inputs)))
                )
            if is_excused or not may_overflow:
                yield from start(send, recv, blocking)
                return
            before = None if recv is None else copy_to(recv, space.empty(recv.size, recv.dtype))
            yield from start(send, recv, blocking)
            found = finite.Scan()
            # A result that is wider than its inputs cannot overflow.
            if recv is not None and send is not None and recv.dtype == send.dtype:
                found = finite.scan(fetch(recv, space), dtype)
            if results := (yield from self._show(found, outputs)):
                if recv is not None and before is not None:
                    recv[...] = before
                    yield from [space.fence()] if isinstance(space, Gpu) else ()
                raise self._tracker.error_for(finite.overflowed(self.running_call(), results))

        return run

    def _show(self, found: finite.Scan, shapes: Shapes) -> Generator[Request, None, dict[int, Json]]:
        own = None if found.first is None else finite.contribution(self.running_call(), found, shapes)
        shown = yield from self.team.share(own)
        return {rank: one for rank, one in zip(self.ranks, shown, strict=True) if one}


class _VerifiedPointToPoint(PointToPoint):
    def __init__(self, group: Group, loans: Loans) -> None:
        super().__init__(group.context, group.counters, group.team, group.planner)
        self._checks, self._loans = group.context.settings.verify, loans

    def run(
        self, op: Op, form: Form | None, data: Any, owner: object, peer: int | None, tag: int,
        async_op: bool, batch: int = 0,
    ) -> Call:  # fmt: skip
        use, (send, recv) = None, (data, None) if op.reads else (None, data)
        if form and "buffers" in self._checks:
            name = f"i{op.name}" if async_op and op.name == op.pattern else op.name
            use = self._loans.admit(self._counters, name, send, recv, False, async_op)
        if form and "finite" in self._checks and op.reads and form[0].name in finite.FLOATS:
            self._expect_finite(op, form, data, owner)
        call = super().run(op, form, data, owner, peer, tag, async_op, batch)
        if form and use and async_op:
            self._loans.lend(call, use, send, form[2], owner, False)
        return call

    def _expect_finite(self, op: Op, form: Form, data: Any, owner: object) -> None:
        found = finite.scan(fetch(data, form[2], owners_in(owner)), form[0].name)
        call = Subject(self._tracker.rank, self._counters, op.name, self._tracker.find_site(CALLER))
        if finding := finite.judge_alone(call, found, [form[1]]):
            raise self._tracker.error_for(finding)


def _holds_its_arrays(call: Call) -> bool:
    """A receive that has ended does until the program knows so, or the check would depend on the sender's speed."""
    if not call.is_done or call.signature.fields["op"] != "recv" or call.error:
        return not call.is_done
    return not (call.is_asked_about or call.has_future)


def _footprints(elements: Elements | None) -> list[Footprint]:
    return [] if elements is None else [*map(footprint, arrays_of(elements))]


def _after_synchronizing(space: Space) -> Iterator[tuple[()]]:
    while True:
        if isinstance(space, Gpu):
            space.synchronize()
        yield ()
