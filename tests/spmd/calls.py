"""Makes any collective from a seed, with the result that the oracle expects of it."""

import numpy as np

import refcomm as dist
from tests.spmd import oracle

REDUCING = ["all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_single"]
REDUCING += ["reduce_scatter_uneven", "scan", "scan_exclusive"]
MOVING = ["broadcast", "all_gather", "all_gather_uneven", "all_gather_single", "all_gather_coalesced", "gather"]
MOVING += ["scatter", "all_to_all", "all_to_all_single", "all_to_all_splits", "all_to_all_even"]
MOVING += ["gather_uneven", "scatter_uneven"]


class Call:
    """Every rank can work out every other's input, so no expectation depends on communication."""

    def __init__(self, name, dtype, shape=(2, 3), op="SUM", seed=0, group=None, hold=oracle.Held, api=dist):
        self.name, self.dtype, self.shape, self.op, self.seed = name, np.dtype(dtype), shape, op, seed
        self.hold, self.api, self.group = hold, api, group
        self.rank, self.size = api.get_rank(group), api.get_world_size(group)
        self.ranks = range(self.size)
        self.root = seed % self.size
        self.expected = []

    def start(self, async_op=False):
        self.options = {"group": self.group, "async_op": async_op}
        self.work = getattr(self, f"_{self.name}")()
        assert (self.work is not None) == async_op
        return self

    def check(self):
        if self.work is not None:
            self.work.wait()
        for held, content in self.expected:
            oracle.assert_same(held.read(), content)

    def _of(self, rank, part=0, shape=None):
        return oracle.values((self.seed, rank, part), self.dtype, self.shape if shape is None else shape)

    def _array(self, before, after):
        held = self.hold(before)
        self.expected.append((held, after))
        return held.passed

    def _input(self, content):
        return self._array(content, content)

    def _output(self, content):
        return self._array(oracle.values(999, self.dtype, content.shape), content)

    def _reduced(self, part=0, shape=None):
        return oracle.reduce(self.op, [self._of(rank, part, shape) for rank in self.ranks])

    def _rows(self, *key):
        """An uneven shape, sometimes empty."""
        return (int(np.random.default_rng((self.seed, *key)).integers(0, 4)), *self.shape)

    @property
    def _op(self):
        return getattr(self.api.ReduceOp, self.op)

    def _broadcast(self):
        data = self._array(self._of(self.rank), self._of(self.root))
        return self.api.broadcast(data, group_src=self.root, **self.options)

    def _all_reduce(self):
        return self.api.all_reduce(self._array(self._of(self.rank), self._reduced()), self._op, **self.options)

    def _all_reduce_coalesced(self):
        shapes = enumerate([self.shape, (0,), (5,), self.shape])
        arrays = [self._array(self._of(self.rank, i, shape), self._reduced(i, shape)) for i, shape in shapes]
        return self.api.all_reduce_coalesced(arrays, self._op, **self.options)

    def _reduce(self):
        own = self._of(self.rank)
        data = self._array(own, self._reduced() if self.rank == self.root else own)
        return self.api.reduce(data, op=self._op, group_dst=self.root, **self.options)

    def _scan(self):
        result = oracle.reduce(self.op, [self._of(rank) for rank in range(self.rank + 1)])
        return self.api.scan(self._array(self._of(self.rank), result), self._op, **self.options)

    def _scan_exclusive(self):
        # It has no average.
        op, earlier = self.op.replace("AVG", "SUM"), [self._of(rank) for rank in range(self.rank)]
        result = oracle.reduce(op, earlier) if earlier else oracle.identity(op, self.dtype, self.shape)
        data = self._array(self._of(self.rank), result)
        return self.api.scan(data, getattr(self.api.ReduceOp, op), exclusive=True, **self.options)

    def _reduce_scatter(self, shape_of=lambda rank: None):
        inputs = [self._input(self._of(self.rank, rank, shape_of(rank))) for rank in self.ranks]
        output = self._output(self._reduced(self.rank, shape_of(self.rank)))
        return self.api.reduce_scatter(output, inputs, self._op, **self.options)

    def _reduce_scatter_uneven(self):
        return self._reduce_scatter(self._rows)

    def _reduce_scatter_single(self):
        whole = self._input(self._joined([self._of(self.rank, rank) for rank in self.ranks]))
        return self.api.reduce_scatter_single(self._output(self._reduced(self.rank)), whole, self._op, **self.options)

    def _all_gather(self, shape_of=lambda rank: None):
        outputs = [self._output(self._of(rank, 0, shape_of(rank))) for rank in self.ranks]
        return self.api.all_gather(outputs, self._input(self._of(self.rank, 0, shape_of(self.rank))), **self.options)

    def _all_gather_uneven(self):
        return self._all_gather(self._rows)

    def _all_gather_single(self):
        output = self._output(self._joined([self._of(rank) for rank in self.ranks]))
        return self.api.all_gather_single(output, self._input(self._of(self.rank)), **self.options)

    def _all_gather_coalesced(self):
        shapes = list(enumerate([self.shape, (4,)]))
        outputs = [[self._output(self._of(rank, *part)) for part in shapes] for rank in self.ranks]
        inputs = [self._input(self._of(self.rank, *part)) for part in shapes]
        return self.api.all_gather_coalesced(outputs, inputs, **self.options)

    def _gather(self, shape_of=lambda rank: None):
        shares = [self._of(rank, 0, shape_of(rank)) for rank in self.ranks]
        outputs = [*map(self._output, shares)] if self.rank == self.root else None
        return self.api.gather(self._input(shares[self.rank]), outputs, group_dst=self.root, **self.options)

    def _gather_uneven(self):
        return self._gather(self._rows)

    def _scatter(self, shape_of=lambda rank: None):
        shares = [self._of(self.root, rank, shape_of(rank)) for rank in self.ranks]
        inputs = [*map(self._input, shares)] if self.rank == self.root else None
        return self.api.scatter(self._output(shares[self.rank]), inputs, group_src=self.root, **self.options)

    def _scatter_uneven(self):
        return self._scatter(self._rows)

    def _pairs(self, shape_of):
        sent = [self._of(self.rank, peer, shape_of(self.rank, peer)) for peer in self.ranks]
        return sent, [self._of(peer, self.rank, shape_of(peer, self.rank)) for peer in self.ranks]

    def _all_to_all(self, shape_of=None):
        sent, due = self._pairs(shape_of or self._rows)
        return self.api.all_to_all([*map(self._output, due)], [*map(self._input, sent)], **self.options)

    def _all_to_all_even(self):
        return self._all_to_all(lambda source, target: None)

    def _all_to_all_single(self):
        sent, due = map(self._joined, self._pairs(lambda source, target: None))
        return self.api.all_to_all_single(self._output(due), self._input(sent), **self.options)

    def _all_to_all_splits(self):
        sent, due = self._pairs(self._rows)
        output, whole = self._output(self._joined(due)), self._input(self._joined(sent))
        return self.api.all_to_all_single(output, whole, [*map(len, due)], [*map(len, sent)], **self.options)

    def _joined(self, arrays):
        return np.concatenate([np.atleast_1d(one) for one in arrays], dtype=self.dtype)
