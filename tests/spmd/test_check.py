"""Ranks that disagree all raise, with their buffers untouched and the group usable."""

import numpy as np
import pytest

import refcomm as dist

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.checked]
MAX, SUM = dist.ReduceOp.MAX, dist.ReduceOp.SUM


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def lists(shapes):
    return [ones(*shape) for shape in shapes]


def uneven_gather(odd, rank, size, **options):
    shapes = [(peer + 1 + (odd and peer != rank),) for peer in range(size)]
    return dist.all_gather(lists(shapes), ones(rank + 1), **options)


def even_gather(shape, rank, size, **options):
    return dist.gather(ones(*shape), None if rank else lists([shape] * size), **options)


# Each is given whether this rank is the odd one. The texts must all be in the message.
CASES = {
    "rows": ("shape", lambda odd, r, n, **o: dist.all_reduce(ones(100 if odd else 200, 3), **o), "[100, 3]", "[200, 3]"),
    "transposed": ("shape", lambda odd, r, n, **o: dist.broadcast(ones(*((2, 3) if odd else (3, 2))), 0, **o), "[2, 3]"),
    "empty": ("shape", lambda odd, r, n, **o: dist.all_reduce(ones(0 if odd else 1), **o), "[0]"),
    "gathered": ("shape", lambda odd, r, n, **o: dist.all_gather(lists([(2 + odd,)] * n), ones(2 + odd), **o), "[3]"),
    "coalesced": ("shape", lambda odd, r, n, **o: dist.all_reduce_coalesced(lists([(2 + odd,), (3 - odd,)]), **o), "array 0"),
    "dtype": ("dtype", lambda odd, r, n, **o: dist.all_reduce(ones(4, dtype="i4" if odd else "f4"), **o), "int32", "float32"),
    "dtype first": ("dtype", lambda odd, r, n, **o: dist.all_reduce(ones(4 + odd, dtype="f8" if odd else "f4"), **o)),
    "reduce op": ("reduce_op", lambda odd, r, n, **o: dist.all_reduce(ones(4), MAX if odd else SUM, **o), "MAX", "SUM"),
    "root": ("root", lambda odd, r, n, **o: dist.broadcast(ones(4), int(odd), **o), "root=1", "root=0"),
    "op": ("op", lambda odd, r, n, **o: dist.barrier(**o) if odd else dist.all_reduce(ones(4), **o), "barrier", "all_reduce"),
    "label": ("label", lambda odd, r, n, **o: dist.all_reduce(ones(1), label="loss" if odd else "acc", **o), "loss", "acc"),
    "no label": ("label", lambda odd, r, n, **o: dist.all_reduce(ones(1), label="" if odd else None, **o), "label=''"),
    "scan": ("shape", lambda odd, r, n, **o: dist.scan(ones(2 + odd), **o), "scan(float32[3], SUM)"),
    "exclusive": ("op", lambda odd, r, n, **o: dist.scan(ones(2), exclusive=odd, **o), " exscan(", " scan("),
    "even gather": ("shape", lambda odd, r, n, **o: even_gather((2, 3) if odd else (3, 2), r, n, **o), "[2, 3]"),
    "splits": ("splits", lambda odd, r, n, **o: uneven_gather(odd, r, n, **o), "element counts"),
}  # fmt: skip


def assert_usable(size):
    data = np.ones(2)
    dist.all_reduce(data)
    assert (data == size).all()


@pytest.mark.parametrize("case", CASES)
def test_mismatch(case, async_op, rank, size):
    field, call, *texts = CASES[case]
    for odd in (0, size - 1, size - 1, size - 1):
        with pytest.raises(dist.CollectiveMismatchError) as caught:
            work = call(rank == odd, rank, size, async_op=async_op)
            work.wait()
        assert caught.value.field == field
        assert caught.value.culprits == ([odd] if size > 2 else [])
        assert all(text in str(caught.value) for text in [*texts, "test_check.py:"]), caught.value
        assert_usable(size)


@pytest.mark.parametrize(
    ("field", "text", "call"),
    [
        ("dtype", "all_reduce_value(int64[], SUM)", lambda odd: dist.all_reduce_value(0 if odd else 0.5)),
        ("reduce_op", "PRODUCT", lambda odd: dist.all_reduce_value(2, dist.ReduceOp.PRODUCT if odd else SUM)),
        ("label", "cells", lambda odd: dist.all_reduce_value(2, label="cells" if odd else "faces")),
        ("dtype", "exact_sum(float32[3], SUM)", lambda odd: dist.exact_sum(ones(3, dtype="f4" if odd else "f8"))),
        ("label", "mass", lambda odd: dist.exact_sum(ones(3), label="mass" if odd else None)),
        ("op", "exact_sum", lambda odd: dist.exact_sum(np.ones(1)) if odd else dist.all_reduce_value(1.0)),
    ],
)
def test_mismatch_in_a_number(field, text, call, rank, size):
    with pytest.raises(dist.CollectiveMismatchError) as caught:
        call(rank == 1)
    assert (caught.value.field, caught.value.culprits) == (field, [1] * (size > 2))
    assert text in str(caught.value) and "test_check.py:" in str(caught.value)
    assert_usable(size)


@pytest.mark.parametrize("call", [dist.gather, dist.scatter])
@pytest.mark.parametrize(("shape", "field"), [((0, 3), "splits"), ((9000, 3), "splits"), ((3, 2), "shape")])
def test_an_uneven_share_that_the_root_does_not_expect(call, shape, field, async_op, rank, size):
    shapes = [(peer + 2, 3) for peer in range(size)]
    own, whole = np.full(shape if rank == 0 else shapes[rank], 7, "f4"), lists(shapes) if rank == 1 else None
    with pytest.raises(dist.CollectiveMismatchError, match=r"rank 0 .* the root, rank 1, .*\[2, 3\]") as caught:
        call(own, whole, 1, async_op=async_op).wait()
    assert (caught.value.field, caught.value.culprits) == (field, [0, 1] * (size > 2))
    assert (own == 7).all() and all((share == 1).all() for share in whole or ())
    assert_usable(size)


