"""Which memory the pending calls read and write, and the wait before anything else touches it.

A claim is on memory and not on an object, so it holds for every view and every wrapper of those bytes, and for no
other part of the same array.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

from refcomm.api.dispatch import Wrapper
from refcomm.commtensor.arrays import Footprint, footprint
from refcomm.commtensor.places import user_line
from refcomm.core.work import Work
from refcomm.records.model import place


class Handle(Wrapper):
    """The state of a CommTensor."""

    __slots__ = ("__weakref__", "_array", "_failures", "_readable", "_root", "_value", "_writable")
    _array: Any
    # The wrapper that this one is a view of.
    _root: Handle | None
    # The claims of its calls that failed. Set on a root, and only once there is one.
    _failures: list[Claim]
    # The last epochs in which no claim stood in the way, which spare a second search.
    _readable: int
    _writable: int
    # What a tracer knows of it.
    _value: Any

    def _wrap(self, array: Any) -> Handle:
        """A wrapper for a view of this one's array."""
        view = object.__new__(type(self))
        view._array, view._root, view._value = array, self if self._root is None else self._root, None
        view._readable, view._writable = self._readable, self._writable
        return view


@dataclass(eq=False, slots=True)
class Claim:
    work: Work
    place: Footprint
    writes: bool
    family: weakref.ref[Handle]
    # Keeps the address from being given to another array.
    array: Any

    def holds_up(self, place: Footprint, writing: bool) -> bool:
        return (writing or self.writes) and place.meets(self.place)


# Those of pending calls, and a None for each wrapper that holds a failure. While it is empty, nothing needs a look.
# Any thread may remove an item.
claims: dict[object, Claim | None] = {}
_epochs = itertools.count(1)
_epoch = 0


def stake(work: Work, read: list[Handle], written: list[Handle]) -> None:
    global _epoch
    staked = [_claim(work, handle, True) for handle in written]
    in_place = set(map(id, written))
    staked += [_claim(work, handle, False) for handle in read if id(handle) not in in_place]

    def release() -> None:
        for claim in staked:
            claims.pop(claim, None)
        work._release = None

    claims.update({claim: claim for claim in staked})
    _epoch = next(_epochs)
    work._release = release
    if work._done and work._error is None:
        release()


def _claim(work: Work, handle: Handle, writes: bool) -> Claim:
    return Claim(work, footprint(handle._array), writes, weakref.ref(_family(handle)), handle._array)


def _family(handle: Handle) -> Handle:
    return handle if handle._root is None else handle._root


def obstacles(handle: Handle, writing: bool) -> list[Claim]:
    """The claims that a read or a write has to wait for. Never blocks."""
    epoch = _epoch
    if (handle._writable if writing else handle._readable) == epoch:
        return []
    own, found = footprint(handle._array), []
    low, high = own.low, own.high
    for claim in list(claims.values()):
        if claim is None:
            continue
        if claim.work._error is not None:
            _pass_to_family(claim)
        elif claim.place.low < high and low < claim.place.high and claim.holds_up(own, writing):
            found.append(claim)
    found += [claim for claim in _failures(handle) if claim.holds_up(own, writing)]
    if not found:
        handle._readable = epoch
        if writing:
            handle._writable = epoch
    return found


def _pass_to_family(claim: Claim) -> None:
    """A failure lives and dies with the wrapper that was passed, so wrapping the array anew is a fresh start."""
    if (family := claim.family()) is not None and claim not in _failures(family):
        family._failures = [*_failures(family), claim]
        claims[token := object()] = None
        weakref.finalize(family, claims.pop, token, None)
    claims.pop(claim, None)


def _failures(handle: Handle) -> list[Claim]:
    return getattr(_family(handle), "_failures", [])


def is_clear(handle: Handle) -> bool:
    """Whether no call has any claim on its memory."""
    return handle._writable == _epoch or not obstacles(handle, True)


def settle(handle: Handle, writing: bool) -> None:
    """Wait until `handle` can be read or written."""
    if (handle._writable if writing else handle._readable) == _epoch:
        return
    for claim in obstacles(handle, writing):
        try:
            wait(claim.work)
        except Exception:
            # A failed call leaves its inputs as they were, so they are refused once and its outputs every time.
            if not claim.writes:
                claims.pop(claim, None)
                _family(handle)._failures = [other for other in _failures(handle) if other is not claim]
            raise


def wait(work: Work) -> None:
    """`work.wait()`, with an error that names the line that is waiting and the line that started the call."""
    try:
        work.wait()
    except Exception as error:
        if error is not work._error:
            raise
        entry = work._entry
        located = copy.copy(error)
        located.args = (
            f"{error}\n  rank {work._group.tracker.rank}: a CommTensor used at {user_line()} "
            f"needed the {entry.signature.spec['op']} started at {place(entry.site.frame)}",
        )
        raise located from error.__cause__
