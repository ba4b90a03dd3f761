"""The arithmetic of `exact_sum`, on more seeds and ranks than a real job has time for."""

import math

import numpy as np
import pytest

from refcomm.buffers import exact
from tests.spmd.oracle import hard_to_sum


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_summaries_add_up_to_fsum(dtype):
    for seed in range(100, 250):
        random = np.random.default_rng(seed)
        values = hard_to_sum(random, dtype)
        parts = np.split(values, np.sort(random.integers(0, values.size + 1, random.integers(9))))
        exact.round_off(total := sum(map(exact.summarize, parts)))
        assert total[0].hex() == math.fsum(values.tolist()).hex(), seed


def test_a_summary_has_room_for_two_million_ranks():
    # A negative sum has ones in all its upper limbs.
    total = exact.summarize(np.array([-5e-324])) * 2**21
    exact.round_off(total)
    assert total[0] == -5e-324 * 2**21
