"""Launches the pytest-mpi suite in tests/spmd, which cannot launch itself."""

import re

import pytest

from tests import jobs

# Without the large arrays, which the plain runs cover.
QUICK = ["-m", "not huge"]


@pytest.mark.parametrize(
    ("ranks", "options", "settings"),
    [
        pytest.param(1, QUICK, {}, id="1"),
        pytest.param(2, [], {"TEST_PROCESSORS": "plenty"}, id="2"),
        pytest.param(3, QUICK, {}, id="3"),
        pytest.param(4, QUICK, {"TEST_PROCESSORS": "few"}, id="4"),
        pytest.param(3, ["-m", "brief"], {"TEST_PROCESSORS": "plenty"}, id="3-blocking"),
        pytest.param(2, QUICK, {"REFCOMM_TOPOLOGY": "network", "TEST_PROCESSORS": "plenty"}, id="2-network"),
        pytest.param(3, ["-m", "not huge and not checked"], {"REFCOMM_CHECK": 0}, id="3-unchecked"),
    ],
)
def test_suite(ranks, options, settings, tmp_path):
    arguments = ["-m", "pytest", "--with-mpi", "-q", "-x", "-p", "no:xdist", *options, jobs.ROOT / "tests" / "spmd"]
    job = jobs.run(ranks, arguments, tmp_path, limit=600, **settings)
    assert job.status == 0, job.output
    # Every rank must have run tests: a launch that is wrong makes them skip.
    counts = re.findall(rf"rank \d+ of {ranks}: (\d+) passed", job.output)
    assert len(counts) == ranks and min(map(int, counts)) >= 20, job.output


def test_a_failure_on_one_rank_ends_the_run(tmp_path):
    (tmp_path / "test_odd.py").write_text(
        "import pytest, refcomm\n"
        "@pytest.mark.mpi\n"
        "def test_odd(rank):\n"
        "    assert rank == 0, 'only this rank fails'\n"
        "    refcomm.barrier()\n"
    )
    job = jobs.run(2, ["-m", "pytest", "--with-mpi", "-p", "tests.spmd.conftest", "test_odd.py"], tmp_path)
    assert job.status != 0
    assert "only this rank fails" in job.output
