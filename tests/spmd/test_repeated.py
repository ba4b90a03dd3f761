"""A call that is made again reuses its plan, which must change nothing but its speed."""

import functools
import time

import numpy as np
import pytest

import refcomm as dist
from tests.spmd import oracle
from tests.spmd.calls import MOVING, REDUCING, Call

REGULAR = [name for name in REDUCING + MOVING if not name.endswith(("uneven", "splits")) and name != "all_to_all"]
pytestmark = pytest.mark.filterwarnings("error")
dense = functools.partial(oracle.Held, library="numpy")
strided = functools.partial(oracle.Held, layout="strided", library="numpy")


@pytest.fixture
def partner(rank, size):
    return rank ^ 1 if rank ^ 1 < size else None


def repeated(name, dtype, shape, op="SUM", root=0, group=None, hold=dense):
    """New values each time, and the same root."""
    for turn in range(4):
        Call(name, dtype, shape, op, turn * dist.get_world_size() + root, group, hold).start().check()


@pytest.mark.parametrize("name", REGULAR)
def test_every_collective_is_planned_once(name, fresh, size):
    cases = [("float32", (2, 3), "SUM"), ("complex128", (), "AVG"), ("int64", (1,), "MAX")]
    cases += [] if name in REDUCING else [("bool", (3,), "SUM"), ("float16", (), "SUM")]
    for root, (dtype, shape, op) in enumerate(cases):
        repeated(name, dtype, shape, op, root % size, fresh)
        assert len(fresh._group.plans) == root + 1


@pytest.mark.brief
@pytest.mark.parametrize("name", REDUCING + MOVING)
def test_peers_may_differ_in_layout(name, rank):
    for odd in (0, 1):
        repeated(name, "float64", (3, 2), "AVG", hold=strided if rank % 2 == odd else dense)
    for turn in range(4):
        Call(name, "int32", seed=turn * dist.get_world_size(), hold=dense).start(async_op=rank == 1).check()


@pytest.mark.large
@pytest.mark.parametrize("name", REDUCING + MOVING)
def test_peers_may_differ_in_layout_with_large_shares(name, rank):
    for length in (2**12, 2**12 + 1, 2**18 + 1):
        for odd in (0, 1):
            repeated(name, "float32", (length,), hold=strided if rank % 2 == odd else dense)


@pytest.mark.parametrize("length", [2, 40_000])
def test_lists_may_overlap_the_other_side(length, rank, size):
    for turn in range(4):
        shares = [np.full(length, -1.0) for _ in range(size)]
        shares[rank][:] = rank + turn
        dist.all_gather(shares, shares[rank])
        assert all((share == peer + turn).all() for peer, share in enumerate(shares))
        for peer, share in enumerate(shares):
            share[:] = 10 * rank + peer
        dist.all_to_all(shares[::-1], list(shares))
        assert all((share == 10 * peer + rank).all() for peer, share in enumerate(shares[::-1]))


def test_the_barrier_and_the_older_names(fresh, rank, size):
    for turn in range(4):
        whole, share = np.zeros(size), np.zeros(1)
        dist.barrier(fresh)
        dist.all_gather_into_tensor(whole, np.array([rank + turn], float), fresh)
        dist.reduce_scatter_tensor(share, whole, group=fresh)
        assert share == size * (rank + turn)
    assert len(fresh._group.plans) == 3


def test_a_late_peer_is_waited_for(rank, size):
    for delay in (0, 0, 0, 0.0001, 0.02):
        time.sleep(delay * (rank == size - 1))
        shares = [np.zeros(2) for _ in range(size)]
        dist.all_gather(shares, np.full(2, rank + delay, float))
        assert [share[0] for share in shares] == [peer + delay for peer in range(size)]


@pytest.mark.checked
def test_a_mismatch_changes_nothing(rank, size):
    if size == 1:
        return
    # Both of the last rank's calls have plans by the time that they meet each other's.
    for length, odd in [(2, 2)] * 3 + [(3, 3)] * 3 + [(2, 3), (2, 2)]:
        own = odd if rank == size - 1 else length
        shares, outcome = [np.zeros(own) for _ in range(size)], None
        try:
            dist.all_gather(shares, np.ones(own))
        except dist.CollectiveMismatchError as error:
            outcome = error.field
        assert outcome == (None if length == odd else "shape")
        assert np.sum(shares) == (0 if outcome else own * size)


def test_bad_arguments_stay_bad(rank, size):
    one, many = np.zeros(2), [np.zeros(2) for _ in range(size)]
    for _ in range(4):
        for call in [
            lambda: dist.all_gather(one, one.copy()),
            lambda: dist.all_gather([*many, one.copy()], one),
            lambda: dist.all_gather(many, [one]),
            lambda: dist.gather(one, [] if rank == 0 else many),
            lambda: dist.scatter(one, None if rank == 0 else many),
            lambda: dist.all_reduce_coalesced([]),
            lambda: dist.all_reduce_coalesced([one, one.astype(int)]),
            lambda: dist.all_gather_coalesced([[one, one]] * size, [one.copy()]),
            lambda: dist.all_reduce(one, label=[]),
        ]:
            with pytest.raises((TypeError, ValueError)):
                call()


