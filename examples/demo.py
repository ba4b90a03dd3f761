"""What `make demo` runs: one healthy job on 4 ranks, then three faulty ones."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHON = sys.executable
FOUR_RANKS = ["timeout", "120", HERE.parent / "scripts" / "mpiexec", "-n", "4", PYTHON]


def show(title, command, expected, fails=True, **settings):
    print(f"\n=== {title}\n", flush=True)
    env = os.environ | {"PYTHON": PYTHON, "OMP_NUM_THREADS": "1"} | settings
    done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout.rstrip())
    if expected not in done.stdout or bool(done.returncode) != fails:
        sys.exit(f"\nThe demo went wrong: expected {expected!r}, and the exit status was {done.returncode}.")


with tempfile.TemporaryDirectory() as folder:
    faults = [*FOUR_RANKS, HERE / "faults.py"]
    show("Data-parallel training", [*FOUR_RANKS, HERE / "train.py"], "4 ranks: accuracy", fails=False)
    show("Rank 2 reduces fewer rows than the others", [*faults, "mismatch"], "rank 2 differs")
    show("Rank 0 misses a monitored barrier", [*faults, "barrier"], "missing ranks: [0]")
    show("Rank 3 hangs in its data loader (REFCOMM_TIMEOUT=2)", [*faults, "hang"], "for rank 3", REFCOMM_TIMEOUT="2")
    show("The same verdict from the records", [PYTHON, "-m", "refcomm", "analyze", "refcomm-runs"], "[missing]")
print("\nEach fault was named, as it should be.")
