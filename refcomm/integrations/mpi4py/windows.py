"""Tracks windows and files. Each is a group of its own, since MPI orders its collectives apart from any others."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from refcomm.analysis.finding import Finding
from refcomm.integrations.mpi4py.calls import TrackedCall
from refcomm.integrations.mpi4py.check import CallCheck
from refcomm.integrations.mpi4py.collectives import tracked
from refcomm.integrations.mpi4py.communicators import Communicator, global_ranks
from refcomm.integrations.mpi4py.datatypes import own_element
from refcomm.integrations.mpi4py.descriptions import Description
from refcomm.integrations.mpi4py.epochs import EVERY_RANK, Ending, Epochs
from refcomm.integrations.mpi4py.file_calls import BLOCKING_ON_A_FILE
from refcomm.integrations.mpi4py.files import FileNotes
from refcomm.integrations.mpi4py.inspector import NOT_UNDERSTOOD
from refcomm.integrations.mpi4py.interceptor import Interceptor
from refcomm.integrations.mpi4py.pending import PendingRequests
from refcomm.integrations.mpi4py.specs import Collective
from refcomm.integrations.mpi4py.window_sizes import Exposed, WindowSizes
from refcomm.records.frames import place
from refcomm.records.layout import BLOCKED, UNWATCHED
from refcomm.tracker.sites import Via
from refcomm.transports.patching import Method, patch

# The calls that make one, each with the place of its communicator among mpi4py's arguments.
_CONSTRUCTORS = {"Win.Create": 3, "Win.Allocate": 3, "Win.Allocate_shared": 3, "Win.Create_dynamic": 1, "File.Open": 0}
_DESTRUCTORS = ("Win.Free", "File.Close")
_COLLECTIVES = (
    "Win.Fence",
    *_DESTRUCTORS,
    *(f"File.{name}" for name in (*BLOCKING_ON_A_FILE, "Iread_all", "Iread_at_all", "Iwrite_all", "Iwrite_at_all")),
)


def _ranks(group: Any) -> tuple[int, ...]:
    return (group and global_ranks(group)) or ()


def _target(rank: Any) -> int:
    # MPI_PROC_NULL, which makes the call do nothing, is negative too.
    if (target := operator.index(rank)) < 0:
        raise IndexError(target)
    return target


# For each call, the method that begins it, and what that needs of mpi4py's arguments.
_EPOCH_CALLS: dict[str, tuple[Callable[..., Ending], Callable[..., tuple[Any, ...]]]] = {
    "Win.Post": (Epochs.post, lambda group, assertion=0: (_ranks(group),)),
    "Win.Start": (Epochs.start, lambda group, assertion=0: (_ranks(group),)),
    "Win.Complete": (Epochs.complete, lambda: ()),
    "Win.Wait": (Epochs.wait, lambda: ()),
    "Win.Test": (Epochs.test, lambda: ()),
    "Win.Lock": (
        Epochs.lock,
        lambda rank, lock_type=MPI.LOCK_EXCLUSIVE, assertion=0: (_target(rank), lock_type == MPI.LOCK_EXCLUSIVE),
    ),
    "Win.Lock_all": (Epochs.lock, lambda assertion=0: (EVERY_RANK, False)),
    "Win.Unlock": (Epochs.unlock, lambda rank: (_target(rank),)),
    "Win.Unlock_all": (Epochs.unlock, lambda: (EVERY_RANK,)),
    **dict.fromkeys(("Win.Flush", "Win.Flush_local"), (Epochs.flush, lambda rank: (_target(rank),))),
    **dict.fromkeys(("Win.Flush_all", "Win.Flush_local_all"), (Epochs.flush, lambda: (EVERY_RANK,))),
}


class Windows:
    """What mpi4py's methods and a compiled library's calls share. Names are mpi4py's, as in "Win.Fence"."""

    def __init__(
        self, interceptor: Interceptor, pending: PendingRequests, end_job: Callable[[Finding], object]
    ) -> None:
        self._interceptor, self._pending, self._end_job = interceptor, pending, end_job
        self._epochs: dict[Communicator, Epochs] = {}
        self.files = FileNotes(interceptor)

    def track_made(self, handle: int, entry: TrackedCall) -> None:
        """End the collective that has made a window or opened a file."""
        name, parent = entry.signature.spec.op, entry.plan.group
        self._interceptor.tracker.end(entry)
        self._handles(name)[handle] = group = self._interceptor.groups.open(parent.name_child(), name, parent.peers)
        if name == "File.Open":
            self.files.add(group, parent)

    def begin_collective(
        self, name: str, handle: int, via: Via | None = None, assertion: int = 0
    ) -> Callable[..., None]:
        """Returns what takes the error or None, and for a nonblocking call the request or its handle."""
        interceptor, handles, posts = self._interceptor, self._handles(name), name.startswith("File.I")
        if (group := handles.get(handle)) is None:
            unseen = self._begin_unseen(name, via, not posts)
            return lambda error, *request: unseen(True)
        entry = interceptor.begin_plain(group, name, via, UNWATCHED if posts else BLOCKED)

        if name == "Win.Free":
            self.epochs(group).expect_complete(None, f"has not completed by Win.Free at {place(entry.site.frame)}")
        elif assertion & MPI.MODE_NOPRECEDE:
            self.epochs(group).expect_complete(entry, "asserts MODE_NOPRECEDE")

        def end(error: BaseException | None, request: Any = 0) -> None:
            if error is not None:
                interceptor.give_up(entry, error)
            elif posts:
                (self._pending.add if via else self._pending.keep)(request, entry)
            else:
                interceptor.tracker.end(entry)
            if error is None and name in ("Win.Fence", "Win.Free"):
                self.epochs(group).fence(assertion)
            if error is None and name in _DESTRUCTORS:
                # Another thread may have got the handle by now.
                if handles.get(handle) is group:
                    del handles[handle]
                self._epochs.pop(group, None)
                self.files.remove(group)
                interceptor.groups.close(group)

        return end

    def begin_epoch_call(self, name: str, handle: int, via: Via | None, /, *args: Any, **kwargs: Any) -> Ending:
        """Takes the arguments of mpi4py's method."""
        begin, read = _EPOCH_CALLS[name]
        if (group := self._handles(name).get(handle)) is None:
            return self._begin_unseen(name, via, begin not in (Epochs.post, Epochs.test))
        try:
            return begin(self.epochs(group), name, via, *read(*args, **kwargs))
        except (AttributeError, IndexError, TypeError):
            # The call is about to be refused, or does nothing.
            return lambda succeeded: None

    def epochs(self, window: Communicator) -> Epochs:
        return self._epochs.get(window) or self._epochs.setdefault(
            window, Epochs(self._interceptor, window, self._end_job)
        )

    def _begin_unseen(self, name: str, via: Via | None, blocks: bool) -> Ending:
        entry = self._interceptor.begin_unseen(name, via) if blocks and self._interceptor.is_active else None
        return lambda succeeded: self._interceptor.tracker.end(entry) if entry else None

    def _handles(self, name: str) -> dict[int, Communicator]:
        return self._interceptor.groups.windows if name.startswith("Win.") else self._interceptor.groups.files


