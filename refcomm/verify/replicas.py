"""Compares a value across ranks, bit for bit. Ranks that agree exchange one digest."""

from __future__ import annotations

import hashlib
import struct
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import numpy as np

from refcomm.analysis import wording
from refcomm.analysis.agreement import outvoted
from refcomm.analysis.finding import Finding
from refcomm.buffers.device import fetch
from refcomm.buffers.dtypes import BFLOAT16, Array
from refcomm.buffers.halves import widen
from refcomm.buffers.views import owners_in, view
from refcomm.ranks import name_ranks
from refcomm.records.frames import file_and_line, place
from refcomm.verify.calls import Subject

# Gives every rank's JSON document, in their order, after yielding whatever it has to wait for.
AllGather = Callable[[Any], Generator[Any, None, list[Any]]]

_PIECES = 256
_DEEPEST = _LONGEST_SHOWN = 100


class Entry(NamedTuple):
    """One number, string or array in a value. An array has `values`, which are flat, and `about` has no more of it."""

    path: str
    about: str
    values: Any = None
    shape: tuple[int, ...] = ()

    def host_values(self) -> Array:
        """Made when needed, so that a model on a GPU is never copied whole."""
        form, elements, owner = view(self.values, self.path or "value", False)
        return fetch(elements, form[2], owners_in(owner))


