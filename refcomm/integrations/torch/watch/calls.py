"""Numbers and records each call as its operator is entered, and hands it to the backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any

from torch.distributed import ProcessGroup, Work

from refcomm.integrations.torch.watch import streams
from refcomm.integrations.torch.watch.check import StoreCheck
from refcomm.integrations.torch.watch.groups import WatchedGroup, WatchedGroups
from refcomm.integrations.torch.watch.open_calls import OpenCalls, WatchedCall
from refcomm.integrations.torch.watch.operators import Operator
from refcomm.records import layout
from refcomm.records.layout import BLOCKED, BOUNDED, COLLECTIVE, POLLED, SEND, UNWATCHED
from refcomm.tracker.entries import Signature
from refcomm.tracker.tracker import Tracker

# An error that comes sooner is the backend's refusal of the arguments.
_REFUSED_WITHIN = 500_000_000


class WatchedCalls(OpenCalls):
    # Whether `sign` and `inspect` are called.
    verifies = False

    def __init__(self, tracker: Tracker, groups: WatchedGroups, check: StoreCheck | None) -> None:
        super().__init__(tracker)
        self.groups, self._check = groups, check
        self._batches: dict[WatchedGroup, tuple[int, list[WatchedCall]]] = {}

    def make(self, operator: Operator, arguments: Sequence[Any], proceed: Callable[..., Any], keys: Any) -> Any:
        """Record a call, and hand it to the backend with `proceed`."""
        owner = ProcessGroup.unbox(arguments[operator.group_at])
        group = self.groups.find(owner)
        if group is None:
            return proceed(keys, *arguments)
        signature, device = group.describe(operator, arguments, owner)
        if device is not None and streams.is_capturing():
            self._tracker.doubt(group.counters)
            return proceed(keys, *arguments)
        if self._on_the_host:
            self._end_the_oldest()
        call = WatchedCall()
        call.group, call.device = group, device
        if operator.kind == COLLECTIVE:
            call.is_awaited = is_blocking = operator.is_blocking(arguments)
            mode = BOUNDED if not operator.returns_work else group.waiting if is_blocking or device else POLLED
            signed = self.sign(signature) if self.verifies else signature
            call.began = self._tracker.begin(call, group.counters, signed, self._tracker.find_site(3), mode)
            self._open[call] = True
        elif not self._begin_message(call, operator, arguments, signature):
            return proceed(keys, *arguments)
        try:
            if self.verifies:
                self.inspect(call, operator, arguments)
            if self._check and operator.kind == COLLECTIVE:
                self._check.compare(call, signature, group.timeout if is_blocking and operator.returns_work else 0)
            result = proceed(keys, *arguments)
        except BaseException as error:
            self._refuse(call, error, operator.returns_work)
            raise
        if not call.is_awaited:
            call.storages = operator.storages(arguments)
            self._by_storage.update(dict.fromkeys(call.storages, call))
        if not operator.returns_work:
            self.end(call)
        elif group in self._batches:
            self._batches[group][1].append(call)
        else:
            self._follow([call], Work.unbox(result[-1] if type(result) is tuple else result))
        return result

    def sign(self, signature: Signature) -> Signature:
        """What goes on record for the collective that this thread is making."""
        return signature

    def inspect(self, call: WatchedCall, operator: Operator, arguments: Sequence[Any]) -> None:
        """A call has been numbered, and is about to be made."""

    def _begin_message(
        self, call: WatchedCall, operator: Operator, arguments: Sequence[Any], signature: Signature
    ) -> bool:
        """False if there is no such peer, which the backend will say."""
        tracker, group, peer = self._tracker, call.group, layout.ANY_SOURCE
        if operator.peer_at is not None:
            if not 0 <= arguments[operator.peer_at] < len(group.ranks):
                return False
            peer = group.ranks[arguments[operator.peer_at]]
        # NCCL has no tags.
        tag = 0 if call.device else arguments[operator.tag_at]
        if operator.kind == SEND:
            pairing = tracker.count(group.counters, peer, tag, layout.SENT_WORD)
        else:
            pairing, call.channel = group.next_receive(tracker, peer, tag), (peer, tag)
            group.receiving[call.channel] += 1
        batch, site = self._batches.get(group, (0,))[0], tracker.find_site(4)
        # The operator itself waits, where NCCL connects to a new peer.
        mode = UNWATCHED if batch else group.waiting
        call.began = tracker.begin(
            call, group.counters, signature, site, mode, operator.kind, peer, tag, pairing, batch
        )
        self._open[call] = True
        return True

    def make_alone(self, group: WatchedGroup, signature: Signature, proceed: Callable[[], Any]) -> Any:
        """For a blocking collective that is no operator."""
        call = WatchedCall()
        call.group, call.is_awaited = group, True
        call.began = self._tracker.begin(call, group.counters, signature, self._tracker.find_site(), BLOCKED)
        self._open[call] = True
        try:
            result = proceed()
        except BaseException as error:
            self.fail(call, error)
            raise
        self.end(call)
        return result

    def start_batch(self, owner: ProcessGroup) -> None:
        """The backend holds a batch's calls back, and gives one Work for them all."""
        if group := self.groups.find(owner):
            self._batches[group] = self._tracker.number_batch(group.counters), []

    def end_batch(self, owner: ProcessGroup, proceed: Callable[[], Work | None]) -> Work | None:
        group = self.groups.find(owner)
        calls = self._batches.pop(group, (0, []))[1] if group else []
        for call in calls:
            # NCCL connects to a new peer here, and waits for it.
            self._tracker.watch(call, call.group.waiting)
        try:
            work = proceed()
        except BaseException as error:
            for call in calls:
                self.fail(call, error)
            raise
        if calls:
            self._follow(calls, work)
        return work

    def _refuse(self, call: WatchedCall, error: BaseException, returns_at_once: bool) -> None:
        is_last = call.kind != COLLECTIVE or call.seq == call.counters.collectives
        if self._check or not (returns_at_once and is_last) or monotonic_ns() - call.began > _REFUSED_WITHIN:
            self.fail(call, error)
        elif self._open.pop(call, False):
            if call.kind == SEND:
                self._tracker.count(call.counters, call.read("peer"), call.read("tag"), layout.SENT_WORD, -1)
            self._release(call)
            self._tracker.withdraw(call)
