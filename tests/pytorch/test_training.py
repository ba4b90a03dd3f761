"""Models trained in parallel get the weights that one process gets, and what goes wrong is named."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import refcomm

pytestmark = [pytest.mark.ranks(4, timeout=120), pytest.mark.usefixtures("world"), pytest.mark.xdist_group("4")]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 63), nn.Tanh(), nn.Linear(63, 5))


def train(model, rank=0, size=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(4, 8, 6, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        model(batch[rank::size]).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p.detach() for p in model.parameters()]


def small_buckets(model, **options):
    return DistributedDataParallel(model, bucket_cap_mb=0.001, **options)


def test_ddp(rank, size):
    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        assert_close(train(small_buckets(network(), **options), rank, size), train(network()))


def test_ddp_with_unused_and_sparse_parameters(rank, size):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.unused, self.table = network(), nn.Linear(2, 2), nn.Embedding(2, 5, sparse=True)

        def forward(self, batch):
            return self.layers(batch) * self.table((batch[:, 0] > 0).long())

    model = Model()
    assert_close(train(small_buckets(copy.deepcopy(model), find_unused_parameters=True), rank, size), train(model))


def test_compiled_ddp(rank, size):
    model = network()
    model.register_buffer("broadcast_in_forward", torch.ones(1))
    assert_close(train(torch.compile(DistributedDataParallel(model), backend="eager"), rank, size), train(network()))


def test_checkpoints(rank, size):
    saved = network().state_dict()
    checkpoint.async_save(saved, checkpoint_id="saved").result()
    checkpoint.load(loaded := {name: tensor * 0 for name, tensor in saved.items()}, checkpoint_id="saved")
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (size,)))
    train(model, rank, size)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else loaded, options=options)
    assert_close([p.full_tensor() for p in model.parameters()], list(saved.values()))
    dist.destroy_process_group(dist.new_group())


def test_ddp_with_hooks(rank, size):
    for hook, tolerance in (
        (default_hooks.allreduce_hook, 1e-6),
        (default_hooks.fp16_compress_hook, 1e-3),
        (None, 1e-3),
    ):
        model = small_buckets(network())
        if hook:
            model.register_comm_hook(None, hook)
        else:
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        assert_close(train(model, rank, size), train(network()), atol=tolerance, rtol=0)
    # Its callbacks make collectives of their own. It is lossy, so the ranks can only be compared with each other.
    model = small_buckets(network())
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    dist.all_gather_object(weights := [None] * size, train(model, rank, size))
    assert_close(weights[0], weights[-1], atol=0, rtol=0)


def test_ddp_with_uneven_input(rank, size):
    model = small_buckets(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for _ in range(1 + rank):
            model(torch.randn(2, 6)).sum().backward()
            optimizer.step()
    dist.all_gather_object(weights := [None] * size, [p.detach() for p in model.parameters()])
    assert_close(weights[0], weights[-1], atol=0, rtol=0)


def test_fsdp_and_hsdp(rank, size):
    for shape, names in (((size,), ("shard",)), ((2, size // 2), ("replicate", "shard"))):
        model, mesh = network(), init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in (*model[::2], model):
            fully_shard(module, mesh=mesh)
        assert_close(train(model, rank, size), train(network()))


def test_tensor_parallel(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_close(train(model), train(network()))


def test_dtensor(rank, size):
    mesh, whole = init_device_mesh("cpu", (2, size // 2)), torch.arange(35.0).reshape(5, 7)
    spread = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert_close(spread.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    assert_close((spread @ spread.T).full_tensor(), whole @ whole.T)


def _failure_in_backward(error_class, loss):
    with pytest.raises(error_class) as caught:
        line = inspect.currentframe().f_lineno + 1
        loss.backward()
    assert isinstance(caught.value, dist.DistError) and f"training.py:{line}" in str(caught.value)
    return caught.value


def test_a_mismatch_in_backward(rank, size):
    model = DistributedDataParallel(network())
    loss = model(torch.ones(6)).sum()
    if rank == 1:
        with pytest.raises(refcomm.CollectiveMismatchError):
            dist.barrier()
    else:
        error = _failure_in_backward(refcomm.CollectiveMismatchError, loss)
        assert (error.field, error.culprits) == ("op", [1])


def test_an_exit_during_backward(rank, size):
    model = DistributedDataParallel(network())
    loss = model(torch.ones(6)).sum()
    if rank != 0:
        assert _failure_in_backward(refcomm.PeerExitedError, loss).culprits == [0]
    dist.destroy_process_group()
