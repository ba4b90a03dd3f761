"""The line of each of a group's collectives, for far longer than the ring keeps them. A loop repeats its pages."""

from __future__ import annotations

import base64
import re
import zlib
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refcomm.ops import PATTERNS
from refcomm.records.frames import NO_CALLERS_FILE, Frame, file_and_line, is_thread_runner
from refcomm.records.model import Json, Record

# Many lengths of loop divide this.
PAGE = 5040
# Marks a call that ranks may rightly reach from different lines.
EXEMPT = "~"
UNKNOWN = ""
# As refcomm's patterns, PyTorch and MPI spell them.
_UNROOTED = re.compile(r"(persistent )?i?(neighbor_)?(all|reduce_scatter|(ex)?scan)", re.IGNORECASE)


class Page(NamedTuple):
    """Page 0 has collectives 1 to PAGE. The same lines fill `repeats` pages in a row."""

    number: int
    repeats: int
    lines: tuple[str, ...]


def is_exempt(fields: Json) -> bool:
    """Whether a call has a root or a label, moves no data, or is between two groups with their own roles."""
    return fields.get("label") is not None or "inter" in fields or not _moves_data_without_a_root(fields.get("op", ""))


@lru_cache(maxsize=256)
def _moves_data_without_a_root(op: str) -> bool:
    return bool(_UNROOTED.match(PATTERNS.get(op, op)))


def lines_of(site: Frame) -> tuple[str, str]:
    """What a page says of a call from a site, by whether the call is exempt."""
    if "line" not in site or site["filename"] == NO_CALLERS_FILE or is_thread_runner(site) or site.get("shadows"):
        return UNKNOWN, UNKNOWN
    return (line := f"{file_and_line(site)}#{site.get('source', '')}"), EXEMPT + line


def place_in(line: str) -> str:
    return line.removeprefix(EXEMPT).rpartition("#")[0]


def source_in(line: str) -> str:
    """The same for lines that read alike. Empty if the source is not known."""
    return line.rpartition("#")[2]


def pack(number: int, repeats: int, lines: Sequence[str]) -> list[Any]:
    places = {line: place for place, line in enumerate(dict.fromkeys(lines))}
    order = zlib.compress(array("H", map(places.__getitem__, lines)), 1)
    return [number, repeats, list(places), base64.b64encode(order).decode()]


def unpack(packed: Iterable[Any]) -> list[Page]:
    return [Page(number, repeats, _unpacked(tuple(distinct), order)) for number, repeats, distinct, order in packed]


@lru_cache(maxsize=512)
def _unpacked(distinct: tuple[str, ...], order: str) -> tuple[str, ...]:
    """Cached, since ranks that are in step have the same pages."""
    places = array("H", zlib.decompressobj().decompress(base64.b64decode(order), 2 * PAGE))
    return tuple(map(distinct.__getitem__, places))


def pages_in(record: Record, group: str) -> list[Page]:
    return PageReader(group).read(record)


class _Unpaged(NamedTuple):
    """The collectives that are in a rank's ring and not yet in its pages."""

    seqs: NDArray[np.int64]
    # For each of them, twice its site's number, and 1 more if it is exempt.
    codes: NDArray[np.intp]
    # An entry for each site. It leads to the site on every rank that keeps its sites in the same places.
    sites: list[np.void]


class PageReader:
    """Reads one group's pages on many ranks. A rank that is in step with the one before takes little work."""

    def __init__(self, group: str) -> None:
        self._group = group
        # By fingerprint, which covers the operation and the label.
        self._exempt: dict[int, bool] = {}
        self._key: Hashable = None
        self._unpaged: _Unpaged
        # The pages that `_unpaged` makes, by the unfinished page and the lines of its sites.
        self._made: dict[Hashable, list[Page]] = {}
        self._shared: dict[Page, Page] = {}

    def read(self, record: Record) -> list[Page]:
        """A rank writes its pages only now and then, so the latest calls come from the ring."""
        group = self._group
        pages = unpack(record.lines.get(group, ()))
        end = (pages[-1].number + pages[-1].repeats - 1) * PAGE + len(pages[-1].lines) if pages else 0
        if record.decode is None or group not in record.groups or end >= record.groups[group].collectives:
            return pages
        if (key := (end, record.collectives_key(group, "site", "fingerprint"))) != self._key:
            self._key, self._unpaged, self._made = key, self._find_unpaged(record, end), {}
        if not len(self._unpaged.seqs):
            return pages
        unfinished = pages.pop() if end % PAGE else None
        lines = tuple(line for row in self._unpaged.sites for line in lines_of(record.decode(row).site))
        if (made := self._made.get((unfinished, lines))) is None:
            made = [self._shared.setdefault(page, page) for page in _paged(self._unpaged, unfinished, lines)]
            self._made[unfinished, lines] = made
        return pages + made

    def _find_unpaged(self, record: Record, end: int) -> _Unpaged:
        seqs = record.packed["collective_seq"]
        rows = np.flatnonzero(record.is_collective(self._group) & (seqs > end))
        _, sites, site_of = _distinct(record.packed["site"], rows)
        prints, examples, print_of = _distinct(record.packed["fingerprint"], rows)
        new = [at for at, fingerprint in enumerate(prints) if fingerprint not in self._exempt]
        for at, call in zip(new, record.calls_at(examples[new]), strict=True):
            # A text that this rank has lost says nothing about the others.
            if call.spec.op:
                self._exempt[prints[at]] = is_exempt(vars(call.spec))
        exempt = np.array([self._exempt.get(fingerprint, True) for fingerprint in prints], bool)
        return _Unpaged(seqs[rows], 2 * site_of + exempt[print_of], list(record.packed.take(sites)))


def _distinct(column: NDArray[Any], rows: NDArray[np.intp]) -> tuple[list[int], NDArray[np.intp], NDArray[np.intp]]:
    """The values in `rows`, the last row that has each, and which of them each row has."""
    values, which = np.unique(column[rows], return_inverse=True)
    last = np.zeros(len(values), np.intp)
    np.maximum.at(last, which, rows)
    return values.tolist(), last, which


def _paged(unpaged: _Unpaged, unfinished: Page | None, lines: Sequence[str]) -> Iterator[Page]:
    numbers, offsets = np.divmod(unpaged.seqs - 1, PAGE)
    texts, last = np.array(lines, object), int(unpaged.seqs.max())
    for number in sorted({*np.unique(numbers).tolist(), *([unfinished.number] if unfinished else [])}):
        page = np.empty(min(PAGE, last - number * PAGE), object)
        page.fill(UNKNOWN)
        page[offsets[numbers == number]] = texts[unpaged.codes[numbers == number]]
        if unfinished and number == unfinished.number:
            page[: len(unfinished.lines)] = unfinished.lines
        yield Page(number, 1, tuple(page.tolist()))
