"""CommTensor waits where it must, and only there. One rank is late, so a missing wait reads stale data."""

import contextlib
import copy
import importlib.util
import inspect
import operator
import os
import pickle
import time
import weakref

import numpy as np
import pytest
from mpi4py import MPI

import refcomm as dist
from refcomm import CommTensor
from tests.spmd import calls, oracle

pytestmark = pytest.mark.mpi(min_size=2)
# Other launches would show nothing more.
two_ranks = pytest.mark.applies(MPI.COMM_WORLD.size == 2 and "REFCOMM_TOPOLOGY" not in os.environ)
LATENESS = 0.01
START = np.array([[3.0, 1.0, 2.0], [6.0, 5.0, 4.0]])


@pytest.fixture(scope="module")
def side():
    group = dist.new_group()
    yield group
    dist.destroy_process_group(group)


@pytest.fixture
def late(rank, size, side):
    """The last rank enters the block only some time after the others have left it."""

    @contextlib.contextmanager
    def block(late_rank=size - 1):
        if rank == late_rank:
            dist.barrier(side)
            time.sleep(LATENESS)
        yield
        if rank != late_rank:
            dist.barrier(side)

    return block


class Wrapped(oracle.Held):
    def __init__(self, content):
        self.passed = CommTensor(content.copy())

    def read(self):
        return self.passed.copy()


@pytest.mark.parametrize("name", calls.REDUCING + calls.MOVING)
@pytest.mark.parametrize("seed", [0, 1])
def test_each_collective(name, seed, late):
    call = calls.Call(name, "int64", seed=seed, hold=Wrapped)
    with late(1 - seed):
        call.start(async_op=True)
    work, call.work = call.work, None
    call.check()
    assert all(isinstance(array, CommTensor) for array in work.result())
    calls.Call(name, "int64", seed=seed, hold=Wrapped).start().check()


@pytest.mark.parametrize("batched", [False, True])
def test_messages(batched, late, rank, size):
    sent, received = CommTensor(np.full(100_000, rank)), CommTensor(np.full(100_000, -1))
    after, before = (rank + 1) % size, (rank - 1) % size
    with late():
        if batched:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)])
        else:
            dist.isend(sent, after)
            dist.irecv(received, before)
    sent[:] = -2
    assert (received == before).all()


def _in_place(operation):
    return lambda t: operation(t, 2.0) + 0


def _assigned(t):
    plain = np.zeros((2, 3))
    plain[:] = t
    return plain


def _gathered(t):
    whole = np.zeros((4, 3))
    dist.all_gather_single(whole, t)
    return whole


def _through_mpi4py(t):
    result = np.zeros((2, 3))
    MPI.COMM_SELF.Allreduce(t, result)
    return result


def _as_object(t):
    objects = [None, None]
    dist.all_gather_object(objects, {"t": t})
    return objects[0]["t"]


def routes(source):
    return [line.strip() for line in source.replace(";", "\n").splitlines() if line.strip()]


EITHER_LIBRARY = """
    t + 1; 1 + t; t - 1; 1 - t; t * t; 2 / t; t // 2; 7 % t; t**2; 2**t; t @ t.T; -t; +t; abs(t); t == 6; 6 != t; t < 5
    t >= 5; 6 in t; t.sum(); t.mean(0); t.tolist(); t[0, 0]; t[[1, 0]]; t[t > 5]; t[0][1]; t.T.reshape(6); t.T + 0
    t.reshape(3, 2)[1:] + 0; float(t[0, 0, ...]); int(t[0, 0, ...]); complex(t[0, 0, ...]); t[0, :1].item()
    list(t); list(t[0]); sum(t); max(t[0]); list(reversed(t[0])); np.asarray(t); np.from_dlpack(t); str(t); f"{t}"
    f"{t[0, 0, ...]:.1f}"; copy.copy(t); copy.deepcopy([t]); pickle.loads(pickle.dumps(t)); _assigned(t); _gathered(t)
    _as_object(t); _in_place(operator.iadd)(t); _in_place(operator.imul)(t); CommTensor(t) + 0; _through_mpi4py(t)
"""
NUMPY = """
    START + t; START @ t.T; divmod(t, 4); np.sqrt(t); np.add.reduce(t); np.maximum(START, t); np.add(1, 2, out=t) + 0
    np.sum(t); np.sum(a=t); np.concatenate([START, t]); np.block([[t, START]]); np.where(START > 2, t, 0); np.array(t)
    np.array([t, t]); np.array(t, dtype=int); np.einsum("ij->j", t); np.linalg.norm(t); np.average(START, weights=t)
    np.clip(START * 1.5, 0, t); np.copy(t); t.astype(np.float32); t.astype(float, copy=False); t.copy(); t.flatten()
    t.tobytes(); bytes(t); bytes(t.data); list(t.flat); t.view(np.int64) >> 50; np.split(t, 2)[1] + 0; t.real + 0
    np.transpose(t) + 0; np.broadcast_to(t, (2, 2, 3)) + 0; np.ravel(t.T); START[0, 0] * t; np.array_equal(t, 2 * START)
"""
TORCH = """
    plain + t; plain.mul(t); torch.cat([plain, t]); torch.stack((t, t)); torch.sum(input=t)
    torch.where(plain > 2, t, 0); torch.max(t, plain)
    torch.nn.functional.linear(plain, t); t.float(); t.to(torch.int64); t.clone(); t.numpy(); t.contiguous(); t.cpu()
    t.data; t.detach() + 0; t.view(6) + 0; t.unsqueeze(0) + 0; t.chunk(2)[1] + 0; t.add_(1) + 0; t.sort().values
    torch.from_dlpack(t); torch.as_tensor(t); torch.tensor(t); plain.clone().copy_(t); torch.t(t) + 0; t.max(0)[0]
"""


