"""The program of each rank: a pytest that runs the tests that it is told to, and reports to the controller."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any, TextIO

import pytest
from _pytest.runner import runtestprotocol

from refcomm.errors import DistError
from refcomm.integrations.pytest import coverage_data
from refcomm.integrations.pytest.boundary import Boundary
from refcomm.integrations.pytest.cases import case_of, key_of
from refcomm.integrations.pytest.stream import LONGEST_PAUSE, Outbox, Stream
from refcomm.records.model import Json
from refcomm.runtime.polling import poll
from refcomm.tracker.sites import is_own
from refcomm.watchdog.threads import own_threads

# What is the controller's to do. Output is captured in files instead, which outlast a rank that hangs or crashes.
_OPTIONS = {
    **{"numprocesses": 0, "dist": "no", "tx": [], "looponfail": False, "capture": "no", "maxfail": 0},
    **{"usepdb": False, "trace": False, "xmlpath": None, "pastebin": None, "cacheclear": False, "debug": None},
    **{"cov_source": [], "log_file": os.devnull},
}
_WRITERS_OF_THE_CACHE = ("lfplugin", "nfplugin", "stepwiseplugin")


class Rank:
    def __init__(self, folder: Path, orders: Json, events: Outbox, terminal: TextIO) -> None:
        self.__name__ = "refcomm-rank"
        self._folder, self._orders, self._events, self._terminal = folder, orders, events, terminal
        self._coverage = coverage_data.start(orders["coverage"], events.path.with_suffix(".coverage"))
        self._items: dict[str, pytest.Item] = {}
        self._warnings: list[list[Any]] = []
        self._number = 0
        self._stdout = sys.stdout
        self._threads: set[threading.Thread] = set()
        self._config: pytest.Config
        self._boundary: Boundary

    def shared_folder(self) -> Path:
        (path := self._folder / f"shared-{self._number}").mkdir(exist_ok=True)
        return path

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        """Capture and pytest-cov start before the options are final."""
        vars(early_config.known_args_namespace).update(_OPTIONS)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        self._config = config
        vars(config.option).update(
            _OPTIONS, **self._orders["options"], basetemp=str(self._events.path.with_suffix(".tmp"))
        )
        if (files := self._orders["files"]) is not None:
            config.args[:] = files
            vars(config.option).update(lf=False, pyargs=False)
        # It would take over from the handler that puts a crash on record.
        if plugin := config.pluginmanager.get_plugin("faulthandler"):
            config.pluginmanager.unregister(plugin)
        # The terminal reporter keeps what it finds here.
        sys.stdout, self._threads = self._terminal, set(threading.enumerate())
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        sys.stdout = self._stdout
        # Those that plugins have started will not communicate, so they must not keep a deadlock from being proven.
        own_threads.update(thread.ident or 0 for thread in set(threading.enumerate()) - self._threads)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[key_of(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._events.send({"collect_report": self._serialized(report)})

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for plugin in filter(None, map(self._config.pluginmanager.get_plugin, _WRITERS_OF_THE_CACHE)):
            self._config.pluginmanager.unregister(plugin)
        self._boundary = boundary = Boundary(self._events)
        hello = boundary.introduction()
        if self._orders["files"] is None and hello["rank"] == 0:
            hello["selected"] = [self._describe(item, hello["size"]) for item in session.items]
            hello["deselected"] = [item.nodeid for item in set(self._items.values()).difference(session.items)]
        self._events.send({"hello": hello, "ready": True})
        commands = Stream(self._folder / "commands")
        while True:
            for command in poll(commands.receive, longest_pause=LONGEST_PAUSE):
                if "stop" in command:
                    # The controller has reported the failures, so the status is free to say how the exit went.
                    session.testsfailed = 0
                    return True
                self._run(session, command["test"], command["next"])

    def _describe(self, item: pytest.Item, size: int) -> Json:
        about: Json = {"nodeid": item.nodeid, "location": item.location}
        try:
            return about | {"case": case_of(item, size)}
        except (TypeError, ValueError, pytest.fail.Exception) as error:
            return about | {"problem": str(error)}

    def _run(self, session: pytest.Session, key: str, next_key: str | None) -> None:
        """Fixtures are kept for the next test. For one that is not known, only the session's are."""
        self._number += 1
        if (item := self._items.get(key)) is None:
            self._events.send({"unknown": True})
            return
        self._warnings.clear()
        following = None if next_key is None else self._items.get(next_key, session)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        coverage_data.save(self._coverage)
        self._events.send({"done": self._boundary.review() | {"warnings": self._warnings}})

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Before any other plugin's, which might run the test again on this rank alone."""
        runtestprotocol(item, nextitem=nextitem)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        # Or the collectives of a failed rank's fixtures would pair with those of the others' test.
        self._boundary.meet()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        for entry in call.excinfo.traceback if call.excinfo else ():
            if is_own(str(entry.path)):
                entry.frame.f_globals["__tracebackhide__"] = True
        report = yield
        error = call.excinfo and call.excinfo.value
        report.error_type = error and type(error).__name__
        report.culprits = list(error.culprits) if isinstance(error, DistError) else []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Of a subtest, only a failure says anything about the test.
        if report.failed or type(report) is pytest.TestReport:
            self._events.send({"report": self._serialized(report)})

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        kind, place = warning_message.category, (warning_message.filename, warning_message.lineno)
        self._warnings.append([kind.__module__, kind.__name__, str(warning_message.message), *place])

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Also for `pytest.exit`."""
        self._events.send({"left": excinfo.exconly()})

    def pytest_internalerror(self, excrepr: object) -> None:
        self._events.send({"left": f"an internal error\n{excrepr}"})

    def pytest_unconfigure(self) -> None:
        coverage_data.save(self._coverage)

    def _serialized(self, report: object) -> Json:
        data: Json = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        return data


def main(folder: Path) -> int:
    orders = json.loads((folder / "orders.json").read_text())
    events = Outbox(folder / f"{socket.gethostname()}-{os.getpid()}.events")
    events.send({"hello": {"host": socket.gethostname(), "pid": os.getpid()}})
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        with events.path.with_suffix(suffix).open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    sys.path[:] = orders["path"]
    with contextlib.closing(events), events.path.with_suffix(".log").open("w", buffering=1) as terminal:
        return pytest.main(orders["arguments"], [Rank(folder, orders, events, terminal)])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
