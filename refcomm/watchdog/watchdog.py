"""Each rank's watchdog: notices the rank's own stalls, answers for it, and carries out verdicts."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from refcomm.analysis.finding import Finding
from refcomm.analysis.stalls import STALL_AGE
from refcomm.config import Settings
from refcomm.ops import MONITORED_BARRIER
from refcomm.ranks import unfold
from refcomm.records import layout
from refcomm.records.control_folder import ASK, ControlFolder
from refcomm.records.model import Json, Record, place
from refcomm.tracker.entries import CallRecord
from refcomm.tracker.failure import Failure, local_failure
from refcomm.tracker.log import Log, say
from refcomm.tracker.sites import main_stack
from refcomm.tracker.tracker import Tracker
from refcomm.transports.base import Request, Steps
from refcomm.watchdog import deadlines, verdicts
from refcomm.watchdog.channel import Channel
from refcomm.watchdog.coordinator import Coordinator
from refcomm.watchdog.election import Election, candidates
from refcomm.watchdog.guard import Guard
from refcomm.watchdog.neighbours import speak_for
from refcomm.watchdog.policy import Policy
from refcomm.watchdog.snapshot import snapshot_from
from refcomm.watchdog.termination import abort_job
from refcomm.watchdog.threads import count_user_threads, start_thread

_IDLE_TICK, _BUSY_TICK = 0.05, 0.004
_FLUSH_EVERY = 2.0
# How long past its deadline a call waits for the job's verdict before this rank passes its own.
_VERDICT_PATIENCE, _BARRIER_PATIENCE = 4.0, 0.8
_LAST_WORDS_PATIENCE = 3.0
_SETTLING, _CATCH_UP_PATIENCE = 0.4, 1.0
_STUCK_AFTER = 1.5
# So few ranks look for the supervisor's notes that a shared filesystem does not feel it.
_NOTE_READERS = 8


class Watchdog:
    """Times are seconds since the run's start. Without THREAD_MULTIPLE, `tick` is called by whoever waits."""

    def __init__(
        self, channel: Channel, tracker: Tracker, log: Log, settings: Settings, policy: Policy, threaded: bool
    ) -> None:
        self._channel = channel
        self._tracker = tracker
        self._log = log
        self._settings = settings
        self._policy = policy
        self._guard = Guard(tracker.rank)
        self._epoch: int = tracker.identity["epoch"]
        self._is_remote = tracker.writer.is_remote()
        self._election = Election(channel, tracker.identity["world_size"])
        self._coordinator = Coordinator(channel, tracker, settings, policy.raises, self._guard)
        self._ticking = threading.Lock()
        self._outbox: deque[tuple[Failure, Sequence[int]]] = deque()
        self._situation: object = None
        self._expired: list[int] = []
        self._broken_at: dict[str, float] = {}
        self._asked: float | None = None
        self._last_words: tuple[str, str, float] | None = None
        self._left: float | None = None
        self._closing: tuple[Steps, Request] | None = None
        self._released = False
        self._troubled: list[bool] = []
        self._hurry_until = 0.0
        self._next_tick = self._last_tick = self._unsettled_until = 0.0
        # The number of calls made, and since when it has not changed.
        self._quiet = (0, 0.0)
        self.threaded = threaded
        # The moment, on the monotonic clock, after which news from peers may be lying unread.
        self.fresh_until = 0
        self.closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._threads_end = threading.Event()
        readers = itertools.islice(candidates(tracker.identity["world_size"]), _NOTE_READERS)
        self._control = ControlFolder(settings.control) if settings.control and tracker.rank in readers else None
        self._next_errands = 0.0

    def start(self) -> None:
        self._tracker.note(background=self.threaded)
        self._threads = [start_thread("watchdog", self._run), start_thread("status", self._keep_status)]

    def go_on_alone(self) -> None:
        """Python would stop the threads wherever they are, so end them now. From here on, whoever waits ticks."""
        self._threads_end.set()
        for thread in self._threads:
            thread.join(_VERDICT_PATIENCE)
        self.threaded, self._ticking = False, threading.Lock()
        self._tracker.note(exiting=True, stack=[])
        self._run_errands()

    def now(self) -> float:
        return (time.monotonic_ns() - self._epoch) / 1e9

    def tell_peers(self, failure: Failure, ranks: Sequence[int]) -> None:
        """Break a group for a reason that only this rank knows."""
        if self._tracker.break_group(failure):
            self._outbox.append((failure, ranks))

    def ask_for_state(self) -> None:
        self._asked = self.now()

    def leave(self, last_words: tuple[str, str] | None = None) -> None:
        """The rank has finished or raised. `last_words` are a key and a text for the job's log, printed once."""
        self._left = self.now()
        if last_words:
            self._last_words = (*last_words, self._left)

    @property
    def has_last_words(self) -> bool:
        return self._last_words is not None and not self.closed.is_set()

    def release(self) -> None:
        """Close as soon as every rank has said the same. Until then, go on answering."""
        self._released = True
        self._hurry_until = self.now() + 0.5

    def tick_if_due(self) -> None:
        if self.now() >= self._next_tick:
            self.tick()

    def tick(self) -> None:
        if not self._ticking.acquire(blocking=False):
            return
        try:
            if not self.closed.is_set():
                self._tick()
        finally:
            self._ticking.release()

    def catch_up(self) -> None:
        """Read the channel now. A rank that was stopped or held the GIL may have been given up on meanwhile."""
        deadline = time.monotonic() + _CATCH_UP_PATIENCE
        while time.monotonic() < deadline:
            self.tick()
            if self.closed.is_set() or time.monotonic_ns() < self.fresh_until:
                return
            time.sleep(_BUSY_TICK)

    def _run(self) -> None:
        pause = 0.0
        while not self._threads_end.wait(pause):
            if self.threaded:
                self.tick()
                pause = max(_BUSY_TICK, self._next_tick - self.now())
            else:
                self._tracker.beat(time.monotonic_ns())
                self._tracker.note(stack=main_stack(), handling=self._policy.handling())
                pause = 4 * _IDLE_TICK

    def _run_errands(self) -> None:
        self._next_errands = self.now() + _FLUSH_EVERY
        # A rank that cannot act on the note now leaves it to another.
        if self._control and self.now() - self._last_tick < STALL_AGE and self._control.take(ASK):
            self.ask_for_state()
        if self._is_remote:
            self._tracker.writer.flush()

    def _keep_status(self) -> None:
        """On a thread of its own, because a user's logger or a shared filesystem may be slow."""
        pause, next_status = 1.0, 1.0
        while not self._threads_end.wait(min(pause, _FLUSH_EVERY)):
            self._run_errands()
            if self.now() >= next_status and self._left is None:
                with self._guard:
                    self._log.status()
                pause = min(2 * pause, 30.0)
                next_status = self.now() + pause - 0.1

    def _tick(self) -> None:
        """Each part is guarded by itself, so that deadlines hold whichever other part fails."""
        self._tracker.beat(time.monotonic_ns())
        now, guard = self.now(), self._guard
        # After a pause in which a call could have timed out, a verdict may still be with its sender.
        pause, self._last_tick = now - self._last_tick, now
        if pause > STALL_AGE and any(2 * pause > counters.timeout for counters in self._tracker.groups.copy().values()):
            self._unsettled_until = now + _SETTLING
        for part in (
            self._policy.on_tick,
            self._look_at_self,
            self._exchange,
            self._election.tick,
            self._coordinator.tick,
        ):
            with guard:
                part(now)
        if self._last_words and now - self._last_words[2] > _LAST_WORDS_PATIENCE:
            self._coordinator.say_once(*self._last_words[:2])
            self._last_words = None
        busy = self._election.pending or self._coordinator.is_busy(now) or now < self._hurry_until
        self._next_tick = now + (_BUSY_TICK if busy else _IDLE_TICK)
        if self._threads_end.is_set() and now >= self._next_errands:
            self._run_errands()
        if self._released and self._last_words is None:
            is_over = True
            with guard:
                is_over = self._close_with_peers(now)
            if is_over:
                self.closed.set()
                self._threads_end.set()

    def _exchange(self, now: float) -> None:
        while self._outbox:
            failure, ranks = self._outbox.popleft()
            for rank in ranks:
                self._channel.send(rank, {"kind": "fail", "failure": asdict(failure)})
        for sender, message in self._channel.collect():
            with self._guard:
                self._read(sender, message, now)
        # A long message takes several exchanges, and it may be the one that breaks a group.
        if not self._channel.is_receiving and now >= self._unsettled_until:
            self.fresh_until = time.monotonic_ns() + 300_000_000

    def _read(self, sender: int, message: Json, now: float) -> None:
        kind = message["kind"]
        if kind == "look":
            self._coordinator.look(now)
        elif kind == "ask":
            record = self._own_record(message["wanted"]).to_json()
            folder = self._tracker.folder if message["mute"] and not self._is_remote else None
            neighbours = speak_for(set(unfold(message["mute"])), folder, self._tracker.rank, now) if folder else []
            answer = {"kind": "answer", "snapshot": message["snapshot"], "record": record, "neighbours": neighbours}
            self._channel.send(sender, answer)
            self._hurry_until = max(self._hurry_until, now + 0.02)
        elif kind == "answer":
            self._coordinator.gatherer.take(sender, message, now)
        elif kind == "fail":
            self._tracker.break_group(Failure(**message["failure"]))
        elif kind == "heard":
            self._last_words = None
        elif kind == "end":
            if not self._tracker.state.get("ending"):
                self._tracker.note(ending={"how": "aborted"}, stack=main_stack())
            if message["by"] == self._tracker.rank:
                say(f"ending the job: {message['reason']}.")
            abort_job(self._channel.abort, at_once=message["by"] == self._tracker.rank, meanwhile=self._channel.collect)

    def _own_record(self, collectives: Iterable[Sequence[Any]] = ()) -> Record:
        self._tracker.note(stack=main_stack(), handling=self._policy.handling())
        record = self._tracker.read(False, collectives)
        record.state["threads"] = count_user_threads() + self._policy.ways_out()
        record.state.pop("verdicts", None)
        record.state |= {"expired": self._expired, "said": list(self._coordinator.said)}
        if self._last_words:
            record.state["last_words"] = self._last_words[:2]
        if self._asked is not None:
            record.state["asked"] = self._asked
        return record

    def _look_at_self(self, now: float) -> None:
        """Ask for the job to be looked at whenever this rank's trouble changes, and ever more rarely if not."""
        warn_after = self._settings.warn_after
        oldest, watched, expired, overdue = 0.0, 0, [], []
        if self._quiet[0] != self._tracker.calls:
            self._quiet = (self._tracker.calls, now)
        for entry in self._tracker.notable_entries():
            if deadlines.is_no_longer_polled(entry):
                self._tracker.watch(entry, layout.UNWATCHED)
            waited, past_deadline = deadlines.timing(entry, self._policy.raises, now - self._quiet[1])
            if waited >= min(STALL_AGE, warn_after) or past_deadline > -min(STALL_AGE, entry.timeout / 2):
                oldest = max(oldest, waited, 1e-9)
                watched += entry.mode != layout.UNWATCHED
            if past_deadline >= 0:
                expired.append(entry.read("serial") - 1)
            if past_deadline >= 0 or entry.counters.failure:
                overdue.append((entry, past_deadline, entry.has_started))
        self._expired = expired
        for entry, past_deadline, started in overdue:
            self._enforce(entry, past_deadline, started, now)

        state = self._tracker.state
        urgent = (self._last_words, self._asked, state.get("stuck"), state.get("ending", {}).get("how") == "raised")
        if self._left is not None and now - self._left >= STALL_AGE:
            oldest = max(oldest, now - self._left)
        situation: object = urgent
        if oldest:
            period = 2 ** int(math.log2(min(max(2, oldest / 8, self._tracker.identity["world_size"] / 200), 64)))
            threads = count_user_threads() + self._policy.ways_out()
            situation = (
                urgent,
                watched,
                expired[:1],
                oldest >= warn_after,
                threads,
                state.get("leaving"),
                now // period,
            )
        if situation != self._situation and (oldest or any(urgent)):
            self._election.request()
        self._situation = situation

    def _enforce(self, entry: CallRecord, past_deadline: float, started: bool, now: float) -> None:
        counters = entry.counters
        self._hurry_until = max(self._hurry_until, now + 0.1 * (past_deadline < _VERDICT_PATIENCE))
        if counters.failure is not None:
            since = self._broken_at.setdefault(counters.name, now)
            if not self._policy.raises and now - since > _STUCK_AFTER:
                # No coordinator has ended the job.
                self._coordinator.announce(counters.failure)
                self._tracker.note(ending={"how": "aborted"})
                abort_job(self._channel.abort, meanwhile=self._channel.collect)
            if started and now - since > _STUCK_AFTER and self.threaded and not self._tracker.state.get("stuck"):
                self._policy.on_stuck(entry, counters.failure)
                self._tracker.note(stuck=True)
            return
        if not self._policy.raises and entry.mode == layout.POLLED:
            return
        is_barrier = entry.signature.spec.op == MONITORED_BARRIER.name
        patience = (_BARRIER_PATIENCE if is_barrier else _VERDICT_PATIENCE) + self._tracker.identity["world_size"] / 250
        # After a pause of this rank's own, such as SIGSTOP, the others have yet to hear of the deadline.
        first_seen = self._broken_at.setdefault(f"{counters.name} {entry.read('serial')}", now)
        if now - first_seen > patience:
            self._judge_alone(entry, now)

    def _judge_alone(self, entry: CallRecord, now: float) -> None:
        """No verdict has come, so conclude what the run's folder allows."""
        tracker, name = self._tracker, entry.counters.name
        message = f"{entry.signature.spec.op} on {entry.counters.about} timed out on rank {tracker.rank}"
        finding = Finding("unknown", [], f"{message} at {place(entry.site.frame)}, and the cause is not known.")
        failure = local_failure(name, "DistTimeoutError", finding, tracker.folder)
        with self._guard:
            run = snapshot_from(
                {tracker.rank: self._own_record()}, tracker.identity["world_size"], tracker.folder, now
            ).run
            # The others were not asked, so their silence means nothing.
            run.silent.clear()
            graph = verdicts.live_graph(run, self._settings.warn_after)
            expired = [wait for wait in graph.waits if wait.group.name == name and verdicts.has_expired(run, wait)]
            failure = next(iter(verdicts.failures(graph, [], expired, tracker.folder)), failure)
        self.tell_peers(failure, entry.counters.ranks)

    def _close_with_peers(self, now: float) -> bool:
        state = self._tracker.state
        if self._closing is None:
            troubled = bool(state.get("verdicts") or state.get("broken")) or state["ending"]["how"] != "finished"
            steps = self._channel.close_with_peers(troubled, self._troubled)
            self._closing = (steps, next(steps))
        steps, request = self._closing
        try:
            while request.Test():
                request = next(steps)
                self._closing, self._hurry_until = (steps, request), now + 0.5
        except StopIteration:
            clean = not self._troubled[0]
            self._coordinator.finish(now, not self._tracker.failures)
            self._policy.on_closed(clean)
            return True
        return False
