"""Numbering, `dump_trace` and structured logging."""

import json
import logging
import pickle

import numpy as np
import pytest

import refcomm as dist

pairs = pytest.mark.mpi(min_size=2)


def entries_of(group):
    return [entry for entry in dist.dump_trace()["entries"] if entry["process_group"][0] == group.group_name]


def numbers(entry):
    return entry["collective_seq_id"], entry["p2p_seq_id"], entry["op_id"]


def test_counting(rank, size, fresh):
    right, left, data = (rank + 1) % size, (rank - 1) % size, np.zeros(2)
    dist.all_reduce(np.zeros(0), group=fresh)
    batch = [dist.P2POp(dist.isend, np.ones(2), right, fresh, 5), dist.P2POp(dist.irecv, data, left, fresh, 5)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    dist.all_reduce_coalesced([data, data.copy()], group=fresh)
    dist.all_gather_object([None] * size, 1, fresh)
    dist.monitored_barrier(fresh)
    entries = entries_of(fresh)
    assert list(map(numbers, entries)) == [(1, 0, 1), (1, 1, 2), (1, 1, 3), (2, 1, 4), (3, 1, 5), (4, 1, 6)]
    names = ["all_reduce", "send", "recv", "all_reduce_coalesced", "all_gather_object", "monitored_barrier"]
    assert [entry["profiling_name"].partition(":")[2] for entry in entries] == names
    assert [(e["is_p2p"], e["peer"], e["tag"]) for e in entries[:3]] == [
        (False, None, None),
        (True, right, 5),
        (True, left, 5),
    ]
    assert dist.dump_trace()["pg_status"][str(entries[0]["pg_id"])] == {
        f"last_{stage}_collective": 4 for stage in ("enqueued", "started", "completed")
    }


def test_an_entry_is_the_same_however_often_the_call_is_made(size, fresh):
    for _ in range(5):
        dist.reduce(np.zeros((2, 3), np.int32), size - 1, dist.ReduceOp.MAX, fresh, label="best")
    line = test_an_entry_is_the_same_however_often_the_call_is_made.__code__.co_firstlineno + 2
    expected = {
        "profiling_name": f"{dist.get_backend()}:reduce",
        "input_sizes": [[2, 3]],
        "output_dtypes": ["Int"],
        "state": "completed",
        "retired": True,
        "root": size - 1,
        "reduce_op": "MAX",
        "label": "best",
        "timeout_ms": 300_000,
        "thread_name": "MainThread",
    }
    entries = entries_of(fresh)
    assert list(map(numbers, entries)) == [(seq, 0, seq) for seq in range(1, 6)]
    for entry in entries:
        assert {key: entry[key] for key in expected} == expected
        assert (entry["frames"][0]["filename"], entry["frames"][0]["line"]) == (__file__, line)
        assert entry["time_created_ns"] <= entry["time_discovered_started_ns"] <= entry["time_discovered_completed_ns"]
        assert "seq_id" not in entry


def test_the_dump_is_plain_data_and_tracks_group_creation(size):
    group = dist.new_group(group_desc="everyone")
    dump = dist.dump_trace()
    assert dump["version"].startswith("2.")
    assert dump["entries"][-1]["profiling_name"].endswith(":new_group")
    assert dump["pg_config"][group.group_name] == {
        "name": group.group_name,
        "desc": "everyone",
        "ranks": str([*range(size)]),
    }
    assert pickle.loads(pickle.dumps(dump)) == dump and json.dumps(dump)


@pairs
def test_an_open_call_outlives_the_ring(rank, fresh):
    work = dist.irecv(np.zeros(1), 1, fresh) if rank == 0 else None
    alone, _ = dist.new_subgroups(1)
    for step in range(2100):
        dist.all_reduce(np.zeros(1), group=alone, label=f"{step}{' ' * 100}")
    entries = dist.dump_trace()["entries"]
    assert len(entries) == 2000 and all(entry["frames"] for entry in entries)
    assert rank or (entries[0]["profiling_name"], entries[0]["state"]) == ("mpi:recv", "scheduled")
    dist.barrier()
    if rank == 1:
        dist.send(np.zeros(1), 0, fresh)
    assert rank or work.wait()


@pairs
@pytest.mark.checked
def test_a_failure_is_logged_once_before_it_raises(async_op, rank, fresh, caplog):
    records = []
    undo = [dist.register_logger(lambda record: 1 / 0), dist.register_logger(records.append)]
    with pytest.raises(dist.CollectiveMismatchError) as caught:
        work = dist.all_reduce(np.zeros(1 + (rank == 0)), group=fresh, async_op=async_op)
        work.wait()
    if async_op:
        with pytest.raises(dist.CollectiveMismatchError):
            work.wait()
    for unregister in undo * 2:
        unregister()
    with pytest.raises(dist.CollectiveMismatchError):
        dist.all_reduce(np.zeros(1 + (rank == 0)), group=fresh)
    (record,) = [record for record in records if "work_nccl_exception" in record.strings]
    assert record.strings["work_nccl_exception"] == str(caught.value)
    assert [record.strings[key] for key in ("op", "backend", "pg_name")] == [
        "all_reduce",
        dist.get_backend(),
        fresh.group_name,
    ]
    assert [record.integers[key] for key in ("global_rank", "collective_seq_id", "p2p_seq_id")] == [rank, 1, 0]
    assert [item.getMessage() for item in caplog.records if item.levelno == logging.ERROR].count(str(caught.value)) == 1
