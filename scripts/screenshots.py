"""Make docs/images/report.png and top.png from real jobs. Needs Chromium and tmux."""

import html
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from refcomm.cli import main
from tests import browser, jobs

TRAIN = """import os, time
import numpy as np
import refcomm as dist

dist.init_process_group()
rank, history, gradient = dist.get_rank(), [], np.zeros(65536, np.float32)
for step in range(int(os.environ["STEPS"])):
    time.sleep(0.02 + 0.06 * (step % 4 == rank))
    while rank == 5 and os.path.exists("hang"):
        time.sleep(1)
    if rank == 1:
        history.append(np.ones(600_000))
    dist.all_reduce(gradient)
    dist.all_reduce(np.zeros(1))
"""
TERMINAL = '<body style="margin:0;background:#14171c;color:#e4e8ee"><pre style="margin:12px;font-size:15px">{}</pre>'


def photograph(page, name, size):
    picture = jobs.ROOT / "docs" / "images" / name
    browser.browse(f"file://{page}", f"--window-size={size}", "--hide-scrollbars", f"--screenshot={picture}")


def report(folder):
    assert jobs.run(4, ["train.py"], folder, REFCOMM_DIR="runs", STEPS=48).status == 0
    main(["analyze", f"{folder}/runs"])
    main(["report", f"{folder}/runs", "-o", f"{folder}/report.html"])
    photograph(folder / "report.html", "report.png", "1140,880")


def top(folder):
    tmux = ["tmux", "-S", str(folder / "tmux")]
    with jobs.Job(8, ["train.py"], folder, STEPS=300) as job:
        job.until(lambda: len(list(folder.glob("refcomm-runs/*/*.rec"))) == 8)
        time.sleep(8)
        window = ["new-session", "-d", "-x80", "-y24", sys.executable, "-m", "refcomm", "top"]
        subprocess.run([*tmux, *window], cwd=folder, env=jobs.environment(), check=True)
        (folder / "hang").touch()
        time.sleep(5)
        text = subprocess.check_output([*tmux, "capture-pane", "-p"], text=True)
        subprocess.run([*tmux, "send-keys", "q"], check=True)
    (folder / "top.html").write_text(TERMINAL.format(html.escape(text)))
    photograph(folder / "top.html", "top.png", "750,215")


if __name__ == "__main__":
    for make in (report, top):
        with tempfile.TemporaryDirectory() as name:
            Path(name, "train.py").write_text(TRAIN)
            make(Path(name))
