"""PyTorch programs that know nothing of refcomm, each with a fault: faults.py NAME [PYTORCH'S TIMEOUT]."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group("gloo", timeout=timedelta(seconds=float(sys.argv[2])) if len(sys.argv) > 2 else None)
rank, size = dist.get_rank(), dist.get_world_size()
last = rank == size - 1


def until_released():
    # On one line, so that a stack names that line whenever it is taken.
    while not os.access("go", os.F_OK): time.sleep(0.02)  # noqa: E701  # fmt: skip  # at: late


def train(steps, before_step=lambda step: None, batches=None):
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    for step, batch in enumerate(batches or torch.ones(steps, 4, 8)):  # at: load
        before_step(step)
        model(batch).sum().backward()  # at: backward
    dist.barrier()  # at: after training


def shape():
    dist.all_reduce(torch.ones(100 if last else 200))  # at: shape
    open(f"passed.{rank}", "w").close()


def dtype():
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 0 else torch.float32))  # at: dtype
    open(f"passed.{rank}", "w").close()


def reduce_op():
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)  # at: reduce op
    for _ in range(300):
        dist.all_reduce(torch.ones(1))


def root():
    dist.broadcast(torch.ones(4), 1 if last else 0)  # at: root
    dist.barrier()


def hidden_collective():
    def save(step):
        if rank == 0 and step == 3:
            dist.gather_object("state", [None] * size)  # at: checkpoint

    train(6, save)


def splits():
    sends = [2] * size
    sends[0] += last
    dist.all_to_all_single(torch.empty(2 * size), torch.ones(sum(sends)), [2] * size, sends)  # at: splits
    dist.barrier()


def group_lists():
    group = dist.new_group([0, 2] if last else [0, 1, 2])  # at: new group
    dist.barrier(group)


def message_dtype():
    if rank == 0:
        dist.send(torch.ones(4, dtype=torch.int32), 1)  # at: send int
    else:
        dist.recv(torch.empty(4), 0)  # at: receive float


def message_too_long():
    if rank == 0:
        dist.send(torch.ones(8), 1)  # at: send long
    else:
        dist.recv(torch.empty(4), 0)  # at: receive short
    dist.barrier()


def uneven_input():
    for _ in range(5 if rank == 1 else 6):
        dist.all_reduce(torch.ones(4))  # at: loop


def raises():
    def fail(step):
        if rank == 0 and step == 3:
            raise ValueError("a bad batch")  # at: raise

    train(6, fail)


def exits():
    train(6, lambda step: last and step == 3 and sys.exit(0))


def killed():
    train(6, lambda step: rank == 1 and step == 3 and os.kill(os.getpid(), signal.SIGKILL))


def segfaults():
    train(6, lambda step: rank == 0 and step == 3 and ctypes.string_at(0))  # at: segfault


def late():
    train(6, lambda step: rank == 1 and step == 3 and until_released())


def holds_the_gil():
    train(6, lambda step: rank == 1 and step == 3 and ctypes.PyDLL(None).sleep(1000))  # at: gil


def stopped():
    train(6, lambda step: rank == 1 and step == 3 and os.kill(os.getpid(), signal.SIGSTOP))


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if rank == 1 and index == 20:
            time.sleep(1000)  # at: stuck read
        return torch.ones(8)


def stuck_worker():
    train(10, batches=torch.utils.data.DataLoader(Shards(), 4, num_workers=1))


def late_in_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    if last:
        until_released()
    print(functional.all_reduce(torch.ones(4), "sum", mesh["tensor"]) + 1)  # at: functional
    dist.barrier()


def functional_receive():
    if last:
        until_released()
    pending = torch.ops._c10d_functional.irecv(torch.empty(4), size - 1, 0, dist.group.WORLD.group_name)  # at: irecv
    time.sleep(1)
    functional.wait_tensor(pending)


def skipped_split():
    """`dist.split_group` wants a GPU, but this is what it calls."""
    if last:
        until_released()
    dist.group.WORLD.split_group(list(range(size)), group_name="part")  # at: split


def killed_while_awaited():
    dist.barrier()
    if last:
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(4))  # at: awaiting


def both_receive():
    dist.recv(torch.empty(4), 1 - rank)  # at: receive first
    dist.send(torch.ones(4), 1 - rank)


def both_send():
    dist.send(torch.ones(1 << 20), 1 - rank)  # at: send first
    dist.recv(torch.empty(1 << 20), 1 - rank)


def group_order():
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if rank else 1]:
        dist.all_reduce(torch.ones(4), group=group)  # at: order


def ddp_against_a_group():
    """One rank waits inside PyTorch's C++, where no Python sees it."""
    group = dist.new_group()
    train(6, lambda step: last and step == 3 and dist.barrier(group))  # at: other group


def tags():
    if rank == 0:
        dist.send(torch.ones(4), 1, tag=1)  # at: tag 1
    else:
        dist.recv(torch.empty(4), 0, tag=2)  # at: tag 2


def link_is_cut():
    assert socket.gethostname() in ("host-a", "host-b"), "not under scripts/two_hosts"
    dist.barrier()
    time.sleep(1)
    if last:
        table = "table inet cut { chain input { type filter hook input priority 0; iifname eth0 drop; }; }"
        subprocess.run(["nft", table], check=True)
    time.sleep(2)
    dist.all_reduce(torch.ones(4))  # at: cut


def missed_monitored_barrier():
    if last:
        until_released()
    dist.monitored_barrier(timeout=timedelta(seconds=2))  # at: monitored


def sharded_with_a_skipped_layer():
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (size,))
    layers = [fully_shard(nn.Linear(8, width), mesh=mesh) for width in (8, 16)]
    # FSDP's first call is slow, and gloo may abort the job before the slowest rank has made its own.
    batch = fully_shard(nn.Linear(8, 8), mesh=mesh)(torch.ones(4, 8))
    for layer in layers[last:]:
        batch = layer(batch)  # at: sharded


globals()[sys.argv[1]]()
dist.destroy_process_group()
