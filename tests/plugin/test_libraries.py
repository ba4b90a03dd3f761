"""Tests that communicate through PyTorch or a compiled library."""

import pytest

from tests.native.conftest import mpicc

ON_TORCH = """
import pytest, torch, torch.distributed as dist, refcomm.torch

@pytest.fixture(params=["refcomm", "gloo"])
def world(request):
    dist.init_process_group(request.param, init_method="mpi://")
    yield
    dist.destroy_process_group()

@pytest.mark.ranks(2, timeout=60)
@pytest.mark.parametrize("way", ["early", "right"])
def test_sum(world, way):
    if way == "right" or dist.get_rank() == 0:
        dist.all_reduce(total := torch.ones(3))
        assert total[0] == 2
"""
IN_C = """
import ctypes, pytest

@pytest.mark.ranks(2, timeout=60)
@pytest.mark.parametrize("way", ["early", "right"])
def test_meet(comm, way):
    if way == "right" or comm.rank == 0:
        ctypes.PyDLL("./libmeet.so").meet()
"""


def test_pytorch(pytester, run):
    pytest.importorskip("torch")
    pytester.makepyfile(test_it=ON_TORCH)
    outcomes = run()
    for backend in ("refcomm", "gloo"):
        assert outcomes.of(f"test_sum[{backend}-right]") == "passed", outcomes.output
        report = outcomes.text(f"test_sum[{backend}-early]")
        assert "rank 1 has left the test" in report and "all_reduce(float32[3], SUM) at test_it.py:13" in report
    assert "warning" not in outcomes.output


def test_a_library_that_waits_with_the_gil(pytester, run):
    source = pytester.makefile(".c", meet="#include <mpi.h>\nvoid meet(void) { MPI_Barrier(MPI_COMM_WORLD); }")
    mpicc("-shared", "-fPIC", source, "-o", pytester.path / "libmeet.so")
    pytester.makepyfile(test_it=IN_C)
    outcomes = run()
    assert outcomes.by_name == {"test_meet[early]": "failure", "test_meet[right]": "passed"}, outcomes.output
    report = outcomes.text("test_meet[early]")
    assert "rank 1 has left the test" in report and "test_it.py:7 (in libmeet, MPI_Barrier)" in report
