"""all_reduce of sparse tensors, which DDP needs for sparse embeddings."""

from __future__ import annotations

import torch

import refcomm
from refcomm.ops import ReduceOp


def all_reduce_sparse(tensor: torch.Tensor, op: ReduceOp, group: refcomm.ProcessGroup) -> None:
    """Gather every rank's entries and add them up, in rank order, so that all get the same bits."""
    if op is not ReduceOp.SUM:
        raise ValueError(f"op: expected ReduceOp.SUM for a sparse tensor, got {op.name}")
    own = tensor.detach().coalesce()
    indices, values = own.indices(), own.values()
    # The label has the check compare what the arrays below do not show.
    label = f"sparse {list(tensor.shape)}, {own.sparse_dim()} sparse axes"
    counts = torch.empty(group.size(), dtype=torch.int64)
    refcomm.all_gather_single(counts, torch.tensor([len(values)]), group, label=label)
    all_indices = [indices.new_empty(len(indices), count) for count in counts.tolist()]
    all_values = [values.new_empty(count, *values.shape[1:]) for count in counts.tolist()]
    refcomm.all_gather(all_indices, indices, group, label=label)
    refcomm.all_gather(all_values, values, group, label=label)
    total = torch.sparse_coo_tensor(
        torch.cat(all_indices, 1), torch.cat(all_values), tensor.shape, check_invariants=False
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce())