@pytest.mark.mpi(min_size=3)
def test_uneven_shares_that_are_swapped(rank, size):
    lengths = [0, 2, 1, *range(3, size)]
    with pytest.raises(dist.CollectiveMismatchError, match="splits") as caught:
        dist.gather(ones(rank), None if rank else lists([(length,) for length in lengths]))
    assert caught.value.culprits == [0]


def test_a_flat_array_at_the_root_stands_for_any_share(rank, size):
    whole = [np.zeros(6 * (peer + 1)) for peer in range(size)]
    dist.gather(np.full((rank + 1, 2, 3), rank + 1.0), None if rank else whole)
    assert rank or all((share == peer + 1).all() for peer, share in enumerate(whole))


@pytest.mark.parametrize("length", [4, 5000])
def test_a_sendrecv_that_is_refused_still_sends(length, rank, size):
    sent, due = np.full(length, rank + 1.0), np.zeros(length + (rank == 0))
    if rank:
        dist.sendrecv(sent, (rank + 1) % size, due, rank - 1)
    else:
        with pytest.raises(dist.CollectiveMismatchError, match=r"shape at sendrecv.*\n.*test_check.py") as caught:
            dist.sendrecv(sent, 1, due, size - 1)
        assert caught.value.culprits == [size - 1]
    assert (due == rank).all()


def test_nothing_is_written_and_later_async_calls_go_on(rank, size):
    wrong, right = np.full(3 + (rank == 0), 7.0), np.ones(3)
    failed, fine = dist.all_reduce(wrong, async_op=True), dist.all_reduce(right, async_op=True)
    assert fine.wait() and (right == size).all()
    assert failed.is_completed() and not failed.is_success() and (wrong == 7).all()
    assert failed.exception() is failed.get_future().exception()
    assert isinstance(failed.exception(), dist.CollectiveMismatchError)


def test_both_call_sites_are_shown(rank):
    with pytest.raises(dist.CollectiveMismatchError) as caught:
        if rank == 0:
            dist.monitored_barrier(timeout=100)
        else:
            dist.all_gather_object([None] * dist.get_world_size(), 1)
    first = test_both_call_sites_are_shown.__code__.co_firstlineno
    assert f"test_check.py:{first + 3}" in str(caught.value) and f"test_check.py:{first + 5}" in str(caught.value)


@pytest.mark.parametrize("single", [False, True])
def test_all_to_all_names_the_pair(single, rank, size):
    sends = [5 if (rank, peer) == (size - 1, 0) else 2 for peer in range(size)]
    with pytest.raises(dist.CollectiveMismatchError) as caught:
        if single:
            dist.all_to_all_single(ones(2 * size), ones(sum(sends)), None, sends if rank else None)
        else:
            dist.all_to_all(lists([(2,)] * size), lists([(count,) for count in sends]))
    assert caught.value.field == "splits"
    assert caught.value.culprits == ([0, size - 1] if size > 2 else [])
    assert f"rank {size - 1} sends 5 elements to rank 0" in str(caught.value) and "expects 2" in str(caught.value)
    assert_usable(size)


def test_all_to_all_with_swapped_splits(rank, size):
    sends, expects = ([1 + (peer > rank) for peer in range(size)] for _ in range(2))
    with pytest.raises(dist.CollectiveMismatchError, match="splits"):
        dist.all_to_all_single(ones(sum(expects)), ones(sum(sends)), expects, sends)


def test_differences_that_do_not_matter(rank, size):
    data = np.ones((3, 1) if rank else (1, 3))
    dist.all_reduce(data)
    assert (data == size).all()
    splits, received = [2] * size if rank else None, np.zeros(2 * size)
    dist.all_to_all_single(received, np.full(2 * size, rank * 1.0), splits, splits)
    assert (received == np.repeat(range(size), 2)).all()


def test_new_group_with_different_lists(rank, size):
    with pytest.raises(dist.CollectiveMismatchError, match=r"ranks=\[0-1\]") as caught:
        dist.new_group([0] if rank == 1 else [0, 1])
    assert (caught.value.field, caught.value.culprits) == ("ranks", [1] if size > 2 else [])
    names = [None] * size
    dist.all_gather_object(names, dist.new_group().group_name)
    assert len(set(names)) == 1


@pytest.mark.parametrize("length", [4, 3_000_000])
@pytest.mark.parametrize(("change", "dtype", "field"), [(-1, "f8", "shape"), (1, "f8", "shape"), (0, "i8", "dtype")])
def test_a_refused_message_is_drained(length, change, dtype, field, async_op, rank):
    if rank == 1:
        dist.send(np.ones(length + change, dtype), 0)
        dist.send(np.full(length, 2.0), 0)
    elif rank == 0:
        data = np.zeros(length)
        with pytest.raises(dist.CollectiveMismatchError, match=f"{length + change}.*test_check.py") as caught:
            dist.irecv(data, 1).wait() if async_op else dist.recv(data, 1)
        assert (caught.value.field, caught.value.culprits, data.any()) == (field, [1], False)
        dist.recv(data, 1)
        assert (data == 2).all()


def test_objects_sent_to_a_receive_of_arrays(rank):
    if rank == 1:
        dist.send_object_list(["text"], 0)
    elif rank == 0:
        with pytest.raises(dist.CollectiveMismatchError, match="sent objects"):
            dist.recv(np.zeros(20, np.uint8), 1)
