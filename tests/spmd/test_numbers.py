"""The reductions that return a number."""

import math

import numpy as np
import pytest

import refcomm as dist
from tests.spmd import oracle

OPS = dist.ReduceOp
pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.levels]


def test_numpy_numbers_keep_their_type(rank, size):
    for dtype in oracle.NUMERIC:
        for op in oracle.reductions(dtype):
            given = [oracle.values(peer, dtype, ()) for peer in range(size)]
            result = dist.all_reduce_value(given[rank][()], OPS[op])
            assert type(result) is dtype.type
            oracle.assert_same(result, oracle.reduce(op, given))


def test_python_numbers_keep_their_type(rank, size):
    for value, op, expected in [
        (rank, OPS.SUM, sum(range(size))),
        (-rank, OPS.MIN, 1 - size),
        (1 << rank, OPS.BOR, (1 << size) - 1),
        (rank + 0.5, OPS.AVG, size / 2),
        (1j, OPS.SUM, size * 1j),
        (rank == 0, OPS.MAX, True),
        (rank == 0, OPS.MIN, size == 1),
    ]:
        result = dist.all_reduce_value(value, op)
        assert (result, type(result)) == (expected, type(expected))


def test_python_ints_do_not_wrap(rank, size):
    for given in ([2**63 - 1 - peer for peer in range(size)], [-(2**63) + peer for peer in range(size)]):
        assert dist.all_reduce_value(given[rank]) == sum(given)
        assert dist.all_reduce_value(given[rank], OPS.PRODUCT) == math.prod(given)


def test_python_and_numpy_numbers_mix(rank, size):
    assert dist.all_reduce_value(np.int64(2) if rank % 2 else 2) == 2 * size
    given = np.array(2.0)
    assert dist.all_reduce_value(given if rank % 2 else 2.0) == 2 * size and given == 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.arrays
def test_exact_sum_is_fsum_however_the_values_are_split(dtype, rank, size):
    layouts = list(oracle.LAYOUTS)
    for seed in range(18):
        random = np.random.default_rng(seed)
        values = oracle.hard_to_sum(random, dtype)
        own = np.split(values, np.sort(random.integers(0, values.size + 1, size - 1)))[rank]
        held = oracle.Held(own.reshape(2, own.size // 2) if own.size % 2 == 0 else own, layouts[seed % len(layouts)])
        with np.errstate(all="raise"):
            result = dist.exact_sum(held.passed)
        assert type(result) is float and result.hex() == math.fsum(values.tolist()).hex(), seed
        assert (held.read().ravel() == own).all()


LARGEST, TINIEST = np.finfo(float).max, 5e-324


@pytest.mark.unverified("sums NaNs")
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], 0.0),
        ([1e100, 1.0, -1e100, 1e-100], 1.0),
        # A tie goes to the even neighbour, and the least excess breaks it.
        ([1.0, 2.0**-53], 1.0),
        ([1.0, 2.0**-53, TINIEST], 1 + 2.0**-52),
        ([-1.0, -(2.0**-53), -TINIEST], -1 - 2.0**-52),
        ([LARGEST, LARGEST, -LARGEST, TINIEST, -LARGEST], TINIEST),
        ([LARGEST, 2.0**969], LARGEST),
        ([LARGEST, 2.0**970], math.inf),
        ([-LARGEST] * 9, -math.inf),
        ([1 - 2.0**-53] * 100_000, math.fsum([1 - 2.0**-53] * 100_000)),
        ([1.0, math.inf, math.inf], math.inf),
        ([LARGEST, -math.inf], -math.inf),
        ([math.inf, *[0.0] * 70_000, -math.inf], math.nan),
        ([1.0, math.nan, math.inf], math.nan),
    ],
    ids=lambda given: str(given)[:30],
)
def test_exact_sum_at_the_edges(values, expected, rank, size):
    assert dist.exact_sum(np.array(values)[rank::size]).hex() == expected.hex()


def test_exact_sum_is_one_call_that_shows_the_ranks_own_array(rank, size, fresh):
    assert dist.exact_sum(dist.CommTensor(np.ones((rank, 2), np.float32)), fresh, label="mass") == size * (size - 1)
    entry = dist.dump_trace()["entries"][-1]
    assert entry["profiling_name"].endswith(":exact_sum") and entry["frames"][0]["filename"] == __file__
    assert (entry["collective_seq_id"], entry["input_sizes"], entry["label"]) == (1, [[rank, 2]], "mass")


@pytest.mark.torch
def test_exact_sum_of_a_tensor(size):
    import torch

    tensor = torch.tensor([[2.0**80, 1], [-(2.0**80), 1]], requires_grad=True)
    assert dist.exact_sum(tensor.T) == 2 * size
