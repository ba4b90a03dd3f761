"""The checks in a watched job and on the backend."""

from pathlib import Path

import pytest

from tests import jobs
from tests.watch.harness import RUN, Watched, torchrun

PROGRAM = Path(__file__).with_name("training.py")


@pytest.fixture(params=["watched", "backend"])
def run(request, tmp_path):
    pytest.importorskip("torch")

    def run(name, check):
        is_watched = request.param == "watched"
        lead = [*torchrun(3), *RUN] * is_watched
        with Watched(tmp_path, [*lead, PROGRAM, name], 3 * (not is_watched), REFCOMM_VERIFY=check) as job:
            return job.wait(180)

    return run


@pytest.mark.parametrize(
    ("name", "check", "mark", "kind", "culprits", "text"),
    [
        ("nan", "finite", "backward", "nonfinite", [2], "not finite for parameter 0.bias\n"),
        ("overflow", "finite", "overflow", "nonfinite", [], "overflowed"),
        ("drift", "replicas", "backward", "mismatch", [2], "rank 2: ['1.weight'][0, 0]"),
        ("swapped", "lines", "loss", "mismatch", [2], "mismatch in line"),
        ("changed", "buffers", "isend", "misuse", [0], "had its buffer changed"),
    ],
)
def test_the_fault_is_named(run, name, check, mark, kind, culprits, text):
    job = run(name, check)
    assert jobs.findings_of(job, text, jobs.marked_line(PROGRAM, mark)) == [(kind, culprits)], job.output
    assert name == "changed" or "ran to the end" not in job.output


def test_a_swap_is_a_suspicion_by_default(run):
    job = run("swapped", "")
    assert job.status == 0 and job.output.count("refcomm: warning") == 1, job.output
    (warning,) = jobs.analyze(job.records)["warnings"]
    assert warning["culprits"] == [2] and warning["where"]["0"] == jobs.marked_line(PROGRAM, "tokens")


def test_join_a_loss_scaler_and_a_lone_forward_pass_are_no_faults(run):
    job = run("look_alikes", "all")
    assert job.status == 0 and not job.said, job.output
