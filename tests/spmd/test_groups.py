import os

import numpy as np
import pytest
from mpi4py import MPI

import refcomm as dist

pytestmark = pytest.mark.brief


def neighbours(rank):
    hosts = os.environ.get("TEST_HOSTS") or "a" * dist.get_world_size()
    return [peer for peer, host in enumerate(hosts) if host == hosts[rank]]


def test_the_world(rank, size):
    assert dist.is_initialized()
    assert (dist.get_rank(), dist.get_world_size(), dist.get_local_rank()) == (rank, size, neighbours(rank).index(rank))
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(size))
    assert (dist.group.WORLD.rank(), dist.group.WORLD.size(), dist.group.WORLD.group_name) == (rank, size, "0")


@pytest.mark.parametrize("local", [False, True])
def test_global_ranks_and_group_ranks(local, rank, size):
    members = list(range(size))[:0:-1] or [0]
    if local and rank not in members:
        return
    group = dist.new_group(members, sort_ranks=False, use_local_synchronization=local)
    data = np.array([rank])
    if rank not in members:
        assert group == dist.GroupMember.NON_GROUP_MEMBER
        assert (dist.get_rank(group), dist.get_world_size(group), dist.recv(data, 1, group)) == (-1, -1, -1)
        assert dist.all_reduce(data, group=group, async_op=True) is None
        return
    assert dist.get_process_group_ranks(group) == members
    assert dist.get_rank(group) == dist.get_group_rank(group, rank) == members.index(rank)
    assert dist.get_global_rank(group, 0) == members[0]
    dist.broadcast(data, members[-1], group)
    assert data == members[-1]
    if len(members) > 1 and rank == members[0]:
        dist.send(data, group=group, group_dst=1)
    elif len(members) > 1 and rank == members[1]:
        assert dist.recv(data, group=group) == members[0]
    dist.monitored_barrier(group)
    dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="destroyed"):
        dist.barrier(group)


def test_subgroups(rank, size):
    width = 2 if size % 2 == 0 else 1
    own, every = dist.new_subgroups(width)
    assert len(every) == size // width
    assert dist.get_process_group_ranks(own) == [rank - rank % width + offset for offset in range(width)]
    assert dist.get_process_group_ranks(dist.new_subgroups(1, own)[0]) == [rank]
    assert dist.get_world_size(dist.new_subgroups()[0]) == len(neighbours(rank))
    own, every = dist.new_subgroups_by_enumeration([list(range(0, size, 2))])
    assert (own is None) == (rank % 2 == 1)


def test_a_group_from_a_communicator(rank, size):
    members = list(range(size))[:0:-1] or [0]
    comm = MPI.COMM_WORLD.Split(0 if rank in members else MPI.UNDEFINED, -rank)
    group, data = dist.group_from_comm(comm), np.array([rank])
    if rank not in members:
        assert group == dist.GroupMember.NON_GROUP_MEMBER
        assert dist.scan(data, group=group, async_op=True) is dist.exact_sum(np.ones(1), group) is None
        assert dist.all_reduce_value(1, group=group) is None and dist.sendrecv(data, 1, data, 1, group) == -1
        return
    assert dist.dump_trace()["entries"][-1]["profiling_name"] == "mpi:group_from_comm"
    assert (dist.get_process_group_ranks(group), dist.get_rank(group)) == (members, comm.rank)
    comm.Free()
    dist.scan(data, group=group)
    assert data == sum(members[: members.index(rank) + 1])
    assert dist.all_reduce_value(rank, group=group) == dist.exact_sum(np.ones(rank), group) == sum(members)
    dist.destroy_process_group(group)


def test_the_edges_of_a_cartesian_communicator(rank, size):
    backwards = MPI.COMM_WORLD.Split(0, -rank)
    cart = backwards.Create_cart([size])
    line, due = dist.group_from_comm(cart), np.full(2, -1)
    before, after = cart.Shift(0, 1)
    dist.sendrecv(
        np.array([rank]), dist.get_global_rank(line, after), due[:1], dist.get_global_rank(line, before), line
    )
    work = dist.irecv(due[1:], group=line, group_src=before)
    dist.send(np.array([rank]), group=line, group_dst=after)
    assert work.wait() and (due == (rank + 1 if rank + 1 < size else -1)).all()
    assert dist.recv(due, MPI.PROC_NULL, line) == dist.NO_PEER
    dist.destroy_process_group(line)
    cart.Free()
    backwards.Free()


def test_the_users_own_traffic_is_left_alone(rank, size):
    room = np.zeros(1)
    request = MPI.COMM_WORLD.Irecv(room, MPI.ANY_SOURCE, MPI.ANY_TAG)
    dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, np.ones(1), (rank + 1) % size), dist.P2POp(dist.irecv, np.ones(1), (rank - 1) % size)]
    )[1].wait()
    dist.monitored_barrier()
    assert not request.Test()
    request.Cancel()
    request.Wait()
    dist.barrier()
