"""Run generated programs, each with one injected fault, as real jobs, and score refcomm's verdicts on them."""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests import generator, jobs

MAX_SIZE = 5


def outcome(seed):
    program = generator.generate(seed, MAX_SIZE)
    settings = {"REFCOMM_DIR": "runs", "REFCOMM_BUFFER_SIZE": program.ring}
    if program.fault in ("busy", "stop"):
        settings["REFCOMM_TIMEOUT"] = 4
    with tempfile.TemporaryDirectory() as folder:
        job = jobs.run(program.size, [generator.__file__, seed, MAX_SIZE], folder, **settings)
        findings = jobs.analyze(Path(folder, "runs"))["findings"]
        result = generator.score(program, [(finding["kind"], finding["culprits"]) for finding in findings])
        if program.fault in generator.HEALTHY and (job.status or job.output):
            result = "false alarm"
        elif program.fault not in generator.HEALTHY and not job.status:
            raise SystemExit(f"seed {seed} ({program.fault}) exited with 0")
        if result not in generator.OUTCOMES[:2]:
            print(f"seed {seed} ({program.fault} on {program.culprits}): {result}\n{findings}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=2, help="jobs that run side by side")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.at_once) as pool:
        counts = Counter(pool.map(outcome, range(options.first_seed, options.first_seed + options.programs)))
    print(", ".join(f"{name}: {counts[name]}" for name in generator.OUTCOMES))
    return bool(counts["wrong culprit"] or counts["false alarm"])


if __name__ == "__main__":
    sys.exit(main())
