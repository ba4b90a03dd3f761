"""Every call of torch.distributed. Each test has a world of its own."""

import inspect
import os
import pickle
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.distributed_c10d import _coalescing_manager, _get_default_store
from torch.testing import assert_close

import refcomm

pytestmark = [pytest.mark.ranks(3, timeout=120), pytest.mark.usefixtures("world"), pytest.mark.xdist_group("3")]

Op = dist.ReduceOp
# Older versions of PyTorch have other names for these, and sort every group.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
UNSORTED = {"sort_ranks": False} if "sort_ranks" in inspect.signature(dist.new_group).parameters else {}


def values(rank, *shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) % 5 + rank + 1).to(dtype)


def finish(work, async_op):
    assert (work is not None) == async_op
    if async_op:
        assert work.wait() and work.is_completed() and work.is_success() and work.exception() is None


def test_every_collective(rank, size):
    backwards = dist.new_group(list(range(size))[:0:-1], **UNSORTED)
    for group in (None, backwards) if rank else (None,):
        for async_op in (False, True):
            _collectives({"group": group, "async_op": async_op}, dist.get_rank(group), dist.get_world_size(group))


def _collectives(on, rank, size):
    everyone = torch.stack([values(peer, size, 3) for peer in range(size)])
    own, root = everyone[rank], size - 1

    def call(function, *arguments, **keywords):
        finish(function(*arguments, **keywords, **on), on["async_op"])

    wanted = {Op.SUM: everyone.sum(0), Op.AVG: everyone.mean(0), Op.MAX: everyone[-1], Op.PRODUCT: everyone.prod(0)}
    for op, result in wanted.items():
        for dtype in (torch.float32, torch.bfloat16):
            call(dist.all_reduce, data := own.to(dtype, copy=True), op)
            assert_close(data, result.to(dtype))
    call(dist.all_reduce, (data := own.clone())[:, 1])
    assert_close(data, torch.stack([own[:, 0], wanted[Op.SUM][:, 1], own[:, 2]], 1))
    call(dist.all_reduce, data := own.clone(), dist._make_nccl_premul_sum(0.5))
    assert_close(data, wanted[Op.SUM] / 2)
    call(dist.all_reduce, data := (own * (own > 3)).to_sparse())
    assert_close(data.to_dense(), (everyone * (everyone > 3)).sum(0))
    call(dist.reduce, data := own.clone(), group_dst=root)
    assert_close(data, wanted[Op.SUM] if rank == root else own)
    call(dist.broadcast, data := own * 1j, group_src=root)
    assert_close(data, everyone[root] * 1j)

    call(dist.all_gather, parts := [torch.empty(peer + 1) for peer in range(size)], values(rank, rank + 1))
    assert_close(parts, [values(peer, peer + 1) for peer in range(size)])
    call(all_gather_single, data := torch.empty_like(everyone), own)
    assert_close(data, everyone)
    data = torch.zeros_like(everyone)
    call(dist.gather, own, list(data) if rank == root else None, group_dst=root)
    assert_close(data, everyone * (rank == root))
    call(dist.scatter, data := torch.empty_like(own), list(everyone) if rank == root else None, group_src=root)
    assert_close(data, own)
    call(dist.reduce_scatter, data := torch.empty(3), list(own))
    assert_close(data, wanted[Op.SUM][rank])
    call(reduce_scatter_single, data := torch.empty(3), own, Op.AVG)
    assert_close(data, wanted[Op.AVG][rank])
    call(dist.all_to_all, list(data := torch.empty_like(own)), list(own))
    assert_close(data, everyone[:, rank])
    sends, expects = list(range(size)), [rank] * size
    data = torch.empty(sum(expects), 2)
    call(dist.all_to_all_single, data, torch.full((sum(sends), 2), float(rank)), expects, sends)
    assert data[:, 0].tolist() == [peer for peer in range(size) for _ in range(rank)]
    call(dist.barrier)


