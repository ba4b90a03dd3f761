"""Train with DistributedDataParallel on refcomm. Only the import and the line that starts it differ from gloo.

mpiexec -n 2 python examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

import refcomm.torch  # noqa: F401

dist.init_process_group("refcomm", init_method="mpi://")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
points = torch.randn(1024, 2)
labels = (points.norm(dim=1) < 1.2).long()
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(points[rank::size]), labels[rank::size]).backward()
    optimizer.step()

right = (model(points[rank::size]).argmax(dim=1) == labels[rank::size]).sum()
dist.all_reduce(right)
if rank == 0:
    print(f"{size} ranks: accuracy {right.item() / len(points):.1%}")
dist.destroy_process_group()
