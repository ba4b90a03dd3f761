"""A traced and replayed function equals the same function run as it is, or is refused."""

import collections
import concurrent.futures
import dataclasses
import importlib
import re
import types

import numpy as np
import pytest
from numpy import zeros

import refcomm as dist
from refcomm import CommTensor
from tests.spmd import calls, oracle

SCALE = np.arange(4.0)
Pair = collections.namedtuple("Pair", "low high")


def names(graph):
    return [re.search(r"([\w.]+)\(", line)[1] for line in str(graph).splitlines()]


def data(seed, shape=4):
    return oracle.values((seed, dist.get_rank()), np.dtype(float), shape)


def assert_replays(fn, make=data):
    graph = dist.trace(fn, make(0))
    for seed in (1, 2):
        given, twin = make(seed), make(seed)
        assert repr(graph(given)) == repr(fn(twin))
        assert repr(given) == repr(twin)
    return graph


def test_the_wait_stands_just_before_the_first_use(size):
    def fn(x):
        total = CommTensor(x + x)
        dist.all_reduce(total, async_op=True).wait()
        rows = total.reshape(2, 2)
        other = np.sin(x)
        return rows * 2 + other.sum(), total - 1

    graph = assert_replays(fn)
    assert names(graph) == [
        *("input", "add", "allreduce_", "comm_result", "reshape", "sin", "wait_comm", "multiply", "sum", "add"),
        *("subtract", "output"),
    ]
    dot = graph.to_dot()
    assert dot.startswith("digraph") and dot.count("[label=") == 12
    assert {"n2 -> n3;", "n3 -> n6;", "n6 -> n10;"} <= {line.strip() for line in dot.splitlines()}


@pytest.mark.parametrize("name", calls.REDUCING + calls.MOVING)
def test_each_collective(name, async_op):
    def prepared(seed):
        """The call's arguments with this seed's values, and a function that makes the call."""
        api, made = types.SimpleNamespace(**vars(dist)), []
        for function in (
            "all_gather",
            "gather",
            "scatter",
            "reduce_scatter",
            "all_to_all",
            "all_to_all_single",
            "scan",
            name,
        ):
            setattr(api, function, lambda *args, function=function, **kwargs: made.append((function, args, kwargs)))
        call = calls.Call(name, "int64", seed=1, api=api, hold=lambda content: oracle.Held(content, library="numpy"))
        call._of = lambda rank, part=0, shape=None: calls.Call._of(call, rank, part, shape) + seed
        call.start()
        return call, *made[0]

    call, function, args, kwargs = prepared(0)
    graph = dist.trace(lambda *args: (getattr(dist, function)(*args, **kwargs | {"async_op": async_op}), args), *args)
    call.check()
    node = re.sub("^all_", "all", function).replace("to_all", "toall") + "_"
    node = "exscan_" if kwargs.get("exclusive") else node
    assert [name for name in names(graph) if name != "input"] == [node, "comm_result", "wait_comm", "output"]
    call, _, args, _ = prepared(5)
    work, _ = graph(*args)
    assert isinstance(work, dist.Work) == async_op
    call.check()


@pytest.mark.mpi(min_size=2)
def test_messages_and_barriers(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size

    def fn(x):
        first, second, third = np.empty(4), np.empty(4), np.empty(4)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, first, before)]):
            work.wait()
        works = [dist.irecv(second, before, tag=3), dist.isend(first * 2, after, tag=3)]
        dist.barrier()
        assert all(work.wait() for work in works)
        dist.send(second + x, after)
        assert dist.recv(third, before) == before
        return third

    assert {"batch_isend_irecv_", "send_", "recv_", "barrier_"} <= set(names(assert_replays(fn)))


