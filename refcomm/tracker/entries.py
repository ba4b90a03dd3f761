"""What the tracker is given for a call, and what it keeps of one that is open."""

from __future__ import annotations

import struct

from refcomm.analysis import agreement
from refcomm.records import layout
from refcomm.records.spec import Spec
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.sites import Site


class Signature:
    """All that the record says about a call and that is the same each time that it is made."""

    __slots__ = ("balance", "fingerprint", "position", "spec", "text")

    def __init__(self, spec: Spec, group_rank: int) -> None:
        self.spec = spec
        self.fingerprint = agreement.fingerprint(spec)
        self.balance = agreement.balance(spec, group_rank)
        self.text = layout.encode(vars(spec))
        # Where the text last went in the record.
        self.position = -1


class CallRecord:
    """A call that has been numbered. Its entry is the words from `base` on, which only the tracker writes."""

    words: memoryview
    base: int
    counters: GroupCounters
    signature: Signature
    site: Site
    # The number of collectives on its group so far, itself included.
    seq: int
    is_open = False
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
        return 0.0 if self.expired else self.signature.spec.timeout or self.counters.timeout
