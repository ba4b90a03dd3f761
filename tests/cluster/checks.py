import json
import os
import sys
from pathlib import Path

from tests import jobs

PROGRAM = Path(__file__).with_name("program.py")
SCRIPTS = jobs.ROOT / "scripts"
SUPERVISE = ["-m", "refcomm", "supervise"]
# Templates say `python` and `mpirun`.
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
# Where MPI or the launcher kills the survivors outright too, the records show only that they had waited for rank 2.
KILLED = ([("unresponsive", [2])], [("missing", [2])])


def ready(folder):
    """What each rank that has started has said about itself."""
    return {int(path.suffixes[0][1:]): json.loads(path.read_text()) for path in folder.glob("ready.*.json")}


def ends_with_the_verdict(log, folder, ranks):
    """The findings in a failed job's records, which must be whole and must be the end of its log."""
    (run,) = (folder / "refcomm-runs").iterdir()
    assert sorted(path.name for path in run.glob("*.rec")) == [f"rank-{rank}.rec" for rank in range(ranks)], log
    assert log.endswith(jobs.refcomm_command("analyze", run).stdout), log
    return [(finding["kind"], finding["culprits"]) for finding in jobs.analyze(run)["findings"]]
