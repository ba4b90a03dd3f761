"""When two shapes agree, and what the root of a gather or a scatter takes each rank's share to be.

Every other rank's spec has only its own `shape`. So has the root's if its list is even, and otherwise it has `splits`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from refcomm.ops import ROOTED_SHARES
from refcomm.records.spec import Spec


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1) if 1 in shape else tuple(shape)


def are_alike(shape: Sequence[int], model: Sequence[int]) -> bool:
    """A flat array may stand for any shape of its size. Two other shapes would be a silent reinterpretation."""
    one, other = squeezed(shape), squeezed(model)
    return one == other or (math.prod(one) == math.prod(other) and min(len(one), len(other)) <= 1)


def is_rooted(spec: Spec) -> bool:
    """Whether this is such a call. Those of an mpi4py program have rules of their own."""
    return spec.op in ROOTED_SHARES and spec.root is not None and not spec.typed


def at_root(spec: Spec, size: int) -> list[tuple[int, ...]]:
    """The shape of each rank's share, by the root's spec."""
    if spec.splits is None:
        return [squeezed(spec.shape[0])] * size if spec.shape else []
    listed = spec.outputs if spec.op == "gather" else spec.inputs
    return [*map(squeezed, listed)] if len(listed) == size else [(count,) for count in spec.splits]