def test_gather_into_one_tensor(rank, size):
    def gather(own, whole, root, group, async_op=False):
        if hasattr(dist, "gather_single"):
            return dist.gather_single(own, whole, group=group, async_op=async_op, group_dst=root)
        # Before PyTorch 2.14, there is only the group's method.
        options = dist.distributed_c10d.GatherOptions()
        options.rootRank, options.asyncOp = root, async_op
        work = group.gather_single(own.new_empty(0) if whole is None else whole, own, options)
        return work if async_op else None

    for group in (dist.group.WORLD, dist.new_group([1, size - 1])):
        if dist.get_rank(group) < 0:
            continue
        ranks = dist.get_process_group_ranks(group)
        for own_shape, shape in (((2, 3), (-1, 2, 3)), ((2, 3), (-1, 3)), ((2, 3), (-1,)), ((), (-1,)), ((0,), (0,))):
            wanted = torch.stack([values(peer, *own_shape) for peer in ranks]).reshape(shape)
            for root, async_op in ((0, False), (1, True)):
                whole = torch.zeros_like(wanted) if rank == ranks[root] else None
                finish(gather(values(rank, *own_shape), whole, root, group, async_op), async_op)
                assert whole is None or torch.equal(whole, wanted)
    for whole, text in ((torch.empty(2 * size + 1), "elements"), (torch.empty(2, size).T, "contiguous")):
        with pytest.raises(ValueError, match=f"gather_tensor: expected .*{text}"):
            gather(torch.ones(2), whole, rank, dist.group.WORLD)


def test_shapes_may_differ(rank, size):
    shape = [(2, 6), (6, 2), (12,)][rank % 3]
    for _ in range(4):
        dist.all_reduce(data := torch.ones(shape))
        assert_close(data, torch.full(shape, float(size)))
    dist.all_gather(parts := [torch.empty(3, 4) for _ in range(size)], torch.full(shape, float(rank)))
    assert [part.mean() for part in parts] == list(range(size))


