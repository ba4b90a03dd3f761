"""One launch of some ranks, which runs test after test until it is stopped or killed."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from refcomm.integrations.pytest import launcher
from refcomm.integrations.pytest.launcher import LaunchError
from refcomm.integrations.pytest.stream import LONGEST_PAUSE, Outbox, Stream
from refcomm.integrations.pytest.verdicts import Records
from refcomm.records.model import Json
from refcomm.records.processes import descendants
from refcomm.runtime.polling import polling

_LAUNCHER_PATIENCE = 3.0
_LOGS_SHOWN, _LINES_IN_A_LOG = 2, 60


class Process:
    """A rank, as the controller sees it. Its files are named before MPI has given it a number."""

    def __init__(self, events: Path) -> None:
        self.events = Stream(events)
        self.stdout, self.stderr, self.terminal = (Stream(events.with_suffix(end)) for end in (".out", ".err", ".log"))
        self.hello: Json = {}
        # What went wrong or was skipped as it collected the tests.
        self.collect_reports: list[Json] = []
        self.is_ready = False


class Job:
    """`orders` tell each rank how to start its pytest."""

    def __init__(
        self, folder: Path, size: int, chosen_launcher: str | None, environ: Mapping[str, str], orders: Json
    ) -> None:
        command = launcher.command(chosen_launcher, size)
        self.folder, self.size = folder, size
        self.commands, self.log = Outbox(folder / "commands"), Stream(folder / "launcher.log")
        self.ranks: list[Process] = []
        # The test for which the ranks have kept their fixtures. It is empty if any will do, and None if none.
        self.expects: str | None = ""
        self.records = Records(folder / "records")
        # The ranks' counts of the messages of refcomm's own API that are under way, after the last test.
        self.in_flight = 0
        self._processes: dict[Path, Process] = {}
        (folder / "orders.json").write_text(json.dumps(orders))
        program = [sys.executable, "-u", "-m", "refcomm", "run", "-m", f"{__package__}.rank", str(folder)]
        with self.log.path.open("ab") as log:
            self._launcher = subprocess.Popen(
                [*command, *program],
                env=launcher.environment(chosen_launcher, environ) | {"REFCOMM_DIR": str(self.records.folder)},
                cwd=orders["cwd"], stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._launcher.poll()

    def wait_until_ready(self, limit: float) -> None:
        for waited in polling(LONGEST_PAUSE):
            has_ended = self.status is not None
            self._greet()
            ready = [process for process in self._processes.values() if process.is_ready]
            if alone := [process for process in ready if process.hello["size"] != self.size]:
                raise self._failure(
                    f"MPI sees a world of {alone[0].hello['size']}, so the launcher is not that of mpi4py's MPI; "
                    "name the right one with --ranks-launcher"
                )
            if len(ready) == self.size:
                self.ranks = sorted(ready, key=lambda process: int(process.hello["rank"]))
                for process in self.ranks:
                    # What importing the tests has printed belongs to none of them.
                    process.stdout.text(), process.stderr.text()
                return
            if has_ended:
                raise self._failure(f"the launcher exited with status {self.status}")
            if waited > limit:
                raise self._failure(f"only {len(ready)} had collected the tests and started MPI after {limit:g} s")

    def _greet(self) -> None:
        for path in self.folder.glob("*.events"):
            process = self._processes.get(path) or self._processes.setdefault(path, Process(path))
            for event in process.events.receive():
                process.hello |= event.get("hello", {})
                process.collect_reports += [event["collect_report"]] if "collect_report" in event else []
                process.is_ready |= "ready" in event

    def _failure(self, cause: str) -> LaunchError:
        logs = ("".join(log.text() for log in (one.stderr, one.terminal)) for one in self._processes.values())
        texts = [self.log.text(), *list(dict.fromkeys(logs))[:_LOGS_SHOWN]]
        ends = ["\n".join(text.strip().splitlines()[-_LINES_IN_A_LOG:]) for text in texts if text.strip()]
        return LaunchError("\n".join([f"{self.size} ranks could not be started: {cause}.", *ends]))

    def events(self) -> Iterator[tuple[int, Json]]:
        return ((rank, event) for rank, process in enumerate(self.ranks) for event in process.events.receive())

    def ask_for_stacks(self) -> None:
        """The host monitor then puts what each rank is doing on record."""
        first = self.ranks[0].hello
        with contextlib.suppress(ProcessLookupError):
            os.kill(first["pid"] if first["host"] == socket.gethostname() else self._launcher.pid, signal.SIGUSR1)

    def stop(self, limit: float) -> str | None:
        """Let the ranks tear their fixtures down and exit. Says what has gone wrong, if anything has."""
        try:
            self.commands.send({"stop": True})
            return f"exited with status {status}" if (status := self._launcher.wait(limit)) else None
        except subprocess.TimeoutExpired:
            return f"did not exit within {limit:g} s"

    def kill(self) -> None:
        self.commands.close()
        if self.status is None:
            # Launchers give their ranks seconds to heed SIGTERM.
            ranks = {int(process.hello.get("pid", 0)) for process in self._processes.values()}
            for pid in ranks.intersection(descendants(self._launcher.pid)):
                for doomed in (pid, *descendants(pid)):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(doomed, signal.SIGKILL)
            self._launcher.terminate()
            try:
                self._launcher.wait(_LAUNCHER_PATIENCE)
            except subprocess.TimeoutExpired:
                os.killpg(self._launcher.pid, signal.SIGKILL)
                self._launcher.wait()
        # An MPI that is killed leaves these behind.
        for process in self._processes.values():
            if process.hello.get("host") == socket.gethostname():
                for path in process.hello.get("shared_files", ()):
                    Path(path).unlink(missing_ok=True)
