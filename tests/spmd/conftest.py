"""Every rank runs these tests in step. Run them with `mpiexec -n 3 python -m pytest --with-mpi tests/spmd`."""

import importlib.util
import os
import socket
import time

import pytest
from mpi4py import MPI

import refcomm as dist
from refcomm.transports import awareness, team
from tests.gpu import simulated
from tests.spmd.oracle import ARRAYS

passed = []


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: moves more than 2 GiB")
    config.addinivalue_line("markers", "large: moves tens of megabytes")
    config.addinivalue_line("markers", "torch: imports PyTorch, which is slow")
    config.addinivalue_line("markers", "arrays: runs on the array library that TEST_ARRAYS names")
    config.addinivalue_line("markers", "gpu: needs GPU arrays, real or simulated")
    config.addinivalue_line("markers", "lazy: tests CommTensor or trace")
    config.addinivalue_line("markers", "checked: needs the agreement check")
    config.addinivalue_line("markers", "unverified(why): does on purpose what a check of REFCOMM_VERIFY refuses")
    config.addinivalue_line("markers", "applies(condition): is left out of a launch where the condition is false")
    config.addinivalue_line("markers", "levels: is also run with the ranks on several hosts")
    config.addinivalue_line("markers", "brief: makes few enough calls to run where each takes a time slice")


def applies(item):
    least = max(mark.kwargs.get("min_size", 1) for mark in item.iter_markers("mpi"))
    has_arrays = ARRAYS != "numpy" or not item.get_closest_marker("gpu")
    return MPI.COMM_WORLD.size >= least and has_arrays and all(mark.args[0] for mark in item.iter_markers("applies"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test that is not meant for this launch is deselected, so that a skip always means that something is lacking."""
    for item in items:
        item.add_marker(pytest.mark.mpi)
        if item.path.name in ("test_commtensor.py", "test_trace.py"):
            item.add_marker(pytest.mark.lazy)
        if item.get_closest_marker("torch") and not importlib.util.find_spec("torch"):
            item.add_marker(pytest.mark.skip(reason="needs PyTorch"))
    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        passed.append(report.nodeid)
    if report.failed:
        # The other ranks would wait for this one, or go on out of step.
        os.write(2, f"\nFAILED on rank {MPI.COMM_WORLD.rank}: {report.nodeid}\n{report.longreprtext}\n".encode())
        time.sleep(0.2)
        MPI.COMM_WORLD.Abort(1)
        os._exit(1)


def pytest_unconfigure():
    os.write(1, f"rank {MPI.COMM_WORLD.rank} of {MPI.COMM_WORLD.size}: {len(passed)} passed\n".encode())


@pytest.fixture(scope="session", autouse=True)
def world():
    if ARRAYS.startswith("simulated"):
        simulated.install()
    if ARRAYS == "simulated-aware":
        simulated.offset, awareness.mpi_is_cuda_aware = 0, lambda: True
    device = None if ARRAYS == "numpy" else dist.select_gpu()
    if "TEST_HOSTS" in os.environ:
        team.RANKS_FOR_TWO_LEVEL_CHECK = 1
    # refcomm blocks inside MPI only where each rank has a processor. Both ways are tested on any machine.
    processors = {"plenty": set(range(64)), "few": {0}}.get(os.environ.get("TEST_PROCESSORS"))
    with pytest.MonkeyPatch.context() as patch:
        if processors:
            patch.setattr(os, "sched_getaffinity", lambda pid: processors)
        # Such as "aba": the host of each rank, so that two levels are tested without two hosts.
        if hosts := os.environ.get("TEST_HOSTS"):
            patch.setattr(socket, "gethostname", lambda: hosts[MPI.COMM_WORLD.rank])
        dist.init_process_group(timeout=300)
    yield
    dist.destroy_process_group()
    assert simulated.contexts <= {device}, "a context was made on another rank's GPU"


@pytest.fixture
def rank():
    return MPI.COMM_WORLD.rank


@pytest.fixture
def size():
    return MPI.COMM_WORLD.size


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def async_op(request):
    return request.param


@pytest.fixture
def fresh():
    """A group of all ranks whose counters start at zero."""
    group = dist.new_group()
    yield group
    dist.destroy_process_group(group)
