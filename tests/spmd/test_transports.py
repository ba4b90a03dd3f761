"""Which transport carries a call, and what holds at the sizes where the choice or the algorithm changes."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import refcomm as dist
from refcomm.transports.shared_memory import rounds
from tests.spmd import oracle
from tests.spmd.calls import MOVING, REDUCING, Call

HOSTS = os.environ.get("TEST_HOSTS", "")
IS_SHARED = MPI.COMM_WORLD.size > 1 and all(
    os.environ.get(f"REFCOMM_{name}", usual) == usual
    for name, usual in {"SHARED_MEMORY": "1", "CHECK": "1", "BACKEND": "mpi", "TOPOLOGY": "auto"}.items()
)
on_one_host = pytest.mark.applies(IS_SHARED and not HOSTS)
dense = functools.partial(oracle.Held, library="numpy")
strided = functools.partial(oracle.Held, layout="strided", library="numpy")
pytestmark = [pytest.mark.levels, pytest.mark.filterwarnings("error")]


def transport_of(call, *arguments, **options):
    call(*arguments, **options)
    return dist.dump_trace()["entries"][-1]["transport"]


def shared_bytes():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "/SYSV" in line]
    return sum(int(high, 16) - int(low, 16) for low, high in spans)


@pytest.mark.parametrize("name", REDUCING + MOVING)
def test_sizes_on_either_side_of_each_limit(name, rank, size):
    limits = [8 << 10, (32 << 10) // size, (128 << 10) // size] + [(1 << 20) // size, 1 << 20] * (name in REDUCING)
    for turn, length in enumerate(limit // 8 + change for limit in limits for change in (0, 1)):
        hold = strided if (rank + turn) % 3 == 0 else dense
        Call(name, "int64", (length,), seed=turn, hold=hold).start(async_op=(rank + turn) % 4 == 0).check()


@pytest.mark.parametrize("dtype", oracle.NUMERIC, ids=str)
def test_every_reduction_above_the_eager_size(dtype):
    for seed, op in enumerate(oracle.reductions(dtype)):
        name = ("all_reduce", "reduce_scatter_single", "reduce")[seed % 3]
        Call(name, dtype, (270_001 // dtype.itemsize,), op, seed, hold=dense).start().check()


@pytest.mark.applies(IS_SHARED)
@pytest.mark.unverified("reduces NaNs")
@pytest.mark.parametrize("dtype", [*oracle.FLOATS, *oracle.COMPLEX], ids=str)
def test_all_ranks_get_the_same_bits_every_time(dtype, rank):
    random = np.random.default_rng(rank)
    for length in (1, 500, 280_003 // dtype.itemsize):
        parts = random.normal(size=(2, length)) * 3.0**rank
        # Which of two NaNs NumPy 1 keeps depends on where the arrays lie.
        parts[0, 1::7] = random.choice([0.0, -0.0, np.nan, -np.nan][: 4 - oracle.IS_NUMPY_1], parts[0, 1::7].size)
        given = (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)
        for op in oracle.reductions(dtype):
            results = set()
            for turn in range(2):
                held = (strided if (rank + turn) % 2 else dense)(given)
                dist.all_reduce(held.passed, getattr(dist.ReduceOp, op))
                results.add(held.read().tobytes())
            assert len(results) == 1
            dist.assert_replicated(results)


@pytest.mark.torch
@pytest.mark.unverified("reduces NaNs")
@pytest.mark.parametrize("dtype", oracle.FLOATS[:2], ids=str)
def test_every_half_precision_value_is_rounded_once(dtype, rank, size):
    """Subnormals, infinities and NaNs too. Only the odd ranks pass tensors."""
    given = [np.random.default_rng(peer).permutation(1 << 16).astype(np.uint16).view(dtype) for peer in range(size)]
    for op in oracle.reductions(dtype) if size == 2 or (IS_SHARED and not HOSTS) else ["MAX"]:
        held = oracle.Held(given[rank], library="torch" if rank % 2 else "numpy")
        dist.all_reduce(held.passed, getattr(dist.ReduceOp, op))
        with np.errstate(all="ignore"):
            oracle.assert_same(held.read(), oracle.reduce(op, given))
        dist.assert_replicated(held.read().view(np.uint16))


@pytest.mark.torch
def test_pytorchs_modes_do_not_see_the_arithmetic(size):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})

    for op, result in ((dist.ReduceOp.SUM, size), (dist.ReduceOp.AVG, 1)):
        tensor = torch.ones(100_000, dtype=torch.bfloat16)
        with torch.inference_mode(), Spy():
            dist.all_reduce(tensor, op)
        assert not seen and (tensor == result).all()


@pytest.mark.torch
def test_pytorchs_transforms_do_not_rewrite_the_arithmetic(size):
    import torch

    def reducing(unrelated):
        dist.all_reduce(tensor)
        return unrelated

    tensor = torch.ones(5000, dtype=torch.bfloat16)
    torch.func.functionalize(reducing)(torch.ones(1))
    assert (tensor == size).all()


@on_one_host
def test_reductions_and_small_moves_stay_in_shared_memory(size):
    small, large = np.ones(4), np.ones(200_000)
    assert transport_of(dist.all_reduce, small) == transport_of(dist.broadcast, small, 0) == "shared_memory"
    assert transport_of(dist.all_reduce, large) == transport_of(dist.reduce, large, 0) == "shared_memory"
    assert transport_of(dist.broadcast, large, 0) == "mpi"


@pytest.mark.applies(IS_SHARED and HOSTS)
def test_several_hosts_reduce_in_two_levels(size):
    assert transport_of(dist.all_reduce, data := np.ones(400_001)) == "two_level" and (data == size).all()
    assert transport_of(dist.broadcast, data, 0) == "mpi"


@pytest.mark.applies(MPI.COMM_WORLD.size > 1)
@pytest.mark.checked
def test_a_mismatch_in_a_large_call_changes_nothing(rank, size):
    data = np.ones(200_000 + (rank == size - 1))
    with pytest.raises(dist.CollectiveMismatchError):
        dist.all_reduce(data)
    assert (data == 1).all()
    Call("all_reduce", "int32", (200_000,), hold=dense).start().check()


@on_one_host
@pytest.mark.large
def test_shared_memory_is_bounded_and_given_back(size):
    before, groups = shared_bytes(), [dist.new_group() for _ in range(140)]
    for group in groups:
        small, large = np.ones(1), np.ones(40_000)
        dist.all_reduce(small, group=group)
        dist.all_reduce(large, group=group)
        assert small == size and (large == size).all()
    on_mpi = [entry["transport"] == "mpi" for entry in dist.dump_trace()["entries"][-280:]]
    ways = [on_mpi[at : at + 2] for at in range(0, 280, 2)]
    assert ways == sorted(ways) and ways[0] == [False, False] and ways[-1] == [True, True] and [False, True] in ways
    assert shared_bytes() - before < size * (17 << 20)
    for group in groups:
        dist.destroy_process_group(group)
    assert shared_bytes() == before


@on_one_host
def test_a_weakly_ordered_processor_gets_a_fence_on_both_sides_of_each_round(monkeypatch, fresh):
    fences, fence, state = [], rounds.fence, fresh._group.team.neighbours
    monkeypatch.setattr(rounds, "WEAKLY_ORDERED", True)
    monkeypatch.setattr(rounds, "fence", lambda: (fence(), fences.append(state.round)))
    first = state.round
    dist.all_reduce(np.ones(state.size * 10_000), group=fresh)
    # The check and two swaps. A fence comes before each word is stored, and one after all are seen.
    counts = [fences.count((first + later) % 4) for later in range(4)]
    assert all(count >= least for count, least in zip(counts, (1, 2, 2, 1), strict=True))
