"""Follows a call from its operator's return to its end. PyTorch's C++ may wait for it, and then nothing says so."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any

import torch
from torch.distributed import Work

from refcomm.analysis.wording import clip
from refcomm.integrations.torch.watch import streams
from refcomm.integrations.torch.watch.blocked_threads import BlockedThreads
from refcomm.integrations.torch.watch.groups import WatchedGroup
from refcomm.integrations.torch.watch.operators import storages_of
from refcomm.records import layout
from refcomm.records.layout import BOUNDED, COLLECTIVE, POLLED, UNWATCHED
from refcomm.tracker.entries import CallRecord
from refcomm.tracker.exceptions import summary
from refcomm.tracker.tracker import Tracker
from refcomm.watchdog.policy import Policy

_FOR_EVER = 1 << 62
# A Work that is older has reached its caller.
_A_MOMENT = 500_000_000
# Of a Work that the program has let go: its call's reference, the table's, and the one that counts them.
_OWN_REFERENCES = 3
_LOOSE_MESSAGES_KEPT = 128
_NO_PASS = -1


class WatchedCall(CallRecord):
    # A collective times out though nobody asks about it, as it does in PyTorch.
    polled = _FOR_EVER
    group: WatchedGroup
    began: int
    # When its operator returned.
    followed = _FOR_EVER
    work: Work | None = None
    # What a functional collective finds its Work by.
    storages: Sequence[int] = ()
    # For a receive, its peer and tag.
    channel: tuple[int, int] | None = None
    # Whether it was queued on a GPU, and then which, and how its end is seen.
    device: torch.device | None = None
    probe: streams.Probe | None = None
    # Whether the program is known to wait for it, and not only seems to.
    is_awaited = False

    @property
    def is_held(self) -> bool:
        """Whether the program has the Work, and so may wait for it."""
        return self.work is not None and sys.getrefcount(self.work) > _OWN_REFERENCES


class OpenCalls(Policy):
    """A call ends when Python has waited for it, or when its Work is asked and says so."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        # Whoever takes a call out of this ends it.
        self._open: dict[WatchedCall, bool] = {}
        # The collectives that are not queued on a GPU, oldest first.
        self._on_the_host: dict[WatchedCall, None] = {}
        self.by_work: dict[Work, list[WatchedCall]] = {}
        self._by_storage: dict[int, WatchedCall] = {}
        # The first call to fail, and when it did.
        self._failed: tuple[WatchedCall, int] | None = None
        self._blocked_threads = BlockedThreads()
        self._backward_pass = _NO_PASS

    def _follow(self, calls: list[WatchedCall], work: Work | None) -> None:
        if work is not None:
            self.by_work[work] = calls
        probe = streams.probe_for(work, calls[0].device) if calls[0].device else None
        for call in calls:
            call.work, call.probe, call.followed = work, probe, monotonic_ns()
            if work is None and probe is None:
                self.end(call)
            elif call.kind != COLLECTIVE:
                self._tracker.watch(call, UNWATCHED if work is not None else call.group.waiting)
            elif probe is None:
                self._on_the_host[call] = None
                if (task := torch._C._current_graph_task_id()) not in (_NO_PASS, self._backward_pass):
                    self._backward_pass = task
                    torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        """DDP waits in C++, in the callback after this one. Put on record when that wait begins and ends."""
        for call in self._on_the_host.copy():
            if not call.is_awaited:
                self._tracker.watch(call, call.mode, restart=True)
        torch.autograd.Variable._execution_engine.queue_callback(self._end_the_oldest)

    def wait_for_tensor(self, arguments: Sequence[Any], proceed: Callable[..., Any], keys: Any) -> Any:
        """PyTorch waits in C++ for the Work of a functional collective, if that is what made the tensor."""
        calls = [self._by_storage.get(storage) for storage in storages_of(arguments)]
        return self.wait([call for call in calls if call and not call.is_held], False, proceed, keys, *arguments)

    def wait(self, calls: list[WatchedCall], is_bounded: bool, wait: Callable[..., Any], *arguments: Any) -> Any:
        """The program waits for some calls. For a queued one, that only makes its stream wait."""
        for call in calls:
            if is_bounded or not call.is_awaited:
                call.is_awaited = True
                self._tracker.watch(call, BOUNDED if is_bounded else call.group.waiting, restart=True)
            if self._failed and self._failed[0] is call:
                self._forget_failure()
        try:
            result = wait(*arguments)
        except BaseException as error:
            for call in calls:
                self._stop_waiting(call, error)
            raise
        for call in calls:
            if call.probe:
                self._let_go(call)
            else:
                self.end(call)
        return result

    def _stop_waiting(self, call: WatchedCall, error: BaseException) -> None:
        work, call.is_awaited = call.work, False
        if call.probe or (work is not None and not work.is_completed()):
            # Only the wait has timed out. The call goes on, and the program may wait again.
            self._note_failure(call, error)
        else:
            self.fail(call, error)

    def end(self, call: WatchedCall) -> None:
        if not self._open.pop(call, False):
            return
        if call.channel is not None:
            peer, tag = call.channel
            if peer == layout.ANY_SOURCE and call.work is not None and call.work.is_completed():
                self._tracker.resolve(call, peer := call.group.ranks[call.work._source_rank()], tag)
            if peer != layout.ANY_SOURCE:
                self._tracker.count(call.counters, peer, tag, layout.RECEIVED_WORD)
        self._tracker.end(call)
        self._release(call)
        if self._failed and (self._failed[0] is call or self._failed[1] < call.began):
            self._forget_failure()

    def fail(self, call: WatchedCall, error: BaseException) -> None:
        if self._open.pop(call, False):
            self._release(call)
            if not self._note_failure(call, error):
                self._tracker.end(call, failed=True)

    def _note_failure(self, call: WatchedCall, error: BaseException) -> bool:
        """The first call to fail stays open, so that the record shows whom it was waiting for."""
        self._tracker.watch(call, UNWATCHED)
        if self._failed:
            return False
        self._failed = call, (now := monotonic_ns())
        text, epoch = clip(summary(error).splitlines()[0]), self._tracker.identity["epoch"]
        self._tracker.note(failed={"call": call.read("serial") - 1, "time": now - epoch, "error": text})
        return True

    def _forget_failure(self) -> None:
        failed, self._failed = self._failed, None
        self._tracker.note(failed={})
        if failed and failed[0] not in self._open:
            self._tracker.end(failed[0], failed=True)

    def _release(self, call: WatchedCall) -> None:
        self._on_the_host.pop(call, None)
        self._let_go(call)
        for storage in call.storages:
            if self._by_storage.get(storage) is call:
                self._by_storage.pop(storage, None)
        if call.channel is not None:
            call.group.receiving[call.channel] -= 1
            if call.group.receiving[call.channel] <= 0:
                del call.group.receiving[call.channel]

    def _let_go(self, call: WatchedCall) -> None:
        """A Work keeps its tensors' memory."""
        work, call.work = call.work, None
        self.by_work.pop(work, None)

    def _end_the_oldest(self) -> None:
        for call in self._on_the_host.copy() if len(self._on_the_host) < 64 else ():
            if not self._ask(call):
                return

    def _ask(self, call: WatchedCall) -> bool:
        """End a call if it has completed or failed. This never blocks."""
        work = call.work
        try:
            if not (call.probe() if call.probe else work is not None and _has_completed(work)):
                return False
        except RuntimeError as error:
            self.fail(call, error)
        else:
            self.end(call)
        return True

    def look(self) -> None:
        now, running, loose = monotonic_ns(), [], []
        with streams.between_captures() as may_probe:
            for call in self._open.copy():
                # Only its wait can tell a message that has failed from one that has arrived.
                may_ask = may_probe if call.probe else call.kind == COLLECTIVE or not call.is_awaited
                if not may_ask or self._ask(call) or now - call.followed < _A_MOMENT:
                    continue
                if call not in self._on_the_host:
                    if not call.is_held:
                        self._let_go(call)
                        if call.probe is None and call.mode == UNWATCHED:
                            loose.append(call)
                elif not call.is_awaited and call.mode != UNWATCHED:
                    if _future_of(call.work) is None:
                        # Its data may have arrived long ago, since it too completes only in a wait.
                        self._tracker.watch(call, UNWATCHED)
                    else:
                        running.append(call)
        # Gloo completes a message only in a wait. That may yet come from C++, unless the program has dropped the Work.
        for call in loose[:-_LOOSE_MESSAGES_KEPT]:
            self.end(call)
        waiting = self._blocked_threads.find({call.site.thread for call in running})
        for call in running:
            if not call.is_awaited:
                self._tracker.watch(call, call.group.waiting if call.site.thread in waiting else POLLED)

    def ways_out(self) -> int:
        """Threads are compared with the calls that are waited for, and one thread may wait for several."""
        threads = [call.site.thread for call in self._on_the_host.copy() if call.mode == call.group.waiting]
        return len(threads) - len(set(threads))

    def give_up(self) -> None:
        """The program has done with PyTorch's groups, so nobody will wait for the calls that are left."""
        self.look()
        for call in self._open.copy():
            if call.kind != COLLECTIVE:
                self.end(call)
            elif self._open.pop(call, False):
                self._release(call)
                self._tracker.watch(call, UNWATCHED)


def _has_completed(work: Work) -> bool:
    if not work.is_completed():
        return False
    if (future := _future_of(work)) is not None and future.done():
        future.value()
    return True


def _future_of(work: Work | None) -> torch.Future | None:
    """Gloo's messages and its reduce_scatter have none. They raise their error in the wait."""
    try:
        return None if work is None else work.get_future()
    except RuntimeError:
        return None
