"""PyTorch programs for the checks, on gloo under torchrun and on refcomm's backend otherwise: training.py NAME."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

if "TORCHELASTIC_RUN_ID" in os.environ:
    dist.init_process_group("gloo")
else:
    import refcomm.torch  # noqa: F401

    dist.init_process_group("refcomm", init_method="mpi://")
rank, size = dist.get_rank(), dist.get_world_size()
last = rank == size - 1
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def train(steps, before_update=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, 4)).sum().backward()  # at: backward
        before_update(step)
        optimizer.step()


def nan():
    train(3)
    model.module[0].bias.register_hook(lambda grad: grad * (torch.nan if last else 1))
    train(1)


def drift():
    train(220, lambda step: last and step == 120 and model.module[1].weight.grad.zero_())


def swapped():
    loss, tokens = torch.tensor(2.0), torch.tensor(1000.0)
    if last:
        dist.all_reduce(loss)  # at: loss
    dist.all_reduce(tokens)  # at: tokens
    if not last:
        dist.all_reduce(loss)


def changed():
    values = torch.ones(1_000_000)
    if rank == 0:
        work = dist.isend(values, 1)  # at: isend
        values[5] = 0
        open("changed", "w").close()
        work.wait()
    elif rank == 1:
        while not os.path.exists("changed"):
            time.sleep(0.01)
        dist.recv(values, 0)


def overflow():
    dist.all_reduce(torch.full((2,), 3e38))  # at: overflow


def look_alikes():
    train(12)
    with model.no_sync():
        model(torch.randn(2, 4)).sum().backward()
    with model.join():
        train(2 + 2 * rank)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(2, 4)).sum() * 1e6).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**127
    other = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    if rank == 0:
        other(torch.randn(2, 4))


globals()[sys.argv[1]]()
print("ran to the end")
dist.destroy_process_group()
