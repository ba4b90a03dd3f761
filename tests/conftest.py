import pytest

pytest.register_assert_rewrite("tests.jobs", "tests.spmd.calls", "tests.spmd.oracle", "tests.faults.harness")


def pytest_ignore_collect(collection_path, config):
    # tests/test_spmd.py runs this folder under mpiexec.
    if collection_path.name == "spmd" and not config.getoption("--with-mpi"):
        return True
    return None
