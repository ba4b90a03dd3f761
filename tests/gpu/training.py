"""A DDP job that knows nothing of refcomm, on NCCL or gloo, with a fault on its last rank: training.py BACKEND FAULT"""

import os
import sys
import time

import torch
import torch.distributed as dist

backend, fault = sys.argv[1:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cpu")
if backend == "nccl":
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    if size > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
dist.init_process_group(backend)
fault = fault if rank == size - 1 else "none"

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
for step in range(5):
    if step == 3 and fault == "late":
        time.sleep(1000)  # at: late
    if step == 3 and fault == "raises":
        raise ValueError("a bad batch")  # at: raises
    batch = torch.full((4, 8), float("nan") if step == 3 and fault == "nan" else rank, device=device) * 1.0
    model.zero_grad()
    model(batch).sum().backward()  # at: nan
    assert torch.allclose(model.module.weight.grad.cpu(), torch.tensor(2.0 * (size - 1)))

total = torch.ones(100 if fault == "shape" else 200, device=device)
dist.all_reduce(total)  # at: shape
dist.all_reduce(total, async_op=True).wait()
assert (total == size * size).all()
if rank < 2:
    message = total * rank
    dist.send(message, 0) if rank else dist.recv(message, 1)
    assert (message == size * size).all()
dist.barrier()
dist.destroy_process_group()