def test_the_entries_are_alike(fresh, rank, partner):
    for _ in range(4):
        dist.all_to_all(*([np.zeros(2) for _ in range(dist.get_world_size())] for _ in "io"), fresh, label="x")
        for call in () if partner is None else (dist.send, dist.recv)[:: -1 if rank % 2 else 1]:
            call(np.zeros(2), partner, fresh, 5)
    entries = [entry for entry in dist.dump_trace()["entries"] if entry["process_group"][0] == fresh.group_name]
    varying = ("record_id", "op_id", "collective_seq_id", "p2p_seq_id", "time_", "pairing")
    kept = [{key: value for key, value in entry.items() if not key.startswith(varying)} for entry in entries]
    step = len(entries) // 4
    assert kept[-step:] == kept[:step]
    assert [entry["op_id"] for entry in entries] == list(range(1, 4 * step + 1))
    assert (entries[-1]["collective_seq_id"], entries[-1]["p2p_seq_id"]) == (4, 4 * (step - 1))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("f2", ()), ("c8", (2, 3)), ("u1", (3072,)), ("u1", (3073,)), ("i8", (99_999,))],
)
def test_messages(dtype, shape, fresh, rank, partner):
    for turn, delay in enumerate([0, 0, 0, 0, 0.02, -0.02] if partner is not None else []):
        sent, received = oracle.values(turn, np.dtype(dtype), shape), np.zeros(shape, dtype)
        time.sleep(max(0, delay if rank % 2 else -delay))
        if rank % 2:
            assert dist.recv(received, None if turn % 2 else partner, fresh, turn) == partner
            oracle.assert_same(received, sent)
        else:
            dist.send(sent, partner, fresh, turn)
    assert len(fresh._group.plans) == (partner is not None)


@pytest.mark.parametrize("length", [2, 384, 5000])
def test_a_refused_message_changes_nothing(length, rank, partner):
    sent = [np.ones(length)] * 3 + [np.ones(length + 1), np.ones(length, np.int64), np.ones(length)]
    outcomes = []
    for message in sent if partner is not None else ():
        received = np.zeros(length)
        try:
            dist.recv(received, partner) if rank % 2 else dist.send(message, partner)
            outcomes.append(received.sum())
        except dist.CollectiveMismatchError as error:
            outcomes.append((error.field, error.culprits, received.sum()))
    if rank % 2:
        assert outcomes == [length] * 3 + [("shape", [partner], 0), ("dtype", [partner], 0), length]


@pytest.mark.parametrize("length", [1, 3, 100])
def test_small_sums_are_the_same_bits_everywhere_and_every_time(length, rank, size):
    given = np.random.default_rng(rank).normal(size=length).astype(np.float32) * 10.0**rank
    results = []
    for hold in [strided, dense, dense, dense, strided]:
        held = hold(given)
        dist.all_reduce(held.passed)
        results.append(held.read().tobytes())
    everyone = [None] * size
    dist.all_gather_object(everyone, results)
    assert len({result for results in everyone for result in results}) == 1


@pytest.mark.unverified("reduces infinities")
def test_an_overflow_is_not_an_exception(size):
    with np.errstate(all="raise"):
        for _ in range(4):
            data = np.array([3e38, np.inf * (-1) ** dist.get_rank()], np.float32)
            dist.all_reduce(data)
            assert size == 1 or (np.isinf(data[0]) and np.isnan(data[1]))


@pytest.mark.parametrize("length", [3072, 4000])
def test_a_short_send_returns_without_its_receive(length, partner):
    if partner is not None:
        dist.send(np.ones(length, np.uint8), partner)
        dist.recv(received := np.zeros(length, np.uint8), partner)
        assert received.all()


def test_a_callback_may_block_while_a_receive_waits(rank, partner):
    for _ in range(50 * (partner is not None)):
        note, bulk = np.zeros(1), np.full(100_000, rank % 2)
        if rank % 2:
            dist.recv(note, partner)
            for data in (note, bulk):
                dist.send(data, partner, tag=data.size)
            dist.send(note, partner, tag=2)
        else:
            done = dist.irecv(note, partner, tag=1).get_future().then(lambda _: dist.recv(np.zeros(1), partner, tag=2))
            dist.send(np.zeros(1), partner)
            dist.recv(bulk, partner, tag=bulk.size)
            assert done.wait() == partner and bulk.all()


def test_a_fast_rank_does_not_overwrite_what_a_slow_one_still_reads(rank, size):
    for turn in range(300):
        data = np.full(1 + turn % 3, turn + rank)
        dist.all_reduce(data)
        assert (data == size * turn + sum(range(size))).all()


@pytest.mark.parametrize("length", [2, 5000])
def test_empty_shares_and_empty_lists(length, rank, size):
    for turn in range(4):
        shares = [np.zeros(length * (peer != 1)) for peer in range(size)]
        dist.all_gather(shares, np.full(shares[rank].size, rank + turn, float))
        assert all((share == peer + turn).all() for peer, share in enumerate(shares))
        shares, own = [] if rank else [np.zeros(length) for _ in range(size)], np.zeros(length)
        dist.gather(np.full(length, rank + turn, float), shares, 0)
        dist.scatter(own, shares, 0)
        assert (own == rank + turn).all()


def test_long_and_long_long_are_one_dtype(size):
    for _ in range(4):
        own = np.zeros(3, np.longlong)
        dist.reduce_scatter(own, [np.ones(3, np.longlong) for _ in range(size)])
        assert (own == size).all()
