"""Time `refcomm analyze`, `top`, `report` and `export` on made-up runs of many ranks, with 2,000 calls each."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from refcomm.analysis.diagnosis import diagnose
from refcomm.records.folder import load_run
from refcomm.records.layout import COUNTERS_USED_WORD, CREATED_WORD, ENDED_WORD, ENTRY, ENTRY_WORDS, HEADER_BYTES
from refcomm.tools.top import screen
from tests import jobs
from tests.simulation import SECOND, enter, new_tracker

CALLS = 2000
# Dumps take 0.4 MB a rank.
MOST_RANKS_EXPORTED = 1024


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
    draw = np.random.default_rng(0)
    for rank in range(size):
        # No two hosts have the same clock and no two ranks the same times, which the analysis could store once.
        skew = rank // 4 * 7 * SECOND
        tracker = new_tracker(folder / "run", rank, size, epoch=epoch + skew)
        body = bodies[rank == size // 3]
        for offset, page in body:
            tracker.writer.memory[offset : offset + len(page)] = page
        rows = np.frombuffer(tracker.writer.memory, ENTRY, CALLS, tracker.writer.sections["entries"][0])
        for field in ("created", "ended"):
            rows[field] += (skew + draw.integers(SECOND // 10_000, size=CALLS)) * (rows[field] != 0)
        rows["started"] = rows["waited"] = rows["created"]
        tracker.writer.words[COUNTERS_USED_WORD] = 1
        tracker.beat(epoch + skew + 600 * SECOND)
        tracker.writer.close()


def resident_bytes(pid):
    """Of a process and its workers. Pages that they share count for each."""
    with contextlib.suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return own + sum(map(resident_bytes, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return 0


def measure(*arguments):
    began, peak = time.perf_counter(), 0
    child = subprocess.Popen([sys.executable, "-m", "refcomm", *arguments], env=jobs.environment())
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        peak = max(peak, resident_bytes(child.pid))
        time.sleep(0.02)
    seconds, usage = time.perf_counter() - began, ended[2]
    return (
        f"{seconds:.1f} s, {max(peak / 1024, usage.ru_maxrss) / 1024:.0f} MB "
        f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_inblock / 2048:.0f} MB from the disk)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[1024, 10_240], help="each rank takes 2 MB of disk")
    for size in parser.parse_args().sizes:
        for hangs in (True, False):
            with tempfile.TemporaryDirectory() as folder:
                write_run(Path(folder), size, hangs)
                page = Path(folder, "report.html")
                print(f"{size} ranks, analyze: {measure('analyze', f'{folder}/run')}", flush=True)
                print(f"{size} ranks, top --once: {measure('top', '--once', f'{folder}/run')}", flush=True)
                began = time.perf_counter()
                run = load_run(Path(folder, "run"), may_fork=True)
                screen("run", run, diagnose(run), 80, 24)
                print(f"{size} ranks, a refresh of top: {time.perf_counter() - began:.2f} s", flush=True)
                del run
                cost = measure("report", f"{folder}/run", "-o", str(page))
                print(f"{size} ranks, report: {cost}, a page of {page.stat().st_size / 1000:.0f} kB", flush=True)
                if size <= MOST_RANKS_EXPORTED:
                    cost = measure("export", f"{folder}/run", "--format", "torch", "-o", f"{folder}/dumps")
                    print(f"{size} ranks, export: {cost}", flush=True)
                print()


if __name__ == "__main__":
    main()
