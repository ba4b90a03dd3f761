"""Causes of slowness that are planted in real jobs, and `refcomm top` beside a live one."""

import os
import pty
import select
import subprocess
import sys
import time

import pytest

from tests import jobs

pytestmark = pytest.mark.extended
PROGRAMS = jobs.ROOT / "tests" / "slow_programs.py"
LINE = jobs.marked_line(PROGRAMS, "all_reduce")
DDP = """import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
for step in range(40):
    time.sleep(0.2 * dist.get_rank())
    model(torch.ones(8)).sum().backward()
dist.destroy_process_group()
"""


def analyzed(folder, ranks, *arguments, **settings):
    job = jobs.run(ranks, arguments, folder, limit=240, REFCOMM_DIR=folder / "runs", **settings)
    assert (job.status, job.output) == (0, "")
    report = jobs.analyze(folder / "runs")
    return report, {cause["kind"]: cause for cause in report["causes"]}


@pytest.mark.parametrize(
    ("kind", "ranks", "named"),
    [
        ("garbage_collection", 2, [0, 1]),
        ("shared_processor", 4, [0, 1, 2, 3]),
        ("tiny_calls", 1, [0]),
        ("memory", 3, [1]),
    ],
)
def test_a_planted_cause_is_named(tmp_path, kind, ranks, named):
    assert analyzed(tmp_path, ranks, PROGRAMS, kind)[1][kind]["ranks"] == named


def test_an_imbalance_in_an_unchanged_program_whose_rings_have_wrapped(tmp_path):
    arguments = ("-m", "refcomm", "run", PROGRAMS, "imbalance", "mpi4py")
    report, causes = analyzed(tmp_path, 2, *arguments, REFCOMM_BUFFER_SIZE=8)
    where = jobs.marked_line(PROGRAMS, "Allreduce")
    assert causes["imbalance"]["where"] == [where, where] and report["time"]["whole_run"]
    assert [(line["where"], line["calls"], line["bytes"]) for line in report["lines"]] == [(where, 66, 66 * 64)]


def test_a_straggler_in_a_watched_ddp_job(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(DDP)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    arguments = (*torchrun, "-m", "refcomm", "run", "train.py")
    job = jobs.run(0, arguments, tmp_path, limit=240, REFCOMM_DIR="runs", GLOO_SOCKET_IFNAME="lo")
    assert job.status == 0, job.output
    stragglers = jobs.analyze(tmp_path / "runs")["stragglers"]
    assert [(one["rank"], one["where"]) for one in stragglers] == [(1, "train.py:6")]


def test_a_balanced_job_names_nothing(tmp_path):
    assert analyzed(tmp_path, 2, PROGRAMS, "balanced")[1] == {}


def test_the_verdict_on_a_killed_rank_says_that_its_memory_grew(tmp_path):
    with jobs.Job(2, [PROGRAMS, "memory", "killed"], tmp_path) as job:
        assert jobs.findings_of(job) == [("unresponsive", [1])]
    assert "rank 1: its memory grew steadily" in jobs.analyze(tmp_path / "refcomm-runs")["findings"][0]["message"]


def test_top_follows_a_job_into_a_hang_and_to_its_end(tmp_path):
    def shown():
        return jobs.refcomm_command("top", tmp_path / "refcomm-runs").stdout

    with jobs.Job(3, [PROGRAMS, "until_released"], tmp_path) as job:
        job.until(lambda: all(text in (now := shown()) and "still running" in now for text in (LINE, "%", " MB")))
        ours, theirs = pty.openpty()
        command, env = [sys.executable, "-m", "refcomm", "top"], jobs.environment(TERM="xterm", COLUMNS=80, LINES=24)
        top, seen = subprocess.Popen(command, cwd=tmp_path, env=env, stdin=theirs, stdout=theirs, stderr=theirs), b""

        def has_drawn(text):
            nonlocal seen
            while select.select([ours], [], [], 0)[0]:
                seen += os.read(ours, 65536)
            return text in seen

        try:
            job.until(lambda: has_drawn(b"CALLS/S"))
            (tmp_path / "hang").touch()
            job.until(lambda: "for rank 1" in shown() and has_drawn(b"[missing]"))
            assert top.poll() is None
            (tmp_path / "go").touch()
            assert job.wait().status == 0
            deadline = time.monotonic() + jobs.LIMIT
            while not has_drawn(b"Traceback") and top.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            assert top.poll() == 0, seen
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)
