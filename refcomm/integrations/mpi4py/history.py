"""What the comparison at the job's end needs of calls that the ring has long since overwritten."""

from __future__ import annotations

import pickle
import zlib
from collections import Counter
from typing import NamedTuple

from refcomm.analysis import agreement, transfers
from refcomm.integrations.mpi4py.layouts import Layout
from refcomm.records.spec import Spec
from refcomm.tracker.entries import Signature
from refcomm.tracker.sites import Site

# Many lengths of loop divide this, so that their pages repeat.
PAGE = 5040
_TEXT_BUDGET = 16 << 20
_RUNS_KEPT = 64

# A peer's rank in its communicator, and a tag. Wildcards are as the record has them.
PeerAndTag = tuple[int, int]


class Origin:
    """A kind of call from one line and thread, as far as it is compared."""

    __slots__ = ("dtype", "layouts", "signature", "site")
    signature: Signature
    site: Site
    # Interned.
    dtype: str
    # Of what it sends, and of where it receives.
    layouts: tuple[Layout | None, Layout | None]

    @property
    def has_fortran_order(self) -> bool:
        return any(layout and layout[0] == "F" for layout in self.layouts)


class Page(NamedTuple):
    """A stretch of one group's collectives. The pages of ranks that agree have one digest, and balance."""

    digest: int
    balance: int
    # Whether a call in it may rightly differ from its peers' in its fingerprint.
    lenient: bool


class PageStore:
    """The calls of full pages, packed. A loop repeats its pages, and those are stored once."""

    def __init__(self) -> None:
        self._texts: dict[bytes, bytes] = {}
        self._room = _TEXT_BUDGET

    def store(self, origins: list[Origin], distinct: list[Origin]) -> bytes | None:
        if self._room <= 0:
            return None
        numbers = {origin: number for number, origin in enumerate(distinct)}
        # Plain values, since pickling a class imports its module, which fails in a finalizer.
        sides = [(origin.signature.fields | {"layouts": origin.layouts}, origin.site.frame) for origin in distinct]
        text = zlib.compress(pickle.dumps((sides, list(map(numbers.__getitem__, origins)))), 1)
        if text not in self._texts:
            self._texts[text] = text
            self._room -= len(text) + 100
        return self._texts[text]

    def clear(self) -> None:
        self._texts, self._room = {}, _TEXT_BUDGET


def unpack(text: bytes) -> list[agreement.Side]:
    sides, numbers = pickle.loads(zlib.decompress(text))
    distinct = [agreement.Side(Spec(**fields), site) for fields, site in sides]
    return [distinct[number] for number in numbers]


class CallHistory:
    """One group's collectives on one rank. The hot path only appends to `recent`."""

    __slots__ = ("_last", "_store", "calls", "forgotten", "last_meeting", "pages", "recent", "texts")

    def __init__(self, store: PageStore) -> None:
        self._store = store
        self.recent: list[Origin] = []
        self._last: list[Origin] = []
        self.pages: list[Page] = []
        self.texts: list[bytes | None] = []
        # The first `forgotten` of the calls have been compared, and the pages begin after them.
        self.calls = self.forgotten = 0
        # The number of the last call that cannot have ended without every other rank.
        self.last_meeting = 0

    def turn_page(self) -> None:
        origins = self.recent
        if not origins:
            return
        if origins == self._last:
            self.pages.append(self.pages[-1])
            self.texts.append(self.texts[-1])
            self.last_meeting += PAGE * (self.last_meeting > self.calls - PAGE)
        else:
            self._summarise(origins)
            self._last = origins.copy() if len(origins) == PAGE else []
        self.calls += len(origins)
        origins.clear()

    def forget(self) -> None:
        """Once the last page has been turned and compared."""
        self.pages, self.texts, self._last, self.forgotten = [], [], [], self.calls

    def _summarise(self, origins: list[Origin]) -> None:
        counts = Counter(origins)
        digest = hash(tuple([origin.signature.fingerprint for origin in origins]))
        if in_fortran_order := {origin for origin in counts if origin.has_fortran_order}:
            digest = hash((digest, *[origin in in_fortran_order for origin in origins]))
        balance = 0
        if any(origin.signature.balance for origin in counts):
            balance = sum(origin.signature.balance * (2 * index + 1) for index, origin in enumerate(origins))
        is_lenient = bool(in_fortran_order) or any(_is_lenient(origin.signature.spec) for origin in counts)
        self.pages.append(Page(digest, balance, is_lenient))
        self.texts.append(self._store.store(origins, list(counts)))
        if meetings := {origin for origin in counts if transfers.synchronises(origin.signature.spec)}:
            self.last_meeting = self.calls + next(n for n in range(len(origins), 0, -1) if origins[n - 1] in meetings)


def _is_lenient(spec: Spec) -> bool:
    types = [spec.dtype, *(item[1] for side in (spec.to, spec.from_) for item in side or ())]
    types += (spec.other_buffer or ())[:1]
    unread = spec.typed and spec.bytes is None and spec.to is None
    if unread or transfers.compared_op(spec) != spec.op:
        return True
    return any(name == transfers.RAW or name != transfers.moved_as(name) for name in types if name)


class Flow:
    """The types of the messages with one peer and tag, in one direction. Only a change of origin costs anything."""

    __slots__ = ("count", "in_order", "latest", "origin", "places", "runs", "since", "totals")

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.count = self.since = self.latest = 0
        # Whether the messages were counted in the order in which MPI matched them.
        self.in_order = True
        self.totals: dict[str, int] = {}
        self.places: dict[str, str] = {}
        # The first changes of origin: the number of the message, its type, the line, and the buffer's layout.
        self.runs: list[tuple[int, str, str, Layout | None]] = []

    def turn(self, origin: Origin) -> None:
        """The message that has just been counted comes from another origin than the last."""
        last = self.origin
        if last is not None and last.site.thread != origin.site.thread:
            self.in_order = False
        if last is None or last.dtype is not origin.dtype or len(self.runs) < _RUNS_KEPT:
            self._add_up(self.count - 1)
            if len(self.runs) < _RUNS_KEPT or origin.dtype not in self.places:
                where = origin.site.place.decode(errors="replace")
                self.places.setdefault(origin.dtype, where)
                layout = origin.layouts[0] or origin.layouts[1]
                self.runs += [(self.count, origin.dtype, where, layout)][: _RUNS_KEPT - len(self.runs)]
        self.origin = origin

    def settle(self) -> None:
        """Bring the totals up to date, and let go of what cannot be sent to another rank."""
        self._add_up(self.count)
        self.origin = None

    def _add_up(self, count: int) -> None:
        if self.origin is not None:
            self.totals[self.origin.dtype] = self.totals.get(self.origin.dtype, 0) + count - self.since
        self.since = count

    @property
    def known_until(self) -> int:
        """The last message whose type `runs` gives."""
        return self.since if len(self.runs) < _RUNS_KEPT else self.runs[-1][0]
