import os
import sys
from xml.etree import ElementTree

import pytest

from tests import jobs


class Outcomes(dict):
    """A run's JUnit cases by name, and its terminal output."""

    def of(self, name):
        kinds = [child for child in self[name] if child.tag in ("failure", "error", "skipped")]
        return "+".join("xfailed" if "xfail" in one.get("type", "") else one.tag for one in kinds) or "passed"

    def text(self, name):
        return "".join(f"{child.get('message', '')}\n{child.text}\n" for child in self[name])

    @property
    def by_name(self):
        return {name: self.of(name) for name in self}


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs plain pytest, or with `lead` another command that is given pytest's arguments."""
    for name in os.environ.keys() - jobs.environment().keys():
        monkeypatch.delenv(name)
    for name, value in jobs.environment(PYTHON=sys.executable, GLOO_SOCKET_IFNAME="lo").items():
        monkeypatch.setenv(name, value)

    def run(*arguments, lead=()):
        (report := pytester.path / "junit.xml").unlink(missing_ok=True)
        options = [*arguments, f"--junitxml={report}", "-o", "junit_logging=all"]
        if lead:
            result = pytester.run(*lead, *options, f"--basetemp={pytester.path / 'temporary'}", timeout=300)
        else:
            result = pytester.runpytest_subprocess(*options, timeout=300)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        outcomes = Outcomes((case.get("name"), case) for case in cases)
        outcomes.status, outcomes.output = result.ret, f"{result.stdout}\n{result.stderr}"
        return outcomes

    return run
