"""assert_replicated."""

import numpy as np
import pytest

import refcomm as dist
from tests.gpu.arrays import OnDevice
from tests.spmd.oracle import ARRAYS, BFLOAT16

pytestmark = pytest.mark.mpi(min_size=2)


def changed(array, index, value):
    array[index] = value
    return array


def test_only_the_logical_value_counts(rank):
    matrix, record = np.arange(6.0).reshape(2, 3), np.dtype([("a", "i1"), ("b", "f8")], align=True)
    padded = np.full(2 * record.itemsize, rank, np.uint8).view(record)
    padded["a"], padded["b"] = 1, 2
    value = {"w": np.asfortranarray(matrix).astype(">f8") if rank else matrix, "n": np.int64(3) if rank else 3}
    value |= {"rest": [None, "text", b"bytes", 1j, np.nan, {1, 2}, {(1, 2): []}, padded, np.ones(2, np.longdouble)]}
    dist.assert_replicated(dict(reversed(value.items())) if rank else value)


@pytest.mark.parametrize(
    ("usual", "odd", "text"),
    [
        (0.2, 0.2 + 2**-55, "the value is 0.20000000000000004"),
        (0.0, -0.0, "is -0.0"),
        (1, 1.0, "is 1.0"),
        ({"lr": 1, "name": "a"}, {"lr": 1, "name": "b"}, "['name'] is 'b'"),
        ({"a": 1}, {"a": 1, "b": 2}, "['b'] is 2"),
        ({"a": 1, "b": 2, "c": 3}, {"a": 1, "c": 3}, "has no ['b']"),
        ("a" * 500 + "b", "a" * 500 + "c", "[500] is c"),
        ([[], [1]], [[1], []], "[0][0] is 1"),
        (np.zeros(3), np.zeros(3, np.float32), "float32[3]"),
        (np.zeros((2, 3)), np.zeros((3, 2)), "float64[3, 2]"),
        ([np.zeros((700, 300))], [changed(np.zeros((700, 300)), (slice(612, None), 7), 5)], "[0][612, 7] is 5.0"),
        (np.zeros(3, BFLOAT16), changed(np.zeros(3, BFLOAT16), 1, 1.5), "[1] is 1.5"),
    ],
)
def test_the_odd_rank_and_the_first_entry_are_named(usual, odd, text, rank, size):
    with pytest.raises(dist.CollectiveMismatchError) as caught:
        dist.assert_replicated(odd if rank == 1 else usual, label="state")
    assert (caught.value.field, caught.value.culprits) == ("value", [1] * (size > 2))
    (line,) = (line for line in str(caught.value).splitlines() if line.startswith("  rank 1: "))
    assert text in line and "test_replicas.py:" in line
    dist.assert_replicated(usual)


@pytest.mark.gpu
def test_a_gpus_array_equals_the_hosts(rank):
    values = np.arange(12.0).reshape(3, 4)[:, ::2]
    dist.assert_replicated(OnDevice(values, ARRAYS).passed if rank else values)
    with pytest.raises(dist.CollectiveMismatchError, match=r"\[0, 1\] is 4.0"):
        dist.assert_replicated(OnDevice(values * 2, ARRAYS).passed if rank else values)


@pytest.mark.torch
def test_a_state_dict(rank):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).bfloat16()
    dist.assert_replicated(model.state_dict())
    model[0].bias.data[2] += rank == 1
    with pytest.raises(dist.CollectiveMismatchError, match=r"\['0.bias'\]\[2\]"):
        dist.assert_replicated(model.state_dict())


def test_what_cannot_be_compared_is_refused_before_it_is_numbered(fresh):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(TypeError, match=r"value\['f'\]: expected arrays.*got object"):
        dist.assert_replicated({"f": object()}, fresh)
    with pytest.raises(ValueError, match="cycle"):
        dist.assert_replicated(cycle, fresh)
    dist.assert_replicated(1, fresh)
    assert dist.dump_trace()["entries"][-1]["collective_seq_id"] == 1
