"""One rank's part in one run, from `init_process_group` until every rank has left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from threading import get_ident

from mpi4py import MPI

from refcomm import ops
from refcomm.analysis import agreement
from refcomm.config import Settings, backends_by_device
from refcomm.core.context import Context
from refcomm.core.group import Group
from refcomm.core.progress import keep_for_ever
from refcomm.core.verified import Loans, VerifiedGroup
from refcomm.ops import Op
from refcomm.ranks import fold, unfold
from refcomm.records.folder import record_path
from refcomm.records.layout import RECV
from refcomm.runtime.departures import departures
from refcomm.runtime.launch import Launch
from refcomm.runtime.polling import polling
from refcomm.tracker.closing import close_record
from refcomm.tracker.counters import GroupCounters
from refcomm.tracker.log import say
from refcomm.tracker.tracker import Tracker
from refcomm.transports.base import Steps
from refcomm.transports.channel import MpiChannel
from refcomm.transports.communicators import create_communicator, meet, ranks_in
from refcomm.transports.team import Team, create_team
from refcomm.verify.pytorch import follow_scalers

_TAG_PAIRS = 16_383


class Runtime(Context):
    def __init__(self, launch: Launch, settings: Settings) -> None:
        identity = launch.identity
        self.rank: int = identity["rank"]
        tracker = Tracker(
            record_path(settings.directory / identity["run_id"], self.rank), identity, settings.buffer_size
        )
        super().__init__(
            tracker, MpiChannel(launch.watchdogs), settings, launch.parent.Iprobe, launch.threaded,
            launch.oversubscribed, Team.ERRORS,
        )  # fmt: skip
        self.hosts = launch.hosts
        self.local_rank = launch.hosts[: self.rank].count(launch.hosts[self.rank])
        # What else must be closed with the run. Each is told whether every rank is in good order.
        self.closers: list[Callable[[bool], None]] = []
        self._parent = launch.parent
        self._ucc = launch.ucc
        self._groups_named = 0
        self._has_been_refused = False
        self._loans = Loans(self)
        if "finite" in settings.verify:
            follow_scalers()
        self._local_groups: Counter[tuple[int, ...]] = Counter()
        counters = tracker.open_group("0", "default_pg", range(len(launch.hosts)), settings.timeout)
        self.world = self._group(counters, launch.team, settings.backend)
        if launch.parent.Get_topology() == MPI.CART:
            self.world.accept_proc_null()
        self.groups = {self.world: None}
        if launch.gather_losses(tracker.writer.problem)[:1] == [self.rank]:
            say(
                "warning: MPI runs without THREAD_MULTIPLE, so async calls advance only while their rank is inside "
                "refcomm, and only one thread may call it. Checks, timeouts and records all work."
            )
        self.watchdog.start(launch.monitors)

    def _group(self, counters: GroupCounters, team: Team, backend: str) -> Group:
        if team.refusal and self.settings.shared_memory and not self._has_been_refused:
            self._has_been_refused = True
            say(
                f"warning: rank {self.rank} got no shared memory for {counters.about} ({team.refusal}), so MPI carries "
                "its calls, which is slower. REFCOMM_SHARED_MEMORY=0 silences this."
            )
        arguments = (self, counters, team, backend)
        return VerifiedGroup(*arguments, self._loans) if self.settings.verify else Group(*arguments)

    def global_ranks(self, comm: object) -> tuple[int, ...]:
        """Those of the members of an mpi4py communicator, in its order."""
        return ranks_in(self._parent, comm)

    def new_group(
        self, ranks: tuple[int, ...], timeout: float, backend: str, desc: str, local: bool, op: Op = ops.NEW_GROUP
    ) -> Group | None:
        """None for a rank that is not a member. With `local`, only the members take part."""
        backends = backends_by_device(backend)
        fields = {"ranks": fold(ranks), "group_backend": ",".join(map(":".join, backends.items()))}
        made: list[tuple[str, Team]] = []

        def build(name: str, tag: int) -> Steps:
            control = create_communicator(self._parent, ranks, tag)
            team = yield from create_team(control, ranks, backends, self.hosts, self.settings, self._ucc)
            made.append((name, team))

        if not local:

            def after_the_check(send: None, recv: None, blocking: bool) -> Steps:
                # The world's collectives run in one order everywhere, so all ranks count alike.
                self._groups_named += 1
                if self.rank in ranks:
                    yield from build(str(self._groups_named), 0)

            self.world.run(self.world.planner.plain(op, after_the_check, **fields))
            if not made:
                return None
            counters = self.tracker.open_group(made[0][0], desc, ranks, timeout)
        elif self.rank not in ranks:
            return None
        else:
            self._local_groups[ranks] = count = self._local_groups[ranks] + 1
            digest = agreement.digest(fields, count)
            counters = self.tracker.open_group(f"{digest:016x}"[-10:], desc, ranks, timeout)
            tag = 1 + 2 * (digest % _TAG_PAIRS)

            def after_meeting(send: None, recv: None, blocking: bool) -> Steps:
                yield from meet(self._parent, ranks, tag)
                yield from build(counters.name, tag + 1)

            # The creation is the new group's call number 0. It has no team yet, and uses none of the world's.
            counters.collectives = counters.operations = -1
            unborn = self._group(counters, self.world.team, backend)
            plan = unborn.planner.plain(op, after_meeting, **fields)
            plan.checked = False
            unborn.run(plan)
        group = self._group(counters, made[0][1], backend)
        self.groups[group] = None
        return group

    def destroy_group(self, group: Group) -> None:
        self._drain(group)
        self.tracker.close_group(group.counters)
        group.team.release_memory()
        # A receive may still be served, and a broken group has requests that can never be finished.
        if not group.pending() and group.counters.failure is None and self.groups.pop(group, True) is None:
            group.team.close()

    def abort_group(self, group: Group) -> None:
        """Fail the group's pending calls, here and on its other ranks, so that nothing waits for them."""
        if pending := group.pending():
            unseen = self.unseen_error
            self.break_group(pending[0], RuntimeError("the program has aborted the group"))
            for call in pending:
                call.wait()
            self.unseen_error = unseen

    def _drain(self, group: Group) -> None:
        """Wait for what peers count on: collectives and sends. Their errors have been logged."""
        for call in group.pending():
            if call.kind != RECV:
                call.wait()

    def go_on_alone(self) -> None:
        if self.watchdog.closed.is_set():
            return
        for group in () if self.tracker.has_ended else self.groups.copy():
            self._drain(group)
        self.log.go_on_alone()
        self.watchdog.go_on_alone()
        self.progress.stop()
        self.thread = get_ident()

    def finish(self, by: str, drain: bool) -> None:
        """This rank will make no more calls. It goes on answering for itself until every rank has left."""
        if self.tracker.has_ended:
            return
        for group in self.groups.copy() if drain else ():
            self._drain(group)
        self.log.status()
        self.tracker.note(ending={"how": "finished", "by": by} | departures.exit)
        error = self.unseen_error
        text = f"warning: a call failed, and nobody waited for it: {type(error).__name__}: {error}"
        self.watchdog.leave({"key": getattr(error, "_incident", None) or text, "text": text} if error else None)

    def left_too_early(self) -> bool:
        """Whether another rank's call has failed because this one had finished."""
        failures = self.tracker.failures.values()
        return any(failure.error == "PeerExitedError" and self.rank in unfold(failure.culprits) for failure in failures)

    def disown(self) -> None:
        """In a forked child: send every call to the check that refuses it."""
        self.is_forked, self.watchdog.threaded = True, False

    def release(self) -> None:
        self.tracker.note(leaving=True, closing=True)
        self.watchdog.release()

    def wait_until_closed(self) -> None:
        """The watchdog ends the job if some rank never comes."""
        # Not a wait for the event: from 3.15 on, Python refuses to wait for a lock as it shuts down.
        for _ in polling():
            if self.watchdog.closed.is_set():
                return
            if not self.watchdog.threaded:
                self.progress.sweep()
            self.watchdog.tick()

    def on_closed(self, clean: bool) -> None:
        self.progress.stop()
        for close in self.closers:
            close(clean)
        groups, self.groups = self.groups, {}
        for group in groups:
            if any(call.queue for call in group.pending()) or self.tracker.failures:
                keep_for_ever(group)
            else:
                group.team.close()
        if not self.tracker.failures:
            self._parent.Free()
        # This is collective, so it needs every rank to be in good order.
        if clean:
            self._ucc.close()
        else:
            keep_for_ever(self._ucc)
        close_record(self.tracker, self.settings, clean)
