"""What the comparison at the job's end needs of calls that the ring has long since overwritten."""

from __future__ import annotations

import pickle
import zlib
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from refcomm.analysis import agreement, transfers
from refcomm.records.model import Json

if TYPE_CHECKING:
    from refcomm.integrations.mpi4py.plans import KnownCall

# Many lengths of loop divide this, so that their pages repeat.
PAGE = 5040
_TEXT_BUDGET = 16 << 20
_RUNS_KEPT = 64

# A peer's rank in its communicator, and a tag. Wildcards are as the record has them.
PeerAndTag = tuple[int, int]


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

    def store(self, plans: list[KnownCall], distinct: list[KnownCall]) -> bytes | None:
        if self._room <= 0:
            return None
        numbers = {plan: number for number, plan in enumerate(distinct)}
        sides = [(plan.signature.spec, plan.site.frame) for plan in distinct]
        text = zlib.compress(pickle.dumps((sides, list(map(numbers.__getitem__, plans)))), 1)
        if text not in self._texts:
            self._texts[text] = text
            self._room -= len(text) + 100
        return self._texts[text]


def unpack(text: bytes) -> list[agreement.Side]:
    sides, numbers = pickle.loads(zlib.decompress(text))
    distinct = [agreement.Side(spec, site) for spec, site in sides]
    return [distinct[number] for number in numbers]


class CallHistory:
    """One group's collectives on one rank. The hot path only appends to `recent`."""

    __slots__ = ("_last", "_store", "calls", "last_meeting", "pages", "recent", "texts")

    def __init__(self, store: PageStore) -> None:
        self._store = store
        self.recent: list[KnownCall] = []
        self._last: list[KnownCall] = []
        self.pages: list[Page] = []
        self.texts: list[bytes | None] = []
        self.calls = 0
        # The number of the last call that cannot have ended without every other rank.
        self.last_meeting = 0

    def turn_page(self) -> None:
        plans = self.recent
        if not plans:
            return
        if plans == self._last:
            self.pages.append(self.pages[-1])
            self.texts.append(self.texts[-1])
            self.last_meeting += PAGE * (self.last_meeting > self.calls - PAGE)
        else:
            self._summarise(plans)
            self._last = plans.copy() if len(plans) == PAGE else []
        self.calls += len(plans)
        plans.clear()

    def _summarise(self, plans: list[KnownCall]) -> None:
        counts = Counter(plans)
        digest = hash(tuple([plan.fingerprint for plan in plans]))
        balance = 0
        if any(plan.signature.balance for plan in counts):
            balance = sum(plan.signature.balance * (2 * index + 1) for index, plan in enumerate(plans))
        self.pages.append(Page(digest, balance, any(_is_lenient(plan.signature.spec) for plan in counts)))
        self.texts.append(self._store.store(plans, list(counts)))
        if meetings := {plan for plan in counts if transfers.synchronises(plan.signature.spec)}:
            self.last_meeting = self.calls + next(n for n in range(len(plans), 0, -1) if plans[n - 1] in meetings)


def _is_lenient(spec: Json) -> bool:
    types = [spec.get("dtype"), *(item[1] for key in ("to", "from") for item in spec.get(key, ()))]
    types += spec.get("other_buffer", ())[:1]
    unread = transfers.is_typed(spec) and "bytes" not in spec and "to" not in spec
    return unread or any(name == transfers.RAW or name != transfers.moved_as(name) for name in types if name)


class Flow:
    """The types of the messages with one peer and tag, in one direction. Only a change of plan costs anything."""

    __slots__ = ("count", "in_order", "latest", "places", "plan", "runs", "since", "totals", "word")

    def __init__(self, word: int) -> None:
        # Where the record counts these messages.
        self.word = word
        self.plan: KnownCall | None = None
        self.count = self.since = self.latest = 0
        # Whether the messages were counted in the order in which MPI matched them.
        self.in_order = True
        self.totals: dict[str, int] = {}
        self.places: dict[str, str] = {}
        # The first changes of plan: the number of the message, its type, and the line.
        self.runs: list[tuple[int, str, str]] = []

    def turn(self, plan: KnownCall) -> None:
        """The message that has just been counted comes from another plan than the last."""
        last = self.plan
        if last is not None and last.thread != plan.thread:
            self.in_order = False
        if last is None or last.dtype is not plan.dtype or len(self.runs) < _RUNS_KEPT:
            self._add_up(self.count - 1)
            if len(self.runs) < _RUNS_KEPT or plan.dtype not in self.places:
                where = plan.site.place.decode(errors="replace")
                self.places.setdefault(plan.dtype, where)
                self.runs += [(self.count, plan.dtype, where)][: _RUNS_KEPT - len(self.runs)]
        self.plan = plan

    def settle(self) -> None:
        """Bring the totals up to date, and let go of what cannot be sent to another rank."""
        self._add_up(self.count)
        self.plan = None

    def _add_up(self, count: int) -> None:
        if self.plan is not None:
            self.totals[self.plan.dtype] = self.totals.get(self.plan.dtype, 0) + count - self.since
        self.since = count

    @property
    def known_until(self) -> int:
        """The last message whose type `runs` gives."""
        return self.since if len(self.runs) < _RUNS_KEPT else self.runs[-1][0]
