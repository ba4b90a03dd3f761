"""Time what the pytest plugin adds to a passing test, and to a failing one, which has the ranks started anew."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = """
import time
import pytest

@pytest.mark.ranks({ranks})
@pytest.mark.parametrize("number", range({count}))
def test_one(comm, number):
    comm.allreduce(number)
    assert {passes}
"""
# From the end of one test to the end of the next, less the body on its slowest rank.
CLOCK = """
import os, time
ends, bodies = [], []

def pytest_runtest_logreport(report):
    bodies.extend([report.duration] * (report.when == "call"))

def pytest_runtest_logfinish():
    ends.append(time.perf_counter())

def pytest_terminal_summary(terminalreporter):
    costs = [later - earlier - body for earlier, later, body in zip(ends, ends[1:], bodies[1:])]
    terminalreporter.write_line(" ".join(map(str, ["costs", *costs])))
"""


def costs(ranks: int, count: int, passes: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_one.py").write_text(TESTS.format(ranks=ranks, count=count, passes=passes))
        Path(folder, "conftest.py").write_text(CLOCK)
        done = subprocess.run([sys.executable, "-m", "pytest"], cwd=folder, capture_output=True, text=True, timeout=300)
    assert f"{count} {'passed' if passes else 'failed'}" in done.stdout, done.stdout
    return [*map(float, next(line for line in done.stdout.splitlines() if line.startswith("costs ")).split()[1:])]


for ranks in (2, 3, 4):
    passing, failing = costs(ranks, 300, True), costs(ranks, 6, False)
    median, ninth = statistics.median(passing), statistics.quantiles(passing, n=10)[-1]
    print(
        f"{ranks} ranks: a passing test adds {1e3 * median:.1f} ms, and nine in ten under {1e3 * ninth:.1f} ms; "
        f"a failing one adds {statistics.median(failing):.1f} s"
    )
