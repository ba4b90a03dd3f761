"""How the ranks are started and ended, and suites that mpiexec has started."""

import shlex
import signal
import sys

import pytest

from refcomm.runtime.launchers import without_launch
from tests import jobs

TWO = "import os, time, pytest\n@pytest.mark.ranks(2)\ndef test_two(comm):\n    assert comm.size == 2\n"
UNDER_MPIEXEC = [*jobs.launcher(3), sys.executable, "-m", "pytest"]


def test_the_launcher_is_that_of_mpi4pys_mpi_whatever_is_on_the_path(pytester, run, monkeypatch):
    (pytester.path / "mpiexec").write_text("#!/bin/sh\nexit 7")
    (pytester.path / "mpiexec").chmod(0o755)
    monkeypatch.setenv("PATH", str(pytester.path), prepend=":")
    # An allocation of one task on another host.
    for name, value in {"JOBID": 7, "JOB_ID": 7, "NODELIST": "absent", "TASKS_PER_NODE": 1, "NNODES": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    pytester.makepyfile(TWO)
    assert run().by_name == {"test_two": "passed"}


def test_a_launcher_can_be_named(pytester, run):
    pytester.makepyfile(TWO + "    assert os.environ['THROUGH'] == 'a wrapper'")
    launcher = shlex.join(["env", "THROUGH=a wrapper", jobs.launcher(2)[0]])
    assert run(f"--ranks-launcher={launcher}").by_name == {"test_two": "passed"}


@pytest.mark.parametrize(
    ("launcher", "text"),
    [
        ("absent", "there is no launcher 'absent'"),
        ("sh -c 'echo no slots; exit 4'", "the launcher exited with status 4.\nno slots"),
        ("""sh -c 'shift; exec "$@"'""", "MPI sees a world of 1"),
    ],
)
def test_a_launch_that_fails_is_an_error_with_its_cause(launcher, text, pytester, run):
    pytester.makepyfile(TWO)
    outcomes = run(f"--ranks-launcher={launcher}")
    assert outcomes.by_name == {"test_two": "error"} and text in outcomes.text("test_two"), outcomes.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_pytest(number, tmp_path):
    (tmp_path / "test_it.py").write_text(TWO + "    open('inside', 'w').close()\n    time.sleep(600)")
    # A shell's background job starts with it ignored.
    (tmp_path / "conftest.py").write_text("import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)")
    with jobs.Job(0, ["-m", "pytest"], tmp_path) as job:
        job.until((tmp_path / "inside").exists)
        job.process.send_signal(number)
        job.wait().until_nothing_is_left()


def test_a_new_launch_keeps_the_users_tuning():
    tuning = dict.fromkeys(["OMPI_MCA_btl", "PMIX_MCA_psec", "UCX_TLS", "OMPI_ALLOW_RUN_AS_ROOT", "FLUX_LIMITER"], "")
    launch = dict.fromkeys(["OMPI_COMM_WORLD_RANK", "PMI_FD", "PMIX_RANK", "OMPI_MCA_ess", "SLURM_STEP_ID"], "")
    allocation = {"SLURM_JOB_ID": ""}
    assert without_launch(tuning | launch | allocation) == tuning
    assert without_launch(tuning | launch | allocation, keeps_allocation=True) == tuning | allocation


OLD_SUITE = """
import pytest
from mpi4py import MPI

comm = MPI.COMM_WORLD

@pytest.mark.mpi
def test_count():
    assert comm.rank != 1, "the real failure"
    assert comm.allreduce(1) == comm.size

@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("root", range(comm.size))
def test_mass(root, mpi_tmp_path):
    assert comm.bcast(comm.rank, root) == root

@pytest.mark.mpi(min_size=4)
def test_wide():
    pass

@pytest.mark.mpi_skip
def test_serial():
    pass

@pytest.mark.mpi_xfail
def test_known():
    assert comm.size == 1

@pytest.mark.ranks(2)
def test_marked():
    assert comm.size == 2

def test_left_out():
    pass
"""


def test_a_suite_under_mpiexec_gets_one_report(pytester, run):
    pytester.makepyfile(OLD_SUITE, test_absent="import pytest\npytest.importorskip('absent')")
    outcomes = run("--with-mpi", "--refcomm", "-k", "not left_out", "--color=no", lead=UNDER_MPIEXEC)
    assert outcomes.status == 1 and outcomes.output.count("test session starts") == 1
    assert "1 failed, 4 passed, 3 skipped, 1 deselected, 1 xfailed" in outcomes.output
    assert "rank 1: AssertionError: the real failure" in outcomes.text("test_count")
    assert outcomes.of("test_mass[2]") == "passed"


@pytest.mark.extended
def test_under_mpiexec_the_last_failure_can_be_run_again(pytester, run):
    pytester.makepyfile(OLD_SUITE)
    assert len(run("--with-mpi", "--refcomm", "-x", lead=UNDER_MPIEXEC)) == 1
    assert run("--with-mpi", "--refcomm", "--lf", lead=UNDER_MPIEXEC).by_name == {"test_count": "failure"}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("lead", "options", "text"),
    [
        (UNDER_MPIEXEC, ["absent.py"], "file or directory not found: absent.py"),
        (UNDER_MPIEXEC, ["test_broken.py"], "No module named 'absent'"),
        (UNDER_MPIEXEC, ["-n", "2"], "cannot be used with xdist"),
        ([*UNDER_MPIEXEC[:-1], "mpi4py", "-m", "pytest"], ["-p", "mpi4py.MPI"], "MPI was loaded before pytest"),
    ],
    ids=["no file", "no module", "xdist", "MPI is loaded"],
)
def test_what_cannot_work_under_mpiexec(lead, options, text, pytester, run):
    pytester.makepyfile(test_broken="import absent")
    outcomes = run("--refcomm", *options, lead=lead)
    assert outcomes.status != 0 and text in outcomes.output, outcomes.output
