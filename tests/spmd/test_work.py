"""Async calls, futures and threads."""

import concurrent.futures
import gc
import time
from datetime import timedelta

import numpy as np
import pytest
from mpi4py import MPI

import refcomm as dist

pairs = pytest.mark.mpi(min_size=2)


@pairs
@pytest.mark.unverified("one collective from two lines")
def test_a_short_wait_breaks_nothing(rank, size):
    data = np.ones(3)
    if rank == 0:
        work = dist.all_reduce(data, async_op=True)
        for timeout in (0, 0.05, timedelta(milliseconds=10)):
            with pytest.raises(dist.DistTimeoutError, match="test_work.py"):
                work.wait(timeout)
        with pytest.raises(concurrent.futures.TimeoutError):
            work.get_future().result(0.01)
        assert (work.is_completed(), work.is_success(), work.exception()) == (False, False, None)
    # The others start only now, so the call above has returned without any of them.
    MPI.COMM_WORLD.Barrier()
    if rank:
        work = dist.all_reduce(data, async_op=True)
    assert work.wait(timedelta(minutes=1))
    assert work.is_completed() and work.is_success() and work.exception() is None
    assert work.result()[0] is data and (data == size).all()


@pairs
@pytest.mark.parametrize("length", [1, 600_000])
@pytest.mark.unverified("one collective from two lines")
def test_calls_advance_while_the_rank_blocks_in_its_own_mpi_call(length, rank, size):
    data, message = np.ones(length), np.full(length, rank)
    if rank == 0:
        works = [dist.all_reduce(data, async_op=True) for _ in range(3)] + [dist.irecv(message, 1)]
    MPI.COMM_WORLD.Barrier()
    if rank:
        for _ in range(3):
            dist.all_reduce(data)
    if rank == 1:
        dist.send(message, 0)
    MPI.COMM_WORLD.Barrier()
    assert rank or (all(work.wait() for work in works) and (message == 1).all())
    assert (data == size**3).all()


@pairs
def test_the_users_own_requests_advance_while_the_rank_waits_here(rank):
    data = np.full(1_000_000, rank)
    request = MPI.COMM_WORLD.Irecv(data, 1) if rank == 0 else MPI.REQUEST_NULL
    if rank == 1:
        MPI.COMM_WORLD.Ssend(data, 0)
    dist.monitored_barrier()
    request.Wait()
    assert rank > 1 or (data == 1).all()


def test_calls_complete_while_the_rank_computes(size):
    data = np.ones(100_000)
    done = []
    dist.all_reduce(data, async_op=True).get_future().add_done_callback(done.append)
    deadline = time.monotonic() + 60
    while not done and time.monotonic() < deadline:
        pass
    assert (data == size).all()


def test_dropped_collectives_keep_their_buffers(rank, size):
    total = np.zeros(1000)
    for _ in range(20):
        dist.all_reduce(np.ones(50_000), async_op=True)
    dist.reduce_scatter_single(total, np.ones(1000 * size), async_op=True)
    gc.collect()
    dist.barrier()
    assert (total == size).all()


def test_futures(size):
    data = np.ones(2)
    future = dist.all_reduce(data, async_op=True).get_future()
    assert isinstance(future, concurrent.futures.Future) and not future.cancel()

    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0].sum()

    assert future.then(again).then(lambda done: done.value() + 1).wait() == 2 * size**2 + 1
    assert future.done() and future.value()[0] is data
    assert isinstance(future.then(lambda done: 1 / 0).exception(), ZeroDivisionError)


def test_threads_on_groups_of_their_own_and_on_one(rank, size, fresh):
    groups = [dist.new_group() for _ in range(3)]

    def loop(index):
        for step in range(30):
            own, shared = np.full(5, index + step), np.ones(2)
            dist.all_reduce(own, group=groups[index])
            dist.all_reduce(shared, group=fresh)
            assert (own == size * (index + step)).all() and (shared == size).all()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(loop, range(3)))
    numbers = [
        e["collective_seq_id"] for e in dist.dump_trace()["entries"] if e["process_group"][0] == fresh.group_name
    ]
    assert numbers == list(range(1, 91))
    for group in groups:
        dist.destroy_process_group(group)


@pairs
def test_async_calls_on_two_groups_in_opposite_orders(rank, size, fresh):
    arrays = {None: np.ones(70_000), fresh: np.full(3, 2.0)}
    works = [dist.all_reduce(arrays[group], group=group, async_op=True) for group in list(arrays)[:: 1 if rank else -1]]
    assert all(work.wait() for work in works)
    assert (arrays[None] == size).all() and (arrays[fresh] == 2 * size).all()
