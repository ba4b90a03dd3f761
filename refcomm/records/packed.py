"""A rank's entries in a fraction of their size, since the analysis of a large run holds tens of millions."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refcomm.records import layout

_WORD = np.dtype("<i4")
_WORDS = layout.ENTRY.itemsize // _WORD.itemsize
# By their size in bytes.
_OFFSETS: dict[int, np.dtype[Any]] = {size: np.dtype(f"<u{size}") for size in (1, 2, 4)}
# For each field: its type, where it is in its first word, and the words that it lies in.
_FIELDS = {
    name: (dtype, at % 4, range(at // 4, (at + dtype.itemsize + 3) // 4))
    for name, (dtype, at, *_) in (layout.ENTRY.fields or {}).items()
}


class PackedEntries:
    """Each 32-bit word of the entries is a column: its least value, and the narrowest offsets from that.

    Nothing is lost. Apart from the times, most columns are constant, or are the same on all ranks that are in step.
    """

    __slots__ = ("_bases", "_count", "_offsets")

    def __init__(self, rows: NDArray[np.void] | None = None) -> None:
        self._count = 0 if rows is None else len(rows)
        self._bases = np.zeros(_WORDS, _WORD)
        # A constant column has none.
        self._offsets: dict[int, bytes] = {}
        if rows is None or not self._count:
            return
        # A rank reads its record in finalizers too, where NumPy's `view` of records, `min` and `max` cannot import.
        columns = np.frombuffer(rows.tobytes(), _WORD).reshape(-1, _WORDS).T.copy()
        self._bases = np.minimum.reduce(columns, axis=1)
        # A difference may wrap round, and then so does the sum that undoes it.
        for word, span in enumerate((np.maximum.reduce(columns, axis=1) - self._bases).view("<u4").tolist()):
            if span:
                dtype = _OFFSETS[1 if span < 1 << 8 else 2 if span < 1 << 16 else 4]
                self._offsets[word] = (columns[word] - self._bases[word]).astype(dtype).tobytes()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, field: str) -> NDArray[Any]:
        """One field of every entry."""
        dtype, start, words = _FIELDS[field]
        values = np.empty((self._count, len(words)), _WORD)
        for at, word in enumerate(words):
            if word in self._offsets:
                np.add(self._column(word), self._bases[word], out=values[:, at], dtype=_WORD, casting="unsafe")
            else:
                values[:, at] = self._bases[word]
        return values.view(dtype)[:, start]

    def take(self, indices: NDArray[np.intp]) -> NDArray[np.void]:
        """Whole entries."""
        words = np.zeros((len(indices), _WORDS), _WORD)
        for word in self._offsets:
            words[:, word] = self._column(word)[indices]
        words += self._bases
        return np.frombuffer(words.ravel(), layout.ENTRY)

    def key(self, *fields: str) -> Hashable:
        """Equal only for entries that are equal in `fields`. It is cheap to hash and compare once they `share`."""
        bases = self._bases.tolist()
        return self._count, *((bases[at], self._offsets.get(at)) for field in fields for at in _FIELDS[field][2])

    def share(self, columns: dict[bytes, bytes]) -> None:
        """Keep one copy of each column among all who pass the same `columns`."""
        self._offsets = {word: columns.setdefault(offsets, offsets) for word, offsets in self._offsets.items()}

    def _column(self, word: int) -> NDArray[Any]:
        offsets = self._offsets[word]
        return np.frombuffer(offsets, _OFFSETS[len(offsets) // self._count])
