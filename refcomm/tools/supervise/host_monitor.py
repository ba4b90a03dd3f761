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

from refcomm.records.control_folder import FAILED, OVER, ControlFolder
from refcomm.tools.supervise.node import Host, wait_until
from refcomm.tracker.log import say

# A host monitor's note on the control folder, which is there until its node's records are safe.
AT_WORK = "monitor-"
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_POLL = 1.0


def keep(control: ControlFolder, local: Path, grace: float) -> int:
    deadlines: list[float] = []
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: deadlines.append(time.monotonic() + grace))
    # A scheduler sends these to every step of the job.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    node, host = Host(local, control.tag), socket.gethostname()
    note = f"{AT_WORK}{host}-{os.getpid()}"
    control.put(note, host)
    if note not in control.names():
        say(f"warning: {host} cannot write to {control.path}, so its records stay in {local}.")
        return 1
    # A control folder that has vanished has no supervisor either.
    while not deadlines and note in (names := control.names()) and OVER not in names:
        if FAILED not in names and (death := node.death()):
            control.put(FAILED, death)
        wait_until(lambda: deadlines, time.monotonic() + _POLL)
    node.end_ranks(deadlines[0] if deadlines else time.monotonic() + _POLL)
    if not bring_in(node, control, local):
        return 1
    control.take(note)
    return 0


def bring_in(node: Host, control: ControlFolder, local: Path) -> bool:
    try:
        node.collect(control.shared)
    except OSError as error:
        say(
            f"warning: cannot collect records in {control.shared} ({error}); "
            f"they stay in {socket.gethostname()}:{local}."
        )
        return False
    return True


if __name__ == "__main__":
    sys.exit(keep(ControlFolder(Path(sys.argv[1])), Path(sys.argv[2]), float(sys.argv[3])))