def test_a_halo_exchange_with_edges(rank, size):
    before, after = (peer if 0 <= peer < size else dist.NO_PEER for peer in (rank - 1, rank + 1))

    def fn(x):
        u = x * 2
        assert dist.sendrecv(u[1:2], before, u[3:], after) == after
        sides = [dist.P2POp(dist.isend, u[2:3], after), dist.P2POp(dist.irecv, u[:1], before)]
        assert all(work.wait() for work in dist.batch_isend_irecv(sides))
        dist.sendrecv(u, (rank + 1) % size, u, (rank - 1) % size)
        return u + 1

    assert names(assert_replays(fn)).count("sendrecv_") == 2


def test_subgroups(rank, size):
    evens = dist.new_group(list(range(0, size, 2)))

    def fn(x):
        y = x * 3
        dist.all_reduce(y, dist.ReduceOp.MAX, group=evens)
        dist.all_reduce(y)
        return y

    assert names(assert_replays(fn)).count("allreduce_") == 2 - rank % 2
    if rank % 2 == 0:
        dist.destroy_process_group(evens)


def test_arrays_that_the_function_creates(size):
    def fn(x):
        parts, whole, count = [np.empty(4) for _ in range(size)], zeros(4 * size), np.array([len(x)])
        noise = CommTensor(np.random.default_rng(0).integers(0, 9, 4))
        dist.all_gather(parts, np.asarray(x))
        dist.all_gather_single(whole, x)
        for array in (count, noise):
            dist.all_reduce(array)
        padded = np.ones(6 if isinstance(x, np.ndarray) else 7)
        padded[1:5] += sum(parts)
        for index in np.arange(3):
            if index > 0:
                padded[index] *= [1, 2, 3][index]
        return padded / count, whole * 2, noise + 0, np.full(2, 7)

    # Calls whose plan is kept are recorded all the same.
    for _ in range(3):
        fn(data(0))
    assert_replays(fn)
    assert type(np.zeros(1)) is type(zeros(1)) is np.ndarray


def test_arrays_that_the_function_closes_over(size):
    weights, buffers = np.ones(4), {"sum": np.zeros(4)}
    model = types.SimpleNamespace(layers=(np.eye(4),))

    def fn(x, bias=np.ones(4)):  # noqa: B008
        buffers["sum"] += x
        dist.all_reduce(buffers["sum"])
        return (weights * 2 + SCALE) @ model.layers[0].T + buffers["sum"] + bias * 2

    graph = dist.trace(fn, weights)
    assert type(weights) is type(buffers["sum"]) is type(SCALE) is type(model.layers[0]) is np.ndarray
    weights += 5
    model.layers[0][0, 1] = 3
    before = buffers["sum"].copy()
    replayed, after = graph(data(1)), buffers["sum"].copy()
    buffers["sum"][:] = before
    assert (replayed == fn(data(1))).all() and (after == buffers["sum"]).all()


def test_random_numbers_are_drawn_anew():
    generator = np.random.default_rng(1)

    def fn(x):
        noise = generator.normal(size=4) * generator.random() + np.random.rand(4)
        dist.all_reduce(noise, dist.ReduceOp.MAX)
        generator.shuffle(noise)
        return x + noise

    graph, results = dist.trace(fn, data(0)), []
    for function in (fn, graph):
        np.random.seed(2)
        generator.bit_generator.state = np.random.PCG64(3).state
        results.append(function(data(0)).tolist())
    assert results[0] == results[1]


def test_a_plain_array_counts_as_it_was_at_each_use():
    def fn(x):
        plain = np.random.default_rng(0).integers(0, 9, 4)
        first = x + plain
        plain += 1
        return first * plain, plain

    graph = assert_replays(fn)
    graph(data(0))[1][:] = -1
    assert (graph(data(0))[1] > 0).all()


@dataclasses.dataclass
class Batch:
    rows: np.ndarray
    repeat: int


