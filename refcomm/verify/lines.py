"""The `lines` check: the user's lines become one more thing that ranks must agree on."""

from __future__ import annotations

from functools import lru_cache

from refcomm.analysis import agreement
from refcomm.tracker.entries import Signature
from refcomm.tracker.sites import Site, calling_lines


def with_lines(signature: Signature, site: Site) -> Signature:
    """For the collective that this thread is making. One that is exempt keeps its signature."""
    lines = None if signature.is_exempt else calling_lines(site)
    return _with_lines(signature, lines) if lines else signature


@lru_cache(maxsize=4096)
def _with_lines(signature: Signature, lines: str) -> Signature:
    return Signature({"line": lines}, base=signature, agreed=agreement.digest(lines))
