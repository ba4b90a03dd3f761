"""The harness of `make test-gpu`, so that a real GPU's time is not spent on it."""

import pytest

from tests import jobs
from tests.gpu import report


def test_the_basics_on_the_simulated_gpu(tmp_path):
    pytest.importorskip("torch")
    job = jobs.run(0, ["-m", "tests.gpu.report", "--simulated", "--basics"], tmp_path, limit=450)
    assert job.status == 0 and job.output.endswith("7 passed, 0 failed\n"), job.output
    text = (tmp_path / "build" / "gpu-report.md").read_text()
    for expected in ("A rehearsal", "The later parts have not run", "| Streams | passed |", "by hand", "GPU to MPI"):
        assert expected in text


@pytest.mark.parametrize(
    ("program", "limit", "result"),
    [("print('the cause'); exit(1)", 60, "FAILED"), ("print('the cause', flush=True); sleep(60)", 3, "OUT OF TIME")],
)
def test_a_part_that_does_not_pass_is_in_the_report_with_its_log(program, limit, result, tmp_path):
    def way(folder, limit):
        return report.Trial(tmp_path, True).program(0, ["-c", f"from time import sleep; {program}"], folder, limit)

    text = report.markdown([report.attempt("Part", way, tmp_path, limit)], True, True)
    assert f"| Part | {result} |" in text and "the cause" in text
