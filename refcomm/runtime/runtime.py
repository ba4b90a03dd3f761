"""One rank's part in one run, from `init_process_group` until every rank has left."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence

from refcomm import ops
from refcomm.algorithms.transfer import Buffers
from refcomm.analysis import agreement
from refcomm.config import Settings, backends_by_device
from refcomm.core.group import Group
from refcomm.core.plan import Plan, Setting
from refcomm.core.progress import Progress, keep_for_ever
from refcomm.errors import DistError
from refcomm.ranks import fold, unfold
from refcomm.records.folder import record_path
from refcomm.records.model import Json
from refcomm.runtime.launch import Launch
from refcomm.tracker.log import Log, log_path, say
from refcomm.tracker.tracker import CallRecord, Tracker
from refcomm.transports.base import Steps
from refcomm.transports.channel import MpiChannel
from refcomm.transports.communicators import create_communicator, meet
from refcomm.transports.team import Team, create_team
from refcomm.watchdog.watchdog import Watchdog

_TAG_PAIRS = 16_383


class Runtime:
    def __init__(self, launch: Launch, settings: Settings) -> None:
        identity = launch.identity
        self.settings = settings
        self.rank: int = identity["rank"]
        self.hosts = launch.hosts
        self.local_rank = launch.hosts[: self.rank].count(launch.hosts[self.rank])
        self.thread = threading.get_ident()
        self.is_forked = False
        self._parent = launch.parent
        self._ucc = launch.ucc
        self._groups_named = 0
        self._local_groups: Counter[tuple[int, ...]] = Counter()
        self._unseen_error: BaseException | None = None
        self._logged_early: CallRecord | None = None

        self.tracker = Tracker(
            record_path(settings.directory / identity["run_id"], self.rank), identity, settings.buffer_size
        )
        self.log = Log(self.tracker)
        self.watchdog = Watchdog(MpiChannel(launch.watchdogs), self.tracker, self.log, settings, launch.threaded)
        self.watchdog.log_stuck = lambda entry, failure: self._log_early(entry, failure.to_error())
        self.watchdog.on_closed = self._close
        poke = launch.parent.Iprobe if launch.threaded else self.watchdog.tick_if_due
        self.progress = Progress(poke, launch.threaded, launch.oversubscribed)
        self.groups: dict[Group, None] = {}
        counters = self.tracker.open_group("0", "default_pg", range(len(launch.hosts)), settings.timeout)
        self.world = Group(self, counters, self._setting(launch.team, counters.ranks), settings.backend)
        self.groups[self.world] = None
        self._warn_of_losses(launch)
        self.watchdog.start()

    def _warn_of_losses(self, launch: Launch) -> None:
        if launch.gather_losses(self.tracker.writer.problem)[:1] == [self.rank]:
            say(
                "warning: MPI runs without THREAD_MULTIPLE, so async calls advance and ranks answer questions only "
                "while they are inside refcomm, and only one thread may call it. Checks, timeouts and records all work."
            )

    def _setting(self, team: Team, ranks: Sequence[int]) -> Setting:
        limit = self.tracker.writer.text_limit
        return Setting(
            team,
            ranks,
            ranks.index(self.rank),
            self.settings.check,
            self._on_one_host(ranks),
            limit,
            self.settings.gpu_transfer,
            self.settings.segment_size,
        )

    def _on_one_host(self, ranks: Sequence[int]) -> bool:
        return self.settings.topology == "auto" and len({self.hosts[rank] for rank in ranks}) == 1

    def new_group(self, ranks: tuple[int, ...], timeout: float, backend: str, desc: str, local: bool) -> Group | None:
        """None for a rank that is not a member. With `local`, only the members take part."""
        backends = backends_by_device(backend)
        spec: Json = {"ranks": fold(ranks), "group_backend": ",".join(map(":".join, backends.items()))}
        made: list[tuple[str, Team]] = []

        def build(name: str, tag: int) -> Steps:
            control = create_communicator(self._parent, ranks, tag)
            team = yield from create_team(control, ranks, backends, self._on_one_host(ranks), self._ucc)
            made.append((name, team))

        if not local:

            def after_the_check(inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
                # The world's collectives run in one order everywhere, so all ranks count alike.
                self._groups_named += 1
                if self.rank in ranks:
                    yield from build(str(self._groups_named), 0)

            self.world.run(Plan(self.world.setting, ops.NEW_GROUP, spec, after_the_check))
            if not made:
                return None
            counters = self.tracker.open_group(made[0][0], desc, ranks, timeout)
        elif self.rank not in ranks:
            return None
        else:
            with self.tracker.lock:
                self._local_groups[ranks] += 1
                digest = agreement.digest(spec, self._local_groups[ranks])
            counters = self.tracker.open_group(f"{digest:016x}"[-10:], desc, ranks, timeout)
            tag = 1 + 2 * (digest % _TAG_PAIRS)

            def after_meeting(inputs: Buffers, outputs: Buffers, blocking: bool) -> Steps:
                yield from meet(self._parent, ranks, tag)
                yield from build(counters.name, tag + 1)

            # The creation is the new group's call number 0. It has no team yet, and uses none of the world's.
            counters.collectives = counters.operations = -1
            setting = self._setting(self.world.setting.team, ranks)
            plan = Plan(setting, ops.NEW_GROUP, spec, after_meeting)
            plan.checked = False
            Group(self, counters, setting, backend).run(plan)
        group = Group(self, counters, self._setting(made[0][1], ranks), backend)
        self.groups[group] = None
        return group

    def destroy_group(self, group: Group) -> None:
        self._drain(group)
        self.tracker.close_group(group.counters)
        # A receive may still be served, and a broken group has requests that can never be finished.
        if not group.pending() and group.counters.failure is None:
            del self.groups[group]
            group.setting.team.close()

    def _drain(self, group: Group) -> None:
        """Wait for what peers count on: collectives and sends. Their errors have been logged."""
        for work in group.pending():
            if work._entry.signature.spec["op"] != ops.RECV.name:
                work._await(math.inf)

    def log_failure(self, entry: CallRecord, error: BaseException) -> None:
        self._unseen_error = self._unseen_error or error
        if entry is not self._logged_early:
            numbers = {"collective_seq_id": entry.read("collective_seq"), "p2p_seq_id": entry.read("p2p_seq")}
            self.log.failure(entry.counters, entry.signature.spec, numbers | {"op_id": entry.read("op_id")}, error)

    def _log_early(self, entry: CallRecord, error: DistError) -> None:
        self.log_failure(entry, error)
        self._logged_early = entry

    def note_handed_over(self, error: BaseException, broken: bool) -> None:
        if error is self._unseen_error:
            self._unseen_error = None
        self.watchdog.error_at = self.tracker.calls
        self.watchdog.saw_broken_group |= broken

    def finish(self, by: str, drain: bool) -> None:
        """This rank will make no more calls. It goes on answering for itself until `close`."""
        if self.has_ended:
            return
        for group in list(self.groups) if drain else ():
            self._drain(group)
        self.log.status()
        self.tracker.note(ending={"how": "finished", "by": by})
        error = self._unseen_error
        words = f"warning: a call failed, and nobody waited for it: {type(error).__name__}: {error}"
        self.watchdog.leave((getattr(error, "_incident", None) or words, words) if error else None)

    @property
    def has_ended(self) -> bool:
        return self.tracker.state.get("ending", {}).get("how") in ("finished", "raised")

    def left_too_early(self) -> bool:
        """Whether another rank's call has failed because this one had finished."""
        failures = self.tracker.failures.values()
        return any(failure.error == "PeerExitedError" and self.rank in unfold(failure.culprits) for failure in failures)

    def disown(self) -> None:
        """In a forked child: send every call to the check that refuses it."""
        self.is_forked, self.watchdog.threaded = True, False
        for group in self.groups:
            group.shortcuts.clear()

    def release(self) -> None:
        self.tracker.note(leaving=True)
        self.watchdog.release()

    def wait_until_closed(self) -> None:
        """The watchdog ends the job if some rank never comes."""
        began = time.monotonic()
        while not self.watchdog.closed.is_set():
            self.watchdog.tick()
            if not self.watchdog.threaded:
                self.progress.sweep()
            self.watchdog.closed.wait(min(0.05, 0.0002 + (time.monotonic() - began) / 20))

    def _close(self, clean: bool) -> None:
        self.progress.stop()
        for group in self.groups:
            if any(work._is_collective for work in group.pending()) or self.tracker.failures:
                keep_for_ever(group)
            else:
                group.setting.team.close()
        if not self.tracker.failures:
            self._parent.Free()
        # This is collective, so it needs every rank to be in good order.
        if clean:
            self._ucc.close()
        else:
            keep_for_ever(self._ucc)
        self.groups.clear()
        close_record(self.tracker, self.settings, clean)


def close_record(tracker: Tracker, settings: Settings, clean: bool) -> None:
    writer = tracker.writer
    if writer.is_remote():
        writer.flush()
    writer.close()
    folder = settings.directory / tracker.identity["run_id"]
    if clean and not settings.keep_records:
        for path in (record_path(folder, tracker.rank), log_path(folder, tracker.rank)):
            with contextlib.suppress(OSError):
                path.unlink()
        # The last rank to get here finds both empty.
        with contextlib.suppress(OSError):
            os.rmdir(folder)
            os.rmdir(folder.parent)
