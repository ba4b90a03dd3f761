"""The same calls through PyTorch's gloo, wherever gloo is itself right."""

import functools
import os
import shutil
import tempfile

import pytest

import refcomm as dist
from tests.spmd import oracle
from tests.spmd.calls import Call

pytestmark = pytest.mark.torch
NAMES = ["broadcast", "all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_single", "all_gather_coalesced"]
NAMES += ["gather", "scatter", "reduce_scatter", "reduce_scatter_single", "all_to_all_single", "all_to_all_splits"]


@pytest.fixture(scope="module")
def gloo():
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank, size = dist.get_rank(), dist.get_world_size()
    folder = [tempfile.mkdtemp() if rank == 0 else None]
    dist.broadcast_object_list(folder, 0)
    torch.distributed.init_process_group("gloo", f"file://{folder[0]}/store", rank=rank, world_size=size)
    yield torch.distributed
    torch.distributed.destroy_process_group()
    dist.barrier()
    shutil.rmtree(folder[0], ignore_errors=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", NAMES)
def test_same_results_as_gloo(name, gloo):
    hold = functools.partial(oracle.Held, library="torch")
    for seed, (dtype, op) in enumerate(
        [("float32", "SUM"), ("int64", "MAX"), ("float64", "PRODUCT"), ("uint8", "BXOR")]
    ):
        ours, theirs = (Call(name, dtype, (4, 3), op, seed, hold=hold, api=api).start() for api in (dist, gloo))
        for (mine, _), (other, _) in zip(ours.expected, theirs.expected, strict=True):
            oracle.assert_same(mine.read(), other.read())
