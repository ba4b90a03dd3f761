"""`--check`: ranks compare a collective through PyTorch's store before they make it, so no backend is disturbed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

from torch.distributed import DistError, Store

from refcomm.analysis.agreement import MODULUS
from refcomm.tracker.entries import CallRecord, Signature

# The store adds 64-bit numbers. The low bits count the ranks, and the rest sum their fingerprints.
_RANKS, _FINGERPRINTS = 1 << 17, 1 << 28
_ROUNDS_KEPT = 64
assert MODULUS % _FINGERPRINTS == 0


class StoreCheck:
    """`until(condition, seconds)` waits."""

    def __init__(self, store: Store, until: Callable[[Callable[[], object], float], None]) -> None:
        self._store, self._until = store, until

    def compare(self, call: CallRecord, signature: Signature, patience: float) -> None:
        """If ranks disagree this does not return: the host monitor gives the verdict, and ends the job.

        If some have not come within `patience` seconds, the call is made unchecked, so that PyTorch can time it out.
        """
        ranks = call.counters.ranks
        # Groups of one name have no rank in common.
        prefix, size, total = f"check/{call.counters.name}/{ranks[0]}/", len(ranks), 0

        def post(amount: int = 0) -> bool:
            nonlocal total
            total = int(self._store.add(f"{prefix}{call.seq}", amount))
            return bool(total % _RANKS == size)

        # The store ends with the rank that keeps it, and the call then fails by itself.
        with contextlib.suppress(DistError):
            if post(1 + _RANKS * ((signature.fingerprint + signature.balance) % _FINGERPRINTS)):
                self._store.delete_key(f"{prefix}{call.seq - _ROUNDS_KEPT}")
            elif patience:
                self._until(post, patience)
        if total % _RANKS == size and (total // _RANKS - size * signature.fingerprint) % _FINGERPRINTS:
            call.expired = True
            self._until(lambda: False, math.inf)
