"""Time `refcomm analyze` and `refcomm report` on made-up runs of many ranks, with 2,000 calls each."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from refcomm.records.layout import COUNTERS_USED_WORD, CREATED_WORD, ENDED_WORD, ENTRY_WORDS, HEADER_BYTES
from tests import jobs
from tests.simulation import SECOND, enter, new_tracker

CALLS = 2000


def write_run(folder, size, hangs):
    """Two ranks are played through the tracker, and the others are copies. If it hangs, one rank never came."""
    epoch, bodies = time.monotonic_ns(), []
    for late in (False, True):
        tracker = new_tracker(folder / "models", int(late), size, epoch=epoch)
        world = tracker.open_group("0", "default_pg", range(size), 1800.0)
        for call in range(CALLS - 1):
            tracker.end(enter(tracker, world, "all_reduce", 1 + call % 50))
        if hangs and not late:
            enter(tracker, world, "all_reduce")
        tracker.note(ending={"how": "terminated" if hangs else "finished"})
        first = tracker.writer.sections["entries"][0] // 8
        # All ranks make a call every 10 ms, and the late one comes 5 ms after the others.
        for call in range(CALLS - 1):
            at, base = epoch + call * SECOND // 100, first + call * ENTRY_WORDS
            tracker.writer.words[base + CREATED_WORD] = at + late * SECOND // 200
            tracker.writer.words[base + ENDED_WORD] = at + SECOND // 190
        if hangs and not late:
            tracker.writer.words[base + ENTRY_WORDS + CREATED_WORD] = epoch + CALLS * SECOND // 100
        memory = tracker.writer.memory
        pages = [(offset, memory[offset : offset + 4096]) for offset in range(HEADER_BYTES, len(memory), 4096)]
        bodies.append([(offset, page) for offset, page in pages if any(page)])
    for rank in range(size):
        tracker = new_tracker(folder / "run", rank, size, epoch=epoch)
        body = bodies[rank == size // 3]
        for offset, page in body:
            tracker.writer.memory[offset : offset + len(page)] = page
        tracker.writer.words[COUNTERS_USED_WORD] = 1
        tracker.beat(epoch + 600 * SECOND)
        tracker.writer.close()


def measure(*arguments):
    began = time.perf_counter()
    command = [sys.executable, "-m", "refcomm", *arguments]
    usage = os.wait4(subprocess.Popen(command, env=jobs.environment()).pid, 0)[2]
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[1024, 10_240], help="each rank takes 2 MB of disk")
    for size in parser.parse_args().sizes:
        for hangs in (True, False):
            with tempfile.TemporaryDirectory() as folder:
                write_run(Path(folder), size, hangs)
                page = Path(folder, "report.html")
                print(f"{size} ranks, analyze: {measure('analyze', f'{folder}/run')}", flush=True)
                cost = measure("report", f"{folder}/run", "-o", str(page))
                print(f"{size} ranks, report: {cost}, a page of {page.stat().st_size / 1000:.0f} kB\n", flush=True)


if __name__ == "__main__":
    main()
