"""The checks of REFCOMM_VERIFY in refcomm's own API, each with its fault and with what only looks like one."""

import os
import sys

import numpy as np
import pytest
from mpi4py import MPI

import refcomm as dist
from tests.gpu.arrays import OnDevice
from tests.spmd.oracle import ARRAYS, COMPLEX, FLOATS

pytestmark = [
    pytest.mark.applies(os.environ.get("REFCOMM_VERIFY") == "all"),
    pytest.mark.mpi(min_size=2),
    pytest.mark.arrays,
]


class OnHost:
    def __init__(self, array):
        self.passed = array

    def read(self):
        return self.passed


def placed(array):
    return OnHost(array.copy(order="K")) if ARRAYS == "numpy" else OnDevice(array, ARRAYS)


def here(offset=0):
    return f"test_verify.py:{sys._getframe(1).f_lineno + offset}"


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX, ids=str)
@pytest.mark.parametrize("shape", [(2, 3), (300, 700)], ids=["small", "big"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_every_rank_hears_who_brought_a_nan_and_nothing_changes(dtype, shape, bad, async_op, rank, size, fresh):
    values = np.ones(shape, dtype, order="F")
    values[1, 2] = bad if rank == size - 1 else 1
    array = placed(values)
    dist.barrier(fresh)
    with pytest.raises(dist.NonFiniteError) as caught:
        work = dist.all_reduce(array.passed, group=fresh, async_op=async_op)
        work.wait()
    assert caught.value.culprits == [size - 1]
    for text in ("all_reduce #2", here(-3), "element [1, 2]", "a NaN" if bad != bad else "an infinity"):
        assert text in str(caught.value)
    assert array.read().tobytes() == values.tobytes()
    dist.barrier(fresh)


def test_a_nan_in_data_that_only_moves(rank, size):
    with pytest.raises(dist.NonFiniteError, match="rank 0 brought"):
        dist.broadcast(placed(np.array([np.nan])).passed, 0)
    parts = [placed(np.array([1.0, np.nan if (rank, peer) == (1, 1) else 0])).passed for peer in range(size)]
    with pytest.raises(dist.NonFiniteError, match="element 1 of array 1"):
        dist.reduce_scatter(placed(np.zeros(2)).passed, parts)
    with pytest.raises(dist.NonFiniteError, match=f"rank {rank} brought .* to send"):
        dist.isend(placed(np.array([np.nan])).passed, (rank + 1) % size)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_sum_that_overflows_blames_nobody_and_changes_nothing(dtype, rank):
    largest = {"float16": 6e4, "float64": 1.7e308}.get(dtype.name, 3e38)
    array = placed(values := np.array([1, largest], dtype))
    for call in (dist.all_reduce, lambda tensor: dist.reduce(tensor, 0)):
        with pytest.raises(dist.NonFiniteError, match="overflowed") as caught:
            call(array.passed)
        assert caught.value.culprits == [] and array.read().tobytes() == values.tobytes()
    dist.all_reduce((alone := placed(np.array([largest * (rank == 0)], dtype))).passed)
    assert alone.read()[0] == values[1]


def test_garbage_that_is_only_written_and_an_infinity_in_min_or_max(rank, size):
    dist.broadcast((array := placed(np.full(3, np.nan if rank else 2.0))).passed, 0)
    dist.all_gather_single((whole := placed(np.full(3 * size, np.nan))).passed, array.passed)
    assert set(whole.read()) == {2}
    dist.all_reduce((best := placed(np.array([np.inf if rank else 5.0]))).passed, dist.ReduceOp.MIN)
    assert best.read() == 5
    with pytest.raises(dist.NonFiniteError):
        dist.all_reduce(placed(np.array([np.nan])).passed, dist.ReduceOp.MAX)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_nan_in_a_solvers_calls(dtype, rank, size):
    values = np.ones((rank + 2, 3), dtype)
    values[1, 2] = np.nan if rank == 1 else 1
    with pytest.raises(dist.NonFiniteError, match=r"rank 1 brought .* exact_sum.*\n.*element \[1, 2\]"):
        dist.exact_sum(placed(values).passed)
    with pytest.raises(dist.NonFiniteError, match="rank 1 brought .* all_reduce_value"):
        dist.all_reduce_value(values[1, 2])
    with pytest.raises(dist.NonFiniteError, match="rank 1 brought .* exscan"):
        dist.scan(placed(values[1]).passed, exclusive=True)
    with pytest.raises(dist.NonFiniteError, match=f"rank {rank} brought .* to sendrecv"):
        dist.sendrecv(np.array([np.inf]), (rank + 1) % size, np.zeros(1), (rank - 1) % size)


def test_an_exact_sum_overflows_only_if_its_result_does(rank, size):
    assert dist.exact_sum(placed(np.array([1.7e308, 1.7e308, -1.7e308, -1.7e308, -1])).passed) == -size
    assert dist.exact_sum(placed(np.full(2, -(2.0**127), np.float32)).passed) == -size * 2.0**128
    with pytest.raises(dist.NonFiniteError, match="exact_sum .* overflowed"):
        dist.exact_sum(placed(np.array([1.7e308])).passed)


@pytest.mark.parametrize("call", [dist.exact_sum, dist.scan, lambda array: dist.all_reduce_value(1)])
def test_a_solvers_reductions_must_come_from_one_line(call, rank):
    with pytest.raises(dist.CollectiveMismatchError, match="mismatch in line"):
        if rank:
            call(np.ones(1))
        else:
            call(np.zeros(1))


def total(value, **options):
    dist.all_reduce(array := np.array([value]), **options)
    return array[0]


def test_a_helpers_callers_count_as_lines(rank, size):
    with pytest.raises(dist.CollectiveMismatchError) as caught:
        if rank == size - 1:
            total(1.0)
        else:
            total(2.0)
    assert (caught.value.field, caught.value.culprits) == ("line", [size - 1] * (size > 2))
    assert f"from {here(-4)}" in str(caught.value) and f"from {here(-2)}" in str(caught.value)


def test_labels_roots_and_barriers_may_come_from_any_line(rank, size):
    if rank:
        assert total(1, label="count") == size
        dist.broadcast(np.zeros(1), 0)
        dist.barrier()
    else:
        assert total(1, label="count") == size
        dist.broadcast(np.ones(1), 0)
        dist.barrier()


@pytest.mark.parametrize("call", ["isend", "all_reduce", "all_gather"])
def test_a_buffer_that_changes_while_its_call_is_pending(call, rank, size):
    values, whole = np.arange(300_000.0), np.empty(size * 300_000)
    if rank:
        MPI.COMM_WORLD.Barrier()
    if call == "isend":
        work, line = dist.isend(values, 1) if rank == 0 else dist.irecv(values, 0) if rank == 1 else None, here()
    elif call == "all_reduce":
        work, line = dist.all_reduce(values, async_op=True), here()
    else:
        work, line = dist.all_gather_single(whole, values, async_op=True), here()
    if rank == 0:
        values *= -1
        MPI.COMM_WORLD.Barrier()
        with pytest.raises(dist.BufferMisuseError, match=f"rank 0's .* at {line} had its buffer changed"):
            work.wait()
    elif work:
        work.wait()


@pytest.mark.gpu
def test_a_gpu_array_that_changes_while_it_is_sent(rank, fresh):
    import cupy

    array = cupy.asarray(np.ones(100_000))
    if rank == 0:
        work = dist.isend(array, 1)
        array[7:8] = 2
    dist.barrier(fresh)
    if rank == 0:
        with pytest.raises(dist.BufferMisuseError, match="had its buffer changed"):
            work.wait()
    elif rank == 1:
        dist.recv(array, 0)


def test_pending_receives_that_overlap_and_those_that_only_interleave(rank):
    grid = np.zeros((4, 2))
    if rank == 1:
        for value in (1.0, 2.0):
            dist.send(np.full(4, value), 0)
    dist.barrier()
    if rank == 0:
        works, line = [dist.irecv(grid[:, 0], 1), dist.irecv(grid[:, 1], 1)], here()
        with pytest.raises(dist.BufferMisuseError, match=f"writes to memory that its pending irecv from {line}"):
            dist.irecv(grid[0], 1)
        assert all(work.wait() for work in works) and grid.tolist() == [[1, 2]] * 4
    dist.broadcast(grid, 0)


def test_a_groups_collectives_may_share_an_array(size):
    values = np.ones(50_000)
    for work in [dist.all_reduce(values, async_op=True) for _ in range(3)]:
        work.wait()
    assert set(values) == {size**3}
