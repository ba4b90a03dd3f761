"""The line of each of a group's collectives, for far longer than the ring keeps them. A loop repeats its pages."""

from __future__ import annotations

import base64
import re
import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from refcomm.records.frames import NO_CALLERS_FILE, Frame, file_and_line, is_thread_runner
from refcomm.records.model import Json, Record

# Many lengths of loop divide this.
PAGE = 5040
# Marks a call that ranks may rightly reach from different lines.
EXEMPT = "~"
UNKNOWN = ""
# In refcomm's, PyTorch's and MPI's spellings.
_UNROOTED = re.compile(r"(persistent )?i?(neighbor_)?(all|reduce_scatter|(ex)?scan|assert_replicated)", re.IGNORECASE)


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
    return bool(_UNROOTED.match(op))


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


def _page_of(number: int, lines: Mapping[int, str], last: int) -> list[str]:
    """From lines by their call's number, up to call `last`."""
    return list(map(lines.get, range(number * PAGE + 1, min(last, (number + 1) * PAGE) + 1), repeat(UNKNOWN)))


def pages_in(record: Record, group: str) -> list[Page]:
    """A rank writes its pages only now and then, so the latest calls come from the ring."""
    pages = unpack(record.lines.get(group, ()))
    end = (pages[-1].number + pages[-1].repeats - 1) * PAGE + len(pages[-1].lines) if pages else 0
    if record.decode is None or group not in record.groups or end >= record.groups[group].collectives:
        return pages
    rows = record.collective_rows(group)
    rows = rows[rows["collective_seq"] > end]
    _, firsts, kinds = np.unique(rows["site"] << 32 ^ rows["spec"], return_index=True, return_inverse=True)
    calls = [record.decode(rows[first]) for first in firsts]
    texts = [lines_of(call.site)[is_exempt(vars(call.spec))] for call in calls]
    later = dict(zip(rows["collective_seq"].tolist(), map(texts.__getitem__, kinds.tolist()), strict=True))
    if later and end % PAGE:
        unfinished = pages.pop()
        later |= enumerate(unfinished.lines, unfinished.number * PAGE + 1)
    numbers = sorted({(seq - 1) // PAGE for seq in later})
    return pages + [Page(number, 1, tuple(_page_of(number, later, max(later)))) for number in numbers]
