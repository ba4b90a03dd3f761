import pytest

from tests import jobs
from tests.faults.harness import at


@pytest.mark.parametrize("settings", [{}, {"THREAD_LEVEL": "single"}], ids=str)
def test_both_receive_first(run, settings):
    job = run("both_receive", 3, **settings)
    job.assert_raised("DeadlockError", [0, 1], range(3), at("receive"))
    assert job.output.count("wait for each other") == 1
    assert job.assert_verdict("deadlock", [0, 1])["waiting"] == [2]


def test_all_send_a_large_message_first(run):
    job = run("all_send", 3)
    job.assert_raised("DeadlockError", [0, 1, 2], range(3), at("send"))
    job.assert_verdict("deadlock", [0, 1, 2])


def test_groups_entered_in_different_orders(run):
    job = run("groups_in_other_orders", odd=1)
    job.assert_raised("DeadlockError", [0, 1, 2, 3], range(4), "on group 1", "on group 2")
    job.assert_verdict("deadlock", [0, 1, 2, 3])


def test_a_rank_skips_a_halo_exchange(run):
    job = run("skips_an_exchange", 2, odd=0)
    job.assert_raised(
        "DeadlockError", [0, 1], [0, 1], "sendrecv from rank 0", at("halo"), "exact_sum(float64[5000]", at("residual")
    )
    job.assert_verdict("deadlock", [0, 1])


def test_a_wrong_tag(run):
    job = run("wrong_tag", 2)
    job.assert_raised("DeadlockError", [0, 1], range(2), f"tag 1 at {at('tag one')}", f"tag 2 at {at('tag two')}")
    job.assert_verdict("unmatched_p2p", [0, 1])


def test_a_cycle_that_a_thread_breaks_is_only_warned_about(start):
    job = start("cycle_with_a_thread", 2, REFCOMM_WARN_AFTER=3)
    job.until(lambda: "warning" in job.output)
    [finding] = jobs.analyze(job.folder / "refcomm-runs")["findings"]
    assert "possible deadlock" in finding["message"] and "rank 0: may have another live thread" in finding["message"]
    job.release()
    assert job.wait().status == 0
    assert "possible deadlock" in job.output and "rank 0: has another live thread" in job.output


def test_a_cycle_that_a_thread_does_not_break_raises_at_the_timeout(run):
    run("cycle_with_a_thread", 2, REFCOMM_TIMEOUT=3).assert_raised("DistTimeoutError", [0, 1], [0, 1], "deadlock")


def test_a_cycle_that_a_short_timeout_breaks(run):
    run("cycle_with_a_short_timeout", 2).assert_silent_success()