def _follow(route, convert, late, **names):
    tensor = CommTensor(convert(START.copy()))
    with late():
        dist.all_reduce(tensor, async_op=True)
    got, due = (
        eval(route, globals() | names | {"t": t, "copy": copy, "pickle": pickle}) for t in (tensor, convert(2 * START))
    )
    assert type(got) is type(due)
    assert repr(got) == repr(due)


@two_ranks
@pytest.mark.parametrize("route", routes(EITHER_LIBRARY + NUMPY))
def test_each_route_to_a_numpy_array(route, late):
    _follow(route, np.asarray, late)


@two_ranks
@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:__array__ implementation")
@pytest.mark.parametrize("route", routes(EITHER_LIBRARY + TORCH))
def test_each_route_to_a_torch_tensor(route, late):
    import torch

    _follow(route, torch.from_numpy, late, torch=torch, plain=torch.from_numpy(START))


@two_ranks
def test_truth_and_indices(late):
    for use in (bool, operator.index, lambda t: "abc"[t] == "c", lambda t: CommTensor(np.arange(3))[t:].size == 1):
        count = CommTensor(np.array(2 * dist.get_rank()))
        with late():
            dist.all_reduce(count, async_op=True)
        assert use(count)


WRITES = """
    t[0] = 0; t[...] = 0; t[[0]] = 0; t += 1; t[0][:] = 0; t.T[0] = 0; t[0, 0] += 1; np.asarray(t)[0] = 0
    np.from_dlpack(t)[0] = 0; next(iter(t))[:] = 0; dist.broadcast(t, 0)
"""
NUMPY_WRITES = """
    t.fill(0); t.sort(); np.negative(t, out=t); np.negative(t, t); np.add.at(t, 0, 1); np.copyto(t, 0); t.flat = 0
    np.cumsum(t, 0, None, t); t.clip(0, 1, t); np.dot(np.eye(2), START, t); np.putmask(t, START > 0, 0); t.real = 0
    np.fill_diagonal(t, 0); t.astype(float, copy=False)[0] = 0; np.median(t, overwrite_input=True); t.put(0, 0)
"""
TORCH_WRITES = """
    t.zero_(); torch.neg(t, out=t); torch.nn.functional.hardtanh(t, inplace=True); t.numpy()[0] = 0; t.data.zero_()
    torch.nn.init.zeros_(t); torch._foreach_zero_([t]); t.contiguous().zero_()
"""


@two_ranks
@pytest.mark.parametrize(
    ("library", "write"),
    [("numpy", write) for write in routes(WRITES + NUMPY_WRITES) if "dlpack" not in write or not oracle.IS_NUMPY_1]
    + [pytest.param("torch", write, marks=pytest.mark.torch) for write in routes(WRITES + TORCH_WRITES)],
)
def test_a_write_waits_for_a_call_that_reads(library, write, late, rank):
    tensor, whole = CommTensor(oracle.LIBRARIES[library](START.copy())), np.zeros((2, 2, 3))
    names = {"t": tensor, library: importlib.import_module(library)}
    with late():
        work = dist.all_gather_single(whole, tensor, async_op=True)
    exec(write, globals() | names)
    assert "completed" in repr(work) and (whole == START).all()


