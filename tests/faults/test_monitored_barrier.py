import os
import signal

import pytest


@pytest.mark.parametrize(
    ("name", "absent", "settings"),
    [
        ("misses_a_barrier", [2], {"ALL": 0}),
        ("misses_a_barrier", [0, 3], {"ALL": 1, "REFCOMM_CHECK": 0, "REFCOMM_TOPOLOGY": "network"}),
        ("stopped_before_a_barrier", [0, 2], {"ALL": 1}),
    ],
)
def test_those_who_came_name_the_absent_and_the_late_are_told(start, name, absent, settings):
    job = start(name, ABSENT=absent, LIMIT=2, **settings)
    for facts in job.until_told("barrier", 4 - len(absent)).values():
        assert facts["missing"] == absent and f"missing ranks: {absent}" in facts["message"]
    assert max(facts["waited"] for facts in job.told("barrier").values()) >= 2
    job.release()
    for facts in job.told("stopping").values():
        os.kill(facts["pid"], signal.SIGCONT)
    assert job.wait().status == 0, job.output
    assert all("came too late" in job.told("barrier")[rank]["message"] for rank in absent)
    assert ["is broken" in facts["message"] for facts in job.told("after").values()] == [True] * 4
    assert job.findings[0]["culprits"] == absent


def test_it_fails_at_once_when_a_rank_has_exited(run):
    job = run("exits_before_a_barrier", 3, ABSENT=[0], LIMIT=1000, ALL=0)
    assert [facts["missing"] for facts in job.told("barrier").values()] == [[0], [0]]


def test_wait_all_ranks_waits_out_the_timeout(run):
    told = run("exits_before_a_barrier", 3, ABSENT=[0, 1], LIMIT=3, ALL=1).told("barrier")
    assert told[2]["missing"] == [0, 1] and told[2]["waited"] >= 3


def test_the_job_ends_though_the_absent_rank_never_comes(run):
    job = run("misses_a_barrier", 2, ABSENT=[1], LIMIT=0.5, ALL=0)
    assert "all but rank 1 have finished" in job.output
    job.assert_verdict("missing", [1])