def _exposed(name: str, args: Any, kwargs: Any) -> Exposed | None:
    """What a rank gives a new window. A dynamic one has no bounds."""
    if name not in ("Win.Create", "Win.Allocate", "Win.Allocate_shared"):
        return None
    memory = next(iter(args), kwargs.get("memory", kwargs.get("size")))
    try:
        unit = operator.index(next(iter(args[1:]), kwargs.get("disp_unit", 1)))
        if name != "Win.Create":
            return Exposed(operator.index(memory), unit, None)
        if memory is None:
            return Exposed(0, unit, None)
        element = own_element(memory)
        return Exposed(Description([memory, MPI.BYTE]).length, unit, element and element.name)
    except NOT_UNDERSTOOD:
        return None


def install(interceptor: Interceptor, windows: Windows, check: CallCheck | None, sizes: WindowSizes | None) -> None:
    def constructor(method: Method, name: str) -> Method:
        make = tracked(
            lambda comm, /, *args, **kwargs: method(*args, **kwargs),
            interceptor,
            check,
            Collective(name, name),
            lambda made, entry, comm: windows.track_made(made.handle, entry),
        )

        def wrapper(cls: type, *args: Any, **kwargs: Any) -> Any:
            comm = next(iter(args[_CONSTRUCTORS[name] :]), kwargs.get("comm", MPI.COMM_SELF))
            if name == "File.Open":
                windows.files.note_name(next(iter(args[1:]), kwargs.get("filename")))
            parent = interceptor.groups.by_handle.get(getattr(comm, "handle", -1))
            if sizes and parent and (own := _exposed(name, args, kwargs)):
                sizes.announce(parent, parent.next_child, own)
            return make(comm, cls, *args, **kwargs) if isinstance(comm, MPI.Comm) else method(cls, *args, **kwargs)

        return wrapper

    def collective(method: Method, name: str) -> Method:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            assertion = next(iter(args), kwargs.get("assertion")) if name == "Win.Fence" else 0
            end = windows.begin_collective(name, self.handle, None, assertion if isinstance(assertion, int) else 0)
            window = interceptor.groups.windows.get(self.handle) if name == "Win.Free" else None
            try:
                result = method(self, *args, **kwargs)
            except BaseException as error:
                end(error)
                raise
            end(None, result)
            if sizes and window:
                sizes.forget(window.counters.name)
            return result

        return wrapper

    def epoch_call(method: Method, name: str) -> Method:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            end, result = windows.begin_epoch_call(name, self.handle, None, *args, **kwargs), False
            try:
                return (result := method(self, *args, **kwargs))
            finally:
                # Test alone can return False.
                end(result is not False)

        return wrapper

    for names, wrap in ((_CONSTRUCTORS, constructor), (_COLLECTIVES, collective), (_EPOCH_CALLS, epoch_call)):
        for name in names:
            cls, method = name.split(".")
            patch(getattr(MPI, cls), method, wrap, name)
