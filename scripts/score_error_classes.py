"""Score `refcomm run` on the error classes of MPI-CorrBench and the MPI Bugs Initiative. Fails on a false alarm."""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.error_classes import scoring
from tests.error_classes.scoring import CAUGHT, CLASSES, MISSED, MODES


def in_a_folder(run, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        return run(*arguments, folder)


def alarms(pool, names, mode):
    """The log of each twin that raises an alarm. A batch that does is run again one by one, to find which."""

    def noisy(batches):
        results = pool.map(lambda batch: in_a_folder(scoring.run_twins, batch, mode), batches)
        return [(batch, log) for batch, (alarm, log) in zip(batches, results, strict=True) if alarm]

    found = []
    for batch, log in noisy(list(scoring.twin_batches(names).values())):
        found += (len(batch) > 1 and noisy([[name] for name in batch])) or [(batch, log)]
    return {", ".join(batch): log for batch, log in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLASS", help="the default is every class")
    parser.add_argument("--logs", action="store_true", help="print the log of each faulty program")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CLASSES]:
        parser.error(f"no class {', '.join(unknown)}; there are: {', '.join(CLASSES)}")
    names = list(dict.fromkeys(options.names or CLASSES))

    def row(name, cells, labels):
        print(f"{name:30}{''.join(f'{cell:24}' for cell in cells)}{labels}", flush=True)

    totals = {mode: Counter() for mode in MODES}
    row("class", MODES, "stands for")
    with ThreadPoolExecutor(3) as pool:
        runs = [[pool.submit(in_a_folder, scoring.run_faulty, name, mode) for mode in MODES] for name in names]
        for name, futures in zip(names, runs, strict=True):
            outcomes, logs = zip(*(future.result() for future in futures), strict=True)
            row(name, outcomes, CLASSES[name].labels)
            for mode, outcome, log in zip(MODES, outcomes, logs, strict=True):
                totals[mode][outcome] += 1
                if options.logs and log:
                    print(f"--- {mode}\n{log}")
        noisy = {mode: alarms(pool, names, mode) for mode in MODES}

    for mode, counts in totals.items():
        print(f"\n{mode}: caught {sum(counts[outcome] for outcome in CAUGHT)} of {len(names)}")
        for outcome in (*CAUGHT, *MISSED):
            print(f"{counts[outcome]:5}  {outcome}")
        print(f"{len(noisy[mode]):5}  alarms from correct twins")
        for name, log in noisy[mode].items():
            print(f"--- twin of {name}\n{log}")
    return any(noisy.values())


if __name__ == "__main__":
    sys.exit(main())