def test_nested_arguments_and_results():
    def fn(given):
        rows = given["batch"].rows * given["batch"].repeat
        dist.all_reduce(rows)
        return {"pair": Pair(rows.min(), [rows[rows > 0].sum(), None]), "batch": Batch(rows + given["more"][0], 3)}

    assert_replays(fn, lambda seed: {"batch": Batch(data(seed), 2), "more": [data(seed + 9)]})


def test_a_replay_follows_the_memory_of_its_own_arguments(size):
    def fn(a, b):
        flat = a.reshape(4)
        work = dist.all_reduce(flat, async_op=True)
        result = b + 0
        work.wait()
        return result

    same = np.ones((2, 2))
    graph = dist.trace(fn, same, same)
    assert (graph(np.ones((2, 2)), np.full((2, 2), 7.0)) == 7).all()
    graph = dist.trace(fn, np.ones((2, 2)), np.ones((2, 2)))
    same = np.ones((2, 2))
    assert (graph(same, same) == size).all()
    turned = np.ones((2, 2)).T
    assert (graph(turned, turned) == 1).all()


def _gathered(a, b, size):
    parts = [a * 0 for _ in range(size)]
    return parts[-1], dist.all_gather(parts, b, async_op=True)


def _scattered(a, b, size):
    return a, dist.reduce_scatter(a, [b + rank for rank in range(size)], dist.ReduceOp.MIN, async_op=True)


def _assigned(a, b, size):
    a[1:3] = b[:2] + 1
    return a, None


def _accumulated(a, b, size):
    a += b * 2
    return a, None


STEPS = [
    lambda a, b, size: (a + b, None),
    lambda a, b, size: ((a * 3 - b) % 17, None),
    lambda a, b, size: (a.reshape(2, 2).T.reshape(4), None),
    lambda a, b, size: (a[:], None),
    lambda a, b, size: ((a > b) * a + b.max(), None),
    lambda a, b, size: (a, dist.all_reduce(a, async_op=True)),
    lambda a, b, size: (a, dist.all_reduce(a[::2], dist.ReduceOp.MAX, async_op=True)),
    lambda a, b, size: (b, dist.broadcast(b, size - 1, async_op=True)),
    lambda a, b, size: (b, dist.reduce(b, 0)),
    *(_gathered, _scattered, _assigned, _accumulated),
]


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.torch)])
@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed, library, rank, size):
    """The reference waits at once, on plain arrays. The traced function never waits."""
    importlib.import_module(library)
    program = np.random.default_rng(seed).integers(0, 1000, (25, 3)).tolist()

    def run(pool, waits):
        for step, first, second in program:
            result, work = STEPS[step % len(STEPS)](pool[first % len(pool)], pool[second % len(pool)], size)
            if waits and work is not None:
                work.wait()
            pool = [*pool, result]
        return pool

    def inputs(round):
        return [oracle.LIBRARIES[library](row) for row in np.random.default_rng((round, rank)).integers(0, 9, (3, 4))]

    graph = dist.trace(lambda *pool: run(pool, False), *inputs(0))
    for round in (1, 2):
        assert repr(graph(*inputs(round))) == repr(run(inputs(round), True))


@pytest.mark.torch
def test_torch_modules_and_autograd(size):
    import torch

    layer, offset = torch.nn.Linear(4, 2).double(), torch.ones(2)

    def fn(x):
        whole = torch.empty(size, 2, dtype=torch.float64)
        loss = torch.relu(layer(x.contiguous()) + offset * 2).sum()
        gradient = torch.autograd.grad(loss, [layer.bias])[0].clone()
        dist.all_gather_single(whole, gradient)
        with torch.no_grad():
            return torch.cat([whole.mean(0), layer(x)]), torch.from_numpy(x.numpy() * 2)

    graph = assert_replays(fn, lambda seed: torch.from_numpy(data(seed)))
    assert {"linear", "multiply", "concatenate", "allgather_single_"} <= set(names(graph))
    offset -= 5
    assert torch.equal(graph(torch.ones(4).double())[0], fn(torch.ones(4).double())[0])
    with pytest.raises(RuntimeError, match="takes traced data out"):
        dist.trace(lambda x: (x + offset).sum().item(), torch.ones(2))


