"""Check that a job would run here, and say how to fix what is wrong.

Run it alone, or as the program would be started: srun refcomm doctor
Exits 1 for a problem that would break a job, and 0 for advice or nothing.
"""

from __future__ import annotations

import argparse

from refcomm.cli._arguments import duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=duration,
        metavar="SECONDS",
        help="how long each step may take (default: 30, and 1 more for every 20 ranks)",
    )


def run(options: argparse.Namespace) -> int:
    # Every subcommand imports this module, and only this one should pay for the doctor's.
    from refcomm.tools.doctor.child_watcher import ChildWatcher

    return ChildWatcher(options.timeout).run()
