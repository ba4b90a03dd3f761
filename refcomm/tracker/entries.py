"""What the tracker is given for a call, and what it keeps of one that is open."""

from __future__ import annotations

import struct

from refcomm.analysis import agreement
from refcomm.records import layout, lines, totals
from refcomm.records.model import Json
from refcomm.records.spec import Spec
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.sites import Site

_PAIRWISE = frozenset(("sends", "to", "from", "other_buffer"))
_NAMING = frozenset(("label", "line"))


class Signature:
    """All that the record says about a call and that is the same each time that it is made."""

    __slots__ = ("_base", "_own", "_size", "balance", "fingerprint", "is_exempt", "position", "text")

    def __init__(self, fields: Json, group_rank: int = 0, base: Signature | None = None, agreed: object = ()) -> None:
        """`fields` are those of a spec. It is much cheaper to add a few to those of a `base`.

        Then `agreed` stands for those that ranks must agree on. It is tuples of ints, which hash alike everywhere.
        """
        self._base, self._own, text = base, fields, layout.encode(fields)
        if base is None:
            self.text, self.fingerprint, self.balance = text, agreement.fingerprint(fields), 0
            self.is_exempt: bool = lines.is_exempt(fields)
        else:
            self.text, self.balance = b"%b,%b" % (base.text[:-1], text[1:]), base.balance
            # A tuple's hash is nearly linear, so without the cube, sizes n - d and n + d could add up to twice n's.
            self.fingerprint = hash((base.fingerprint, agreed)) ** 3 % (agreement.MODULUS - 1)
            self.is_exempt = base.is_exempt or "label" in fields
        if not _PAIRWISE.isdisjoint(fields):
            self.balance = agreement.balance(self.spec, group_rank)
        # Where the text last went in the record.
        self.position = -1
        self._size: tuple[tuple[str, int], float] | None = None

    @property
    def fields(self) -> Json:
        return self._own if self._base is None else self._base.fields | self._own

    @property
    def spec(self) -> Spec:
        return Spec(**self.fields)

    def size(self, kind: int, group_size: int) -> tuple[tuple[str, int], float]:
        """The operation with its class of size, and the bytes."""
        if self._base is not None and _NAMING.issuperset(self._own):
            return self._base.size(kind, group_size)
        if self._size is None:
            size = totals.call_bytes(fields := self.fields, kind, group_size)
            self._size = (fields.get("op", ""), totals.size_class(size)), size
        return self._size


class CallRecord:
    """A call that has been numbered. Its entry is the words from `base` on, which only the tracker writes."""

    # The rest have defaults, so making one costs nothing.
    __slots__ = ("__dict__", "base", "counters", "is_open", "seq", "signature", "site", "words")
    words: memoryview
    base: int
    counters: GroupCounters
    signature: Signature
    site: Site
    # The number of collectives on its group so far, itself included.
    seq: int
    is_open: bool
    # When the program last asked about the call.
    polled = 0
    # Set when the program has given up on the call, which then has no time left.
    expired = False
    # For a collective that had to queue: when its turn came, or infinity. Its timeout runs from then.
    turn: float | None = None

    def read(self, name: str) -> int:
        dtype, offset = layout.ENTRY.fields[name][:2]  # type: ignore[index]
        return int(struct.unpack_from(dtype.char, self.words, 8 * self.base + offset)[0])

    @property
    def mode(self) -> int:
        return self.words[self.base + layout.KIND_WORD] >> layout.MODE_BIT & 0xFF

    @property
    def kind(self) -> int:
        return self.words[self.base + layout.KIND_WORD] >> layout.KIND_BIT & 0xFF

    @property
    def has_started(self) -> bool:
        return self.words[self.base + layout.STARTED_WORD] != 0

    @property
    def timeout(self) -> float:
        return 0.0 if self.expired else self.signature.fields.get("timeout") or self.counters.timeout
