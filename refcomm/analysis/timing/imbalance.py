"""Work that is uneven though no rank is the slow one, and the lines between which it is done."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from refcomm.analysis.timing.cause import Cause
from refcomm.analysis.timing.processors import Scheduling
from refcomm.analysis.timing.profile import Profile, Stretches, find_stretches
from refcomm.analysis.timing.units import span_text
from refcomm.ranks import name_ranks
from refcomm.records.frames import file_and_line
from refcomm.records.totals import BETWEEN, LONGEST, OTHER, Column

# So many long pauses make no pattern.
_HICCUPS = 2
# Seconds: a scheduler's time slice, and by how much any machine scatters a piece of work.
_TIME_SLICE, _JITTER = 0.004, 50e-6
# A rank that yields while it waits seems to have far more processes ahead of it than it has.
_MOST_TURNS = 8
_CAUTION = 1.5
_LINES_TRACED, _SHOWN = 32, 2


def find_imbalance(
    profile: Profile, scheduling: Scheduling, stragglers: list[int], unexplained: float, least: float
) -> Cause | None:
    """`unexplained` is the average rank's waiting that no other cause accounts for."""
    stretches = find_stretches(profile, stragglers) if stragglers else profile.stretches
    blamed, size = _blame(profile, stretches), len(profile.active)
    # Of all ranks, one at a time does not wait.
    cost = min(unexplained, float(blamed.sum())) * size / max(1, size - 1)
    if cost < least:
        return None
    worst = [at for at in np.argsort(-blamed)[:_SHOWN].tolist() if blamed[at] >= blamed.max() / 3]
    values, rows = profile.values, np.isin(stretches.of_row, np.flatnonzero(blamed))
    hiccups = np.sort((values[LONGEST] - stretches.mean[stretches.of_row])[rows])[-_HICCUPS:].sum()
    repeats = stretches.count[worst[0]] / stretches.ranks[worst[0]]
    # On a busy host, even a short piece of work may have to wait for every other process's turn.
    others = np.minimum(scheduling.slowdown - 1, _MOST_TURNS)
    turns = np.minimum(_CAUTION * scheduling.lost_at_most, repeats * _TIME_SLICE * others)
    noise = max(_CAUTION * scheduling.lost.max(), turns.max(), repeats * _JITTER)
    if cost - noise < least or cost - hiccups < least / 2:
        return None
    places = [[file_and_line(profile.lines[ends[at]]) for ends in (stretches.after, stretches.line)] for at in worst]
    evidence = [
        f"between {'one call at ' * (first == second)}{first} and {'the next' if first == second else second}, "
        f"{_scatter_text(profile, stretches, at, blamed[at])}"
        for at, (first, second) in zip(worst, places, strict=True)
    ]
    advice = "remove the extra work there, or spread it evenly in each step, as with batches of equal cost."
    title = "Imbalance: the ranks' work is uneven."
    ranks = np.unique(profile.rank[stretches.of_row == worst[0]]).tolist()
    return Cause("imbalance", cost, ranks, title, evidence, advice, tuple(places[0]))


def _blame(profile: Profile, stretches: Stretches) -> Column:
    """The average rank's waiting that goes back to each stretch.

    Work that varies alike on all ranks scatters too, and makes nobody wait. So go back from each line at which ranks
    did wait, only until the scatter on the way is enough to explain that.
    """
    waited = np.bincount(profile.line, profile.waited, len(profile.lines)) / len(profile.active)
    leading_to = defaultdict(list)
    for at in np.flatnonzero((stretches.line != OTHER) & (stretches.after != OTHER)).tolist():
        leading_to[int(stretches.line[at])].append(at)
    blamed = np.zeros(len(stretches.line))
    for line in np.argsort(-waited)[:_LINES_TRACED].tolist():
        passed: list[int] = []
        seen, front = {line}, {line}
        while front and stretches.waiting[passed].sum() < waited[line] / 2:
            passed += (step := [at for end in front for at in leading_to[end]])
            seen |= (front := set(stretches.after[step].tolist()) - seen)
        if scatter := stretches.waiting[passed].sum():
            blamed[passed] += stretches.waiting[passed] * min(1.0, waited[line] / scatter)
    return np.minimum(blamed, stretches.waiting)


def _scatter_text(profile: Profile, stretches: Stretches, at: int, waited: float) -> str:
    rows = stretches.of_row == at
    sums = profile.per_rank(profile.values[BETWEEN] * rows)
    usual = sums.sum() / stretches.ranks[at]
    who = "ranks take turns to be late"
    if sums.max() - usual > waited / 2:
        who = f"is longest on {name_ranks(np.flatnonzero(sums > usual).tolist())}"
    longest = profile.values[LONGEST][rows].max()
    return f"work takes {span_text(stretches.mean[at])} on average and up to {span_text(longest)}, and {who}"
