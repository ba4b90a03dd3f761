"""Looks at a call's buffers before MPI does: at a line's first call of a kind, or under a check at every call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from refcomm.analysis.transfers import RAW, moved_as
from refcomm.integrations.mpi4py import layouts
from refcomm.integrations.mpi4py.calls import KnownCall
from refcomm.integrations.mpi4py.datatypes import own_element
from refcomm.integrations.mpi4py.descriptions import Description, Piece
from refcomm.runtime.interception import Interception
from refcomm.verify import finite
from refcomm.verify.calls import Subject
from refcomm.verify.loans import Loan, Seal, Use, meet

# What comes of an argument that mpi4py is about to refuse, or takes in a form that says nothing here.
NOT_UNDERSTOOD = (ArithmeticError, AttributeError, BufferError, LookupError, TypeError, ValueError, MPI.Exception)
# Programs hold anything in arrays of bytes, and move the last two as integers since MPI has no type for them.
_UNTYPED = (RAW, "uint8", "int8", "bool", "float16")
_PADDED = frozenset(("float128", "complex256"))


# Takes whether the call is left pending. What it returns is to be told of the call's end.
Verifier = Callable[[bool], Loan | None]


class Buffers(NamedTuple):
    """What a call sends and where it receives. In place, the two share their buffer."""

    send: Description | None
    receive: Description | None
    reduce_op: str | None = None


def describe(argument: Any, peers: int = 1, form: str = "") -> Description | None:
    try:
        return Description(argument, peers, form)
    except NOT_UNDERSTOOD:
        return None


class Inspector:
    def __init__(self, run: Interception) -> None:
        self.run = run
        self.checks_buffers, self._checks_finite = "buffers" in run.settings.verify, "finite" in run.settings.verify
        self.sees_every_call = self.checks_buffers or self._checks_finite
        self._loans: dict[Loan, Use] = {}

    def inspect(self, call: Subject, buffers: Buffers, plan: KnownCall | None = None) -> bool:
        """End the job or warn of what is wrong. True if the call stays within its buffers."""
        send, receive, _ = buffers
        fit = [self._fits(call, side, side is receive) for side in (send, receive) if side]
        for side in filter(None, (send, receive)):
            self._compare_types(call, side)
        if plan is not None:
            plan.layouts = sent, received = _layout(send), _layout(receive)
            if layouts.clash(sent, received):
                what = f"moves {layouts.layout_text(sent)} into {layouts.layout_text(received)}, {layouts.ADVICE}"
                self.run.report_misuse(call.misuse("order", what))
        return all(fit)

    def verifier(self, call: Subject, buffers: Buffers) -> Verifier | None:
        """The checks of REFCOMM_VERIFY, if any are on."""
        if not self.sees_every_call:
            return None
        send, receive = (side if side and _is_readable(side) else None for side in buffers[:2])
        reads, writes = (side.regions() if side else [] for side in (send, receive))
        if self.checks_buffers and receive and _overlaps_itself(receive):
            self.run.end_job(call.misuse("overlap", "receives two values into the same bytes; see its displacements"))
        return partial(self._verify, Use(call, reads, writes), Buffers(send, receive, buffers.reduce_op))

    def _verify(self, use: Use, buffers: Buffers, is_pending: bool) -> Loan | None:
        call, (send, receive, reduce_op) = use.call, buffers
        checks: list[Callable[[], object]] = []
        if self._checks_finite:
            is_large = self._scan(call, send, reduce_op)
            if receive and call.seq is not None and finite.must_scan_result(call, reduce_op, is_large):
                checks.append(partial(self._scan, call, receive, None, True))
        if self.checks_buffers:
            self.run.end_for(use.overlap(self._loans.copy().values()))
            if is_pending and send and not (receive and receive.buffer is send.buffer):
                seal = Seal(call, lambda: map(send.read, send.regions()))
                checks.append(lambda: self.run.end_for(seal.broken()))
        return Loan(self._loans, use, checks, buffers) if checks or is_pending else None

    def scan_object(self, call: Subject, value: Any, reduce_op: str | None, is_result: bool = False) -> None:
        """For the lowercase reductions."""
        if self._checks_finite and isinstance(value, (float, complex, np.inexact, np.ndarray)):
            values = np.asarray(value)
            if (element := own_element(values)) and values.dtype.isnative:
                found = finite.scan(values.ravel(), element.name, reduce_op)
                self.run.end_for(finite.judge_alone(call, found, [values.shape], is_result))

    def shorten(self, call: Subject, receive: Description) -> tuple[Any, Callable[[], object]] | None:
        """A receive may offer more room than it has. It gets what it has, so only a message that is too long fails.

        Returns the argument for that, and what is due if the message is too long.
        """
        allocation, (low, high), (piece,) = receive.allocation(), receive.bounds, receive.pieces
        if self.checks_buffers or allocation is None or low < allocation[0] or high <= allocation[1]:
            return None
        excess = -((allocation[1] - high) // max(piece.element.extent, 1))
        if excess >= piece.count_ and receive.has_addresses:
            return None
        finding = call.misuse("bounds", _past(receive, "could write", "its allocation", allocation))
        self.run.watchdog.suspect(finding)
        room = max(0, piece.count_ - excess), piece.offset // max(piece.element.extent, 1)
        return [receive.buffer, room, *filter(None, [piece.datatype])], partial(self.run.end_job, finding)

    def _fits(self, call: Subject, side: Description, writes: bool) -> bool:
        low, high = side.bounds
        if low >= 0 and high <= side.length:
            return True
        allocation, verb = side.allocation(), "would write" if writes else "reads"
        if allocation and (low < allocation[0] or high > allocation[1]):
            finding = call.misuse("bounds", _past(side, verb, "its allocation", allocation))
            if side.has_addresses and all(piece.count_ == 1 for piece in side.used):
                self.run.watchdog.suspect(finding)
            else:
                (self.run.end_job if writes else self.run.report_misuse)(finding)
        elif not _is_a_pointer(side):
            # No check makes this an error, since a view may be meant as a pointer into its array.
            self.run.watchdog.suspect(call.misuse("view", _past(side, verb, "its buffer", (0, side.length))))
        return False

    def _compare_types(self, call: Subject, side: Description) -> None:
        own = own_element(side.buffer)
        for piece in side.used if own else ():
            if own and types_clash(piece.element.name, own.name):
                what = f"declares a buffer of {own.name} as {piece.element.name}, so its bits are misread"
                self.run.report_misuse(call.misuse("dtype", what))
                return

    def _scan(self, call: Subject, side: Description | None, reduce_op: str | None, is_result: bool = False) -> bool:
        """Whether the values are so large that a reduction may overflow."""
        ranks, may_overflow = len(call.counters.ranks), False
        for piece in side.used if side else ():
            if side and piece.element.name in finite.FLOATS and (region := side.region(piece)):
                found = finite.scan(side.read(region), piece.element.name, reduce_op, ranks)
                if found.first is not None:
                    found, shapes = _in_the_buffer(side, piece, region.offsets, found)
                    self.run.end_for(finite.judge_alone(call, found, shapes, is_result))
                may_overflow |= found.may_overflow
        return may_overflow


def types_clash(declared: str, own: str) -> bool:
    return declared != RAW and "{" not in declared + own and own not in _UNTYPED and moved_as(declared) != moved_as(own)


def _layout(side: Description | None) -> layouts.Layout | None:
    """A program that has made a type with gaps knows how its array lies."""
    is_plain = side and all(piece.element.bounds is None for piece in side.pieces)
    return layouts.layout_of(side.buffer) if side and is_plain else None


def _is_a_pointer(side: Description) -> bool:
    """As `a[5:6]` is for C's `&a[5]`, or a view that a type with gaps starts from."""
    own = own_element(side.buffer)
    return side.length <= (own.size if own else 1) or all(piece.element.bounds for piece in side.used)


