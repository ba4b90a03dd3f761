"""`--refcomm`, for a suite that mpiexec has started. The first rank becomes the controller, and the others leave.

Ranks that hang can only be killed, and a launcher does not start them again. So the controller launches its own.
"""

from __future__ import annotations

import os
from typing import Any

import pytest

from refcomm.integrations.pytest.attempt import deserialized
from refcomm.integrations.pytest.cases import Case
from refcomm.integrations.pytest.controller import NAME, Controller
from refcomm.integrations.pytest.launcher import LaunchError
from refcomm.monitor.placement import find_placement
from refcomm.runtime.installation import loaded_library
from refcomm.runtime.launchers import leave_launch


def take_over_the_launch(config: pytest.Config) -> None:
    """Does nothing in a process that no launcher has started, or that is one of the controller's own ranks."""
    placement = find_placement()
    if not placement.variable or config.pluginmanager.has_plugin("refcomm-rank"):
        return
    if not placement.size:
        raise pytest.UsageError("--refcomm: the launcher does not say how many ranks there are; mark the tests `ranks`")
    if loaded_library():
        raise pytest.UsageError("--refcomm: MPI was loaded before pytest started; leave out `-m mpi4py` or the like")
    if placement.rank:
        os._exit(0)
    leave_launch(keeps_allocation=bool(config.known_args_namespace.ranks_launcher))
    # The launcher may have bound this process to one core, and the ranks would inherit that.
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    config.pluginmanager.register(Relaunch(placement.size))


class RemoteItem(pytest.Item):
    """Stands for a test that only the ranks have collected."""

    where: tuple[str, int | None, str] = ("", None, "")

    def runtest(self) -> None:
        raise AssertionError("only the ranks run it")

    def reportinfo(self) -> tuple[Any, int | None, str]:
        return self.config.rootpath / self.where[0], self.where[1], self.where[2]


class Relaunch:
    """Such suites choose their tests by the world's size as they are imported, so the ranks collect them."""

    def __init__(self, size: int) -> None:
        self._size = size

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if getattr(config.option, "numprocesses", None):
            raise pytest.UsageError("--refcomm cannot be used with xdist's -n; mark the tests `ranks` instead")
        # pytest-mpi would start MPI here, to report a world of one.
        vars(config.option).update(with_mpi=False, only_mpi=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        config = session.config
        config.pluginmanager.register(controller := Controller(config, collects=False), NAME)
        try:
            job = controller.job(self._size)
        except LaunchError as error:
            raise pytest.UsageError(str(error)) from None
        troubles = {report["nodeid"]: report for rank in reversed(job.ranks) for report in rank.collect_reports}
        for report in troubles.values():
            config.hook.pytest_collectreport(report=deserialized(config, report))

        def item_for(nodeid: str) -> RemoteItem:
            return RemoteItem.from_parent(session, name=nodeid.rpartition("::")[2], nodeid=nodeid)

        for test in job.ranks[0].hello["selected"]:
            (item := item_for(test["nodeid"])).where = test["location"]
            controller.cases[item] = test.get("problem") or Case(*test["case"])
        deselected = [*map(item_for, job.ranks[0].hello["deselected"])]
        session.items, session.testscollected = list(controller.cases), len(controller.cases)
        config.hook.pytest_collectreport(report=pytest.CollectReport("", "passed", None, [*session.items, *deselected]))
        config.hook.pytest_deselected(items=deselected)
        config.hook.pytest_collection_finish(session=session)
        return True
