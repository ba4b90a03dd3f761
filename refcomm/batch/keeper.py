"""Runs beside the ranks on each node, and moves the node's records to the shared folder once they have ended.

It starts with the job, because a scheduler starts nothing in a job that is cancelled or out of time.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from pathlib import Path

from refcomm.batch.node import Node, wait_until
from refcomm.monitor.log import say
from refcomm.records.desk import FAILED, OVER, Desk

# A keeper's note on the desk, which is there until its node's records are safe.
AT_WORK = "keeper-"
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_POLL = 1.0


def keep(desk: Desk, local: Path, grace: float) -> int:
    deadlines: list[float] = []
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: deadlines.append(time.monotonic() + grace))
    # A scheduler sends these to every step of the job.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    node, host = Node(local, desk.tag), socket.gethostname()
    note = f"{AT_WORK}{host}-{os.getpid()}"
    desk.put(note, host)
    if note not in desk.names():
        say(f"warning: {host} cannot write to {desk.path}, so its records stay in {local}.")
        return 1
    # A desk that has vanished has no supervisor either.
    while not deadlines and note in (names := desk.names()) and OVER not in names:
        if FAILED not in names and (death := node.death()):
            desk.put(FAILED, death)
        wait_until(lambda: deadlines, time.monotonic() + _POLL)
    node.end_ranks(deadlines[0] if deadlines else time.monotonic() + _POLL)
    if not bring_in(node, desk, local):
        return 1
    desk.take(note)
    return 0


def bring_in(node: Node, desk: Desk, local: Path) -> bool:
    try:
        node.collect(desk.shared)
    except OSError as error:
        say(f"warning: cannot collect records in {desk.shared} ({error}); they stay in {socket.gethostname()}:{local}.")
        return False
    return True


if __name__ == "__main__":
    sys.exit(keep(Desk(Path(sys.argv[1])), Path(sys.argv[2]), float(sys.argv[3])))