class Replica:
    """This rank's value. Making one raises TypeError for a value that cannot be compared."""

    def __init__(self, value: Any) -> None:
        self._entries = list(_entries(value, ""))
        self._digests = [
            _digest(repr(entry[:2]).encode(), b"" if entry.values is None else _bytes(entry.host_values()))
            for entry in self._entries
        ]
        self.digest = _digest("".join(self._digests).encode())

    def compare(
        self, digests: Sequence[str], call: Subject, lead: str, share: AllGather
    ) -> Generator[Any, None, Finding | None]:
        """Given every rank's digest, narrow a difference down. One rank of each of the two largest camps speaks."""
        camps, ranks, rank, site = defaultdict(list), call.counters.ranks, call.rank, call.site.frame
        for member, digest in zip(ranks, digests, strict=True):
            camps[digest].append(member)
        if len(camps) == 1:
            return None
        usual, odd = sorted(camps.values(), key=lambda camp: -len(camp))[:2]
        places, speaks = (ranks.index(odd[0]), ranks.index(usual[0])), rank in (odd[0], usual[0])

        def ask(own: Any) -> Generator[Any, None, list[Any]]:
            shown = yield from share(own if speaks else None)
            return [shown[at] for at in places]

        index = _first_difference(*(yield from ask(self._digests)))
        entry = self._entries[index] if index < len(self._entries) else None
        heads = yield from ask(
            [entry and [entry.path, wording.clip(entry.about)], entry and _digest(repr(entry[:2]).encode()), site]
        )
        texts = [f"{head[0] or 'the value'} is {head[1]}" if head else "has no more entries" for head, _, _ in heads]
        paths = [head[0] if head else "" for head, _, _ in heads]
        if paths[0] != paths[1]:
            # One side has come to the end of a list or a dict, or to a later key.
            extra = max(paths) if max(paths).startswith(min(paths)) else min(paths)
            texts = [text if path == extra else f"has no {extra}" for text, path in zip(texts, paths, strict=True)]
        elif heads[0][1] == heads[1][1]:
            values = entry.host_values() if entry and speaks else np.empty(0)
            low, high = 0, (yield from ask(len(values)))[0]
            while high - low > 1:
                step = -(-(high - low) // _PIECES)
                pieces = [_digest(_bytes(values[at : min(high, at + step)])) for at in range(low, high, step)]
                low += step * _first_difference(*(yield from ask(pieces)))
                high = min(high, low + step)
            texts = yield from ask(entry and speaks and _element_text(entry, values, low))
        culprits = outvoted(camps.values(), len(ranks))
        blame = f"; {name_ranks(culprits)} {'differs' if len(culprits) == 1 else 'differ'}" if culprits else ""
        lines = [
            f"  {name_ranks(camp)}: {text}, at {place(head[2])}"
            for camp, text, head in zip((odd, usual), texts, heads, strict=True)
        ]
        rest = sorted(set(ranks).difference(usual, odd))
        lines += [f"  {name_ranks(rest)}: yet other values"] * bool(rest)
        where = {str(camp[0]): file_and_line(head[2]) for camp, head in zip((odd, usual), heads, strict=True)}
        message = "\n".join([f"mismatch in value {lead} {call.name}{blame}.", *lines])
        return replace(call.finding("mismatch", culprits, message, where), differs="value")


def _entries(value: Any, path: str, depth: int = 0) -> Iterator[Entry]:
    """Layout, byte order, the order of keys and the library that holds an array make no difference."""
    if depth > _DEEPEST:
        raise ValueError(f"value: expected at most {_DEEPEST} levels of nesting, got more, or a cycle")
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        value = value.tolist()
    if isinstance(value, (float, complex)):
        # Not every NaN has the same bits.
        bits = f" ({struct.pack('>dd', value.real, value.imag).hex()})" * (value != value)
        yield Entry(path, f"{value!r}{bits}")
    elif isinstance(value, int) and value.bit_length() > 64:
        # Python refuses to write a very long number in decimal.
        yield Entry(path, hex(value))
    elif isinstance(value, (str, bytes)) and len(value) > _LONGEST_SHOWN:
        letters = np.frombuffer(value, "S1") if isinstance(value, bytes) else np.array([value]).view("U1")
        yield Entry(path, f"{type(value).__name__} of length {len(value)}", letters, (len(value),))
    elif value is None or isinstance(value, (int, str, bytes)):
        yield Entry(path, repr(value))
    elif isinstance(value, (Mapping, list, tuple)):
        is_keyed = isinstance(value, Mapping)
        items = (
            sorted(((_key_text(key), item) for key, item in value.items()), key=lambda pair: pair[0])
            if isinstance(value, Mapping)
            else enumerate(value)
        )
        for key, item in items:
            yield from _entries(item, f"{path}[{key}]", depth + 1)
        yield Entry(path, f"a {'dict' if is_keyed else 'list'} of {len(value)}")
    elif isinstance(value, (set, frozenset)):
        yield Entry(path, "{" + ", ".join(sorted(map(_key_text, value))) + "}")
    elif isinstance(value, (np.ndarray, np.generic)) and value.dtype.names:
        # The bytes between fields hold anything.
        for name in value.dtype.names:
            yield from _entries(cast(Any, value)[name], f"{path}[{name!r}]", depth + 1)
    elif isinstance(value, (np.ndarray, np.generic)) and value.dtype.char in "gG":
        # So do some of a long double's.
        yield from _entries([np.vectorize(str, otypes=[object])(value)], path, depth + 1)
    else:
        try:
            dtype, shape, _, _ = view(value, f"value{path}", False)[0]
        except TypeError as error:
            expected = "arrays, numbers, strings, and lists and dicts of them"
            raise TypeError(f"value{path}: expected {expected}, got {type(value).__name__} ({error})") from None
        yield Entry(path, f"{dtype.name}{list(shape)}", value, shape)


def _key_text(key: Any) -> str:
    """Not just any `repr`, which may have an address in it."""
    if isinstance(key, str):
        return repr(key)
    entries = list(_entries(key, ""))
    return entries[0].about if len(entries) == 1 else f"({', '.join(entry.about for entry in entries[:-1])})"


def _element_text(entry: Entry, values: Array, index: int) -> str:
    element = number = values[index : index + 1]
    if entry.about.startswith("bfloat16"):
        widen(BFLOAT16, element, number := np.empty(1, np.float32))
    shown = number[0]
    bits = f" ({_bytes(element).hex()})" * bool(shown != shown)
    at = ", ".join(map(str, np.unravel_index(index, entry.shape)))
    return f"{entry.path or 'the value'}{f'[{at}]' * bool(at)} is {wording.clip(str(shown), 80)}{bits}"


def _first_difference(one: list[str], other: list[str]) -> int:
    return next(index for index, (mine, theirs) in enumerate(zip_longest(one, other)) if mine != theirs)


def _bytes(values: Array) -> memoryview:
    return values.view(np.uint8).data


def _digest(*parts: bytes | memoryview) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:16]
