"""Point to point, and the calls on objects."""

import gc

import numpy as np
import pytest

import refcomm as dist
from tests.spmd import oracle

pairs = pytest.mark.mpi(min_size=2)


@pairs
@pytest.mark.parametrize("shape", [(), (0,), (5, 3), (300, 70), (2100, 1001)])
@pytest.mark.arrays
def test_a_ring_in_every_layout(shape, rank, size):
    layouts = list(oracle.LAYOUTS)[: 2 if np.prod(shape) > 1e6 else None]
    for turn, dtype in enumerate(map(np.dtype, ["float64", "M8[s]", oracle.BFLOAT16][: len(layouts)])):
        sent = oracle.Held(oracle.values(rank, dtype, shape), layouts[(rank + turn) % len(layouts)])
        due = oracle.Held(np.zeros(shape, dtype), layouts[turn - 1])
        work = dist.isend(sent.passed, (rank + 1) % size)
        assert dist.recv(due.passed, (rank - 1) % size) == (rank - 1) % size
        work.wait()
        oracle.assert_same(due.read(), oracle.values((rank - 1) % size, dtype, shape))


@pairs
@pytest.mark.parametrize("length", [1, 5000])
def test_tags_select_and_equal_tags_keep_their_order(length, rank):
    if rank == 0:
        works = [dist.isend(np.full(length, value), 1, tag=tag) for value, tag in enumerate([7, 32767, 7, 0])]
        assert all(work.wait() for work in works)
    elif rank == 1:
        for tag, value in [(0, 3), (32767, 1), (7, 0), (7, 2)]:
            data = np.zeros(length, int)
            dist.recv(data, 0, tag=tag)
            assert (data == value).all()


@pairs
def test_any_source(rank, size, fresh):
    if rank:
        dist.send(np.full(400, rank), 0, fresh)
        return
    arrays = [np.zeros(400, int) for _ in range(1, size)]
    works = [dist.irecv(data, group=fresh) for data in arrays[1:]]
    sources = [dist.recv(arrays[0], group=fresh), *(work.source_rank() for work in works)]
    assert sorted(sources) == list(range(1, size))
    assert [data[-1] for data in arrays] == sources


def test_a_batch_around_the_ring(rank, size):
    due = np.zeros(3000)
    ring = [dist.P2POp(dist.isend, due + rank, (rank + 1) % size), dist.P2POp(dist.irecv, due, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert (due == (rank - 1) % size).all()


@pairs
def test_a_dropped_send_still_arrives(rank):
    if rank == 0:
        dist.isend(np.arange(500_000)[::2], 1)
        dist.isend(np.arange(500_000), 1)
        gc.collect()
        litter = [np.ones(500_000, int) for _ in range(4)]
        assert len(litter) == 4
    dist.barrier()
    if rank == 1:
        for step in (2, 1):
            data = np.zeros(500_000 // step, int)
            dist.recv(data, 0)
            assert (data == np.arange(0, 500_000, step)).all()


@pytest.mark.brief
@pytest.mark.parametrize("weight", [1, 400_000])
def test_object_collectives(weight, rank, size):
    def of(rank):
        return {"rank": rank, "load": "x" * weight * rank}

    root, everyone = size - 1, [of(peer) for peer in range(size)]
    objects = [of(rank), None]
    dist.broadcast_object_list(objects, root)
    assert objects == [of(root), None]
    objects = [None] * size
    dist.all_gather_object(objects, of(rank))
    assert objects == everyone
    objects = [None] * size if rank == root else None
    dist.gather_object(of(rank), objects, root)
    assert objects == (everyone if rank == root else None)
    objects = [None]
    dist.scatter_object_list(objects, everyone if rank == root else None, root)
    assert objects == [of(rank)]


@pairs
@pytest.mark.parametrize("objects", [[], [None, "é"], [list(range(100_000))]])
def test_object_messages(objects, rank, fresh):
    if rank == 1:
        dist.send_object_list(objects, 0, fresh)
    elif rank == 0:
        received = [None] * len(objects)
        assert dist.recv_object_list(received, group=fresh) == 1
        assert received == objects
