"""The straggler summary and the trace, on real jobs."""

import pytest

from tests import jobs
from tests.traces import read_trace

pytestmark = pytest.mark.extended
PROGRAMS = jobs.ROOT / "tests" / "timing_programs.py"


def results(folder, ranks, arguments, **settings):
    job = jobs.run(ranks, arguments, folder, limit=240, REFCOMM_DIR=folder / "runs", **settings)
    assert job.status == 0, job.output
    done = jobs.refcomm_command("export", folder / "runs", "--format", "perfetto", "-o", folder / "trace.json")
    assert done.returncode == 0, done.stderr
    stragglers = [(item["rank"], item["op"]) for item in jobs.analyze(folder / "runs")["stragglers"]]
    return stragglers, *read_trace(folder / "trace.json")


def test_a_planted_straggler_among_32_ranks(tmp_path):
    assert results(tmp_path, 32, [PROGRAMS, "training"])[0] == [(21, "all_reduce")]


def test_threads_and_async_calls_nest(tmp_path):
    _, calls, links = results(tmp_path, 3, [PROGRAMS, "overlapping"])
    assert len(calls) == 15
    assert sorted((send["pid"], receive["pid"]) for send, receive in links) == [(0, 1), (1, 2), (2, 0)]


def test_an_unchanged_program_whose_rings_have_wrapped(tmp_path):
    arguments = ["-m", "refcomm", "run", PROGRAMS, "unchanged"]
    stragglers, calls, links = results(tmp_path, 3, arguments, REFCOMM_BUFFER_SIZE=48)
    assert stragglers == [(2, "send")]
    # Rank 0 keeps its last 8 steps, in which it takes any tag. The senders' tags tell the steps apart.
    tags = [send["args"]["tag"] for send, receive in links if (send["pid"], receive["name"]) == (2, "recv")]
    assert tags == [step % 3 for step in range(12, 20)]
    assert sum(call["name"] == "recv" for call in calls) == sum(receive["name"] == "recv" for _, receive in links)