@two_ranks
@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.torch)])
def test_what_does_not_wait(library, rank, side):
    """Rank 1 comes only once rank 0 is through, so a wait here would be a deadlock."""
    grid = CommTensor(oracle.LIBRARIES[library](np.ones((4, 4))))
    earlier, column, source = grid[1:3], grid[:, 0], CommTensor(np.ones(4))
    if rank == 1:
        dist.barrier(side)
    dist.all_reduce(column, async_op=True)
    dist.all_gather_single(np.zeros(8), source, async_op=True)
    if rank == 0:
        assert (tuple(grid.shape), grid.ndim, len(grid), np.shape(column)[0]) == ((4, 4), 2, 4, 4)
        assert "float64" in str(grid.dtype) and "all_reduce pending" in repr(grid)
        views = [grid.T, grid.reshape(16), grid[::2, None], grid.ravel(), grid.swapaxes(0, 1), grid.diagonal()]
        assert all(type(view) is CommTensor for view in views)
        assert np.zeros_like(source).sum() == 0 and source.sum() == 4
        grid[:, 1] = 5
        assert grid[:, 1:].sum() == 28 and grid[2, 1] == 5
        dist.barrier(side)
    assert earlier[:, 0].tolist() == [2, 2]


@two_ranks
def test_two_wrappers_of_one_array_wait_for_each_other(late):
    array = np.ones(4)
    with late():
        dist.all_reduce(CommTensor(array[:2]), async_op=True)
    assert CommTensor(array).tolist() == [2, 2, 1, 1]


@pytest.mark.gpu
def test_a_cupy_array(late, size):
    import cupy

    for route in (lambda t: (t + 0).get(), lambda t: t.get(), lambda t: t.astype(np.float32).get()):
        tensor = CommTensor(cupy.asarray(np.ones(4)))
        with late():
            dist.all_reduce(tensor, async_op=True)
        view = tensor[1:]
        assert type(view) is CommTensor and (route(view) == size).all()


def test_a_chain_of_calls_on_two_groups(late, fresh, size):
    tensor = CommTensor(np.ones(3))
    with late():
        dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor, group=fresh, async_op=True)
    assert (tensor == size**2).all()


def test_a_call_that_has_ended_keeps_nothing_alive():
    array = np.ones(3)
    alive = weakref.ref(array)
    dist.all_reduce(CommTensor(array), async_op=True).wait()
    del array
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


@pytest.mark.checked
def test_a_failure_is_raised_at_the_use_with_both_lines(rank, size):
    array = np.ones(3 if rank else 4)
    tensor = CommTensor(array)
    line = inspect.currentframe().f_lineno
    dist.all_reduce(tensor, async_op=True)
    for view in (tensor, tensor[:2]):
        with pytest.raises(dist.CollectiveMismatchError) as caught:
            np.sum(view)
        assert caught.value.field == "shape" and caught.value.culprits == ([0] if size > 2 else [])
        last = str(caught.value).splitlines()[-1]
        assert f"test_commtensor.py:{line + 4}" in last.partition("started")[0]
        assert f"test_commtensor.py:{line + 1}" in last.partition("started")[2]
    assert "failed" in repr(tensor)
    again = CommTensor(array[:3])
    dist.all_reduce(again, async_op=True)
    assert (again == size).all()


@pytest.mark.checked
def test_a_use_inside_a_library_is_named_by_the_users_line(rank):
    library = {}
    exec(compile("def total(x): return x.sum()", "/env/lib/site-packages/solver.py", "exec"), library)
    tensor = CommTensor(np.ones(3 if rank else 4))
    dist.all_reduce(tensor, async_op=True)
    line = inspect.currentframe().f_lineno
    with pytest.raises(dist.CollectiveMismatchError, match=f"used at test_commtensor.py:{line + 2} needed"):
        library["total"](tensor)


@pytest.mark.checked
def test_a_failed_call_refuses_a_write_to_its_input_once(rank, size):
    array = np.ones(3 if rank else 4)
    source = CommTensor(array)
    dist.all_gather_single(np.zeros(size * len(array)), source, async_op=True)
    with pytest.raises(dist.CollectiveMismatchError):
        source[0] = 5
    source[0] = 5
    assert array[0] == 5


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected a NumPy, PyTorch or CuPy array, got list"):
        CommTensor([1.0])
    with pytest.raises(ValueError, match="tensor: expected an array that can be written"):
        dist.all_reduce(CommTensor(np.broadcast_to(1.0, 3)), async_op=True)
    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = CommTensor(START).no_such_thing
