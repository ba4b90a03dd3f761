"""Time that goes neither into the program's work nor into waiting: garbage collection, and many tiny calls."""

from __future__ import annotations

import math

import numpy as np

from refcomm.analysis.timing.cause import Cause
from refcomm.analysis.timing.profile import Profile
from refcomm.analysis.timing.units import size_text, span_text
from refcomm.ranks import name_ranks
from refcomm.records.frames import file_and_line
from refcomm.records.totals import BETWEEN, CALLS, GAPS, SHORTEST, Column, count_once

_MANY_CALLS, _TINY_BYTES = 1000, 4096
# Calls follow each other at least this closely. One whose size is not on record must also be this quick.
_CLOSE = 250e-6


def collection_times(profile: Profile) -> Column:
    """Each rank's pauses within the profile's stretch."""
    times = np.zeros(len(profile.lead))
    if profile.is_whole:
        times[list(profile.notes)] = [note["gc"]["seconds"] for note in profile.notes.values()]
    return times


def find_collection(profile: Profile, waited: float, least: float) -> Cause | None:
    """A pause costs its rank's time, and that of the ranks that then wait. `waited` is the most that they can have."""
    times = collection_times(profile)
    own, apart = float(times[profile.active].mean()), float(times.sum()) * _share_apart(profile)
    cost = own + min(waited, max(0.0, apart - own))
    if cost < least:
        return None
    ranks = np.flatnonzero(times >= times.max() / 3).tolist()
    pauses = [profile.notes[rank]["gc"] for rank in ranks]
    count = round(np.mean([one["count"] for one in pauses]))
    evidence = (
        f"{name_ranks(ranks)}: {count:,} collection{'s' * (count != 1)} took "
        f"{span_text(times[ranks].mean())}{' on each' * (len(ranks) > 1)}"
    )
    if longest := max((length for one in pauses for _, length in one["long"]), default=0):
        evidence += f", up to {span_text(longest)} at a time"
    advice = "call gc.freeze() after start-up, or raise gc.set_threshold()."
    if cost > 1.25 * own:
        evidence += "; the other ranks wait meanwhile"
        advice = (
            "call gc.freeze() after start-up; or gc.disable(), and then gc.collect() on all ranks at the same step."
        )
    return Cause("garbage_collection", cost, ranks, f"Garbage collection: {name_ranks(ranks)}.", [evidence], advice)


def _share_apart(profile: Profile) -> float:
    """The time in which some rank was in a long pause, over the sum of all pauses: 1 if no two ranks' coincide."""
    kept = [note["gc"] for note in profile.notes.values() if note["gc"]["long"]]
    if not kept:
        return 0.0
    # A rank keeps only its latest.
    since = max(one["long"][0][0] if len(one["long"]) < one["long_count"] else -math.inf for one in kept)
    starts, lengths = np.array(sorted(pause for one in kept for pause in one["long"] if pause[0] >= since)).T
    apart = count_once(starts, starts + lengths)[0].sum() / lengths.sum()
    everything = sum(note["gc"]["seconds"] for note in profile.notes.values())
    return float(apart * sum(one["long_seconds"] for one in kept) / everything)


def find_tiny_calls(profile: Profile, explained: float, least: float) -> Cause | None:
    """`explained` is the average rank's waiting that other causes account for."""
    found, busy = [], profile.busy
    for number, site in enumerate(profile.sites):
        if site.calls < _MANY_CALLS * max(1, site.ranks) or site.size > _TINY_BYTES * site.calls or not site.frame:
            continue
        rows = profile.site == number
        ranks, values = np.unique(profile.rank[rows]), profile.values[:, rows]
        shortest, gap = np.nanmin(values[SHORTEST]), busy.max() * site.ranks / site.calls
        repeated = values[:, (profile.line == profile.after)[rows]].sum(axis=1)
        if 2 * repeated[CALLS] >= site.calls:
            gap = min(gap, repeated[BETWEEN] / repeated[GAPS])
        if gap > _CLOSE or (math.isnan(site.size) and shortest > _CLOSE):
            continue
        # Python's part of a call lies before and after it on record, and takes about as long as the quickest call.
        around = min(site.between, site.calls * shortest)
        # A rank that has less to do than others, such as a manager, would wait for them however few its calls were.
        idle = max(min(site.waited / site.ranks, explained), busy.max() - busy[ranks].mean())
        cost = max(0.0, (site.spent + around) / site.ranks - idle)
        found.append((cost, number, ranks.tolist()))
    if not found or (cost := sum(item[0] for item in found)) < least:
        return None
    found = [item for item in sorted(found, reverse=True)[:2] if item[0] >= cost / 4] or [max(found)]
    sites = [profile.sites[number] for _, number, _ in found]
    evidence = [
        f"{site.calls // site.ranks:,} calls of {site.op} at {file_and_line(site.frame)}"
        f"{f' on each of {site.ranks} ranks' * (site.ranks > 1)}"
        f"{'' if math.isnan(site.size) else f', of {size_text(site.size / site.calls)}'}, "
        f"took {span_text(site.spent / site.calls)} each"
        for site in sites
    ]
    advice = "put the values into one array, and make one call for them all."
    where = tuple(file_and_line(site.frame) for site in sites)
    return Cause("tiny_calls", min(cost, profile.span), found[0][2], "Many tiny calls.", evidence, advice, where)
