"""What an mpi4py buffer argument holds, as MPI compares it: a type signature, and not a layout or a handle."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from mpi4py import MPI
from numpy import ndarray

from refcomm.analysis.transfers import RAW

_LONGEST_PATTERN = 100_000
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_PAIRS = {
    "2INT": ("INT", "INT"),
    **{f"{first}_INT": (first, "INT") for first in ("SHORT", "LONG", "FLOAT", "DOUBLE", "LONG_DOUBLE")},
}


class Element(NamedTuple):
    """One item of a datatype: `repeats` times the shortest sequence of basic types that it is made of."""

    pattern: tuple[str, ...]
    repeats: int
    size: int
    extent: int
    # Where its first byte lies, and where its last ends, if it does not fill its extent from the start.
    bounds: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        if len(self.pattern) == 1:
            return self.pattern[0]
        return "{" + ",".join(self.pattern) + "}"


class Message(NamedTuple):
    """`counts` and `start` are None where the program left them to mpi4py."""

    element: Element
    length: int
    counts: Any = None
    start: Any = None


_BYTE = Element((RAW,), 1, 1, 1)


class _Items(NamedTuple):
    """mpi4py reads a tuple as (counts, displacements) where it reads a list as counts."""

    values: tuple[Any, ...]
    was_tuple: bool


def brief(argument: Any) -> Any:
    """A hashable value with all that `parse` needs of a buffer argument, or None if it is not understood."""
    if type(argument) is ndarray:
        return _memory(argument)
    if argument is None or argument is MPI.IN_PLACE:
        return None
    try:
        if isinstance(argument, (list, tuple)):
            if len(argument) == 2 and type(array := argument[0]) is ndarray and type(argument[1]) is MPI.Datatype:
                format_ = array.dtype if array.ndim < 2 else _memory(array)[0]
                return format_, array.nbytes, _NAMED.get(argument[1].handle) or element_in(argument[1])
            return *_memory(argument[0]), *map(_frozen, argument[1:])
        return _memory(argument)
    except Exception:
        # It may be one that MPI ignores on this rank. If not, mpi4py will say what is wrong with it.
        return None


def parse(value: Any, vector: bool = False) -> Message | None:
    """Read a brief as mpi4py reads the argument."""
    if value is None:
        return None
    format_, length, *rest = value
    given = rest.pop() if len(rest) > 1 or (rest and isinstance(rest[0], (Element, str))) else None
    counts, start = (*rest, None, None)[:2]
    if len(rest) == 1 and isinstance(counts, _Items) and (counts.was_tuple or not vector):
        counts, start = counts.values
    element = _element(format_ if given is None else given)
    return element and Message(element, length, _plain(counts), start)


def parse_mixed(value: Any) -> list[tuple[Element, int]] | None:
    """The type and count for each peer, in the `w` forms."""
    if value is None:
        return None
    *rest, elements = map(_plain, value[2:])
    counts = _plain(rest[0][0]) if len(rest) == 1 else rest[0] if rest else None
    return list(zip(elements, counts or [1] * len(elements), strict=True))


def type_key(argument: Any) -> Any:
    """As `brief`, for a message, of which only the type is compared. Calls with one key need only one inspection."""
    try:
        if not isinstance(argument, (list, tuple)):
            format_, length = _memory(argument)
            return format_ if length else None
        (format_, length), given = _memory(argument[0]), argument[-1]
        if isinstance(given, MPI.Datatype):
            element: Element | None = _NAMED.get(given.handle) or element_in(given)
        else:
            element = _element(given if isinstance(given, str) else format_)
        amount = argument[1 : len(argument) - isinstance(given, (MPI.Datatype, str))]
        count, start = (*(amount[0] if amount and isinstance(amount[0], (list, tuple)) else amount), None, None)[:2]
        if element is None or not length or count == 0:
            # An empty message matches any type.
            return element if count and not length else None, format_, not count
        if count is None:
            return element, format_, element.bounds is None
        low, high = element.bounds or (0, element.extent)
        reach = (int(start or 0) + int(count) - 1) * element.extent + high
        return element, format_, min(low, element.extent, start or 0) >= 0 and reach <= length
    except Exception:
        return None


def surely_fits(key: Any) -> bool:
    """Whether every buffer that has this `type_key` holds what its description says."""
    return type(key) is not tuple or len(key) < 3 or key[2]


def element_of(handle: int) -> Element | None:
    """For a compiled library's datatype. A derived one counts as untyped, since keeping more would take a callback."""
    if element := _NAMED.get(handle):
        return element
    if not (datatype := MPI.Datatype.fromhandle(handle)):
        return None
    return element_in(datatype) if datatype.is_named else Element((RAW,), datatype.size, datatype.size, datatype.size)


def counted(element: Element | None, count: int | tuple[int, ...]) -> Any:
    """The brief of a buffer that is given as in C: by its type, and a count or one for each peer."""
    return None, bool(element), count if isinstance(count, int) else _Items(count, False), element or _BYTE


def counted_mixed(elements: Sequence[Element | None], counts: tuple[int, ...]) -> Any:
    """As `counted`, for the `w` forms."""
    return None, 0, _Items(counts, False), None, _Items(tuple(element or _BYTE for element in elements), False)


