"""What must not be called a fault."""

import pytest

from tests import jobs


def test_early_exits_slow_ranks_uneven_traffic_and_a_wrapped_ring(run):
    job = run("healthy_oddities", REFCOMM_BUFFER_SIZE=8, REFCOMM_DIR="refcomm-runs")
    job.assert_silent_success()
    assert job.findings == []


@pytest.mark.parametrize(("name", "ranks"), [("send_and_go", 2), ("forks", 2), ("restarts", 3)])
def test_a_clean_run_says_nothing_and_leaves_nothing(run, name, ranks):
    job = run(name, ranks, PYTHONWARNINGS="ignore::DeprecationWarning")
    job.assert_silent_success()
    assert not (job.folder / "refcomm-runs").exists()


def test_many_pending_calls_and_receives_that_nobody_answers(run):
    run("many_pending_calls", 2).assert_silent_success()


def test_a_destroyed_groups_message_never_reaches_a_later_group(run):
    job = run("stale_messages", 2)
    assert job.status == 0, job.output


def test_a_run_never_overwrites_an_earlier_one(run, tmp_path):
    for odd, calls in ((-1, 6), (0, 5)):
        run("uneven_input", 0, odd, REFCOMM_DIR="kept", SLURM_JOB_ID=8812, SLURM_NTASKS=4).assert_silent_success()
        assert jobs.analyze(tmp_path / "kept")["calls"] == calls
    assert len(list(tmp_path.glob("kept/job-8812-*"))) == 2


def test_an_unwritable_folder_costs_one_warning_and_no_verdict(run, tmp_path):
    (tmp_path / "file").touch()
    job = run("uneven_input", 3, odd=1, REFCOMM_DIR="file/records")
    assert job.output.count("cannot write records") == 1
    job.assert_raised("PeerExitedError", [1], [0, 2])
