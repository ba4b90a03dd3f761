"""Which memory the pending calls read and write, and the wait before anything else touches it.

A claim is on memory and not on an object, so it holds for every view and every wrapper of those bytes, and for no
other part of the same array.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from refcomm.api.dispatch import tracers
from refcomm.buffers.blocks import View
from refcomm.buffers.footprints import Footprint, footprint
from refcomm.buffers.views import Wrapper, WrapperOwner, view
from refcomm.core.call import Call
from refcomm.records.frames import place
from refcomm.tracker.sites import user_line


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
        made = object.__new__(type(self))
        made._array, made._root, made._value = array, self if self._root is None else self._root, None
        made._readable, made._writable = self._readable, self._writable
        return made

    def _view(self, name: str, writable: bool) -> View:
        """A call waits for what stands in its way, like any other use."""
        if tracers and is_traced(self) and self._value.tracer.communicating != get_ident():
            raise unrecorded_use()
        if claims:
            settle(self, writable)
        form, elements, owner = view(self._array, name, writable)
        return form, elements, _Owner(self, writable, owner)


@dataclass(eq=False, slots=True)
class Claim:
    call: Call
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


class _Owner(WrapperOwner):
    __slots__ = ("handle", "writes")

    def __init__(self, handle: Handle, writes: bool, inner: object) -> None:
        self.handle, self.writes, self.inner = handle, writes, inner

    def on_started(self, call: Call) -> None:
        global _epoch
        if call.is_done and call.error is None:
            return
        array = self.handle._array
        claim = Claim(call, footprint(array), self.writes, weakref.ref(_family(self.handle)), array)
        claims[claim] = claim
        _epoch = next(_epochs)
        call.when_done(lambda: call.error is None and claims.pop(claim, None))


def is_traced(handle: Handle) -> bool:
    """Whether its data comes from the arguments or the communication of a trace that is under way."""
    value = handle._value
    return value is not None and value.tracer.recording and bool(value.memory.traced)


def unrecorded_use() -> RuntimeError:
    return RuntimeError(
        f"trace: traced data is used at {user_line()} in a callback or on another thread, where it is not recorded"
    )


def _family(handle: Handle) -> Handle:
    return handle if handle._root is None else handle._root


def obstacles(handle: Handle, writing: bool) -> list[Claim]:
    """The claims that a read or a write has to wait for. Never blocks."""
    epoch = _epoch
    if (handle._writable if writing else handle._readable) == epoch:
        return []
    own, found = footprint(handle._array), []
    low, high = own.low, own.high
    for claim in claims.copy().values():
        if claim is None:
            continue
        if claim.call.error is not None:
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
            wait(claim.call)
        except Exception:
            # A failed call leaves its inputs as they were, so they are refused once and its outputs every time.
            if not claim.writes:
                claims.pop(claim, None)
                _family(handle)._failures = [other for other in _failures(handle) if other is not claim]
            raise


def wait(call: Call) -> None:
    """Wait for a call, and give its error the line that is waiting and the line that started the call."""
    call.wait()
    if (error := call.error) is not None:
        located = copy.copy(call.context.hand_over(error, call.counters))
        located.args = (
            f"{error}\n  rank {call.context.tracker.rank}: a CommTensor used at {user_line()} "
            f"needed the {call.signature.spec.op} started at {place(call.site.frame)}",
        )
        raise located from error.__cause__
