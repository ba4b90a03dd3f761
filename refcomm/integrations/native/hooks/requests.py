"""Hooks for every form of wait and test, and for the starting, cancelling and freeing of requests.

A request is taken from those that are pending before MPI frees its handle, which another thread may get at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident

from mpi4py import MPI

from refcomm.integrations.mpi4py.calls import TrackedCall
from refcomm.integrations.mpi4py.pending import is_over, restore_status
from refcomm.integrations.native.gates import Before
from refcomm.integrations.native.hooks.abi import (
    LAST_IGNORE,
    STATUS_BYTES,
    UNSIGNED,
    read_counts,
    read_handle,
    read_handles,
    read_int,
    read_status,
)
from refcomm.integrations.native.hooks.call import After, LibraryCall, Maker, finish_receive
from refcomm.records.layout import BLOCKED, UNWATCHED

_NULL, _request = MPI.REQUEST_NULL.handle, MPI.Request.fromhandle


class _Completion:
    """The hooks of the functions that complete requests. Each has its function's name."""

    def __init__(self, call: LibraryCall) -> None:
        self._call, self._tracker, self._pending = call, call.session.tracker, call.session.pending

    def wait(self, request: int, status: int) -> After | None:
        if (entry := self._pending.by_handle.pop(handle := read_handle(request), None)) is None:
            return self._call.unseen(self._is_unknown(handle))
        self._block(entry)
        return lambda error: entry.abandon() if error else _finish(entry, status, 0)

    def waitall(self, count: int, requests: int, statuses: int) -> After | None:
        """Inside MPI_Waitall, a request that is complete would look like one that holds the rank up."""
        handles, take = read_handles(requests, count), self._pending.by_handle.pop
        taken: list[TrackedCall | None] = []
        has_others, seen = False, {}
        for handle in handles:
            status = None
            if statuses > LAST_IGNORE and handle in self._pending.persistent and handle in self._pending.by_handle:
                status = seen[statuses + len(taken) * STATUS_BYTES] = MPI.Status()
            taken.append(entry := take(handle, None))
            if entry is None:
                has_others |= self._is_unknown(handle)
            elif not is_over(request := _request(handle), status):
                self._block(entry)
                while not is_over(request, status):
                    pass
                self._tracker.watch(entry, UNWATCHED)
        unseen = self._call.unseen(has_others)

        def after(error: int) -> None:
            if unseen is not None:
                unseen(error)
            for address, status in () if error else seen.items():
                restore_status(status, address)
            self._settle(error, handles, taken, range(len(taken)), statuses)

        return after

    def waitany(self, count: int, requests: int, index: int, status: int) -> After:
        return self._wait_for_some(count, requests, status, lambda: _one(index))

    def waitsome(self, count: int, requests: int, outcount: int, indices: int, statuses: int) -> After:
        return self._wait_for_some(count, requests, statuses, lambda: _some(outcount, indices))

    def test(self, request: int, flag: int, status: int) -> After | None:
        return self.testall(1, request, flag, status)

    def testall(self, count: int, requests: int, flag: int, statuses: int) -> After | None:
        return self._test(count, requests, statuses, lambda: range(count if read_int(flag) else 0))

    def testany(self, count: int, requests: int, index: int, flag: int, status: int) -> After | None:
        return self._test(count, requests, status, lambda: _one(index) if read_int(flag) else ())

    def testsome(self, count: int, requests: int, outcount: int, indices: int, statuses: int) -> After | None:
        return self._test(count, requests, statuses, lambda: _some(outcount, indices))

    def request_get_status(self, request: int, flag: int) -> After | None:
        if (entry := self._pending.by_handle.get(request & UNSIGNED)) is None:
            return None
        return lambda error: None if error or read_int(flag) else entry.note_poll()

    def start(self, request: int) -> After:
        return self.startall(1, request)

    def startall(self, count: int, requests: int) -> After:
        def after(error: int) -> None:
            for handle in () if error else read_handles(requests, count):
                self._pending.start(handle)

        return after

    def cancel(self, request: int) -> None:
        if entry := self._pending.by_handle.get(read_handle(request)):
            entry.cancelled = entry.needs_status = True

    def request_free(self, request: int) -> None:
        self._pending.free(handle := read_handle(request), self._pending.by_handle.pop(handle, None))

    def _wait_for_some(self, count: int, requests: int, statuses: int, completed: Callable[[], Sequence[int]]) -> After:
        handles, alternatives = read_handles(requests, count), self._pending.alternatives
        taken = [self._pending.by_handle.pop(handle, None) for handle in handles]
        entries = list(filter(None, taken))
        pairs = zip(handles, taken, strict=True)
        has_others = any(entry.cancelled if entry else self._is_unknown(handle) for handle, entry in pairs)
        alternatives[get_ident()] = max(0, len(entries) + has_others - 1)
        unseen = self._call.unseen(has_others)
        for entry in entries:
            self._block(entry)

        def after(error: int) -> None:
            indices = () if error else completed()
            # Whichever has ended the wait goes last, or the watchdog could see a hopeless request without it.
            for index, entry in enumerate(taken):
                if entry is not None and index not in indices:
                    self._tracker.watch(entry, UNWATCHED)
            self._settle(error, handles, taken, indices, statuses)
            if unseen is not None:
                unseen(error)
            alternatives.pop(get_ident(), None)

        return after

    def _test(self, count: int, requests: int, statuses: int, completed: Callable[[], Sequence[int]]) -> After | None:
        handles = read_handles(requests, count)
        taken = [self._pending.by_handle.pop(handle, None) for handle in handles]

        def after(error: int) -> None:
            self._settle(error, handles, taken, () if error else completed(), statuses)
            for entry in filter(None, taken):
                entry.note_poll()

        return after if any(taken) else None

    def _settle(
        self, error: int, handles: list[int], taken: list[TrackedCall | None], completed: Sequence[int], statuses: int
    ) -> None:
        """End the calls that have completed. The others are left in `taken`, and are pending again."""
        for position, index in enumerate(range(len(taken)) if error else completed):
            if (entry := taken[index]) is not None:
                taken[index] = None
                entry.abandon() if error else _finish(entry, statuses, position)
        if any(taken):
            self._pending.by_handle.update(pair for pair in zip(handles, taken, strict=True) if pair[1])  # type: ignore[misc]

    def _block(self, entry: TrackedCall) -> None:
        """A library may have made the request long before, at another of the program's lines."""
        if not entry.cancelled:
            self._tracker.relocate(entry, self._call.session.interceptor.find_native_site(3).through(self._call.via))
            self._tracker.watch(entry, BLOCKED, True)

    def _is_unknown(self, handle: int) -> bool:
        """For a request that is not pending: whether a wait for it may block all the same."""
        return handle != _NULL and handle not in self._pending.persistent


def _finish(entry: TrackedCall, statuses: int, position: int) -> None:
    if entry.needs_status:
        finish_receive(entry, read_status(statuses, position))
    else:
        entry.finish(None)


def _one(index: int) -> Sequence[int]:
    return (value,) if (value := read_int(index)) >= 0 else ()


def _some(outcount: int, indices: int) -> Sequence[int]:
    return read_counts(indices, max(0, read_int(outcount)))


def _completion(call: LibraryCall) -> Before:
    hook: Before = getattr(_Completion(call), call.name.lower())
    return hook


MAKERS: dict[str, Maker] = {name.capitalize(): _completion for name in vars(_Completion) if not name.startswith("_")}
