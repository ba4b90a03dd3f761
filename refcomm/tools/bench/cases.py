"""What is measured: an operation at one size, with its arrays and the values that it must give. Needs no MPI."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refcomm import ops
from refcomm.buffers.dtypes import Array
from refcomm.ops import Op, ReduceOp

PING_PONG = Op("ping_pong", "ping_pong", "tensor", "tensor")
OPERATIONS = {
    op.name: op
    for op in (
        *(ops.ALL_REDUCE, ops.BROADCAST, ops.REDUCE, ops.ALL_GATHER_SINGLE, ops.REDUCE_SCATTER_SINGLE),
        *(ops.ALL_TO_ALL_SINGLE, ops.ALL_GATHER, ops.REDUCE_SCATTER, ops.ALL_TO_ALL, ops.GATHER, ops.SCATTER),
        *(ops.ALL_REDUCE_COALESCED, ops.ALL_GATHER_COALESCED, ops.BARRIER, ops.MONITORED_BARRIER, PING_PONG),
    )
}
HALO_EXCHANGE = Op("halo_exchange", "halo_exchange", "input", "output")
# The ways in which programs call: the operation of each, and its reduction.
WAYS: dict[str, tuple[Op, ReduceOp | None]] = {
    "repeated_sum": (ops.ALL_REDUCE, ReduceOp.SUM),
    "float_max": (ops.ALL_REDUCE, ReduceOp.MAX),
    "torch_tensor": (ops.ALL_REDUCE, ReduceOp.SUM),
    "torch_bfloat16": (ops.ALL_REDUCE, ReduceOp.SUM),
    "torch_float16": (ops.ALL_REDUCE, ReduceOp.SUM),
    "async_wait": (ops.ALL_REDUCE, ReduceOp.SUM),
    "new_label": (ops.ALL_REDUCE, ReduceOp.SUM),
    "halo_exchange": (HALO_EXCHANGE, None),
    "ping_pong": (PING_PONG, None),
    "new_size": (ops.BROADCAST, None),
    "all_gather_object": (ops.ALL_GATHER, None),
}
# The packages that a way needs, and its dtype if that is not float32.
NEEDS = {"torch_tensor": ("torch",), "torch_bfloat16": ("torch", "ml_dtypes"), "torch_float16": ("torch",)}
_DTYPES = {"torch_bfloat16": "bfloat16", "torch_float16": "float16"}
# How many lengths `new_size` goes through, which is more than a group keeps plans for.
NEW_SIZES = 5000
UFUNCS: dict[ReduceOp, Any] = {
    **{ReduceOp.SUM: np.add, ReduceOp.AVG: np.add, ReduceOp.PRODUCT: np.multiply},
    **{ReduceOp.MIN: np.minimum, ReduceOp.MAX: np.maximum},
}
_WHOLE_INPUT = ("scatter", "reduce_scatter", "all_to_all")
_WHOLE_OUTPUT = ("gather", "all_gather", "all_to_all")
# A prime, so that a share that lands in the wrong place shows.
_PERIOD = 251


@dataclass(frozen=True)
class Case:
    """As in nccl-tests, `count` is the elements of one rank's share, and `size` the bytes of the larger side."""

    op: Op
    dtype: np.dtype[Any]
    reduce_op: ReduceOp | None
    count: int
    ranks: int
    root: int = 0
    way: str = ""

    @classmethod
    def of_size(
        cls, op: Op, dtype: np.dtype[Any], reduce_op: ReduceOp | None, size: int, ranks: int, root: int = 0
    ) -> Case:
        """A share has at least one element."""
        count = 0 if op.pattern == "barrier" else max(1, size // dtype.itemsize // (ranks if _is_shared_out(op) else 1))
        return cls(op, dtype, reduce_op, count, ranks, root)

    @classmethod
    def of_way(cls, way: str, size: int, ranks: int, root: int) -> Case:
        op, reduce_op = WAYS[way]
        case = cls.of_size(op, np.dtype(_DTYPES.get(way, "float32")), reduce_op, size, ranks, root)
        return replace(case, way=way, count=case.count + NEW_SIZES * (way == "new_size"))

    @property
    def name(self) -> str:
        return self.way or self.op.name

    @property
    def size(self) -> int:
        return self.count * self.dtype.itemsize * (self.ranks if _is_shared_out(self.op) else 1)

    @property
    def bus_factor(self) -> float:
        """The bytes that each rank must move, for each byte of `size`."""
        others = (self.ranks - 1) / self.ranks
        return 2 * others if self.op.pattern == "all_reduce" else others if _is_shared_out(self.op) else 1.0

    def arrays(self, rank: int) -> tuple[Array | None, Array | None]:
        """The input and the output, which are one array for a call in place, and None where a rank passes none."""
        pattern = self.op.pattern
        if self.op.reads == self.op.writes:
            data = self._zeros(False)
            return data, data
        send = None if pattern == "scatter" and rank != self.root else self._zeros(pattern in _WHOLE_INPUT)
        recv = None if pattern == "gather" and rank != self.root else self._zeros(pattern in _WHOLE_OUTPUT)
        return send, recv

    def given(self, rank: int, length: int) -> Array:
        return self._tiled(self._period(rank), 0, length)

    def expected(self, rank: int) -> Array:
        """The output of a rank that has one."""
        pattern, count, everyone = self.op.pattern, self.count, range(self.ranks)
        start = rank * count if pattern in _WHOLE_INPUT else 0
        if pattern in _WHOLE_OUTPUT:
            return np.concatenate([self._tiled(self._period(peer), start, count) for peer in everyone])
        if self.reduce_op is not None and (pattern != "reduce" or rank == self.root):
            total = UFUNCS[self.reduce_op].reduce([self._period(peer) for peer in everyone])
            return self._tiled(total / self.ranks if self.reduce_op is ReduceOp.AVG else total, start, count)
        sources = {"reduce": rank, "ping_pong": rank - rank % 2, "halo_exchange": (rank - 1) % self.ranks}
        return self._tiled(self._period(sources.get(pattern, self.root)), start, count)

    def count_wrong(self, rank: int, result: Array) -> int:
        expected = self.expected(rank)
        if self.reduce_op is not ReduceOp.AVG:
            return int(np.count_nonzero(result != expected))
        # Dividing in one precision or another may differ in the last place.
        tolerance = 2.0 ** {2: -7, 4: -22, 8: -51}[self.dtype.itemsize]
        return int(np.count_nonzero(~np.isclose(result.astype(float), expected.astype(float), tolerance, 0)))

    def _zeros(self, whole: bool) -> Array:
        return np.zeros(self.count * (self.ranks if whole else 1), self.dtype)

    def _period(self, rank: int) -> Array:
        """Small whole numbers, which every dtype holds. In a reduction all but one are 1, so that it is exact."""
        places = np.arange(_PERIOD)
        if self.reduce_op is None:
            return (places + 7 * rank) % 127 + 1
        return np.where(places % self.ranks == rank, 2 + places % 5, 1)

    def _tiled(self, period: Array, start: int, length: int) -> Array:
        return np.tile(np.roll(period, -start).astype(self.dtype), length // _PERIOD + 1)[:length]


def _is_shared_out(op: Op) -> bool:
    return op.pattern in (*_WHOLE_INPUT, *_WHOLE_OUTPUT)