def _branch_on_a_result(x):
    flag = np.zeros(1)
    dist.all_reduce(flag)
    return x if flag[0] else -x


def _branch_on_a_view(x):
    whole = np.zeros(8)
    whole[:4][:] = x
    return x if whole.any() else -x


def _on_a_thread(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x * 2).result()


def _both_ways(x):
    plain = np.random.default_rng(0).random(4)
    dist.all_reduce(CommTensor(plain))
    return x + plain[::-1]


def _rebinding(x):
    global SCALE
    SCALE = SCALE + x * 0


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"bool at .*test_trace.py:\d+.* Control flow"),
        (lambda x: x * float(x[0]), "float at"),
        (lambda x: x * x.max().item(), "item at"),
        (lambda x: [1, 2, 3, 4][x.argmax()], "index at"),
        (lambda x: max(x), "bool at"),
        (lambda x: x.tolist(), "tolist at"),
        (lambda x: np.allclose(x, 0), "allclose at"),
        (lambda x: np.from_dlpack(x), "dlpack at"),
        (_branch_on_a_result, "Control flow"),
        (_branch_on_a_view, "Control flow"),
        (_on_a_thread, "another thread"),
        (lambda x: np.apply_along_axis(lambda row: row + x, 0, x), "in a callback"),
        (lambda x: dist.all_reduce(np.random.default_rng(0).random(4)), "all_reduce at .* writes to a plain array"),
        (_both_ways, "use only the wrapper"),
        (_rebinding, "replaces the array that it found under 'SCALE'"),
        (lambda x: dist.broadcast_object_list([1]), "works on Python objects"),
        (lambda x: dist.exact_sum(x), "exact_sum returns a Python number"),
        (lambda x: dist.all_reduce_value(1), "all_reduce_value returns a Python number"),
        (lambda x: dist.trace(np.sin, x), "only one at a time"),
    ],
)
def test_what_cannot_be_replayed_is_refused(fn, message):
    with pytest.raises(RuntimeError, match=message):
        dist.trace(fn, data(0))
    assert type(SCALE) is type(np.zeros(1)) is np.ndarray


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.torch)])
def test_replacing_an_array_is_refused_if_the_next_run_would_read_it(library):
    importlib.import_module(library)
    x, old = (oracle.LIBRARIES[library](np.ones(2)) for _ in range(2))
    state = {"w": old}

    def update(x, state=state):
        state["w"] = state["w"] + x

    for args in [(x,), (x, {"w": old})]:
        with pytest.raises(RuntimeError, match="replaces the array that it found under 'w'"):
            dist.trace(update, *args)

    def remember(x):
        state["w"] = x * 2
        return state["w"] + 1

    assert dist.trace(remember, x)(x * 2).tolist() == [5, 5]


def test_a_replay_that_would_differ_is_refused():
    graph = dist.trace(lambda x, n: x * n, np.ones(4), 2)
    for args, error, message in [
        ((np.ones(5), 2), ValueError, r"args\[0\]: expected the dtype and shape .* float64\[4\], got float64\[5\]"),
        ((np.ones(4, np.float32), 2), ValueError, r"got float32\[4\]"),
        ((np.ones(4), 3), ValueError, r"args\[1\]: expected 2"),
        (([np.ones(4)], 2), ValueError, "nested"),
        ((1.0, 2), TypeError, "expected an array"),
        ((np.ones(4),), TypeError, "expected 2 arguments"),
    ]:
        with pytest.raises(error, match=message):
            graph(*args)

    graph = dist.trace(lambda x: x / len(x[x > 0]), np.array([1.0, -1.0]))
    assert graph(np.array([-2.0, 4.0])).tolist() == [-2, 4]
    with pytest.raises(RuntimeError, match="depends on the dtype and shape"):
        graph(np.ones(2))

    switch = np.ones(1)
    graph = dist.trace(lambda x: x * 2 if switch[0] else x, np.ones(1))
    assert graph(np.ones(1)) == 2
    switch[0] = 0
    with pytest.raises(RuntimeError, match=r"depends on the values of an array at .*test_trace.py"):
        graph(np.ones(1))


