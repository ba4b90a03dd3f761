"""The checks of REFCOMM_VERIFY in a watched job. Its calls cannot be given an error, so each ends the job."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from refcomm.buffers.blocks import to_read
from refcomm.buffers.dtypes import Array
from refcomm.buffers.footprints import footprint
from refcomm.buffers.views import view
from refcomm.integrations.torch import ddp
from refcomm.integrations.torch.watch.calls import WatchedCalls
from refcomm.integrations.torch.watch.open_calls import WatchedCall
from refcomm.integrations.torch.watch.operators import Operator
from refcomm.records.layout import BLOCKED
from refcomm.runtime.interception import Interception
from refcomm.tracker.entries import Signature
from refcomm.verify import finite
from refcomm.verify.calls import Subject
from refcomm.verify.lines import with_lines
from refcomm.verify.loans import Seal, Use, meet
from refcomm.verify.replicas import Replica

_KEYS_KEPT = 1024


class VerifiedCalls(WatchedCalls):
    verifies = True

    def __init__(self, run: Interception, store: dist.Store, *arguments: Any) -> None:
        super().__init__(run.tracker, *arguments)
        self._run, self._store, self._checks = run, store, run.settings.verify
        self._keys: deque[str] = deque()
        self._uses: dict[WatchedCall, Use] = {}
        # What is due as the program begins to wait for a call, and once it has ended.
        self._before_wait: dict[WatchedCall, Seal] = {}
        self._after_wait: dict[WatchedCall, Callable[[], object]] = {}

    def sign(self, signature: Signature) -> Signature:
        return with_lines(signature, self._tracker.find_site()) if "lines" in self._checks else signature

    def inspect(self, call: WatchedCall, operator: Operator, arguments: Sequence[Any]) -> None:
        fields, subject = call.signature.fields, Subject.of(self._run.rank, call)
        if "line" in fields:
            self._compare_lines(call, fields["line"])
        is_root = fields.get("root", self._run.rank) == self._run.rank
        reads, writes = (
            [t for t in side if t.layout is torch.strided] for side in operator.tensors(arguments, is_root)
        )
        if "buffers" in self._checks:
            self._lend(call, subject, reads, writes)
        is_awaited_input = any(meet([*map(footprint, reads)], use.writes) for use in self._pending().values())
        if "finite" in self._checks and fields.get("dtype") in finite.FLOATS and not is_awaited_input:
            reduce_op = fields.get("reduce_op")
            if finite.must_scan_result(subject, reduce_op, self._scan(subject, reads, reduce_op)) and is_root:
                self._after_wait[call] = partial(self._scan, subject, writes, None, True)
        if not call.is_awaited:
            self._uses[call] = Use(subject, [*map(footprint, reads)], [*map(footprint, writes)])

    def wait(self, calls: list[WatchedCall], is_bounded: bool, wait: Callable[..., Any], *arguments: Any) -> Any:
        for call in calls:
            seal = self._before_wait.pop(call, None)
            # In this order, because the buffer of a call that has completed is the program's again.
            if seal and (finding := seal.broken()) and call in self._pending():
                self._run.end_job(finding)
            self._uses.pop(call, None)
        checks = [self._after_wait.pop(call, None) for call in calls]
        result = super().wait(calls, is_bounded, wait, *arguments)
        for check in filter(None, checks):
            check()
        return result

    def compare_replicas(self, parameters: dict[str, Any], owner: dist.ProcessGroup) -> None:
        if (group := self.groups.find(owner)) is None:
            return

        def gather(document: Any) -> list[Any]:
            dist.all_gather_object(shown := [None] * len(group.ranks), document, owner)
            return shown

        def share(document: Any) -> Generator[None, None, list[Any]]:
            yield from ()
            return gather(document)

        def compare() -> Iterator[None]:
            replica = Replica(parameters)
            call = Subject(self._run.rank, group.counters, "backward", self._tracker.find_site())
            if finding := (yield from replica.compare(gather(replica.digest), call, f"of {ddp.LABEL} at", share)):
                self._run.end_job(finding, speaks=call.rank == group.ranks[0])

        # PyTorch's calls block, so this never yields.
        next(compare(), None)

    def _follow(self, calls: list[WatchedCall], work: dist.Work | None) -> None:
        # On a GPU, a blocking call has no Work to wait for.
        checks = [self._after_wait.pop(call, None) for call in calls if work is None]
        super()._follow(calls, work)
        for check in filter(None, checks):
            check()

    def _release(self, call: WatchedCall) -> None:
        super()._release(call)
        self._uses.pop(call, None)
        self._before_wait.pop(call, None)
        if not call.is_awaited:
            self._after_wait.pop(call, None)

    def _pending(self) -> dict[WatchedCall, Use]:
        """PyTorch's C++ may wait for a call unseen, so only a Work that says so is taken to be pending."""
        works = {call: call.work for call in self._uses.copy() if call.is_held}
        return {
            call: use
            for call, work in works.items()
            if work and not work.is_completed() and (use := self._uses.get(call))
        }

    def _lend(self, call: WatchedCall, subject: Subject, reads: list[torch.Tensor], writes: list[torch.Tensor]) -> None:
        use = Use(subject, [*map(footprint, reads)], [*map(footprint, writes)])
        # A GPU's stream keeps a group's calls in their order, and gloo's threads do not.
        others = [
            other for pending, other in self._pending().items() if not (call.device and pending.group is call.group)
        ]
        self._run.end_for(use.overlap(others))
        if reads and not call.is_awaited and not meet(use.reads, use.writes) and not call.device:
            self._before_wait[call] = Seal(subject, lambda: map(_on_host, reads))

    def _compare_lines(self, call: WatchedCall, lines: str) -> None:
        """The first rank to come leaves its lines in the store. One that differs waits for the monitor's verdict.

        The store's check would not do: it compares no async call, and cannot let an exempt rank differ.
        """
        prefix = f"lines/{call.counters.name}/{call.counters.ranks[0]}/"
        # The store ends with the rank that keeps it, and the call then fails by itself.
        with contextlib.suppress(dist.DistError):
            if self._store.compare_set(f"{prefix}{call.seq}", "", lines).decode() != lines:
                self._tracker.watch(call, BLOCKED)
                call.is_awaited = True
                self._run.until(lambda: False, math.inf)
            if self._run.rank == call.counters.ranks[0]:
                self._keys.append(f"{prefix}{call.seq}")
                if len(self._keys) > _KEYS_KEPT:
                    self._store.delete_key(self._keys.popleft())

    def _scan(self, call: Subject, tensors: list[torch.Tensor], reduce_op: str | None, is_result: bool = False) -> bool:
        """Whether the call's result may overflow."""
        may_overflow, before = False, 0
        for tensor in tensors:
            # A GPU's tensor is copied only to say where it is at fault.
            if tensor.is_cpu or not tensor.isfinite().all():
                found = finite.scan(
                    _on_host(tensor), str(tensor.dtype).removeprefix("torch."), reduce_op, len(call.counters.ranks)
                )
                if found.first is not None:
                    found = found._replace(first=found.first + before)
                    self._run.end_for(finite.judge_alone(call, found, [one.shape for one in tensors], is_result))
                may_overflow |= found.may_overflow
            else:
                may_overflow = finite.can_overflow(reduce_op)
            before += tensor.numel()
        return may_overflow


def _on_host(tensor: torch.Tensor) -> Array:
    # `numpy()` leaves a storage unable to be resized, as FSDP needs, so it is used only on a copy.
    if tensor.is_cpu:
        return to_read(view(tensor, "tensor", False)[1])
    octets: Array = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
    return octets
