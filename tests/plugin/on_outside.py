"""`make test-outside` runs this: mpi4py's own tests, from its source on PyPI, go under the plugin as without it."""

import re
import sys

from scripts.run_outside_programs import FOLDER, source_of
from tests import jobs


def test_mpi4pys_tests(run, tmp_path):
    FOLDER.mkdir(parents=True, exist_ok=True)
    names = ("cco_obj", "cco_obj_inter", "cco_ngh_obj", "comm", "comm_topo", "p2p_obj", "request")
    files = [source_of("mpi4py") / "test" / f"test_{name}.py" for name in names]
    arguments = [*files, "-q", "--color=no", "-p", "no:cacheprovider"]
    plain = jobs.run(2, ["-m", "pytest", *arguments], tmp_path, limit=200)
    (counts,) = set(re.findall(r"(\d+ passed(?:, \d+ skipped)?)", plain.output))
    outcomes = run(*arguments, "--refcomm", lead=[*jobs.launcher(2), sys.executable, "-m", "pytest"])
    assert (plain.status, outcomes.status) == (0, 0) and counts in outcomes.output, outcomes.output
    print(counts)
