"""Memory in which lists of small arrays are packed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refcomm.buffers.dtypes import Array

# A flat array, and views that divide it up.
Packing = tuple[Array, list[Array]]


class Scratch:
    """Where a group's shortcuts pack their lists. They share it, because its collectives run one at a time."""

    SIDE_BYTES = 1 << 20

    def __init__(self) -> None:
        self._memory: Array | None = None

    def lay_out(self, side: int, arrays: Sequence[Array]) -> Packing:
        """Room for arrays like these. `side` is 0 for inputs and 1 for outputs."""
        if self._memory is None:
            self._memory = np.empty((2, self.SIDE_BYTES), np.uint8)
        flat = self._memory[side, : sum(array.nbytes for array in arrays)].view(arrays[0].dtype)
        parts = np.split(flat, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
        return flat, [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]
