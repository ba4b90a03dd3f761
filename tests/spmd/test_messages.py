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


@pytest.mark.parametrize("shape", [(), (0,), (5, 3), (300, 70)])
@pytest.mark.arrays
def test_sendrecv_around_the_ring_and_to_the_rank_itself(shape, rank, size):
    layouts, dtype = list(oracle.LAYOUTS), oracle.BFLOAT16 if shape == (5, 3) else np.dtype("int64")
    for turn, layout in enumerate(layouts):
        after, before = (rank + turn % 2) % size, (rank - turn % 2) % size
        sent = oracle.Held(oracle.values(rank, dtype, shape), layouts[(rank + turn) % len(layouts)])
        due = oracle.Held(np.zeros(shape, dtype), layout)
        assert dist.sendrecv(sent.passed, after, due.passed, before, tag=turn) == before
        oracle.assert_same(due.read(), oracle.values(before, dtype, shape))
        assert dist.sendrecv(sent.passed, after, sent.passed, before) == before
        oracle.assert_same(sent.read(), oracle.values(before, dtype, shape))


@pytest.mark.parametrize("length", [5, 300_000])
def test_sendrecv_between_arrays_that_overlap(length, rank, size):
    data, before = np.arange(length + 1.0) + rank, (rank - 1) % size
    dist.sendrecv(data[:-1], (rank + 1) % size, data[1:], before)
    assert data[0] == rank and (data[1:] == np.arange(length) + before).all()


@pairs
def test_sendrecv_meets_plain_messages_and_is_recorded_as_two(rank, fresh):
    data = np.full(1000, rank + 1.0)
    if rank == 1:
        dist.recv(np.empty(1000), 0, fresh)
        dist.send(data, 0, fresh)
    elif rank == 0:
        assert dist.sendrecv(data, 1, data, None, fresh) == 1 and (data == 2).all()
        for entry in dist.dump_trace()["entries"][-2:]:
            assert (entry["profiling_name"], entry["p2p_seq_id"], entry["peer"]) == ("mpi:sendrecv", 1, 1)
            assert entry["frames"][0]["filename"] == __file__


@pytest.mark.parametrize("length", [1, 5000])
def test_a_chain_has_no_peer_at_its_ends(length, rank, size):
    before, after = (peer if 0 <= peer < size else dist.NO_PEER for peer in (rank - 1, rank + 1))
    sent, due = np.full(length, rank), np.full((2, length), -1)
    assert dist.sendrecv(sent, after, due[0], before) == before
    works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, due[1], before), dist.P2POp(dist.isend, sent, after)])
    assert all(work.wait() for work in works) and works[0].source_rank() == before
    assert (due == rank - 1).all()


def test_no_peer_does_nothing_in_every_call():
    data, objects, nobody = np.ones(3), ["kept"], dist.NO_PEER
    dist.barrier()
    dist.send(data, nobody)
    dist.send_object_list(objects, group_dst=nobody)
    assert dist.recv(data, nobody) == dist.recv_object_list(objects, nobody) == nobody
    assert dist.sendrecv(None, nobody, None, nobody) == nobody
    assert dist.batch_isend_irecv([]) == []
    works = dist.batch_isend_irecv([dist.P2POp(dist.isend, None, nobody), dist.P2POp(dist.irecv, data, nobody)])
    for work in [*works, dist.isend(data, nobody), dist.irecv(data, group_src=nobody)]:
        assert work.is_success() and work.wait(0) and work.get_future().done() and "completed" in repr(work)
    assert work.source_rank() == nobody and (data == 1).all() and objects == ["kept"]
    assert dist.dump_trace()["entries"][-1]["profiling_name"].endswith("barrier")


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
