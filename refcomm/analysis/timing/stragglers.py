"""Names the ranks that hold a healthy run back.

Coming last is not enough, since a straggler's partners come late too. What sets it apart is the time that it spends
outside calls, where its victims spend theirs waiting. Each rank measures that on its own clock.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from refcomm.analysis import wording
from refcomm.analysis.timing.cause import Cause
from refcomm.analysis.timing.lateness import Timing
from refcomm.analysis.timing.profile import Profile
from refcomm.analysis.timing.table import CallTable, Column
from refcomm.analysis.timing.units import span_text
from refcomm.ranks import name_ranks
from refcomm.records.frames import file_and_line
from refcomm.records.model import Json
from refcomm.records.totals import BETWEEN, GAPS, SQUARES

# A straggler costs at least this share of the time, and these many seconds.
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 0.1
# Either that is this many times what chance would do, or it is this long and nearly all the waiting that there was.
_SIGNIFICANCE, _LONG = 3.0, 0.5
# The gaps scatter less than chance does, since a scheduler favours one process for a while.
_GAP_CAUTION = 1.7
# This many long waits, as at start-up, do not hide a rank that is steadily slow.
_HICCUPS = 2
# A rank that has cost the latest calls this many seconds is named, however long the run.
_LATELY = 10.0
_RANKS_SAMPLED, _SHOWN = 64, 3


@dataclass
class Straggler:
    rank: int
    # How much longer it was outside calls than the median rank.
    seconds: float
    # The call that its delay comes before, how often it made that, and how often it came last.
    op: str
    where: str
    calls: int
    last: int

    def to_public_json(self) -> Json:
        return {"rank": self.rank, "seconds": round(self.seconds, 6), "op": self.op, "where": self.where}


def find_stragglers(timing: Timing) -> list[Straggler]:
    """Those that the table's calls show, the slowest first."""
    table = timing.table
    finished = np.full(table.run.world_size, -np.inf)
    np.maximum.at(finished, table.rank, table.ended)
    spent = timing.per_rank(timing.spent)
    busy = finished - timing.start - spent
    active = np.flatnonzero(finished > timing.start)
    if len(active) < 2:
        return []
    excess = busy - np.quantile(busy[active], 0.5, method="lower")
    least = max(_LEAST_SECONDS, _LEAST_SHARE * (timing.end - timing.start))
    # Being busy harms nobody unless somebody waits.
    suspects = np.flatnonzero((excess >= least) & (timing.per_rank(timing.late) >= np.maximum(least, excess / 2)))
    if not len(suspects):
        return []
    waited, gaps = timing.per_rank(timing.waited), _gaps(timing)
    variances = np.zeros((len(busy), 2, 2))
    others = np.setdiff1d(active, suspects)
    others = others[:: 1 + len(others) // _RANKS_SAMPLED]
    for rank in (*suspects.tolist(), *others.tolist()):
        variances[rank] = [_variances(timing, rank, column) for column in (timing.waited, gaps)]
    # Chance shows in both. Work that varies alike on all ranks scatters the gaps alone, and a busy network the waits.
    by_waits, by_gaps = np.sqrt(variances + variances[others].mean(axis=0)).swapaxes(0, 1)
    noise = np.minimum(by_waits, _GAP_CAUTION * by_gaps)
    delays = np.minimum(timing.late, gaps)

    def is_no_accident(rank: int) -> bool:
        late, own = timing.late[table.rows_of[rank]], delays[table.rows_of[rank]]
        # A pipeline's last stage is late for one barrier, having begun late before the record does.
        inherited = (late - own)[np.argsort(late)[-_HICCUPS:]].sum()
        if table.whole_from and late.sum() - inherited < excess[rank] / 2:
            return False
        steady = excess[rank] - np.sort(own)[-_HICCUPS:].sum()
        return bool(
            excess[rank] > _SIGNIFICANCE * noise[rank, 0]
            or steady > max(least, _SIGNIFICANCE * noise[rank, 1])
            or excess[rank] >= max(_LONG, 3 * waited[rank])
        )

    named = list(filter(is_no_accident, suspects[np.argsort(-excess[suspects], kind="stable")].tolist()))
    named = [rank for rank in named if excess[rank] >= excess[suspects].max() / 4]
    if table.whole_from and named:
        named = _without_victims(timing, named, busy, least)
    origins = _origins(timing, gaps)
    return [_describe(timing, rank, float(excess[rank]), origins, gaps) for rank in named]


def find_all_stragglers(profile: Profile) -> list[Straggler]:
    """Those of the whole run, the slowest first. The latest calls have more evidence, but may be a moment of it."""
    latest = {one.rank: one for one in find_stragglers(profile.timing)}
    if not profile.has_totals:
        return list(latest.values())
    active, values, busy = profile.active, profile.values, profile.busy
    if not profile.timing.table.run.over:
        # Ranks write their totals at different moments.
        noted = np.array([profile.notes[rank]["noted"] for rank in active.tolist()])
        busy[active] *= (noted.min() - profile.start) / (noted - profile.start)
    excess = busy - np.quantile(busy[active], 0.5, method="lower")
    waited, least = profile.per_rank(profile.waited), max(_LEAST_SECONDS, _LEAST_SHARE * profile.span)
    gaps = values[GAPS]
    scatter = np.maximum(0, values[SQUARES] * gaps - values[BETWEEN] ** 2) / np.maximum(gaps - 1, 1)
    variances = profile.per_rank(np.where(gaps > 1, scatter, values[SQUARES]))
    noise = _GAP_CAUTION * np.sqrt(variances + np.median(variances[active]))
    is_slow = (excess >= least) & (np.quantile(waited[active], 0.5, method="higher") >= excess / 2)
    is_slow &= (excess > _SIGNIFICANCE * noise) | (excess >= np.maximum(_LONG, 3 * waited))
    # Where ranks take long turns, the one whose turn it is has been no slower in all.
    named = {r: one for r, one in latest.items() if one.seconds >= min(least, _LATELY) and excess[r] >= one.seconds / 2}
    usual = profile.per_site(values[BETWEEN]) / len(active)
    for rank in np.flatnonzero(is_slow & (excess >= excess.max() / 4)).tolist():
        site = profile.sites[int((profile.per_site(values[BETWEEN] * (profile.rank == rank)) - usual).argmax())]
        where, seen = file_and_line(site.frame), latest.get(rank)
        calls, last = (seen.calls, seen.last) if seen and seen.where == where else (0, 0)
        named[rank] = Straggler(rank, float(excess[rank]), site.op, where, calls, last)
    return sorted(named.values(), key=lambda one: -one.seconds)


def straggler_cause(profile: Profile, stragglers: list[Straggler]) -> Cause:
    named, evidence = [straggler.rank for straggler in stragglers], []
    for one in stragglers[:_SHOWN]:
        host = profile.timing.table.run.records[one.rank].identity.get("host")
        how = f"last in {one.last} of {wording.plural(one.calls, 'call')} of" if one.last else "it works longest before"
        evidence.append(
            f"rank {one.rank}{f' ({wording.clip(str(host), 60)})' if host else ''}: {span_text(one.seconds)} longer "
            f"between calls than the median rank; {how} {one.op} at {one.where}"
        )
    if rest := named[_SHOWN:]:
        evidence.append(f"{name_ranks(rest)}: at least {span_text(stragglers[-1].seconds)} longer")
    title = f"Straggler{'s' * (len(named) > 1)}: {name_ranks(named)}."
    advice = "see what that rank does before that line. If its work is the same as the others', suspect its host."
    cost = min(stragglers[0].seconds, profile.span)
    return Cause("straggler", cost, sorted(named), title, evidence, advice, (stragglers[0].where,))


def _variances(timing: Timing, rank: int, column: Column) -> list[float]:
    """How far a rank's total of a column could be off by chance, going by how the times at each line scatter.

    The second figure leaves out the few longest.
    """
    rows = timing.table.rows_of[rank]
    inside = timing.table.created[rows] >= timing.start
    times, lines = column[rows][inside], _lines(timing.table, rank)[inside]
    order, variances = np.argsort(times), []
    for kept in (order, order[:-_HICCUPS]):
        counts, sums, squares = (np.bincount(lines[kept], times[kept] ** power) for power in range(3))
        scatter = np.maximum(0, squares * counts - sums**2) / np.maximum(counts - 1, 1)
        # One call shows no pattern.
        variances.append(float(np.where(counts > 1, scatter, squares).sum()))
    return variances


def _lines(table: CallTable, rank: int) -> Column:
    """A small number for each of a rank's rows, the same for calls of one kind at one line."""
    sites = np.unique(table.raw(rank, "site"), return_inverse=True)[1]
    return np.asarray(3 * sites + table.kind[table.rows_of[rank]])


def _without_victims(timing: Timing, named: list[int], busy: Column, least: float) -> list[int]:
    """Where only a run's end is on record, the ranks that were done early make every other one look busy."""
    awaited = {rank: peer for rank, peer, seconds in sorted(timing.waits(), key=lambda w: w[2]) if seconds >= least}

    def follows_a_slower_rank(rank: int) -> bool:
        seen, ahead = set(), rank
        while ahead in awaited and ahead not in seen:
            seen.add(ahead)
            ahead = awaited[ahead]
            if busy[ahead] >= busy[rank] + least:
                return True
        return False

    return [rank for rank in named if not follows_a_slower_rank(rank)]


def _gaps(timing: Timing) -> Column:
    """For each call, the time since one of its rank's calls last ended."""
    table, gaps = timing.table, np.zeros(len(timing.table))
    for rows in table.rows_of.values():
        ends, created = np.sort(np.append(table.ended[rows], timing.start)), table.created[rows]
        gaps[rows] = np.maximum(0, created - ends[np.maximum(0, np.searchsorted(ends, created) - 1)])
    return gaps


def _origins(timing: Timing, gaps: Column) -> Column:
    """For a call that came last, how much of its lateness arose since the rank's call before; NaN for the others.

    Lateness carries over to later calls, and the line to show is the one after the slow work.
    """
    rows = np.flatnonzero(timing.cause >= 0)
    causes, origins = timing.cause[rows], np.full(len(gaps), np.nan)
    np.fmax.at(origins, causes, np.clip(gaps[causes] - gaps[rows], 0, timing.late[causes]))
    return origins


def _describe(timing: Timing, rank: int, seconds: float, origins: Column, gaps: Column) -> Straggler:
    table = timing.table
    rows = table.rows_of[rank]
    lines = _lines(table, rank)
    # In a pipeline, hardly any of the delay is one call's doing. Then the rank's own longest work is the best hint.
    is_traced = np.nansum(origins[rows]) >= seconds / 4
    weights = np.nan_to_num((origins if is_traced else gaps)[rows])
    there = (lines == np.bincount(lines, weights).argmax()) & (table.created[rows] >= timing.start)
    call = table.call(rows.start + int(np.where(there, weights, -1).argmax()))
    last = np.count_nonzero(~np.isnan(origins[rows][there]))
    return Straggler(rank, seconds, call.op, file_and_line(call.site), int(there.sum()), int(last) if is_traced else 0)
