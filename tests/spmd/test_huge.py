"""Past the 2^31 elements and bytes at which MPI's counts overflow."""

import numpy as np
import pytest

import refcomm as dist

pytestmark = [pytest.mark.huge, pytest.mark.mpi(min_size=2)]
LENGTH = 2**31 + 4096
PROBES = [0, 2**30, 2**31 - 1, 2**31, LENGTH - 1]


def marked(mark):
    data = np.zeros(LENGTH, np.uint8)
    data[PROBES] = np.arange(len(PROBES)) + mark
    return data


def assert_marked(data, mark):
    assert data[PROBES].tolist() == [mark + index for index in range(len(PROBES))]
    assert np.count_nonzero(data) == len(PROBES)


def test_in_place_and_point_to_point(rank, size):
    data = marked(rank + 1)
    dist.all_reduce(data, dist.ReduceOp.MAX)
    assert_marked(data, size)
    data[PROBES] += rank
    dist.broadcast(data, 1)
    assert_marked(data, size + 1)
    data[PROBES] += rank
    if rank == 1:
        dist.send(data, 0)
    elif rank == 0:
        dist.recv(data, 1)
        assert_marked(data, size + 2)


def test_gather_into_more_than_2_gib(rank, size):
    share = np.zeros(LENGTH // size + 1, np.uint8)
    share[[0, -1]] = rank + 1
    whole = np.empty((size, share.size), np.uint8)
    dist.all_gather_single(whole, share)
    assert whole[:, [0, -1]].tolist() == [[peer + 1] * 2 for peer in range(size)]
    share[-1] += 10
    dist.gather(share, list(whole) if rank == 0 else None)
    assert rank or whole[:, -1].tolist() == [peer + 11 for peer in range(size)]


def test_an_object_of_more_than_2_gib(rank):
    objects = [bytes(LENGTH) if rank == 0 else None, rank]
    dist.broadcast_object_list(objects, 0)
    assert (len(objects[0]), objects[1]) == (LENGTH, 0)
