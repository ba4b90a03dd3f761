"""Every collective against the oracle, over dtypes, reductions, layouts, shapes and array libraries."""

import array
import ctypes
import functools
import random

import numpy as np
import pytest

import refcomm as dist
from tests.spmd import oracle
from tests.spmd.calls import MOVING, REDUCING, Call

EVERY = REDUCING + MOVING
needs_torch = pytest.mark.torch


@pytest.mark.brief
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.arrays
def test_repeated_calls_with_each_root(name, async_op):
    for seed in range(5):
        Call(name, "float32", seed=seed).start(async_op).check()


@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.arrays
def test_every_reduction_of_every_dtype(name, async_op):
    for dtype in oracle.NUMERIC:
        for seed, op in enumerate(oracle.reductions(dtype)):
            # Long enough for a library's vector code.
            Call(name, dtype, (131,), op, seed).start(async_op).check()


@pytest.mark.parametrize("name", MOVING)
@pytest.mark.arrays
def test_every_dtype_moves(name, async_op):
    for seed, dtype in enumerate(oracle.NUMERIC + oracle.MOVED_ONLY):
        for layout in ("dense", "swapped"):
            Call(name, dtype, seed=seed, hold=functools.partial(oracle.Held, layout=layout)).start(async_op).check()


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.arrays
def test_ranks_may_differ_in_layout(name, rank):
    layouts = list(oracle.LAYOUTS)
    for turn in range(len(layouts)):
        hold = functools.partial(oracle.Held, layout=layouts[(turn + rank) % len(layouts)])
        for shape in [(), (0,), (3, 0), (1,), (4, 3, 2)]:
            Call(name, ("int16", "float64")[turn % 2], shape, seed=turn, hold=hold).start().check()


@pytest.mark.large
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize(("dtype", "op"), [("float32", "AVG"), ("int16", "SUM")])
@pytest.mark.arrays
def test_arrays_of_several_segments(name, dtype, op, rank):
    hold = functools.partial(oracle.Held, layout=("dense", "fortran")[rank % 2])
    Call(name, dtype, (301, 7, 143), op, seed=1, hold=hold).start(async_op=dtype == "int16").check()


@pytest.mark.large
@pytest.mark.parametrize("name", ["broadcast", "gather", "all_to_all_splits"])
@pytest.mark.arrays
def test_arrays_of_several_chunks(name, rank):
    hold = functools.partial(oracle.Held, layout=("strided", "dense")[rank % 2])
    Call(name, "int64", (1049, 2003), seed=2, hold=hold).start().check()


@pytest.mark.parametrize(
    "library",
    ["memoryview", "dlpack", pytest.param("torch", marks=needs_torch), pytest.param("torch-dlpack", marks=needs_torch)],
)
def test_other_array_libraries(library):
    dtypes = [dtype for dtype in oracle.NUMERIC if dtype != oracle.BFLOAT16 or "torch" in library]
    dtypes = [dtype for dtype in dtypes if not (dtype.kind == "b" and library == "dlpack" and oracle.IS_NUMPY_1)]
    for seed, name in enumerate(EVERY):
        for dtype in dtypes:
            hold = functools.partial(oracle.Held, layout=("dense", "strided", "fortran")[seed % 3], library=library)
            Call(name, dtype, seed=seed, hold=hold).start(async_op=seed % 2 == 0).check()


def test_standard_library_buffers(rank, size):
    numbers, octets, doubles = array.array("i", [rank, 1]), bytearray([rank] * 3), (ctypes.c_double * 2)(rank, 2)
    dist.all_reduce(numbers)
    dist.broadcast(b"abc" if rank == 0 else octets, 0)
    dist.all_reduce(doubles, dist.ReduceOp.MAX)
    assert list(numbers) == [sum(range(size)), size]
    assert octets == (b"abc" if rank else bytes(3))
    assert list(doubles) == [size - 1, 2]


@needs_torch
def test_a_parameter_stays_as_usable_as_it_was(size):
    import torch

    weight = torch.nn.Parameter(torch.ones(3))
    dist.all_reduce(weight)
    assert weight.tolist() == [size] * 3
    assert weight.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize("op", ["MIN", "MAX", "SUM"])
@pytest.mark.arrays
@pytest.mark.unverified("reduces NaNs")
def test_nan_and_infinity(dtype, op, rank, size):
    def special(rank):
        values = np.array([*np.arange(size) - 1.5 * rank, np.inf, -np.inf, -rank, np.inf if rank else -np.inf] * 9)
        values[rank] = -np.nan if rank % 2 else np.nan
        return values.astype(dtype)

    held = oracle.Held(special(rank))
    with np.errstate(all="raise"):
        dist.all_reduce(held.passed, getattr(dist.ReduceOp, op))
    oracle.assert_same(held.read(), oracle.reduce(op, [special(peer) for peer in range(size)]))


def test_half_precision_average_does_not_overflow():
    data = np.full(3, 60000, np.float16)
    dist.all_reduce(data, dist.ReduceOp.AVG)
    assert data.tolist() == [60000] * 3


@pytest.mark.parametrize("length", [2, 300_000])
def test_inputs_may_lie_in_the_outputs(length, rank, size):
    for _ in range(3):
        whole = np.zeros((size, length), np.int64)
        whole[rank] = rank + 1
        dist.all_gather_single(whole, whole[rank])
        assert (np.arange(1, size + 1) == whole.T).all()
        dist.all_to_all_single(whole, whole)
        assert (whole == rank + 1).all()
        dist.all_gather(list(whole), whole[0])
        assert (np.arange(1, size + 1) == whole.T).all()
        dist.reduce_scatter_single(whole[-1], whole)
        assert (whole[-1] == size * (rank + 1)).all()


def test_older_spellings_match_the_new_ones(rank, size):
    gathered, share = np.zeros(size), np.zeros(1)
    (dist.all_gather_into_tensor if rank else dist.all_gather_single)(gathered, np.full(1, rank + 1.0))
    (dist.reduce_scatter_tensor if rank else dist.reduce_scatter_single)(share, gathered)
    assert share == size * (rank + 1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.arrays
def test_random_programs(seed, rank, size):
    """All ranks draw the calls alike. Layouts, async_op and the order of waits are each rank's own."""
    common, own = random.Random(seed), random.Random(f"{seed} {rank}")
    memberships = [common.sample(range(size), common.randint(1, size)) for _ in range(3)]
    groups = [dist.new_group(ranks, sort_ranks=False) for ranks in memberships]
    pending = []
    for step in range(60):
        name, group = common.choice(EVERY), common.choice([None, *groups])
        dtype = common.choice(oracle.NUMERIC + (oracle.MOVED_ONLY if name in MOVING else []))
        op = common.choice(oracle.reductions(dtype) or ["SUM"])
        shape = common.choice([(), (0,), (1,), (7,), (3, 5), (2, 1, 4), (9000,)])
        if dist.get_rank(group) >= 0:

            def hold(content):
                return oracle.Held(content, own.choice(list(oracle.LAYOUTS)))

            pending.append(Call(name, dtype, shape, op, step, group, hold).start(own.random() < 0.6))
        while pending and own.random() < 0.3:
            pending.pop(own.randrange(len(pending))).check()
    for call in pending:
        call.check()
    for group in groups:
        dist.destroy_process_group(group)
