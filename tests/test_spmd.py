"""Launches the pytest-mpi suite in tests/spmd, which cannot launch itself."""

import re

import pytest

from tests import jobs

SPMD = jobs.ROOT / "tests" / "spmd"
# What is slow runs in one launch or two.
SMALL = "not huge and not large and not torch and not lazy"
GPU = "gpu or arrays and not large"
VERIFIED_ON_A_GPU = {"REFCOMM_VERIFY": "all", "TEST_ARRAYS": "simulated-cupy"}
ON_THE_LIBRARY, SEGMENTED = {"REFCOMM_SHARED_MEMORY": 0}, {"REFCOMM_SEGMENT_SIZE": "1M"}
BY_DEVICE = f"cpu:mpi,cuda:{jobs.BACKEND}"
FEW, PLENTY = {"TEST_PROCESSORS": "few"}, {"TEST_PROCESSORS": "plenty"}
# Each launch's ranks, its selection of tests and its settings.
LAUNCHES = {
    "2": (2, "not torch and not lazy", PLENTY),
    "2-lazy": (2, "torch or lazy", PLENTY),
    "3": (3, SMALL, SEGMENTED),
    "3-large": (3, "(large or lazy) and not huge and not torch", SEGMENTED),
    "4": (4, SMALL, FEW),
    "5": (5, SMALL, FEW),
    "1": (1, SMALL, {}),
    "3-blocking": (3, "brief", ON_THE_LIBRARY | PLENTY),
    "2-network": (2, SMALL, {"REFCOMM_TOPOLOGY": "network"} | PLENTY),
    "3-unchecked": (3, f"{SMALL} and not checked", {"REFCOMM_CHECK": 0}),
    "3-verified": (3, f"{SMALL} and not unverified", {"REFCOMM_VERIFY": "all"}),
    "2-gpu-verified": (2, f"({GPU}) and not unverified", VERIFIED_ON_A_GPU),
    "3-gpu-staged": (3, GPU, {"TEST_ARRAYS": "simulated", "REFCOMM_BACKEND": BY_DEVICE}),
    "2-gpu-direct": (2, GPU, {"TEST_ARRAYS": "simulated-aware"} | PLENTY),
}
# UCC's data never goes through refcomm's shared memory.
if jobs.BACKEND == "mpi":
    LAUNCHES |= {
        "2-library": (2, "not lazy", ON_THE_LIBRARY | PLENTY),
        "3-library": (3, "not huge and not torch and not lazy", ON_THE_LIBRARY | SEGMENTED),
        "5-on-3-hosts": (5, SMALL, {"TEST_HOSTS": "abaca"} | FEW),
        "3-on-2-hosts": (3, "levels", {"TEST_HOSTS": "aba"}),
    }
ON_EACH_MPI = ("1", "2", "3", "3-blocking", "3-on-2-hosts")


@pytest.mark.parametrize(
    ("ranks", "selection", "settings"),
    [
        pytest.param(*LAUNCHES[name], id=name, marks=[pytest.mark.extended] * (name not in ON_EACH_MPI))
        for name in LAUNCHES
    ],
)
def test_suite(ranks, selection, settings, tmp_path, pytestconfig):
    run_suite(ranks, selection, tmp_path, pytestconfig, **settings)


def run_suite(ranks, selection, folder, config, **settings):
    arguments = suite_arguments(selection, [SPMD], config.getoption("--no-skips"))
    assert_all_ranks_passed(jobs.run(ranks, arguments, folder, limit=600, **settings), ranks, least=20)


def suite_arguments(selection, tests, no_skips):
    options = ["--with-mpi", "-q", "-x", "--tb=short", "--color=no", "-p", "no:xdist", "-m", selection]
    return ["-m", "pytest", *options, *["-rs", "--no-skips"] * no_skips, *tests]


def assert_all_ranks_passed(job, ranks, least):
    """Gives the number of tests. Every rank must have run some: a launch that is wrong makes them skip."""
    assert job.status == 0, job.output
    counts = [*map(int, re.findall(rf"rank \d+ of {ranks}: (\d+) passed", job.output))]
    assert len(counts) == ranks and min(counts) >= least, job.output
    return min(counts)


def test_a_skip_on_one_rank_fails_the_run_under_no_skips(tmp_path):
    (tmp_path / "test_odd.py").write_text("import pytest\ndef test_odd(rank):\n    rank and pytest.skip('lacking')\n")
    plugins = ["-p", "tests.conftest", "-p", "tests.spmd.conftest"]
    job = jobs.run(2, ["-m", "pytest", "--with-mpi", "--no-skips", *plugins, "test_odd.py"], tmp_path)
    assert job.status != 0 and "Tests were skipped" in job.output, job.output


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
