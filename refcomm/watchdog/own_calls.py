"""Times a rank's open calls, and decides when the rank asks its monitor to look at the job."""

from __future__ import annotations

import math
import time

from refcomm.analysis.stalls import STALL_AGE
from refcomm.records import layout
from refcomm.tracker.entries import CallRecord
from refcomm.tracker.tracker import Tracker
from refcomm.watchdog import deadlines
from refcomm.watchdog.policy import Policy
from refcomm.watchdog.threads import count_user_threads


class OwnCalls:
    """Times are those of the watchdog's clock."""

    def __init__(self, tracker: Tracker, policy: Policy, warn_after: float) -> None:
        self._tracker, self._policy, self._warn_after = tracker, policy, warn_after
        # From the last scan: the longest stall, how many stalled calls the program waits for, and the overdue ids.
        self._oldest, self.watched = 0.0, 0
        self.expired: list[int] = []
        # The number of calls made, and since when it has not changed.
        self._calls_made, self.quiet_since = 0, 0.0
        self._situation: object = None
        self._has_been_warned_about = False

    def scan(self, now: float, pauses: deadlines.Pauses) -> list[tuple[CallRecord, float, bool]]:
        """The calls that are overdue or whose group has failed: how far past its deadline each is, and if it began."""
        tracker = self._tracker
        oldest, watched, expired, overdue = 0.0, 0, [], []
        if self._calls_made != tracker.calls:
            self._calls_made, self.quiet_since = tracker.calls, now
        for entry in tracker.notable_entries():
            if deadlines.is_no_longer_polled(entry, pauses):
                self._policy.give_up_on(entry)
                tracker.watch(entry, layout.UNWATCHED)
            waited, past_deadline = deadlines.timing(entry, self._policy.raises, now - self.quiet_since, pauses)
            if waited >= min(STALL_AGE, self._warn_after) or past_deadline > -min(STALL_AGE, entry.timeout / 2):
                oldest = max(oldest, waited, 1e-9)
                watched += entry.mode != layout.UNWATCHED
            if past_deadline >= 0:
                expired.append(entry.read("serial") - 1)
            if past_deadline >= 0 or entry.counters.failure:
                overdue.append((entry, past_deadline, entry.has_started))
        self._oldest, self.watched, self.expired = oldest, watched, expired
        return overdue

    def needs_a_look(self, troubles: tuple[object, ...], left_for: float) -> bool:
        """True whenever this rank's trouble has changed, and ever more rarely if not.

        `troubles` are those besides its calls, and `left_for` the seconds since it finished or raised.
        """
        tracker, oldest = self._tracker, max(self._oldest, left_for * (left_for >= STALL_AGE))
        situation: object = troubles
        if oldest:
            period = 2 ** int(math.log2(min(max(2, oldest / 8, tracker.identity["world_size"] / 16), 64)))
            flags = (tracker.state.get("leaving"), tracker.state.get("restarting"), oldest >= self._warn_after)
            # On a clock that a host's ranks share, so that they ask together and one snapshot serves them all.
            situation = (troubles, self.watched, self.expired[:1], flags, self.ways_out(), time.monotonic() // period)
        is_news = situation != self._situation and bool(oldest or any(troubles) or self._has_been_warned_about)
        self._situation, self._has_been_warned_about = situation, oldest >= self._warn_after
        return is_news

    def ask_again(self) -> None:
        self._situation = None

    def ways_out(self) -> int:
        """How many threads, or the like, could still act for this rank."""
        return count_user_threads() + self._policy.ways_out()