# Only where each rank has a processor does it block inside MPI.
@pytest.mark.ranks([2, 3])
def test_a_loop_sees_each_new_tensor(rank, size):
    data = torch.empty(8)
    for step in range(24):
        length, dtype = 8 << (step // 16), torch.int32 if 8 <= step < 12 else torch.float32
        data = data.resize_(length) if step % 3 else torch.empty(length)
        dist.all_reduce(view := data.view(dtype).fill_(step), Op.MAX if step % 7 == 6 else Op.SUM)
        assert view.tolist() == [step * (1 if step % 7 == 6 else size)] * length
    assert len(refcomm.dump_trace()["entries"]) == 24
    for step in range(5):
        data = torch.ones(9 if step == 3 and rank == 1 else 8)
        with pytest.raises(refcomm.CollectiveMismatchError, match="calls.py") if step == 3 else nullcontext():
            dist.all_reduce(data)
        assert data.unique().tolist() == [1 if step == 3 else size]


def test_messages_and_objects(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    got, own = torch.empty(5000), torch.empty(2)
    batch = [dist.P2POp(dist.isend, values(rank, 5000), after, tag=3), dist.P2POp(dist.irecv, got, before, tag=3)]
    batch += [dist.P2POp(dist.isend, values(rank, 2), rank), dist.P2POp(dist.irecv, own, rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close([got, own], [values(before, 5000), values(rank, 2)])
    pair = dist.new_group([1, size - 1])
    if rank == size - 1:
        dist.send(values(7, 2), 1, pair)
    elif rank == 1:
        assert dist.recv(own, group=pair) == size - 1
        assert_close(own, values(7, 2))
    dist.all_gather_object(gathered := [None] * size, {"text": "x" * rank})
    assert gathered == [{"text": "x" * peer} for peer in range(size)]
    dist.broadcast_object_list(items := [rank, "a" * rank], src=1)
    assert items == [1, "a"]


def test_coalescing_and_short_forms(rank, size):
    tensors = [torch.ones(2), torch.ones(3, dtype=torch.int64)]
    with _coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
        for tensor in tensors:
            dist.all_reduce(tensor)
    batch.wait()
    assert [tensor.tolist() for tensor in tensors] == [[size] * 2, [size] * 3]
    world = dist.group.WORLD
    assert world.allreduce(values(rank, 1), op=Op.MAX).result()[0] == size
    assert world.allreduce([torch.ones(1)]).get_future().wait()[0] == size
    assert world.broadcast(values(rank, 1), 1).result()[0] == 2
    assert world.reduce(values(rank, 1), 1, Op.MIN).result()[0] == (1 if rank == 1 else rank + 1)
    assert world.barrier().wait() and (world.name(), world.group_desc) == ("refcomm", "default_pg")


def test_functional_collectives(rank, size):
    world, everyone = dist.group.WORLD, torch.stack([values(peer, size) for peer in range(size)])
    own = everyone[rank]
    assert_close(functional.all_reduce(own, "sum", world) + 0, everyone.sum(0))
    assert_close(functional.all_gather_tensor(own, 0, world) + 0, everyone.flatten())
    assert_close(functional.reduce_scatter_tensor(own, "avg", 0, world) + 0, everyone.mean(0)[rank : rank + 1])
    assert_close(functional.all_to_all_single(own, None, None, world) + 0, everyone[:, rank])
    assert_close(functional.broadcast(own, 1, world) + 0, everyone[1])
    dist.all_reduce(twice := functional.all_reduce(own, "sum", world))
    assert_close(twice + 0, size * everyone.sum(0))


def test_futures_and_short_waits(rank, size):
    side = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        future = work.get_future().then(lambda done: done.value()[0] + 1)
        with pytest.raises(refcomm.DistTimeoutError):
            work.wait(timedelta(milliseconds=10))
        assert not future.done() and not work.is_completed()
    dist.barrier(side)
    if rank != 0:
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda done: done.wait()[0] + 1)
    assert torch.futures.wait_all([future]) == [size + 1]
    future = dist.all_reduce(torch.ones(1 + (rank == 1)), async_op=True).get_future()
    with pytest.raises(refcomm.CollectiveMismatchError):
        future.then(lambda done: done.value()).wait()


def test_the_store_is_shared(rank, size):
    store = _get_default_store()
    store.set(f"from {rank}", b"\xff" * 100_000 + bytes([rank]))
    assert [store.get(f"from {peer}")[-1] for peer in range(size)] == list(range(size))
    turn = store.add("turn", 1)
    winner = store.compare_set("winner", "", str(rank))
    store.append("all", "x")
    dist.all_gather_object(views := [None] * size, (turn, winner))
    assert sorted(turn for turn, _ in views) == list(range(1, size + 1)) and len({w for _, w in views}) == 1
    assert store.multi_get(["all", "turn"]) == [b"x" * size, b"%d" % size] and not store.check(["none"])
    assert store.num_keys() == size + 3
    dist.barrier()
    with pytest.raises(dist.DistStoreError, match="none"):
        store.wait(["none"], timedelta(milliseconds=10))
    dist.all_reduce(data := torch.ones(1), group=dist.new_group(backend="gloo"))
    assert data == size and store.delete_key(f"from {rank}") and not store.delete_key(f"from {rank}")


def test_groups_and_refcomms_own_calls(rank, size):
    if rank < 2:
        pair = dist.new_group([0, 1], use_local_synchronization=True, group_desc="pair")
        refcomm.monitored_barrier(pair, 30)
        dist.all_reduce(data := torch.ones(2), group=pair)
        entry = refcomm.dump_trace()["entries"][-1]
        assert data.tolist() == [2, 2] and entry["process_group"][1] == "pair"
        assert entry["frames"][0]["filename"] == __file__
        dist.destroy_process_group(pair)
    two = dist.new_group([1, 2])
    if rank in (1, 2):
        assert dist.get_process_group_ranks(dist.new_subgroups(1, two)[0]) == [rank]
    refcomm.monitored_barrier(dist.group.WORLD)
    with pytest.raises(ValueError, match="alone"):
        dist.new_group(backend="cpu:gloo,cuda:refcomm")


def test_mismatches(rank, size):
    odd = rank == 1
    for field, call in {
        "shape": lambda: dist.all_reduce(torch.ones(3 + odd)),
        "reduce_op": lambda: dist.all_reduce(torch.ones(3), Op.MAX if odd else Op.SUM),
        "root": lambda: dist.broadcast(torch.ones(3), int(odd)),
        "dtype": lambda: functional.all_reduce(torch.ones(3).to(int if odd else float), "sum", dist.group.WORLD) + 0,
        "ranks": lambda: dist.new_group([0, 1 + odd]),
    }.items():
        with pytest.raises(dist.DistError) as caught:
            call()
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, refcomm.CollectiveMismatchError) and (error.field, error.culprits) == (field, [1])
        assert str(error).count(f"calls.py:{call.__code__.co_firstlineno}") == 2


def test_timeouts(rank, size):
    os.environ["REFCOMM_TIMEOUT"] = "0.5"
    hasty, patient = dist.new_group(), dist.new_group(timeout=timedelta(minutes=30))
    del os.environ["REFCOMM_TIMEOUT"]
    store = _get_default_store()
    while rank == 2 and not store.check(["gave up"]):
        time.sleep(0.05)
    if rank != 2:
        with pytest.raises(refcomm.DistTimeoutError, match="never entered") as caught:
            dist.barrier(hasty)
        assert isinstance(caught.value, dist.DistError) and caught.value.culprits == [2]
        store.set("gave up", "")
    dist.barrier(patient)
    assert refcomm.dump_trace()["entries"][-1]["timeout_ms"] == 1_800_000


def test_premul_sum_keeps_dtype_and_shape(rank, size):
    half = dist._make_nccl_premul_sum(torch.tensor([0.5]))
    dist.all_reduce(scalar := torch.tensor(2.0), half, async_op=True).wait(30)
    reduce_scatter_single(part := torch.empty(1, dtype=torch.half), torch.ones(size, dtype=torch.half), half)
    assert (scalar.item(), part.item()) == (size, size / 2)
    for refused in (torch.ones(2, dtype=torch.int64), torch.ones(2).to_sparse()):
        with pytest.raises(ValueError, match="PREMUL_SUM"):
            dist.all_reduce(refused, half)


def test_commtensors_and_traces(rank, size):
    wrapped = refcomm.CommTensor(torch.ones(2))
    with pytest.raises(TypeError, match="call refcomm.all_reduce"):
        dist.all_reduce(wrapped, async_op=True)
    refcomm.all_reduce(wrapped, group=dist.group.WORLD, async_op=True)
    dist.all_reduce(wrapped)
    assert wrapped.tolist() == [size * size] * 2
    graph = refcomm.trace(lambda x: (dist.all_reduce(total := x * 2), total + 1)[1], torch.ones(1))
    assert graph(torch.full((1,), 3.0)) == 6 * size + 1
    with pytest.raises(RuntimeError, match="inside DistributedDataParallel"):
        refcomm.trace(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), torch.ones(2))


def test_launchers_variables_are_exported(rank, size):
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert [os.environ[name] for name in names] == [str(rank), str(size)] * 2


def test_a_new_timeout_is_recorded(rank, size):
    (group := dist.new_group()).set_timeout(timedelta(seconds=77))
    dist.barrier(group)
    assert refcomm.dump_trace()["entries"][-1]["timeout_ms"] == 77_000


def test_abort_does_not_wait(rank, size):
    group = dist.new_group()
    work = dist.irecv(torch.ones(1), (rank + 1) % size, group=group)
    dist.barrier()
    group.abort()
    with pytest.raises(refcomm.DistError):
        work.wait()
    dist.barrier()


def test_refcomms_own_calls_compare_shapes(rank, size):
    """The same tensors pass through PyTorch's call, which goes by the count as gloo does."""
    dist.all_reduce(tensor := torch.ones((2, 3) if rank else (3, 2)))
    with pytest.raises(refcomm.CollectiveMismatchError, match="shape"):
        refcomm.all_reduce(tensor)
