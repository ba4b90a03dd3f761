"""refcomm's pytest plugin: runs tests that are marked `ranks` on that many MPI ranks.

pytest loads this in every project, and importing refcomm would import NumPy. So this file stands outside the package,
and turns to `refcomm.integrations.pytest` only once a test or an option asks for ranks.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("refcomm", "tests on MPI ranks")
    group.addoption(
        "--ranks-launcher",
        metavar="COMMAND",
        help="what starts the ranks, such as 'srun --mpi=pmix'; it is given -n (default: the mpiexec of mpi4py's MPI)",
    )
    group.addoption(
        "--ranks-timeout",
        type=_seconds,
        default=300.0,
        metavar="SECONDS",
        help="how long a test may take if its marker does not say (default: 300)",
    )
    group.addoption(
        "--refcomm",
        action="store_true",
        help="under mpiexec: give one report for each test, and a verdict instead of a hang",
    )


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) <= math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return seconds


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Before any conftest.py, which may start MPI.
    if getattr(early_config.known_args_namespace, "refcomm", False):
        from refcomm.integrations.pytest.relaunch import take_over_the_launch

        take_over_the_launch(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(n, timeout=None): run on n MPI ranks, or on each number in a list")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        from refcomm.integrations.pytest.cases import parametrize

        parametrize(metafunc, marker)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("ranks") for item in session.items):
        from refcomm.integrations.pytest.controller import take_control

        take_control(session.config)


@pytest.fixture(scope="session")
def comm() -> Any:
    """The mpi4py communicator of the test's ranks."""
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """An empty folder for this test, the same on all of its ranks."""
    rank = request.config.pluginmanager.get_plugin("refcomm-rank")
    path: Path = rank.shared_folder() if rank else request.getfixturevalue("tmp_path")
    return path
