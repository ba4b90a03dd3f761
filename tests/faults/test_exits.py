"""A rank finishes, raises or dies."""

import re

import pytest

from tests import jobs
from tests.faults.harness import at


@pytest.mark.parametrize(("ranks", "odd"), [(4, 0), (2, 1)])
def test_uneven_input(run, ranks, odd):
    job = run("uneven_input", ranks, odd)
    job.assert_raised("PeerExitedError", [odd], job.others(odd), "all_reduce #6", "last call all_reduce #5", at("step"))
    assert job.output.count("cannot complete") == 1
    assert job.assert_verdict("exited", [odd])["waiting"] == job.others(odd)


def test_one_rank_raises(run):
    job = run("raises", odd=3)
    job.assert_raised("PeerExitedError", [3], job.others(3), "KeyError: 'no such shard'", at("raise"))
    assert job.output.count("Traceback") == 1 and job.output.count("cannot complete") == 1
    assert job.assert_verdict("exited", [3])["where"]["3"] == at("raise")


def test_all_ranks_raise_and_the_log_has_one_traceback(run):
    job = run("all_raise", 3)
    assert job.output.count("Traceback") == 1 and "no such shard" in job.output
    job.assert_verdict("exited", [0, 1, 2])


@pytest.mark.parametrize(("name", "catch"), [("exits", False), ("exits", True), ("finalizes", False)])
def test_leaving_early_fails_the_job(run, name, catch):
    job = run(name, 3, odd=1, catch=catch)
    job.assert_raised("PeerExitedError", [1], [0, 2])
    job.assert_verdict("exited", [1])


def test_the_far_end_of_a_chain_is_the_culprit(run):
    job = run("exit_down_a_chain")
    job.assert_raised("PeerExitedError", [0], [1, 2, 3])
    job.assert_verdict("exited", [0])


@pytest.mark.parametrize(
    "name", ["raises_while_others_compute", "raises_while_a_peer_is_stopped", "raises_with_a_hook_of_its_own"]
)
def test_an_exception_ends_the_job_whatever_the_others_do(run, name):
    job = run(name, 3, odd=1)
    assert "no such shard" in job.output and job.output.count("ending the job") == 1
    job.assert_verdict("exited", [1])


def test_a_program_that_catches_the_error_can_save_its_work(run):
    job = run("checkpoints", 3, odd=0)
    assert sorted(job.told("saved")) == [1, 2]
    job.assert_verdict("exited", [0])


def test_a_killed_rank_is_named_afterwards(run):
    assert run("killed", odd=0).assert_verdict("unresponsive", [0])["waiting"] == [1, 2, 3]


def test_a_segfault_is_traced_to_its_line(run):
    finding = run("segfaults", 3, odd=2).assert_verdict("unresponsive", [2])
    assert "Segmentation fault" in finding["message"] and finding["where"]["2"] == at("segfault")


def test_shutdown_does_not_wait_for_a_stopped_peer(run):
    job = run("stopped_at_the_end", 2, odd=0, REFCOMM_TIMEOUT=2)
    assert job.status != 0 and "no answer from rank 0" in job.output


@pytest.mark.parametrize(("name", "timeout"), [("waits_in_a_loop", 1800), ("waits_on_a_future", 2)])
def test_other_ways_of_waiting_for_a_rank_that_has_exited(run, name, timeout):
    run(name, 2, odd=0, REFCOMM_TIMEOUT=timeout).assert_raised("PeerExitedError", [0], [1])


def test_an_error_caught_long_ago_does_not_keep_a_failed_job_alive(run):
    job = run("raises_long_after_a_caught_error", 3, odd=2)
    assert job.status != 0 and "ending the job: rank 2 raised" in job.output


def test_an_interrupt_anywhere_leaves_no_call_open(tmp_path):
    """The group may break, but must not stay busy with a call that nobody will end."""
    job = jobs.run(1, ["-m", "tests.faults.interrupts"], tmp_path)
    points = dict(re.findall(r"(dense|strided) (\d+)", job.output))
    assert job.status == 0 and len(points) == 2 and min(map(int, points.values())) > 10, job.output
