"""The one table of what UCC computes correctly. Nothing else reaches it.

UCC reports success for reductions that it does not support, so it cannot be asked.
"""

from __future__ import annotations

MOVEMENTS = ("barrier", "broadcast", "all_gather", "gather", "scatter", "all_to_all")
# UCC has no scan.
REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")

_BITWISE = ("BAND", "BOR", "BXOR")
_ARITHMETIC = ("SUM", "PRODUCT")

# Memory kind, then the dtype that travels, then the reductions. Data that only moves goes as bytes.
TABLE: dict[str, dict[str, tuple[str, ...]]] = {
    "cpu": {
        **dict.fromkeys(("int8", "int16"), ("MIN", "MAX", *_BITWISE)),
        **dict.fromkeys(("uint8", "uint16"), _BITWISE),
        **dict.fromkeys(("int32", "int64"), (*_ARITHMETIC, "MIN", "MAX", *_BITWISE)),
        **dict.fromkeys(("uint32", "uint64"), (*_ARITHMETIC, *_BITWISE)),
        **dict.fromkeys(("float32", "float64", "complex64", "complex128"), _ARITHMETIC),
    },
    "cuda": {
        **dict.fromkeys(("int32", "int64"), (*_ARITHMETIC, "MIN", "MAX")),
        **dict.fromkeys(("float32", "float64"), _ARITHMETIC),
    },
}


def computes(memory: str, pattern: str, dtype: str | None, op: str | None) -> bool:
    return pattern in MOVEMENTS or (pattern in REDUCTIONS and op in TABLE[memory].get(dtype or "", ()))
