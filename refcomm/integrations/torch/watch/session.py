"""One rank's part in a watched job, from `init_process_group` until it destroys the world or exits."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroup, Store

from refcomm.config import Settings
from refcomm.integrations.torch.watch.calls import WatchedCalls
from refcomm.integrations.torch.watch.channel import StoreChannel
from refcomm.integrations.torch.watch.check import StoreCheck
from refcomm.integrations.torch.watch.exchange import StoreExchange
from refcomm.integrations.torch.watch.groups import WatchedGroups
from refcomm.integrations.torch.watch.verifier import VerifiedCalls
from refcomm.ranks import fold, unfold
from refcomm.records.model import Json
from refcomm.runtime.departures import departures
from refcomm.runtime.identity import identify, introduce, read_clocks, warn_of_unrecorded
from refcomm.runtime.interception import Interception
from refcomm.runtime.signals import Signals
from refcomm.tracker.closing import close_record
from refcomm.tracker.entries import Signature
from refcomm.tracker.exceptions import while_handling
from refcomm.watchdog.link import link
from refcomm.watchdog.termination import flush_output

# For a rank whose call PyTorch has failed: time for the monitor to say why, before torchrun kills the rest.
_VERDICT_PATIENCE = 2.0
_CLOSING_PATIENCE = 5.0

_worlds_beside_mpi = itertools.count(1)
_signals: list[Signals] = []


class TorchRun(Interception):
    """The run of a program that has none through mpi4py."""

    leaves_alone = True

    def __init__(self, identity: Json, monitors: list[str], settings: Settings, store: Store, keeps_it: bool) -> None:
        hosts = list(map(unfold, monitors))
        super().__init__(identity, settings, StoreChannel(store, identity["rank"], hosts, keeps_it), threaded=True)
        if any(ranks[0] == self.rank for ranks in hosts):
            warn_of_unrecorded(self.rank, [*[None] * self.rank, self.tracker.writer.problem])
        self.watchdog.start(monitors)
        # Schedulers send SIGUSR1 to ask for a checkpoint, or to end a job that has no handler for it.
        _signals[:] = _signals or [Signals(takes_usr1=False)]
        _signals[0].attach(self.tracker.writer.descriptor, self.watchdog.ask_for_state)
        departures.watch(self.tracker)

    def leave(self, by: str, error: BaseException | None) -> None:
        """`error` is the exception that has ended the program, if one has."""
        flush_output()
        tracker = self.tracker
        if error is not None:
            self.watchdog.note_exception(error, None, shown=True)
        self.finish(by + while_handling(sys.exc_info()[1]))
        if tracker.state.get("failed"):
            self.until(lambda: tracker.state.get("verdicts"), _VERDICT_PATIENCE)
        tracker.note(leaving=True, left=True)
        if self.has_mismatch_on_review():
            departures.fail()
        self.watchdog.release()
        self.until(self.watchdog.closed.is_set, _CLOSING_PATIENCE)
        _signals[0].attach(None, lambda: None)

    def on_closed(self, clean: bool) -> None:
        # The monitor removes the records, once all ranks have left.
        close_record(self.tracker, self.settings, clean=False)


class TorchSession:
    """If the same ranks are in a run through mpi4py, PyTorch's calls join it, so one verdict covers both."""

    def __init__(
        self, exchange: StoreExchange, settings: Settings, backend: str, timeout: timedelta, keeps_store: bool
    ) -> None:
        run = Interception.on_mpi if Interception.on_mpi and not Interception.on_mpi.tracker.has_ended else None
        on_mpi = run and [run.tracker.identity["run_id"], run.rank]
        everyone = exchange.begin(introduce(exchange.rank, settings) | {"mpi": on_mpi})
        link.set_status(has_met=True)
        clocks = exchange.share(read_clocks())
        ranks: Sequence[int] = range(len(everyone))
        prefix = ""
        if run and len({peer["mpi"] and peer["mpi"][0] for peer in everyone}) == 1:
            ranks, number = [peer["mpi"][1] for peer in everyone], next(_worlds_beside_mpi)
            prefix = f"torch{number if number > 1 else ''}-"
        else:
            identity, monitors = identify(exchange.rank, everyone, clocks, settings)
            identity |= {"torch": True, "backend": backend}
            run = TorchRun(identity, monitors, settings, exchange.store, keeps_store)
        self.run: Interception = run
        self.rank, self.groups = exchange.rank, WatchedGroups(run.tracker, ranks, prefix, settings.timeout)
        check = StoreCheck(exchange.store, run.until) if settings.check else None
        self.calls = WatchedCalls(run.tracker, self.groups, check)
        if run.settings.verify:
            self.calls = VerifiedCalls(run, exchange.store, self.groups, check)
        run.torch = self.calls
        run.tracker.note(torch_timeout=timeout.total_seconds())
        run.watchdog.have_compared("torch" if prefix else "")

    def open_world(self, world: ProcessGroup) -> None:
        """A record without a group would not show that its rank has made no call."""
        self.groups.open(world.group_name, world.group_desc, range(world.size()))
        self._warn_if_unseen(world)

    def create_group(self, create: Callable[[], Any], name: str, desc: str | None, members: Sequence[int]) -> Any:
        """`new_group` is its group's call number 0. A rank that is not in its own list records it too, alone."""
        is_member = self.rank in members
        group = self.groups.open(name, desc, members if is_member else [self.rank])
        group.counters.collectives = -1
        signature = Signature({"op": "new_group", "ranks": fold(self.groups.in_the_run(members))})
        try:
            made = self.calls.make_alone(group, signature, create)
        except BaseException:
            self.groups.close(name)
            raise
        self._warn_if_unseen(made[0]) if is_member else self.groups.close(name)
        return made

    def _warn_if_unseen(self, group: object) -> None:
        if type(group) is not ProcessGroup:
            self.groups.warn_of_unseen("is written in Python, and so goes round PyTorch's operators")

    def leave(self, by: str, error: BaseException | None = None) -> None:
        self.calls.give_up()
        if isinstance(self.run, TorchRun):
            self.run.leave(by, error)
        else:
            self.groups.close_all()


def detach_in_child() -> None:
    for signals in _signals:
        signals.detach_in_child()
