"""Times and sizes, in the unit that suits them."""

from __future__ import annotations


def span_text(seconds: float) -> str:
    if seconds <= 0:
        return "0"
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{_rounded(seconds / size)} {unit}"
    return f"{_rounded(seconds)} s"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{_rounded(size)} {unit}"
        size /= 1024
    return f"{_rounded(size)} TiB"


def _rounded(value: float) -> str:
    return f"{value:.1f}" if value < 9.95 else f"{value:.0f}"