def own_element(buffer: Any) -> Element | None:
    """What a buffer itself says that it holds."""
    return _element(_memory(buffer)[0])


def type_name(key: Any) -> str:
    element = _element(key)
    return element.name if element else RAW


def _plain(value: Any) -> Any:
    return value.values if isinstance(value, _Items) else value


def _memory(buffer: Any) -> tuple[Any, int]:
    """The format, if it is known, and the length in bytes. That of a matrix has its strides, which give its order."""
    if isinstance(buffer, ndarray):
        return buffer.dtype if buffer.ndim < 2 else (buffer.dtype, buffer.strides), buffer.nbytes
    if buffer is None or buffer is MPI.BOTTOM:
        return None, 0
    try:
        with memoryview(buffer) as view:
            return _BYTE if view.format in "Bc" else view.format, view.nbytes
    except TypeError:
        # A device's array. Asking it for DLPack could synchronise a stream, so read what it says of itself.
        return str(buffer.dtype).removeprefix("torch."), operator.index(buffer.nbytes)


def _frozen(item: Any) -> Any:
    if isinstance(item, MPI.Datatype):
        return _NAMED.get(item.handle) or element_in(item)
    if item is None or isinstance(item, (int, str)):
        return item
    if isinstance(item, ndarray) and item.ndim == 1:
        return _Items(tuple(item.tolist()), False)
    if isinstance(item, Sequence):
        return _Items(tuple(map(_frozen, item)), isinstance(item, tuple))
    return operator.index(item)


@lru_cache(maxsize=1024, typed=True)
def _element(kind: Any) -> Element | None:
    """From a datatype's element, a NumPy dtype or a type code."""
    if kind is None or isinstance(kind, Element):
        return kind
    if type(kind) is tuple:
        return _element(kind[0])
    try:
        dtype = np.dtype(kind)
    except (TypeError, ValueError):
        return None
    if not dtype.itemsize or dtype.kind not in "iufcb":
        return None
    return Element((_basic_name(dtype.kind, dtype.itemsize),), 1, dtype.itemsize, dtype.itemsize)


def _basic_name(kind: str, size: int) -> str:
    """As NumPy's `dtype.name`, which imports a module, and so fails in a finalizer."""
    return "bool" if kind == "b" else f"{_KINDS[kind]}{8 * size}"


_NAMED: dict[int, Element] = {}


@cache
def _keyval() -> int:
    return MPI.Datatype.Create_keyval()


def element_in(datatype: MPI.Datatype) -> Element:
    if not datatype:
        raise ValueError("the datatype is null")
    if datatype.is_named:
        _NAMED[datatype.handle] = element = _of_named(datatype)
        return element
    # MPI reuses the handles of freed datatypes, so the datatype itself holds what is known of it.
    known: Any = datatype.Get_attr(_keyval())
    if known is None:
        low, span = datatype.Get_true_extent()
        is_dense = (low, span, span) == (0, datatype.size, datatype.extent)
        known = Element(*_decode(datatype), datatype.size, datatype.extent, None if is_dense else (low, low + span))
        datatype.Set_attr(_keyval(), known)
    return cast(Element, known)


def _of_named(datatype: MPI.Datatype) -> Element:
    name, size = datatype.Get_name().removeprefix("MPI_"), datatype.size
    kind = datatype.typestr[:1]
    if name in _PAIRS:
        pattern = [_of_named(getattr(MPI, part)).name for part in _PAIRS[name]]
    elif kind == "b" or (kind in _KINDS and name not in ("BYTE", "PACKED", "CHAR")):
        # Not by handle: LONG and INT64_T differ in name alone.
        pattern = [_basic_name(kind, size)]
    else:
        return Element((RAW,), size, size, datatype.extent)
    return Element(*_shortest(pattern), size, datatype.extent)


def _decode(datatype: MPI.Datatype) -> tuple[tuple[str, ...], int]:
    size = datatype.size
    if datatype.is_predefined or not size:
        return (RAW,), size
    contents = datatype.Get_contents()
    bases = contents[-1]
    try:
        if datatype.combiner != MPI.COMBINER_STRUCT:
            base = element_in(bases[0])
            return base.pattern, size // base.size * base.repeats
        # The number of fields and their lengths are among the integers, or else among the large counts.
        lengths = (contents[0] or contents[2])[1 : 1 + len(bases)]
        fields = [(element_in(base), length) for base, length in zip(bases, lengths, strict=True)]
    finally:
        for part in bases:
            if not part.is_predefined:
                part.Free()
    runs = [(field.pattern, field.repeats * length) for field, length in fields if field.size and length]
    if len({pattern for pattern, _ in runs}) == 1:
        return runs[0][0], sum(repeats for _, repeats in runs)
    if sum(len(pattern) * repeats for pattern, repeats in runs) > _LONGEST_PATTERN:
        return (RAW,), size
    pattern, repeats = _shortest([name for pattern, repeats in runs for name in pattern * repeats])
    return ((RAW,), size) if RAW in pattern or len(pattern) > 64 else (pattern, repeats)


def _shortest(names: list[str]) -> tuple[tuple[str, ...], int]:
    total = len(names)
    period = next(n for n in range(1, total + 1) if not total % n and names[n:] == names[: total - n])
    return tuple(names[:period]), total // period
