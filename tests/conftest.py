import functools
import os
import subprocess
import sys

import pytest

pytest.register_assert_rewrite(
    "tests.jobs",
    "tests.spmd.calls",
    "tests.spmd.oracle",
    "tests.faults.harness",
    "tests.cluster.checks",
    "tests.watch.harness",
)

# What `make test` leaves to `make test-extended`, by the start of a test's id. The mark `extended` adds a single test,
# and `each_mpi` keeps one in `make test`, which CI runs on both MPIs.
EXTENDED = (
    "tests/error_classes/",
    "tests/faults/test_hangs.py",
    "tests/faults/test_supervise.py",
    "tests/gpu/",
    "tests/intercept/test_bounds.py",
    "tests/native/test_programs.py",
    "tests/plugin/test_libraries.py",
    "tests/plugin/test_ordinary.py",
    "tests/plugin/test_verdicts.py",
    "tests/pytorch/",
    "tests/test_docs.py",
    "tests/test_docstrings.py",
    "tests/unit/test_large_runs.py",
    "tests/verify/",
    "tests/watch/",
)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_collection_modifyitems(items):
    if any(item.get_closest_marker("ranks") for item in items):
        from tests import jobs

        os.environ.update(jobs.ON_THIS_HOST, GLOO_SOCKET_IFNAME="lo")
    for item in items:
        if item.nodeid.startswith(EXTENDED) and not item.get_closest_marker("each_mpi"):
            item.add_marker(pytest.mark.extended)


@functools.cache
def has_mpi_4():
    """By a symbol, since Open MPI 5 has the calls and still says 3.1."""
    probe = "import ctypes; from mpi4py import MPI; exit(not hasattr(ctypes.CDLL(MPI.__file__), 'MPI_Precv_init'))"
    return not subprocess.call([sys.executable, "-c", probe], env=os.environ | {"MPI4PY_RC_INITIALIZE": "0"})


def pytest_runtest_setup(item):
    if item.get_closest_marker("mpi_4") and not has_mpi_4():
        pytest.skip("this MPI lacks the calls of MPI 4.0")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nTests were skipped, and --no-skips is set.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_ignore_collect(collection_path, config):
    # tests/test_spmd.py runs this folder under mpiexec.
    if collection_path.name == "spmd" and not config.getoption("--with-mpi"):
        return True
    # `make test-ucc` runs this one. Leaving it out is not a skip, so that a skip can always count as a failure.
    if collection_path.name == "ucc" and os.environ.get("REFCOMM_BACKEND") != "ucc":
        return True
    return None
