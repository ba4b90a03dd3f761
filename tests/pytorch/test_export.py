"""`refcomm export --format torch`, read back by refcomm and by PyTorch's own analyzer."""

import importlib.util
import pickle
import subprocess
import sys

import pytest

from tests import jobs

PROGRAM = """
import numpy as np
import refcomm as dist

dist.init_process_group()
rank, ones = dist.get_rank(), np.ones
for _ in range(30):
    dist.all_reduce(ones(2))
pair = dist.new_group([0, 2])
dist.all_reduce(ones(2), group=pair)
if rank < 2:
    (dist.recv if rank else dist.send)(ones(3), 1 - rank)
dist.broadcast(ones((1, 3) if rank else 3), 1)
dist.reduce(ones(3), 1)
dist.all_reduce_coalesced([ones(2), ones(3)])
dist.all_gather([ones(peer + 1) for peer in range(3)], ones(rank + 1))
dist.all_gather_single(ones(6), ones(2))
dist.gather(ones(2), [ones(2) for _ in range(3)] if rank == 0 else None)
dist.scatter(ones(2), [ones(2) for _ in range(3)] if rank == 0 else None)
dist.reduce_scatter(ones(rank + 1), [ones(peer + 1) for peer in range(3)])
dist.reduce_scatter_single(ones(2), ones(6))
dist.all_to_all_single(ones(3 * rank), ones(3), [rank] * 3, [0, 1, 2])
dist.gather(ones(rank), [ones(peer) for peer in range(3)] if rank == 1 else None, 1)
dist.scatter(ones((rank, 2)), [ones((peer, 2)) for peer in range(3)] if rank == 0 else None)
dist.scan(ones(2))
dist.scan(ones(2), exclusive=True)
dist.all_reduce_value(rank)
dist.exact_sum(ones(rank))
dist.sendrecv(ones(2), (rank + 1) % 3, ones(2), (rank - 1) % 3)
dist.all_gather_object([None] * 3, "x" * rank)
dist.monitored_barrier()
if rank != 1:
    dist.all_reduce(ones(8))
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The rings wrap, each at another call."""
    folder = tmp_path_factory.mktemp("export")
    (folder / "skip.py").write_text(PROGRAM)
    assert jobs.run(3, ["skip.py"], folder, REFCOMM_BUFFER_SIZE=32).status != 0
    done = jobs.refcomm_command("export", folder / "refcomm-runs", "--format", "torch", "-o", folder / "out")
    assert done.returncode == 0, done.stderr
    return folder / "out"


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["torch", "tabulate"])), reason="needs torch and tabulate")
def test_torchfrtrace_finds_the_skipped_collective_and_nothing_else(exported):
    command = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", exported]
    done = subprocess.run(command, capture_output=True, text=True, timeout=jobs.LIMIT)
    report = done.stdout + done.stderr
    assert done.returncode == 0, report
    assert "Not all ranks joining collective, sequence number: 50" in report and "missing ranks: {1}" in report
    assert report.count("sequence number") == 1, report


def test_refcomm_reads_it_back(exported):
    (finding,) = jobs.analyze(exported)["findings"]
    assert (finding["kind"], finding["culprits"], finding["collective_seq_id"]) == ("missing", [1], 50)
    dump = pickle.loads((exported / "trace_1").read_bytes())
    assert len(dump["entries"]) + len(dump["other_entries"]) == 32
    assert [entry["refcomm_op"] for entry in dump["other_entries"][-3:]] == ["recv", "sendrecv", "sendrecv"]


def test_gloos_dumps_are_made_readable(tmp_path):
    source = jobs.ROOT / "tests" / "samples" / "gloo" / "subgroup_hang"
    assert jobs.refcomm_command("export", source, "--format", "torch", "-o", tmp_path).returncode == 0
    assert pickle.loads((tmp_path / "trace_2").read_bytes())["pg_config"]["2"]["ranks"] == "[2, 3]"
    assert jobs.analyze(tmp_path)["findings"][0]["culprits"] == [3]


def test_other_dumps_are_not_mixed_in(exported, tmp_path):
    (tmp_path / "trace_7").touch()
    done = jobs.refcomm_command("export", exported, "--format", "torch", "-o", tmp_path)
    assert done.returncode == 2 and "trace_7" in done.stderr
