"""The commands of docs/guides/frameworks.md. `make test-frameworks` runs this."""

import functools
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests import jobs, manual
from tests.watch.harness import Watched, free_port, torchrun

EXAMPLES = jobs.ROOT / "examples" / "frameworks"
COMMANDS = "".join(manual.blocks(jobs.ROOT / "docs" / "guides" / "frameworks.md", "sh")).splitlines()


def launch(command, folder):
    launcher, *words = (EXAMPLES / word if word.endswith(".py") else word for word in shlex.split(command))
    if launcher == "mpiexec":
        return Watched(folder, words[3:], mpi_ranks=int(words[1]))
    if launcher == "torchrun":
        return Watched(folder, torchrun(*words[1:]))
    on_loopback = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    return Watched(folder, [Path(sys.executable).with_name(launcher), words[0], *on_loopback, *words[1:]])


def program_of(command):
    return re.search(r"\w+\.py", command)[0]


def weights(job):
    return re.search(r"2 ranks on \w+: weights (\w+)", job.output)[1]


@pytest.fixture(scope="session")
def plain_weights(tmp_path_factory):
    @functools.cache
    def of(program):
        with launch(f"torchrun --nproc-per-node 2 {program}", tmp_path_factory.mktemp("plain")) as job:
            assert job.wait().status == 0, job.output
            return weights(job)

    return of


@pytest.mark.parametrize("command", COMMANDS)
def test_the_weights_are_those_of_a_job_without_refcomm(command, plain_weights, tmp_path):
    with launch(command, tmp_path) as job:
        job.assert_healthy()
        assert weights(job) == plain_weights(program_of(command))
        assert ("on refcomm" in job.output) == ("--refcomm-backend" in command)


@pytest.mark.parametrize("command", COMMANDS)
def test_an_evaluation_on_one_rank_is_named_at_its_line(command, tmp_path):
    lines = (EXAMPLES / program_of(command)).read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if line.endswith("# the bug"))
    with launch(f"{command} --bug", tmp_path) as job:
        assert job.wait().status != 0, job.output
        job.until_nothing_is_left()
        (finding,) = jobs.analyze(job.records)["findings"]
        assert finding["kind"] == "mismatch" and finding["message"].splitlines()[0] in job.output
        line = f"{program_of(command)}:{number}"
        assert line in finding["message"] and line in job.output, job.output
