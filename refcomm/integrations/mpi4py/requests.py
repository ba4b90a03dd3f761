"""Tracks every form of wait and test, and the starting, cancelling and freeing of requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

from mpi4py import MPI

from refcomm.integrations.mpi4py.calls import TrackedCall
from refcomm.integrations.mpi4py.interceptor import Interceptor
from refcomm.integrations.mpi4py.pending import PendingRequests, is_over, restore_status
from refcomm.records.layout import BLOCKED, UNWATCHED
from refcomm.transports.patching import Method, original, patch, renamed
from refcomm.verify.loans import Loan

_Request, _Prequest = MPI.Request, MPI.Prequest
_IS_OPEN_MPI_4 = MPI.get_vendor()[0] == "Open MPI" and MPI.get_vendor()[1] < (5,)


def install(interceptor: Interceptor, pending: PendingRequests) -> None:
    wrap = _RequestWrappers(interceptor, pending)
    for spell in (str.capitalize, str.lower):
        patch(MPI.Request, spell("wait"), wrap.wait)
        patch(MPI.Request, spell("test"), wrap.test)
        for form in ("all", "any", "some"):
            for verb in ("wait", "test"):
                patch(MPI.Request, spell(verb + form), wrap.several, form, verb == "wait")
    for name in ("Get_status", "get_status"):
        patch(MPI.Request, name, wrap.peek)
    patch(MPI.Request, "Cancel", wrap.cancel)
    patch(MPI.Request, "cancel", wrap.cancel)
    patch(MPI.Request, "Free", wrap.free)
    patch(MPI.Prequest, "Start", wrap.start)
    patch(MPI.Prequest, "Startall", wrap.start_all)


class _RequestWrappers:
    def __init__(self, interceptor: Interceptor, pending: PendingRequests) -> None:
        self._interceptor = interceptor
        self._pending = pending
        self._watch = interceptor.tracker.watch

    def wait(self, method: Method) -> Method:
        name, pending = f"Request.{method.__name__}", self._pending
        watch = self._watch

        def wait(request: Any, status: Any = None) -> Any:
            entry = pending.take(request, request.handle)
            if entry is None:
                if not request or (
                    request.handle in pending.persistent if isinstance(request, _Prequest) else is_over(request)
                ):
                    return method(request, status)
                return self._interceptor.unseen(name, method, (request, status), {})
            if status is None and entry.needs_status:
                status = MPI.Status()
            if not entry.cancelled:
                watch(entry, BLOCKED, True)
            try:
                result = method(request, status)
            except BaseException as error:
                self._after_error(request, entry, error)
                raise
            entry.finish(status)
            return result

        return wait

    def test(self, method: Method) -> Method:
        pending, pickles = self._pending, method.__name__.islower()

        def test(request: Any, status: Any = None) -> Any:
            entry = pending.take(request, handle := request.handle)
            if entry is None:
                return method(request, status)
            if status is None and entry.needs_status:
                status = MPI.Status()
            try:
                result = method(request, status)
            except BaseException as error:
                self._after_error(request, entry, error)
                raise
            if result[0] if pickles else result:
                entry.finish(status)
            else:
                entry.note_poll()
                pending.by_handle[handle] = entry
            return result

        return test

    def peek(self, method: Method) -> Method:
        def peek(request: Any, status: Any = None) -> Any:
            is_complete = method(request, status)
            if is_complete:
                self._pending.note_complete(request)
            elif entry := self._pending.by_handle.get(request.handle):
                entry.note_poll()
            return is_complete

        return peek

    def several(self, method: Method, form: str, waits: bool) -> Method:
        name, pending = f"Request.{method.__name__}", self._pending
        await_request = self._await
        complete = _by_testing_first(method) if waits and form == "all" and _IS_OPEN_MPI_4 else method

        def several(cls: type, requests: Any, status: Any = None) -> Any:
            if type(requests) is not list:
                if not (hasattr(requests, "__len__") and hasattr(requests, "__getitem__")):
                    return method(cls, requests, status)
                requests = [requests[index] for index in range(len(requests))]
            for request in requests:
                if not isinstance(request, _Request):
                    return method(cls, requests, status)
            taken = []
            for request in requests:
                taken.append(entry := pending.take(request, request.handle))
                if status is None and entry is not None and entry.needs_status:
                    status = MPI.Status() if form == "any" else []
            try:
                if waits and form != "all":
                    result = self._await_any(name, form, requests, taken, partial(method, cls, requests, status))
                else:
                    # Inside Waitall, a request that is complete would look like one that holds the rank up.
                    seen = {}
                    for index in range(len(taken) * waits):
                        if status is not None and isinstance(requests[index], _Prequest):
                            seen[index] = MPI.Status()
                        await_request(name, requests[index], taken[index], seen.get(index))
                    result = complete(cls, requests, status)
                    for index in seen:
                        if (slot := _status_at(status, index)) is not None:
                            restore_status(seen[index], MPI._addressof(slot))
            except BaseException as error:
                for request, entry in zip(requests, taken, strict=True):
                    if entry is not None:
                        self._after_error(request, entry, error)
                raise
            for position, index in enumerate(_completed(form, waits, result, len(taken))):
                if (entry := taken[index]) is not None:
                    taken[index] = None
                    entry.finish(_status_at(status, position) if entry.needs_status else None)
            if any(taken):
                self._keep_following(requests, taken, polled=not waits)
            return result

        return several if form == "any" else renamed(several, status="statuses")

    def cancel(self, method: Method) -> Method:
        def cancel(request: Any) -> None:
            if entry := self._pending.by_handle.get(request.handle):
                entry.cancelled = entry.needs_status = True
            method(request)

        return cancel

    def free(self, method: Method) -> Method:
        def free(request: Any) -> None:
            self._pending.free(request.handle, entry := self._pending.take(request, request.handle, False))
            if not self._pending.free_later(request, entry):
                method(request)

        return free

    def start(self, method: Method) -> Method:
        def start(request: Any) -> None:
            loan = self._verify(request)
            method(request)
            self._note_start(request, loan)

        return start

    def start_all(self, method: Method) -> Method:
        def start_all(cls: type, requests: Any) -> None:
            loans = {id(request): self._verify(request) for request in requests} if self._pending.verifiers else {}
            method(cls, requests)
            for request in requests:
                self._note_start(request, loans.get(id(request)))

        return start_all

    def _verify(self, request: Any) -> Loan | None:
        verify = self._pending.verifiers.get(getattr(request, "handle", 0))
        return verify() if verify else None

    def _note_start(self, request: Any, loan: Loan | None) -> None:
        if self._interceptor.is_active:
            self._pending.start(request.handle, request, loan)

    def _keep_following(self, requests: Sequence[Any], taken: list[TrackedCall | None], polled: bool) -> None:
        for request, entry in zip(requests, taken, strict=True):
            if entry is not None:
                if polled:
                    entry.note_poll()
                self._pending.by_handle[request.handle] = entry

    def _await(self, name: str, request: Any, entry: TrackedCall | None, status: Any) -> None:
        """Wait until a request is complete, and leave it to the program's own call to complete."""
        if is_over(request, status):
            return
        waited = entry or (self._interceptor.begin_unseen(name) if self._interceptor.is_active else None)
        if waited:
            self._watch(waited, BLOCKED, True)
        try:
            while not is_over(request, status):
                pass
        finally:
            if entry:
                self._watch(entry, UNWATCHED)
            elif waited:
                self._interceptor.tracker.end(waited)

    def _await_any(
        self, name: str, form: str, requests: Sequence[Any], taken: list[TrackedCall | None], wait: Callable[[], Any]
    ) -> Any:
        entries = list(filter(None, taken))
        others = any(entry.cancelled if entry else request for request, entry in zip(requests, taken, strict=True))
        self._pending.alternatives[get_ident()] = max(0, len(entries) + others - 1)
        unseen = self._interceptor.begin_unseen(name) if others and self._interceptor.is_active else None
        for entry in entries:
            self._watch(entry, BLOCKED, True)
        completed: Sequence[int] = ()
        try:
            completed = _completed(form, True, result := wait(), len(taken))
            return result
        finally:
            # Whichever has ended the wait goes last, or the watchdog could see a hopeless request without it.
            for index in (*set(range(len(taken))).difference(completed), *completed):
                if (done := taken[index]) is not None:
                    self._watch(done, UNWATCHED)
            if unseen:
                self._interceptor.tracker.end(unseen)
            del self._pending.alternatives[get_ident()]

    def _after_error(self, request: Any, entry: TrackedCall, error: BaseException) -> None:
        if request and not is_over(request):
            self._watch(entry, UNWATCHED)
            self._pending.by_handle[request.handle] = entry
        else:
            entry.note_error(error)
            entry.finish(None)


def _by_testing_first(wait_all: Method) -> Method:
    """For requests that are over. Open MPI 4's Waitall never returns if it begins with one that has failed.

    It is not for every MPI: MPICH 5.0's Testall fails on a persistent collective that has been asked about.
    """
    pickles = wait_all.__name__.islower()
    test_all = original(MPI.Request, "testall" if pickles else "Testall")

    def complete(cls: type, requests: Any, statuses: Any) -> Any:
        result = test_all(cls, requests, statuses)
        is_done, result = result if pickles else (result, result)
        return result if is_done else wait_all(cls, requests, statuses)

    return complete


def _completed(form: str, waits: bool, result: Any, count: int) -> Sequence[int]:
    """The indices of the requests that a call has completed, in the order of their statuses."""
    first = result[0] if isinstance(result, tuple) else result
    if form == "all":
        return range(count) if waits or first else ()
    if form == "some":
        return first or ()
    return (first,) if first >= 0 else ()


def _status_at(status: Any, position: int) -> Any:
    if isinstance(status, MPI.Status):
        return status
    return status[position] if position < len(status) else None
