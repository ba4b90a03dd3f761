"""Compares the lines from which ranks have made a group's collectives.

Ranks with fixed roles reach one call from different lines, so a pair counts only if it is crossed: one rank's line is
one that the other rank runs too. So are two branches that have the same lines of code in another order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from refcomm.analysis import wording
from refcomm.analysis.agreement import outvoted
from refcomm.analysis.finding import Finding
from refcomm.ranks import name_ranks
from refcomm.records.lines import EXEMPT, PAGE, UNKNOWN, Page, PageReader, place_in, source_in
from refcomm.records.model import GroupRecord, Run

_COURSES_COMPARED = 8
_LONGEST_SHIFT = 64
_SWAPS_IN_A_GROUP = 3


class Course:
    """The lines that some ranks have all run, in their order."""

    def __init__(self, pages: tuple[Page, ...], ranks: list[int]) -> None:
        self.pages, self.ranks = pages, ranks
        self.runs = {line.removeprefix(EXEMPT) for page in pages for line in set(page.lines)}
        self.sources = {source_in(line) for line in self.runs} - {UNKNOWN}
        self.calls = (pages[-1].number + pages[-1].repeats - 1) * PAGE + len(pages[-1].lines)

    def page(self, number: int) -> tuple[str, ...]:
        return _page_in(self.pages, number)

    def line(self, seq: int) -> str:
        return _line_in(self.pages, seq)

    def is_whole(self) -> bool:
        return sum(page.repeats * len(page.lines) for page in self.pages) == self.calls


class Pairing(NamedTuple):
    seq: int
    one: Course
    other: Course

    @property
    def lines(self) -> tuple[str, str]:
        return self.one.line(self.seq), self.other.line(self.seq)


def find_swaps(run: Run) -> list[Finding]:
    """Suspicions: unrooted collectives that paired crossed lines."""
    groups = {group.key: group for record in run.records.values() for group in record.groups.values()}
    found = (
        swap
        for group in groups.values()
        for swap in islice(_swaps(group, _pages_by_rank(run, group)), _SWAPS_IN_A_GROUP)
    )
    verdicts = (verdict for record in run.records.values() for verdict in record.state.get("verdicts", ()))
    proven = {(verdict["group"], verdict["collective_seq_id"]) for verdict in verdicts}
    return [swap for swap in found if (swap.group, swap.collective_seq_id) not in proven]


def parting_in(run: Run, group: GroupRecord) -> str:
    return parting(_pages_by_rank(run, group))


def parting(pages: Mapping[int, list[Page]]) -> str:
    """What to add to a verdict: where the ranks first fell out of step, and which is behind. Empty if they have not."""
    pairing = next(filter(_is_a_parting, _differing(_courses(pages))), None)
    if pairing is None:
        return ""
    seq, one, other = pairing
    sides = (f"{name_ranks(course.ranks)} at {place_in(course.line(seq))}" for course in (one, other))
    first = "first parted" if one.is_whole() and other.is_whole() else "had parted, at the latest,"
    behind = _calls_behind(pairing) or _step_behind(pairing)
    return f"\n  the ranks' lines {first} at #{seq}: {', '.join(sides)}" + f"\n  {behind}" * bool(behind)


def _pages_by_rank(run: Run, group: GroupRecord) -> dict[int, list[Page]]:
    """A rank that has lost count of the group's calls is left out."""
    records = [run.records[rank] for rank in group.ranks if rank in run.records]
    counted = [one for one in records if not one.missed and group.name not in one.state.get("uncertain", ())]
    reader = PageReader(group.name)
    return {record.rank: reader.read(record) for record in counted} if len(counted) > 1 else {}


def _courses(pages: Mapping[int, list[Page]]) -> list[Course]:
    """The commonest, and the rarest."""
    ranks = defaultdict(list)
    for rank, own in sorted(pages.items()):
        ranks[tuple(own)].append(rank)
    ordered = sorted(filter(None, ranks), key=lambda own: -len(ranks[own]))
    return [Course(own, ranks[own]) for own in ordered[:1] + ordered[1:][1 - _COURSES_COMPARED :]]


def _differing(courses: list[Course]) -> Iterator[Pairing]:
    """Oldest first. A pair of lines comes once for each page, and pages that repeat come once."""
    for number in sorted({page.number for course in courses for page in course.pages}):
        found = []
        for one, other in combinations(courses, 2):
            if (mine := one.page(number)) != (theirs := other.page(number)):
                pairs = list(zip(mine, theirs, strict=False))
                firsts = (pairs.index(pair) for pair in set(pairs) if len({*map(place_in, pair)} - {UNKNOWN}) == 2)
                found += [Pairing(number * PAGE + offset + 1, one, other) for offset in firsts]
        yield from sorted(found, key=lambda pairing: pairing.seq)


