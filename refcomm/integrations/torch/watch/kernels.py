"""Puts refcomm between PyTorch's dispatcher and the backend, where Python's and C++'s calls both pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch._C import DispatchKey
from torch.distributed import ProcessGroup, Work

from refcomm.integrations.torch.frames import hide_from_compiler
from refcomm.integrations.torch.watch import streams
from refcomm.integrations.torch.watch.calls import WatchedCalls
from refcomm.integrations.torch.watch.operators import Operator, find_operators
from refcomm.tracker.entries import Signature


@functools.cache
def _route(raw_keys: int) -> tuple[Any, bool]:
    """The keys that come after refcomm's, and whether data is sent. A compiler traces with tensors that have none."""
    keys = torch._C.DispatchKeySet.from_raw_repr(raw_keys)
    return keys & torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect), not keys.has(DispatchKey.Meta)


class Kernels:
    """Installed once for the process. Calls pass untracked while `calls` is None."""

    def __init__(self) -> None:
        self.calls: WatchedCalls | None = None
        self._libraries: list[torch.library.Library] = []

    def install(self) -> None:
        if self._libraries:
            return
        for operator in find_operators():
            self._intercept("c10d", operator.qualified, WatchedCalls.make, operator)
        self._intercept("_c10d_functional", "wait_tensor", WatchedCalls.wait_for_tensor)
        self._wrap_wait()
        self._wrap_batches()
        self._wrap_split()
        streams.follow_captures()

    def _intercept(self, namespace: str, name: str, track: Callable[..., Any], *about: Operator) -> None:
        proceed = getattr(getattr(torch.ops, namespace), name).default._handle.redispatch_boxed

        def kernel(keys: Any, *arguments: Any) -> Any:
            later, has_data = _route(keys.raw_repr())
            if (calls := self.calls) is None or not has_data:
                return proceed(later, *arguments)
            return track(calls, *about, arguments, proceed, later)

        hide_from_compiler(kernel)
        self._libraries.append(library := torch.library.Library(namespace, "IMPL"))
        # The one key that every call reaches, also in inference mode.
        library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def _wrap_wait(self) -> None:
        original = Work.wait

        @functools.wraps(original)
        def wait(work: Work, timeout: timedelta = timedelta(0)) -> Any:
            if (calls := self.calls) is None or (waited := calls.by_work.get(work)) is None:
                return original(work, timeout)
            return calls.wait(waited, bool(timeout), original, work, timeout)

        hide_from_compiler(wait)
        Work.wait = wait

    def _wrap_split(self) -> None:
        original = ProcessGroup.split_group

        def split_group(parent: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            """A collective of the parent's. Meshes use it in place of `new_group`, if the world has a `device_id`."""
            proceed = functools.partial(original, parent, *args, **kwargs)
            if (calls := self.calls) is None or (group := calls.groups.find(parent)) is None:
                return proceed()
            return calls.make_alone(group, Signature({"op": "split_group"}), proceed)

        ProcessGroup.split_group = split_group

    def _wrap_batches(self) -> None:
        start, end = ProcessGroup._start_coalescing, ProcessGroup._end_coalescing

        def start_coalescing(group: ProcessGroup, *args: Any, **kwargs: Any) -> None:
            start(group, *args, **kwargs)
            if self.calls:
                self.calls.start_batch(group)

        def end_coalescing(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if self.calls is None:
                return end(group, *args, **kwargs)
            return self.calls.end_batch(group, lambda: end(group, *args, **kwargs))

        hide_from_compiler(start_coalescing, end_coalescing)
        ProcessGroup._start_coalescing, ProcessGroup._end_coalescing = start_coalescing, end_coalescing
