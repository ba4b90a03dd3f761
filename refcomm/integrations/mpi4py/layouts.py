"""MPI sends a matrix as it lies in memory, so one in Fortran order arrives transposed in one in C order."""

from __future__ import annotations

from typing import Any

import numpy as np

# "C" or "F", and the shape without its axes of length 1.
Layout = tuple[str, tuple[int, ...]]
_NAMES = {"C": "C", "F": "Fortran"}


def layout_of(buffer: Any) -> Layout | None:
    """None for what lies alike in both orders."""
    if not isinstance(buffer, np.ndarray) or buffer.flags.c_contiguous == buffer.flags.f_contiguous:
        return None
    return "F" if buffer.flags.f_contiguous else "C", tuple(length for length in buffer.shape if length != 1)


def clash(sent: Layout | None, received: Layout | None, are_whole: bool = False) -> bool:
    """Only where the shapes show that both are meant as the same matrix, or as a block and the whole."""
    if sent is None or received is None or sent[0] == received[0]:
        return False
    short, long = sorted((sent[1], received[1]), key=len)
    if len(short) < len(long):
        return short in (long[: len(short)], long[-len(short) :])
    return short[1:] == long[1:] or (short[:-1] == long[:-1] and not are_whole)


def layout_text(layout: Layout | None) -> str:
    assert layout is not None
    return f"a {_NAMES[layout[0]]}-ordered array of shape {list(layout[1])}"


ADVICE = "so the elements are scrambled; use np.ascontiguousarray"
