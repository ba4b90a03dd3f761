"""Each rank's watchdog: keeps its deadlines, answers its host monitor, and carries the monitors' messages."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, NoReturn

from refcomm.analysis.finding import Finding
from refcomm.analysis.stalls import STALL_AGE
from refcomm.clock import Clock
from refcomm.config import Settings
from refcomm.monitor.guard import Guard
from refcomm.ranks import fold
from refcomm.records import layout
from refcomm.records.frames import place
from refcomm.records.model import Json
from refcomm.tracker.entries import CallRecord
from refcomm.tracker.exceptions import uncaught
from refcomm.tracker.failure import Failure, local_failure
from refcomm.tracker.log import Log, say
from refcomm.tracker.sites import main_stack
from refcomm.tracker.tracker import Tracker
from refcomm.transports.base import Channel, Request, Steps
from refcomm.watchdog.last_words import ending_for, last_words, refcomms_error
from refcomm.watchdog.link import link
from refcomm.watchdog.own_calls import OwnCalls
from refcomm.watchdog.policy import Policy
from refcomm.watchdog.self_report import self_report
from refcomm.watchdog.status import FLUSH_EVERY, StatusWriter
from refcomm.watchdog.termination import abort_job, flush_output
from refcomm.watchdog.threads import StalledExit, main_has_ended, start_thread

_IDLE_TICK, _BUSY_TICK = 0.05, 0.004
# A longer gap between two ticks is a pause.
_LONGEST_TICK = 0.3
# How long past its deadline a call waits for the job's verdict before this rank passes its own.
_VERDICT_PATIENCE = 8.0
_LAST_WORDS_PATIENCE = 3.5
_SETTLING, _CATCH_UP_PATIENCE = 0.4, 1.0
_STUCK_AFTER = 1.5
_REVIEW_PATIENCE = 2.0


class Watchdog:
    """Times are those of its clock, which stands still while the process is suspended.

    It ticks on a thread of its own. Without THREAD_MULTIPLE that thread leaves MPI alone, and whoever waits ticks too.
    """

    def __init__(
        self, channel: Channel, tracker: Tracker, log: Log, settings: Settings, policy: Policy, threaded: bool
    ) -> None:
        self._channel, self._tracker, self._settings, self._policy = channel, tracker, settings, policy
        self.threaded = threaded
        self._guard = Guard(f"the watchdog of rank {tracker.rank}")
        self._about = {"run": tracker.identity["run_id"], "rank": tracker.rank}
        self._status = StatusWriter(tracker, log, self._guard)
        self._calls = OwnCalls(tracker, policy, settings.warn_after)
        self._clock, self._now = Clock(_LONGEST_TICK), 0.0
        self._ticking = threading.Lock()
        self._inbox: deque[Json] = deque()
        self._to_carry: deque[Json] = deque(maxlen=4096)
        self._overdue_since: dict[str, float] = {}
        self._stalled_exit = StalledExit()
        self._last_words: tuple[Json, float] | None = None
        self._left: float | None = None
        # The monitor's answer to `ask_for_review`.
        self.review: Json | None = None
        self._review_due: float | None = None
        self._closing: tuple[Steps, Request] | None = None
        self._released = False
        self._troubled: list[bool] = []
        self._hurry_until = self._unsettled_until = self._next_flush = 0.0
        # On the monotonic clock: the last tick, and the next one by a thread that waits.
        self._last_tick, self._next_tick = time.monotonic(), 0.0
        # The moment, on the monotonic clock, after which news from peers may be lying unread.
        self.fresh_until = 0
        self.closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._threads_end = threading.Event()

    def start(self, hosts: list[str]) -> None:
        """`hosts` are the ranks of each monitor, folded."""
        tracker, settings = self._tracker, self._settings
        # An mpi4py program's own MPI moves its data, whatever threads refcomm has.
        tracker.note(background=self.threaded or not self._policy.raises, carries=self.threaded)
        tracker.totals.pauses.start()
        self._threads = [start_thread("status", lambda: self._status.run(self._threads_end))]
        terms = {"timeout": settings.timeout, "warn_after": settings.warn_after}
        terms |= {"raises": self._policy.raises, "leaves_alone": self._policy.leaves_alone}
        self._inbox = link.open(
            {
                "kind": "open",
                **self._about,
                "identity": tracker.identity,
                "hosts": hosts,
                "terms": terms | {"folder": tracker.folder and str(tracker.folder), "folder_name": tracker.folder_name},
                "control": settings.control and str(settings.control),
                "keep_records": settings.keep_records,
                "thread": self._threads[0].native_id,
                "sections": tracker.writer.sections,
                "files": {} if tracker.writer.descriptor is None else {"record": tracker.writer.descriptor},
            }
        )
        self._threads.append(start_thread("watchdog", self._run))

    def go_on_alone(self) -> None:
        """Python would stop the threads wherever they are, so end them now. From here on, whoever waits ticks."""
        self._threads_end.set()
        for thread in self._threads:
            thread.join(_VERDICT_PATIENCE)
        self.threaded, self._ticking = False, threading.Lock()
        # The frames that it has kept would put off the finalizers of their objects.
        self._stalled_exit = StalledExit()
        self._tracker.note(exiting=True, stack=[], other_threads=[], diverted=[])
        link.give_stacks(all_threads=False)
        link.set_status(waits_mutely=True)
        self._flush()

    def tell_peers(self, failure: Failure, ranks: Sequence[int]) -> None:
        """Break a group for a reason that only this rank knows."""
        if self._tracker.break_group(failure):
            self._tell_monitor("fail", failure=asdict(failure), ranks=fold(ranks))

    def ask_for_state(self) -> None:
        self._tell_monitor("look", state=True)

    def say_once(self, key: str, text: str) -> None:
        """Put `text` in the job's log, unless another rank of this host has said something under `key`."""
        self._tell_monitor("say", key=key, text=text)

    def suspect(self, finding: Finding) -> None:
        """Put a suspicion on record, and in the job's log unless another rank has had the same one."""
        if self._tracker.keep_warning(finding):
            self._tell_monitor("suspect", finding=finding.to_stored_json())

    def ask_for_the_end(self, finding: Finding) -> None:
        """Have the monitor announce what this rank has found in a call, and end the job."""
        self._hurry_until = self._now + 0.5
        self._tell_monitor("end", finding=finding.to_stored_json())

    def have_compared(self, prefix: str) -> None:
        """Have the monitor compare the ranks' calls on the groups whose names begin so, since no check does."""
        self._tell_monitor("compare", prefix=prefix)

    def ask_for_review(self) -> None:
        """The rank's record is final. If it is the last on its host, the monitor looks at them all."""
        self._tracker.note_lines()
        self._hurry_until, self._review_due = self._now + 0.5, self._now + _REVIEW_PATIENCE
        self._tell_monitor("leave")

    def note_exception(self, error: BaseException, cause: BaseException | None, shown: bool) -> None:
        """The program has ended on an exception. Unless it has been `shown`, it is printed once for the job."""
        flush_output()
        words = None if shown else last_words(error, self._tracker.rank)
        self._tracker.note(ending=ending_for(error, cause))
        self.leave(words)
        # An exit handler may block with the GIL held, and then nothing more would be printed.
        while self.has_last_words:
            self.tick(self.threaded)
            time.sleep(_BUSY_TICK)

    def leave(self, words: Json | None = None) -> None:
        """The rank has finished or raised. `words` are for the job's log, as `last_words` makes them."""
        self._left, self._status.logs = self._now, False
        if words:
            self._last_words = (words, self._now)

    @property
    def has_last_words(self) -> bool:
        return self._last_words is not None and not self.closed.is_set()

    def release(self) -> None:
        """Close as soon as every rank has said the same. Until then, go on answering."""
        if self._review_due is None and self._settings.suspects and self._tracker.identity["world_size"] > 1:
            self.ask_for_review()
        self._released = True
        self._hurry_until = self._now + 0.5

    def tick_if_due(self) -> None:
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + self._pause()
            self.tick()

    def tick(self, with_mpi: bool = True) -> None:
        if not self._ticking.acquire(blocking=False):
            return
        try:
            if not self.closed.is_set():
                self._tick(with_mpi)
        finally:
            self._ticking.release()

    def catch_up(self) -> None:
        """Read the news now. A rank that was stopped or held the GIL may have been given up on meanwhile."""
        deadline = time.monotonic() + _CATCH_UP_PATIENCE
        while time.monotonic() < deadline:
            self.tick()
            if self.closed.is_set() or time.monotonic_ns() < self.fresh_until:
                return
            time.sleep(_BUSY_TICK)

    def _pause(self) -> float:
        return _BUSY_TICK if self._now < self._hurry_until else _IDLE_TICK

    def _run(self) -> None:
        self.tick(self.threaded)
        while not self._threads_end.wait(self._pause()):
            self.tick(self.threaded)

    def _flush(self) -> None:
        self._next_flush = self._now + FLUSH_EVERY
        self._status.flush()

    def _tick(self, with_mpi: bool) -> None:
        """Each part is guarded by itself, so that deadlines hold whichever other part fails."""
        tracker, guard = self._tracker, self._guard
        self._now = now = self._clock.now()
        if pauses := self._clock.pauses:
            epoch = tracker.identity["epoch"]
            tracker.note(pauses=[[start - epoch, end - epoch] for start, end in pauses])
        tracker.beat(time.monotonic_ns())
        # After a gap in which a call could have timed out, a verdict may still be on its way from another host.
        gap, self._last_tick = time.monotonic() - self._last_tick, time.monotonic()
        if gap > STALL_AGE and any(2 * gap > counters.timeout for counters in tracker.groups.copy().values()):
            self._unsettled_until = now + _SETTLING
        with guard:
            self._policy.look()
        with guard:
            self._look_at_self(now)
        with guard:
            self._exchange(with_mpi)
        if self._last_words and now - self._last_words[1] > _LAST_WORDS_PATIENCE:
            say(self._last_words[0]["text"])
            self._last_words = None
        if self._threads_end.is_set() and now >= self._next_flush:
            self._flush()
        is_reviewed = self.review is not None or now >= (self._review_due or 0)
        if self._released and is_reviewed and self._last_words is None and with_mpi:
            is_over = True
            with guard:
                is_over = self._close_with_peers(now)
            if is_over:
                self.closed.set()
                self._threads_end.set()

    def _tell_monitor(self, kind: str, **details: Any) -> None:
        link.send({"kind": kind, **self._about, **details})

    def _exchange(self, with_mpi: bool) -> None:
        link.pump()
        while self._inbox:
            with self._guard:
                self._read(self._inbox.popleft(), with_mpi)
        if with_mpi:
            self._carry()
        if self._now >= self._unsettled_until:
            self.fresh_until = time.monotonic_ns() + 300_000_000

    def _carry(self) -> None:
        while self._to_carry:
            message = self._to_carry.popleft()
            self._channel.send(message["to"], message["packet"])
        for sender, packet in self._channel.collect():
            self._tell_monitor("packet", packet=packet, carrier=sender)
            self._hurry_until = max(self._hurry_until, self._now + 0.2)

    def _read(self, message: Json, with_mpi: bool) -> None:
        kind, tracker = message["kind"], self._tracker
        if kind == "ask":
            self._tell_monitor("answer", record=self._own_record(message["wanted"]))
        elif kind == "carry":
            self._to_carry.append(message)
            self._hurry_until = max(self._hurry_until, self._now + 0.2)
        elif kind == "fail":
            tracker.break_group(Failure(**message["failure"]))
        elif kind == "verdict":
            tracker.keep_verdicts(message["verdicts"])
        elif kind == "warning":
            tracker.keep_warning(Finding.from_stored_json(message["finding"]))
        elif kind == "review":
            self.review = message
        elif kind == "heard":
            self._last_words = None
        elif kind == "welcome":
            # A new monitor has yet to hear of this rank's trouble.
            self._calls.ask_again()
        elif kind == "terminated" and not tracker.state.get("ending"):
            tracker.note(ending={"how": "terminated"}, stack=main_stack())
        elif kind == "end":
            self._abort(with_mpi, at_once=message["by"] == tracker.rank)

    def _abort(self, with_mpi: bool, at_once: bool) -> NoReturn:
        def go_on_carrying() -> None:
            link.pump()
            self._to_carry.extend(
                message for _ in range(len(self._inbox)) if "packet" in (message := self._inbox.popleft())
            )
            if with_mpi:
                self._carry()

        if not self._tracker.state.get("ending"):
            self._tracker.note(ending={"how": "aborted"}, stack=main_stack())
        abort_job(with_mpi, at_once, go_on_carrying)

    def _own_record(self, collectives: Iterable[Sequence[Any]]) -> Json:
        tracker = self._tracker
        self._policy.look()
        tracker.note(**self_report(tracker.notable_entries()), **self._policy.report())
        tracker.note_lines()
        record = tracker.read(False, collectives)
        for known in ("verdicts", "warnings"):
            record.state.pop(known, None)
        calls = self._calls
        record.state |= {"threads": calls.ways_out(), "expired": calls.expired, "quiet": self._now - calls.quiet_since}
        if self._stalled_exit.held_by:
            record.state["held_for"] = self._now - self._stalled_exit.since
        if self._last_words:
            record.state["last_words"] = self._last_words[0]
        return record.to_json()

    def _look_at_self(self, now: float) -> None:
        tracker = self._tracker
        if main_has_ended() and not tracker.has_ended:
            self._look_at_the_exit(now)
        for entry, past_deadline, started in self._calls.scan(now, self._clock.pauses):
            self._enforce(entry, past_deadline, started, now)
        state = tracker.state
        if state.get("diverted") and not self._calls.watched:
            tracker.note(diverted=[])
        has_raised, held_by = state.get("ending", {}).get("how") == "raised", self._stalled_exit.held_by
        troubles = (self._last_words is not None, state.get("stuck"), state.get("failed"), has_raised, held_by)
        if self._calls.needs_a_look(troubles, 0.0 if self._left is None else now - self._left):
            self._tell_monitor("look")
            self._hurry_until = max(self._hurry_until, now + 0.05)

    def _look_at_the_exit(self, now: float) -> None:
        """The program has ended, and Python is waiting for its threads or running its exit handlers."""
        # The program may have put its own hook in place of refcomm's.
        if error := uncaught():
            self.note_exception(error, refcomms_error(error), shown=True)
            return
        self._stalled_exit.check(now, bool(self._policy.ways_out()), self._tracker.calls)
        ended = self._tracker.state.get("main_ended", {"by": "has reached the end of its program"})
        self._tracker.note(main_ended=ended | {"held_by": self._stalled_exit.held_by})

    def _enforce(self, entry: CallRecord, past_deadline: float, started: bool, now: float) -> None:
        counters = entry.counters
        self._hurry_until = max(self._hurry_until, now + 0.1 * (past_deadline < STALL_AGE))
        if counters.failure is not None and self._policy.raises:
            since = self._overdue_since.setdefault(counters.name, now)
            if started and now - since > _STUCK_AFTER and self.threaded and not self._tracker.state.get("stuck"):
                self._policy.on_stuck(entry, counters.failure)
                self._tracker.note(stuck=True)
        elif entry.mode != layout.POLLED or (self._policy.raises and entry.kind == layout.COLLECTIVE):
            since = self._overdue_since.setdefault(f"{counters.name} {entry.read('serial')}", now)
            if now - since > _VERDICT_PATIENCE + self._tracker.identity["world_size"] / 250:
                self._judge_alone(entry)

    def _judge_alone(self, entry: CallRecord) -> None:
        """No verdict has come, and the deadline holds all the same."""
        tracker, counters = self._tracker, entry.counters
        message = f"{entry.signature.spec.op} on {counters.about} timed out on rank {tracker.rank}"
        finding = Finding("unknown", [], f"{message} at {place(entry.site.frame)}, and the cause is not known.")
        self.tell_peers(
            failure := local_failure(counters.name, "DistTimeoutError", finding, tracker.folder_name), counters.ranks
        )
        if not self._policy.raises:
            say(f"{failure.error}: {failure.message}")
            self._abort(self.threaded, at_once=True)

    def _close_with_peers(self, now: float) -> bool:
        state = self._tracker.state
        if self._closing is None:
            troubled = any(map(state.get, ("verdicts", "broken", "warnings"))) or state["ending"]["how"] != "finished"
            steps = self._channel.close_with_peers(troubled, self._troubled)
            self._closing = (steps, next(steps))
        steps, request = self._closing
        try:
            while request.Test():
                request = next(steps)
                self._closing, self._hurry_until = (steps, request), now + 0.5
        except StopIteration:
            self._policy.on_closed(not self._troubled[0])
            link.close({"kind": "close", **self._about, "failed": bool(self._tracker.failures)})
            return True
        return False
