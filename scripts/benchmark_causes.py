"""Plant each cause of slowness in a real job, and compare what `analyze` says it costs with what removing it saves."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests import jobs

PROGRAMS = jobs.ROOT / "tests" / "slow_programs.py"
PLANTED = {"straggler": 4, "imbalance": 4, "garbage_collection": 2, "shared_processor": 2, "tiny_calls": 2}
CONTROLS = [("balanced", 2), ("balanced", 4), ("balanced_computing", 2), ("short", 4)]


def analyzed(ranks, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        job = jobs.run(ranks, [PROGRAMS, *arguments], folder, REFCOMM_DIR=folder)
        assert job.status == 0, job.output
        report = jobs.analyze(folder)
    return report["time"]["seconds"], {cause["kind"]: cause["seconds"] for cause in report["causes"]}


def planted(repeats):
    for kind, ranks in PLANTED.items():
        rows = []
        for _ in range(repeats):
            (slow, causes), (cured, left) = analyzed(ranks, kind), analyzed(ranks, kind, "cured")
            rows.append((causes.get(kind, 0), slow - cured, {*causes} - {kind}, {*left}))
        predicted, measured, beside, left = zip(*rows, strict=True)
        errors = [one / other - 1 for one, other in zip(predicted, measured, strict=True)]
        print(
            f"{kind}, {ranks} ranks: predicted {statistics.median(predicted):.2f} s, "
            f"measured {statistics.median(measured):.2f} s, errors {min(errors):+.0%} to {max(errors):+.0%}; "
            f"also named {sorted(set().union(*beside))}, and when cured {sorted(set().union(*left))}",
            flush=True,
        )


def controls(repeats, load):
    with contextlib.ExitStack() as stack:
        for _ in range(load):
            loop = "import time\nuntil = time.time() + 900\nwhile time.time() < until: pass"
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", loop])).kill)
        for name, ranks in CONTROLS:
            named = [kind for _ in range(repeats) for kind in analyzed(ranks, name)[1]]
            print(f"{name}, {ranks} ranks, beside {load} busy processes: {repeats} jobs named {named}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    planted(repeats)
    for load in (0, 4):
        controls(repeats, load)