def _is_readable(side: Description) -> bool:
    (low, high), (first, end) = side.bounds, side.allocation() or (0, side.length)
    return first <= low and high <= end


def _past(side: Description, verb: str, what: str, limits: tuple[int, int]) -> str:
    low, high = side.bounds
    edge = f"{high - limits[1]} bytes past the end" if high > limits[1] else f"{limits[0] - low} bytes before the start"
    return f"{verb} {edge} of {what}: its counts reach bytes {low} to {high} of a buffer of {side.length}"


def _overlaps_itself(side: Description) -> bool:
    # MPI need not copy a long double's padding.
    pieces = [piece for piece in side.used if _PADDED.isdisjoint(piece.element.pattern)]
    regions = [(piece, region) for piece in pieces if (region := side.region(piece))]
    if any(
        region.offsets is not None and len(region.offsets) < piece.count_ * piece.element.size
        for piece, region in regions
    ):
        return True
    ordered = sorted((region for _, region in regions), key=lambda region: region.low)
    return any(meet([one], [other]) for one, other in itertools.pairwise(ordered))


def _in_the_buffer(side: Description, piece: Piece, offsets: Any, found: finite.Scan) -> tuple[finite.Scan, Any]:
    """What has been found in a piece, as an element of the whole buffer."""
    size = piece.element.size // piece.element.repeats
    at = (found.first or 0) * size
    index = (piece.bounds[0] + (at if offsets is None else int(offsets[at]))) // size
    shape = tuple(getattr(side.buffer, "shape", ()))
    if math.prod(shape) * size != side.length or not 0 <= index < math.prod(shape):
        return found._replace(first=index), []
    order: Any = (layouts.layout_of(side.buffer) or "C")[0]
    logical = np.ravel_multi_index(np.unravel_index(index, shape, order), shape) if shape else 0
    return found._replace(first=int(logical)), [shape]
