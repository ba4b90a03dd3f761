"""Shared memory fails, or a rank fails in it."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests import jobs
from tests.faults.harness import at

ON_MPI = {"REFCOMM_BACKEND": "mpi"}


def in_own_namespace(setup=":"):
    """The job's System V segments are its own, and what is left of them afterwards is written to `left`."""
    script = f'{setup}; "$@"; status=$?; sleep 2; tail -n +2 /proc/sysvipc/shm > left; exit $status'
    shell = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--ipc", "sh", "-c"]
    if subprocess.run([*shell, setup]).returncode:
        pytest.skip("needs IPC namespaces")
    return [*shell, script, "sh"]


@pytest.mark.parametrize(("ranks", "processors"), [(2, "plenty"), (3, "")])
def test_a_rank_that_stops_in_the_middle_of_a_call_makes_the_others_raise(ranks, processors, start):
    settings = {"REFCOMM_TIMEOUT": 3, "TEST_PROCESSORS": processors, **ON_MPI}
    job = start("stopped_in_shared_memory", ranks, odd=1, catch=True, **settings)
    job.until_told("error", ranks - 1)
    job.assert_raised("DistTimeoutError", [1], job.others(1), "all_reduce #2", at("halted"))
    os.kill(job.told("stopping")[1]["pid"], signal.SIGCONT)
    # It must not go on with the half of a result.
    assert job.until_told("error", ranks)[1]["culprits"] == [1]


def test_a_rank_that_is_killed_in_the_middle_of_a_call_is_named_and_leaves_nothing(run):
    files = set(Path("/dev/shm").glob("refcomm-[!t]*"))
    job = run("killed_in_shared_memory", 3, odd=1, wrapper=in_own_namespace(), **ON_MPI)
    assert job.assert_verdict("unresponsive", [1])["waiting"] == [0, 2]
    assert (job.folder / "left").read_text() == "" and set(Path("/dev/shm").glob("refcomm-[!t]*")) <= files


def test_where_shared_memory_is_short_all_ranks_use_mpi_and_one_says_so(run):
    wrapper = in_own_namespace("echo 2000000 > /proc/sys/kernel/shmmax")
    job = run("reports_its_transports", 3, wrapper=wrapper, UCX_TLS="posix,self", **ON_MPI)
    assert job.status == 0 and job.output.count("got no shared memory") == 1, job.output
    assert [told["names"] for told in job.told("transports").values()] == [["mpi", "mpi"]] * 3


@pytest.mark.parametrize("setting", [0, 1])
def test_the_record_names_the_transport(setting, run):
    job = run("reports_its_transports", 2, REFCOMM_SHARED_MEMORY=setting)
    job.assert_silent_success()
    name = "shared_memory" if setting and jobs.BACKEND == "mpi" else jobs.BACKEND
    assert [told["names"] for told in job.told("transports").values()] == [[name, name]] * 2
