"""Follow a live run: each rank's state, line, calls a second, share of waiting, processor and memory.

Press q to leave. In a pipe, with --once, or once the run has ended, it prints one screen as plain text.
Exits 0 whatever the verdict, or 2 for input that cannot be read.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from refcomm.analysis.diagnosis import diagnose
from refcomm.analysis.finding import Finding
from refcomm.analysis.sources import open_run
from refcomm.analysis.wording import printable
from refcomm.config import Settings
from refcomm.records.folder import Pulse, UnreadableRun, load_run, record_files
from refcomm.records.model import Run

if TYPE_CHECKING:
    import curses

_PERIOD = 1.0
# Reading takes at most this share of the time, since the login node and the filesystem are shared.
_LOAD = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        default=Path(os.environ.get("REFCOMM_DIR") or Settings.directory),
        metavar="PATH",
        help="a run's folder, or the folder above it for the newest run (default: $REFCOMM_DIR, or refcomm-runs)",
    )
    parser.add_argument("--once", action="store_true", help="print one screen as plain text")


def run(options: argparse.Namespace) -> int:
    try:
        followed = _Followed(options.path)
        if not options.once and not followed.run.over and sys.stdout.isatty():
            # Not at the top: some builds of Python lack it, and only this needs it.
            import curses

            try:
                with contextlib.suppress(KeyboardInterrupt):
                    curses.wrapper(followed.show)
            except curses.error as error:
                raise UnreadableRun(f"cannot draw on this terminal ({error}); use --once") from None
    except UnreadableRun as error:
        print(printable(f"refcomm top: {error}"), file=sys.stderr)
        return 2
    width, height = shutil.get_terminal_size()
    gone = printable(f"{followed.folder.name} has left no records. A run that ends well removes them.")
    print(gone if followed.is_gone else "\n".join(followed.lines(width, height - 1)))
    return 0


class _Followed:
    def __init__(self, path: Path) -> None:
        self._pulse = Pulse()
        self.is_gone = False
        self.folder, run = open_run(path, pulse=self._pulse)
        self._take(run)

    def lines(self, width: int, height: int) -> list[str]:
        # Not at the top, which every subcommand pays for.
        from refcomm.tools.top import screen

        return screen(self.folder.name, self.run, self._findings, width, height)

    def show(self, window: curses.window) -> None:
        import curses

        if curses.has_colors():
            curses.use_default_colors()
        due = time.monotonic() + _PERIOD
        while not self.run.over and not self.is_gone:
            height, width = window.getmaxyx()
            window.erase()
            for row, line in enumerate(self.lines(width, height)):
                # Curses draws the window's last cell, and then complains.
                with contextlib.suppress(curses.error):
                    window.addstr(row, 0, line)
            window.timeout(max(0, int(1000 * (due - time.monotonic()))))
            if window.getch() == ord("q"):
                return
            if (began := time.monotonic()) >= due - 0.01:
                self._read()
                due = began + max(_PERIOD, (time.monotonic() - began) / _LOAD)

    def _read(self) -> None:
        try:
            self._take(load_run(self.folder, may_fork=True, pulse=self._pulse))
        except UnreadableRun:
            if record_files(self.folder):
                raise
        # The ranks of a run that has ended well remove their records, one after the other.
        if self.run.over and len(record_files(self.folder)) < self.run.world_size:
            time.sleep(_PERIOD)
        self.is_gone = not record_files(self.folder)

    def _take(self, run: Run) -> None:
        self.run: Run = run
        self._findings: list[Finding] = diagnose(run)
