"""Why a healthy run is slow: how much of it was waiting, and the causes, costliest first."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from refcomm.analysis import wording
from refcomm.analysis.memory import find_growth, memory_of
from refcomm.analysis.timing.cause import Cause
from refcomm.analysis.timing.imbalance import find_imbalance
from refcomm.analysis.timing.overheads import collection_times, find_collection, find_tiny_calls
from refcomm.analysis.timing.processors import Scheduling, find_scheduling, find_sharing
from refcomm.analysis.timing.profile import Profile
from refcomm.analysis.timing.stragglers import Straggler, find_all_stragglers, straggler_cause
from refcomm.analysis.timing.units import span_text
from refcomm.ranks import name_ranks
from refcomm.records.frames import file_and_line
from refcomm.records.model import Json, Run

# A cause costs at least this share of the run, and these many seconds. One that chance can mimic needs twice that.
_LEAST_SHARE, _LEAST_SECONDS = 0.08, 0.25
# A shorter pause of all ranks may be a busy machine's.
_SUSPENSION, _SUSPENDED_SHARE = 2.0, 0.02
_WORTH_SAYING = 0.05
_LINES_LISTED = 100


@dataclass
class Summary:
    profile: Profile
    # The average rank's share of the time in waiting, and the seconds that even work would save. None if not known.
    waiting: float | None = None
    gain: float | None = None
    stragglers: list[Straggler] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    # What keeps the figures from being known, or from being the program's doing.
    remark: str = ""

    @property
    def headline(self) -> str:
        profile = self.profile
        if self.waiting is None or self.gain is None:
            return self.remark
        stretch = f"{'' if profile.is_whole else 'the last '}{span_text(profile.span)}"
        text = f"waited for each other for {self.waiting:.0%} of {stretch}."
        text = f"Ranks {text}" if self.causes else f"No straggler, nor any other cause of slowness: ranks {text}"
        if self.gain >= max(_WORTH_SAYING * profile.span, _LEAST_SECONDS / 2):
            rest = profile.span - self.gain
            text += f" With even work it could take {span_text(rest)}, {profile.span / rest:.1f} times as fast."
        return text

    def title_of(self, cause: Cause) -> str:
        share = cause.seconds / self.profile.span
        return cause.title + (f" Costs {span_text(cause.seconds)}, {share:.0%} of the time." if cause.seconds else "")

    def details_of(self, cause: Cause) -> list[str]:
        return [*cause.evidence, f"next: {cause.advice}"]

    def lines(self) -> list[str]:
        lines = [self.headline]
        for cause in self.causes:
            lines += [self.title_of(cause), *(f"  {line}" for line in self.details_of(cause))]
        return list(dict.fromkeys(filter(None, [*lines, self.remark])))

    def to_public_json(self) -> Json:
        profile = self.profile
        sites = sorted((site for site in profile.sites if site.calls), key=lambda site: -site.spent - site.between)
        time = {"seconds": profile.span, "waiting": self.waiting, "even_work_saves": self.gain}
        return {
            "stragglers": [straggler.to_public_json() for straggler in self.stragglers],
            "causes": [cause.to_public_json() for cause in self.causes],
            "time": _rounded(time) | {"whole_run": profile.is_whole},
            "lines": [
                {"op": site.op, "where": file_and_line(site.frame), "ranks": site.ranks, "calls": site.calls}
                | {"bytes": None if math.isnan(site.size) else round(site.size)}
                | _rounded({"in_calls": site.spent, "waiting": site.waited, "before_calls": site.between})
                for site in sites[:_LINES_LISTED]
            ],
        }


def summarize(profile: Profile) -> Summary:
    table, summary = profile.timing.table, Summary(profile)
    if not table.timed.any():
        summary.remark = "Stragglers are not known: the dumps do not say when calls ended." if len(table) else ""
    elif (suspended := _time_suspended(table.run, profile.start, profile.end)) > _SUSPENDED_SHARE * profile.span:
        summary.remark = f"Waiting is not known: the job was suspended for {span_text(suspended)}."
    elif profile.span > 0:
        _explain(summary)
    summary.causes += _growing_memory(profile)
    return summary


def _explain(summary: Summary) -> None:
    profile = summary.profile
    span, active, scheduling = profile.span, profile.active, find_scheduling(profile)
    least, careful = (max(_LEAST_SECONDS, times * _LEAST_SHARE * span) for times in (1, 2))
    waited = float(profile.per_rank(profile.waited)[active].mean())
    if len(profile.lead) > 1:
        summary.waiting, summary.gain = waited / span, min(waited, profile.unevenness, 0.999 * span)

    summary.stragglers = _not_just_descheduled(profile, scheduling, find_all_stragglers(profile))
    paused = collection_times(profile)
    paused -= np.quantile(paused[active], 0.5, method="lower")
    # A rank that is slow for its garbage collection has that for its cause.
    own = [one for one in summary.stragglers if paused[one.rank] < 2 * one.seconds / 3]
    straggling = straggler_cause(profile, own) if own else None
    left = max(0.0, waited - (straggling.seconds * (1 - len(own) / len(active)) if straggling else 0))
    collection = find_collection(profile, left, least)
    if collection:
        left -= collection.seconds - float(collection_times(profile)[active].mean())
    # The ranks that started first have waited for the last.
    moving = left - float(profile.lead.max() - profile.lead[active].mean())
    imbalance = find_imbalance(profile, scheduling, [one.rank for one in summary.stragglers], moving, careful)
    left -= imbalance.seconds * (1 - 1 / len(active)) if imbalance else 0
    sharing = find_sharing(profile, scheduling, careful)
    if (tiny := find_tiny_calls(profile, waited - left, careful)) and summary.gain:
        # The rest of the waiting is for those calls' latency.
        summary.gain = min(summary.gain, waited - left)
    found = (straggling, collection, imbalance, sharing, tiny)
    summary.causes = sorted(filter(None, found), key=lambda cause: -cause.seconds)

    kept = np.flatnonzero(scheduling.delay >= 2 * careful)
    if len(kept) and not (straggling or collection or imbalance or sharing):
        summary.gain = summary.gain and 0.0
        summary.remark = (
            f"The host was busy: {name_ranks(kept.tolist())} could run but had no processor for "
            f"{scheduling.delay[kept].mean() / span:.0%} of the time."
        )


def _not_just_descheduled(profile: Profile, scheduling: Scheduling, stragglers: list[Straggler]) -> list[Straggler]:
    """Without the ranks that had no more to do than the others, and were only kept from their processors."""
    active, lost = profile.active, scheduling.lost
    work = profile.busy - lost
    usual_work, usual_loss = (
        np.quantile(column[active], 0.5, method="lower") for column in (work, scheduling.lost_at_most)
    )
    return [
        one
        for one in stragglers
        if lost[one.rank] - usual_loss < one.seconds / 3 or work[one.rank] > 1.5 * usual_work + _LEAST_SECONDS / 2
    ]


def _time_suspended(run: Run, start: float, end: float) -> float:
    """Each rank's pause falls into a call or between two by chance, which would look like waiting or like work."""
    lengths = (
        [min(until / 1e9, end) - max(since / 1e9, start) for since, until in record.state.get("pauses", ())]
        for record in run.records.values()
    )
    return min(sum(length for length in own if length > _SUSPENSION) for own in lengths)


def _growing_memory(profile: Profile) -> list[Cause]:
    records = profile.timing.table.run.records
    found = {rank: find_growth(memory_of(record, profile.start, profile.end)) for rank, record in records.items()}
    if not (growing := {rank: growth for rank, growth in found.items() if growth}):
        return []
    rank, worst = max(growing.items(), key=lambda item: item[1].last - item[1].first)
    evidence = f"rank {rank} ({wording.clip(str(records[rank].identity.get('host')), 60)}): {worst.text}"
    advice = "look for a list or cache that every step adds to; tracemalloc shows the line."
    return [Cause("memory", 0.0, list(growing), f"Memory keeps growing: {name_ranks(growing)}.", [evidence], advice)]


def _rounded(figures: dict[str, float | None]) -> Json:
    return {key: None if value is None else round(value, 6) for key, value in figures.items()}
