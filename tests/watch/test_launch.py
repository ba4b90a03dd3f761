"""The ways in which a PyTorch job is started."""

import sys
import time

import pytest

from tests import jobs
from tests.watch.harness import FAULTS, HERE, RUN, at, free_port, torchrun

PROGRAM = HERE / "launched.py"
RAISE, LATE, LOOP = (at(mark, PROGRAM) for mark in ("raise", "late", "loop"))
WAYS = {
    "spawn": ([PROGRAM, "spawn"], 0),
    "fork": ([PROGRAM, "fork"], 0),
    "twice": ([*RUN, "--timeout", 5, PROGRAM, "twice"], None),
    "watch_after_the_start": ([PROGRAM, "watch_after_the_start"], None),
    "mpiexec": ([*RUN, "--timeout", 5, PROGRAM, "from_the_launchers_variables"], 3),
    "beside_mpi4py": ([*RUN, "--timeout", 5, PROGRAM, "beside_mpi4py"], 3),
}


@pytest.fixture(params=WAYS)
def launch(request, start):
    arguments, mpi_ranks = WAYS[request.param]
    launcher = torchrun(3, "--no-python", sys.executable) if mpi_ranks is None else []
    return lambda fault: start(*launcher, *arguments, fault, mpi_ranks=mpi_ranks or 0)


def test_a_healthy_job_leaves_nothing(launch):
    job = launch("none")
    job.assert_healthy()
    assert not job.records.exists()


def test_a_rank_raises(launch):
    launch("raises").assert_verdict("exited", [2], "a bad batch", RAISE, LOOP)


def test_a_rank_is_late(launch):
    launch("late").assert_verdict("missing", [2], LATE, LOOP)


def test_one_verdict_covers_mpi4py_and_pytorch(start):
    job = start(*RUN, PROGRAM, "beside_mpi4py", "crossed", mpi_ranks=2)
    job.assert_verdict("deadlock", [0, 1], at("mpi4py", PROGRAM), LOOP)


def test_a_rank_that_never_starts_is_named(start):
    job = start(*torchrun(3), *RUN, "--timeout", 15, PROGRAM, "plain", "never_starts")
    job.assert_verdict("missing", [1], at("before the start", PROGRAM))


def test_a_restarted_job_is_a_new_run(start):
    job = start(*torchrun(2, "--max-restarts", 1), *RUN, PROGRAM, "plain", "raises_once").wait()
    job.until_nothing_is_left()
    assert job.status == 0 and RAISE in job.said, job.output
    (failed,) = job.records.iterdir()
    assert [finding["culprits"] for finding in jobs.analyze(failed)["findings"]] == [[1]]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_job_that_is_watched_in_part_runs_and_is_told(start, rank):
    job = start(*torchrun(2), PROGRAM, "watch_on_one_rank", rank).wait()
    assert job.status == 0 and "not every rank is watched. Call refcomm.torch.watch()" in job.said, job.output


@pytest.mark.parametrize("fault", ["none", "late", "raises"])
def test_two_nodes_that_share_no_folder(start, tmp_path, fault):
    port = free_port()
    nodes = [
        start(
            *torchrun(2, "--nnodes", 2, "--node-rank", node, port=port),
            *(*RUN, "--timeout", 8, PROGRAM, "plain", fault),
            folder=tmp_path / str(node),
        )
        for node in range(2)
    ]
    for node in nodes:
        if fault == "none":
            node.assert_healthy()
            assert not node.records.exists()
        else:
            assert node.wait().status != 0
            node.until_nothing_is_left()
            assert "rank 3" in node.said and {"late": LATE, "raises": RAISE}[fault] in node.said, node.output
            assert "on rank 3." in node.said.splitlines()[-1], node.output


def test_the_other_commands_read_a_watched_run(start, tmp_path):
    job = start(*torchrun(2), *RUN, PROGRAM, "plain", "none", REFCOMM_DIR="refcomm-runs")
    job.assert_healthy()
    exports = [["export", "--format", name, "-o", tmp_path / name] for name in ("torch", "perfetto")]
    for command in (["report", "-o", tmp_path / "report.html"], ["analyze"], *exports):
        done = jobs.refcomm_command(*command, job.records)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "launched.py" in (tmp_path / "report.html").read_text()


def test_a_mismatch_between_nodes_that_completes_is_found_at_the_end(start):
    port = free_port()
    nodes = [
        start(*torchrun(1, "--nnodes", 2, "--node-rank", node, port=port), *RUN, FAULTS, "dtype") for node in range(2)
    ]
    # The last to finish fails. The other's torchrun may then wait for it for five minutes.
    deadline = time.monotonic() + jobs.LIMIT
    while not (failed := [node for node in nodes if node.process.poll()]):
        assert time.monotonic() < deadline, nodes[0].output
        time.sleep(0.05)
    failed[0].until_nothing_is_left()
    assert "mismatch in dtype" in nodes[0].said and at("dtype") in nodes[0].said
