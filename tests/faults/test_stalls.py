"""A rank is late, stopped or cut off."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests import jobs
from tests.faults import loopback
from tests.faults.harness import at


def test_a_slow_rank_is_warned_about_and_the_job_goes_on(start):
    job = start("busy", odd=0, REFCOMM_WARN_AFTER=1)
    job.until(lambda: job.output.count("warning:") >= 2)
    first = job.output.split("refcomm: ")[1]
    for text in ("all_reduce #3 on group 0 (4 ranks)", "for rank 0.", "never entered #3", at("idle"), "in load_shard"):
        assert text in first
    assert f"ranks 1-3: waiting in all_reduce(float64[4], SUM) at {at('step')}" in first
    (live,) = job.findings
    assert (live["kind"], live["culprits"], live["where"]["0"]) == ("missing", [0], at("idle"))
    job.release()
    assert job.wait().status == 0
    assert job.output.count("has cleared") == 1
    assert not (job.folder / "refcomm-runs").exists()


@pytest.mark.parametrize("settings", [{}, {"THREAD_LEVEL": "funneled"}, {"REFCOMM_CHECK": 0}], ids=str)
def test_a_busy_rank_is_an_error_at_the_timeout(run, settings):
    job = run("busy", 3, odd=0, REFCOMM_TIMEOUT=2, **settings)
    job.assert_raised("DistTimeoutError", [0], [1, 2], "alive", at("idle"))
    assert job.output.count("has waited") == 1
    assert job.output.count("THREAD_MULTIPLE") == ("THREAD_LEVEL" in settings)
    job.assert_verdict("missing", [0])


@pytest.mark.parametrize("topology", ["auto", "network"])
def test_a_rank_that_comes_after_the_timeout_is_told(start, topology):
    job = start("stopped", 2, odd=0, catch=True, REFCOMM_TIMEOUT=2, REFCOMM_TOPOLOGY=topology, TEST_PROCESSORS="plenty")
    job.until_told("error", 1)
    os.kill(job.told("stopping")[0]["pid"], signal.SIGCONT)
    assert job.wait().status == 0, job.output
    job.assert_raised("DistTimeoutError", [0], [0, 1])


@pytest.mark.parametrize(("name", "odd"), [("stopped", 0), ("holds_the_gil", 2)])
def test_an_unresponsive_rank(run, name, odd):
    job = run(name, odd=odd, REFCOMM_TIMEOUT=2)
    # Open MPI wakes a stopped rank as it ends the job, and then that rank is told too.
    (job.folder / f"error.{odd}.json").unlink(missing_ok=True)
    job.assert_raised("DistTimeoutError", [odd], job.others(odd), f"last call all_reduce #2 at {at('step')}")
    job.assert_verdict("unresponsive", [odd])


def test_a_stall_inside_a_blocking_call_ends_the_job(run):
    settings = {"REFCOMM_TIMEOUT": 3, "REFCOMM_SHARED_MEMORY": 0, "TEST_PROCESSORS": "plenty"}
    job = run("stopped_inside_the_transfer", 2, odd=0, **settings)
    assert "inside all_reduce #2" in job.output and "ending the job" in job.output
    job.assert_verdict("unresponsive", [0])


def test_a_cut_link_blames_no_ranks_code(run):
    private = ["unshare", "--map-root-user", "--net", sys.executable, loopback.__file__]
    over_tcp = {
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "MPIR_CVAR_NOLOCAL": 1,
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
    }
    settings = {"HOST_NETWORK": os.readlink("/proc/self/ns/net"), "REFCOMM_TOPOLOGY": "network", "REFCOMM_TIMEOUT": 3}
    if subprocess.run([*private, "true"], env=jobs.environment(**settings)).returncode:
        pytest.skip("needs network namespaces")
    job = run("link_is_cut", 2, odd=1, wrapper=private, **over_tcp, **settings)
    job.assert_raised("DistTimeoutError", [], [0, 1], "every rank has made its call")
    job.assert_verdict("transport", [])


def test_the_partner_of_a_late_rank_is_a_victim(run):
    job = run("late_in_a_subgroup", odd=3, REFCOMM_TIMEOUT=2)
    job.assert_raised("DistTimeoutError", [3], [0, 1, 2])
    finding = job.assert_verdict("missing", [3])
    assert (finding["waiting"], finding["group"], finding["collective_seq_id"]) == ([0, 1, 2], "2", 1)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
def test_a_job_killed_at_its_time_limit(start, how):
    job = start("busy", odd=2, REFCOMM_WARN_AFTER=3)
    job.until(lambda: "warning" in job.output)
    if how == signal.SIGKILL:
        job.kill()
    else:
        for facts in job.told("ready").values():
            os.kill(facts["pid"], how)
        job.wait()
    time.sleep(0.3)
    finding = job.assert_verdict("missing", [2])
    assert (finding["waiting"], finding["where"]["2"]) == ([0, 1, 3], at("idle"))
    assert jobs.analyze(job.folder / "refcomm-runs")["calls"] == 11


@pytest.mark.parametrize("name", ["busy", "busy_with_handlers"])
def test_sigusr1_prints_the_state_once(start, name):
    job = start(name, 3, odd=1)
    ranks = job.until_told("ready", 3)
    time.sleep(1.5)
    for facts in ranks.values():
        os.kill(facts["pid"], signal.SIGUSR1)
    job.until(lambda: at("idle") in job.output)
    if name == "busy_with_handlers":
        os.kill(ranks[1]["pid"], signal.SIGTERM)
        job.until_told("SIGUSR1", 3)
        job.until_told("SIGTERM", 1)
    job.release()
    assert job.wait().status == 0
    assert job.output.count("state on SIGUSR1") == 1 and "for rank 1" in job.output


def test_a_work_that_nobody_waits_for_is_logged(run):
    job = run("logs", 2, odd=1, REFCOMM_TIMEOUT=2)
    told = job.told("records")[0]
    (failure,) = [record for record in told["records"] if "work_nccl_exception" in record[0]]
    assert failure[0]["work_nccl_exception"] == told["error"] and "for rank 1" in told["error"]
    strings, integers = told["records"][0]
    assert (strings["pg_desc"], integers["last_enqueued_work"], integers["last_completed_work"]) == (
        "default_pg",
        1,
        -1,
    )
    (path,) = job.folder.glob("refcomm-runs/*/rank-0.jsonl")
    assert {"strings": failure[0], "integers": failure[1]} in map(json.loads, path.read_text().splitlines())


def test_an_uncaught_short_wait_names_the_rank_that_was_late(run):
    job = run("gives_up_waiting", 3, odd=1)
    assert "for rank 1." in job.output
    job.assert_verdict("missing", [1])


def test_an_interrupted_call_leaves_its_array_alone(run):
    job = run("is_interrupted", 2, odd=1, catch=True)
    assert job.status == 0 and sorted(job.told("error")) == [0, 1], job.output


def test_a_signal_handlers_collective_cannot_wait_for_the_one_it_interrupted(run):
    job = run("calls_from_a_handler", 0)
    job.assert_raised("DistBackendError", [], [0], "from a signal handler")


def test_a_deadline_holds_when_the_diagnosis_fails(run):
    job = run("a_fault_in_the_diagnosis", 2, odd=1, REFCOMM_TIMEOUT=1)
    assert job.status != 0 and "the watchdog of rank 0 has a fault" in job.output, job.output
    assert job.told("error")[0]["kind"] == "DistTimeoutError"


def test_a_receive_still_fails_after_many_later_groups(run):
    job = run("a_receive_on_a_group_long_gone", 2, odd=1)
    assert job.status != 0 and list(job.told("error")) == [0], job.output