def _swaps(group: GroupRecord, pages: Mapping[int, list[Page]]) -> Iterator[Finding]:
    named: set[str] = set()
    for pairing in _differing(_courses(pages)):
        (seq, one, other), lines = pairing, pairing.lines
        if any(line.startswith(EXEMPT) for line in lines) or not any(_crossings(pairing)):
            continue
        # Once ranks are out of step, each later call is an echo.
        is_an_echo = not named.isdisjoint(sources := [source_in(line) or line for line in lines])
        named.update(sources)
        if is_an_echo:
            continue
        at = {rank: line for rank, own in pages.items() if (line := _line_in(own, seq)) in lines}
        culprits = outvoted(([rank for rank in at if at[rank] == line] for line in lines), len(group.ranks))
        runner, line = (other, lines[0]) if _crossings(pairing)[0] else (one, lines[1])
        copy = line if line in runner.runs else min(own for own in runner.runs if source_in(own) == source_in(line))
        also = f"{place_in(line)} too" if copy == line else f"the code of {place_in(line)} at {place_in(copy)}"
        about = wording.group_text(group.name, group.desc, len(group.ranks))
        message = [
            f"collective #{seq} on {about} paired calls from different lines, so it may have mixed unrelated values.",
            *wording.folded_lines({rank: f"at {place_in(line)}" for rank, line in at.items()}),
            f"  rank {runner.ranks[0]} runs {also}, as another call",
        ]
        where = {str(rank): place_in(at[rank]) for rank in (*culprits[:64], one.ranks[0], other.ranks[0])}
        yield Finding("mismatch", culprits, "\n".join(message), [], group.name, seq, None, where, "line")


def _page_in(pages: Sequence[Page], number: int) -> tuple[str, ...]:
    return next((page.lines for page in pages if 0 <= number - page.number < page.repeats), ())


def _line_in(pages: Sequence[Page], seq: int) -> str:
    number, offset = divmod(seq - 1, PAGE)
    lines = _page_in(pages, number)
    return lines[offset] if offset < len(lines) else UNKNOWN


def _crossings(pairing: Pairing) -> tuple[bool, bool]:
    mine, theirs = (line.removeprefix(EXEMPT) for line in pairing.lines)
    if mine in pairing.other.runs or theirs in pairing.one.runs or source_in(mine) == source_in(theirs):
        return mine in pairing.other.runs, theirs in pairing.one.runs
    is_mutual = source_in(mine) in pairing.other.sources and source_in(theirs) in pairing.one.sources
    return is_mutual, is_mutual


def _is_a_parting(pairing: Pairing) -> bool:
    if all(_crossings(pairing)) and all(line.startswith(EXEMPT) for line in pairing.lines):
        # Ranks may take turns as the root, and are then back in step at the end.
        last = min(pairing.one.calls, pairing.other.calls)
        return pairing.one.line(last) != pairing.other.line(last)
    return any(_crossings(pairing))


def _calls_behind(pairing: Pairing) -> str | None:
    """Where one side has gone on to the line at which the other was, it has made some calls more."""
    seq, one, other = pairing
    shifts = [
        (behind.calls >= ahead.calls, shift, ahead, behind)
        for ahead, behind in ((one, other), (other, one))
        if (shift := _shift(ahead, behind, seq))
    ]
    if not shifts or (len(shifts) == 2 and one.calls == other.calls):
        return None
    _, shift, ahead, behind = min(shifts, key=lambda found: found[:2])
    return (
        f"{_are(behind)} {f'{shift} calls' if shift > 1 else 'a call'} behind: {place_in(behind.line(seq))} is "
        f"#{seq} there, and #{seq + shift} on {name_ranks(ahead.ranks)}"
    )


def _shift(ahead: Course, behind: Course, seq: int) -> int | None:
    for shift in range(1, min(_LONGEST_SHIFT, ahead.calls - seq) + 1):
        overlap = range(seq, min(behind.calls, ahead.calls - shift, seq + _LONGEST_SHIFT) + 1)
        pairs = ((ahead.line(at + shift), behind.line(at)) for at in overlap)
        if ahead.line(seq + shift) == behind.line(seq) and all(
            mine == theirs or (mine not in behind.runs and theirs not in ahead.runs) for mine, theirs in pairs
        ):
            return shift
    return None


def _step_behind(pairing: Pairing) -> str | None:
    """Where one side has gone round its loop as it did the last time, the other has left something out."""
    seq, one, other = pairing
    if seq != min(one.calls, other.calls):
        return None
    for ahead, behind in ((one, other), (other, one)):
        before = [ahead.line(at) for at in range(seq, max(0, seq - 4 * _LONGEST_SHIFT), -1)]
        if before[0] in before[1:] and before[before.index(before[0], 1) + 1 :][:1] in ([], before[1:2]):
            line = place_in(before[0])
            return f"{_are(behind)} a step behind, with one call fewer from {line} than {name_ranks(ahead.ranks)}"
    return None


def _are(course: Course) -> str:
    return f"{name_ranks(course.ranks)} {'is' if len(course.ranks) == 1 else 'are'}"