def test_a_caught_error_is_a_branch_on_data():
    def inverse(x):
        try:
            return np.linalg.inv(x)
        except np.linalg.LinAlgError:
            return x * 0

    with pytest.raises(RuntimeError, match="raised on traced data"):
        dist.trace(inverse, np.zeros((2, 2)))


def test_a_branch_on_layout_is_guarded():
    graph = dist.trace(lambda x: x + 1 if x.flags.c_contiguous else x - 1, np.ones((2, 3)))
    assert (graph(np.zeros((2, 3))) == 1).all()
    with pytest.raises(RuntimeError, match="strides"):
        graph(np.zeros((2, 3), order="F"))


def test_errstate_is_replayed():
    def reciprocal(x):
        with np.errstate(divide="ignore"):
            return 1 / x

    graph = dist.trace(reciprocal, np.ones(2))
    with np.errstate(divide="raise"):
        assert np.isinf(graph(np.zeros(2))).all()


@pytest.mark.torch
def test_autocast_and_seeding_are_refused():
    import torch

    def seeded(x):
        torch.manual_seed(0)
        return x + torch.rand(2, 2)

    torch.rand(1)
    for function, text in ((torch.autocast("cpu")(lambda x: x @ x), "autocast"), (seeded, "seeded")):
        with pytest.raises(RuntimeError, match=text):
            dist.trace(function, torch.ones(2, 2))


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    low: np.ndarray


@pytest.mark.parametrize(
    "hold",
    [
        Frozen,
        lambda array: Pair(array, None),
        lambda array: type("Holder", (), {"low": array}),
        lambda array: collections.deque([array]),
    ],
    ids=["slots", "namedtuple", "class", "deque"],
)
def test_an_array_is_found_in_any_holder(hold):
    state = np.zeros(4)
    holder = hold(state)

    def find(holder):
        return holder[0] if isinstance(holder, collections.deque) else holder.low

    def fn(x):
        find(holder)[:] += 1
        return x + find(holder) * 2

    graph = dist.trace(fn, np.zeros(4))
    assert [graph(np.ones(4))[0] for _ in range(2)] == [5, 7] and find(holder) is state


def test_reductions_of_a_gathered_list(size):
    def fn(x):
        parts = [np.empty(4) for _ in range(size)]
        dist.all_gather(parts, x)
        return np.mean(parts, axis=0) + np.max([x, parts[0]]) * np.prod(x.shape)

    assert names(assert_replays(fn))[-5:] == ["mean", np.max.__name__, "multiply", "add", "output"]


@pytest.mark.torch
def test_what_pytorch_does_out_of_sight_is_refused():
    import torch

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, gradient: -gradient)

    weight = torch.ones(2, requires_grad=True)
    for function, text in (
        (lambda x: torch.autograd.grad(Reversed.apply(x * weight).sum(), [weight]), "autograd.Function"),
        (torch.inference_mode()(lambda x: x * weight), "inference_mode"),
        (lambda x: torch.nn.Parameter(x * 2) + 1, "reports no operations"),
    ):
        with pytest.raises(RuntimeError, match=text):
            dist.trace(function, torch.ones(2))


@pytest.mark.torch
def test_a_replay_that_fails_under_no_grad_leaves_gradients_on():
    import torch

    graph = dist.trace(torch.no_grad()(lambda x: x / len(x[x > 0])), torch.ones(2))
    with pytest.raises(RuntimeError, match="trace again"):
        graph(torch.tensor([1.0, -1.0]))
    assert torch.is_grad_enabled()
