"""Make docs/images/report.png from a made-up run of 1,024 ranks. Needs Chromium."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from refcomm.cli import main
from tests import browser, jobs
from tests.timed import write_run

SIZE, GROUP, SLOW = 1024, 8, 341


def train(rank):
    for _ in range(10):
        yield (0.14 if rank == SLOW else 0.05,)
        yield ("all_reduce", 1 + rank // GROUP)
        yield (0.06,)
        yield ("all_reduce", 0)


if __name__ == "__main__":
    train.__code__ = train.__code__.replace(co_filename="train.py")
    groups = [range(first, first + GROUP) for first in range(0, SIZE, GROUP)]
    with tempfile.TemporaryDirectory() as folder:
        run = write_run(Path(folder, "job-8812"), SIZE, train, groups, ring=32, jitter=0.02)
        main(["report", str(run), "-o", f"{folder}/report.html"])
        picture = jobs.ROOT / "docs" / "images" / "report.png"
        options = ("--window-size=1140,735", "--hide-scrollbars", f"--screenshot={picture}")
        browser.browse(f"file://{folder}/report.html", *options)
