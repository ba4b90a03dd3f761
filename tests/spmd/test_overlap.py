"""Arrays that repeat or overlap in one call: each result comes from the values that were passed."""

import numpy as np
import pytest

import refcomm as dist

COUNTS = [3, 30_000, 100_000, pytest.param(5_000_000, marks=pytest.mark.large)]
PARTS = {
    "tied": lambda whole: [whole, whole],
    "tied around another": lambda whole: [whole[1:], whole[:1], whole[1:]],
    "shifted": lambda whole: [whole[:-1], whole[1:]],
    "nested": lambda whole: [whole[1:2], whole],
    "strided": lambda whole: [whole[::2], whole, whole[::-1]],
    "interleaved": lambda whole: [whole[::2], whole[1::2]],
}


def finish(work):
    assert work is None or work.wait()


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("parts", PARTS)
def test_all_reduce_coalesced(parts, count, rank, size, async_op):
    values = np.arange(count, dtype=np.float32) % 101
    whole = values + rank
    finish(dist.all_reduce_coalesced(PARTS[parts](whole), async_op=async_op))
    np.testing.assert_array_equal(whole, values * size + sum(range(size)))


@pytest.mark.parametrize("count", COUNTS[:3])
def test_an_input_that_is_part_of_the_output(count, rank, size, async_op):
    shares = np.arange(size * count, dtype=np.float32).reshape(size, count) % 101
    whole = shares + rank
    finish(dist.all_gather(list(whole), whole[0], async_op=async_op))
    np.testing.assert_array_equal(whole, shares[0] + np.arange(size)[:, None])
    whole = shares + rank
    finish(dist.reduce_scatter(whole[0], list(whole), async_op=async_op))
    np.testing.assert_array_equal(whole[0], shares[rank] * size + sum(range(size)))
    whole = shares + rank
    finish(dist.all_to_all_single(whole, whole, async_op=async_op))
    np.testing.assert_array_equal(whole, shares[rank] + np.arange(size)[:, None])
