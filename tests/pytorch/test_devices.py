"""`device_id=`. PyTorch is told that it has an accelerator, and the tensors stay on the CPU."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

from tests.pytorch import test_calls

pytestmark = [pytest.mark.ranks(4, timeout=120), pytest.mark.usefixtures("world"), pytest.mark.xdist_group("4")]

CUDA = torch.device("cuda")


@contextlib.contextmanager
def world_on(device_id, backend="refcomm"):
    """In place of the world that each test is given."""
    size = dist.get_world_size()
    answers = {"current_accelerator": lambda *_, **__: CUDA, "is_available": lambda: True, "device_count": lambda: size}
    dist.destroy_process_group()
    with mock.patch.multiple(torch.accelerator, **answers), mock.patch("torch._C._get_accelerator", lambda: CUDA):
        dist.init_process_group(backend, init_method="mpi://", device_id=device_id)
        yield


def assert_sums(group):
    dist.all_reduce(total := torch.tensor(dist.get_rank()), group=group)
    assert total == sum(dist.get_process_group_ranks(group))
    dist.barrier(group)


def test_calls_with_a_device(rank, size):
    for device_id in (torch.device("cuda", rank), rank):
        with world_on(device_id):
            assert_sums(dist.group.WORLD)
            assert dist.barrier(async_op=True, device_ids=[rank]).wait()
            test_calls.test_messages_and_objects(rank, size)


def test_subgroups_with_a_device(rank, size):
    with world_on(device := torch.device("cuda", rank)):
        assert_sums(dist.new_subgroups(2)[0])
        assert_sums(dist.new_group(backend="gloo"))
        for options in ({}, {"device_id": device}, {"use_local_synchronization": True}):
            pair = dist.new_group([1, 2], **options)
            if rank in (1, 2):
                assert_sums(pair)


def test_meshes_with_a_device(rank, size):
    with world_on(torch.device("cuda", rank)):
        mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("rows", "columns"))
        for group in (*mesh.get_all_groups(), mesh._flatten().get_group()):
            assert_sums(group)
    whole = torch.arange(35.0).reshape(5, 7)
    assert_close(distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).full_tensor(), whole)


def test_a_group_inherits_the_device_of_a_gloo_world(rank, size):
    with world_on(torch.device("cuda", rank), "gloo"):
        assert_sums(dist.new_group(backend="refcomm"))
