"""One screen of `refcomm top`: the verdict, and a row for each set of ranks that are alike."""

from __future__ import annotations

import json
import math
import statistics
import textwrap
from collections.abc import Callable, Hashable
from typing import NamedTuple

from refcomm.analysis.finding import Finding
from refcomm.analysis.sources import headline
from refcomm.analysis.wording import clip, duration, printable
from refcomm.ranks import fold
from refcomm.records import usage
from refcomm.records.frames import file_and_line, without_library
from refcomm.records.model import KILLED, SILENT, Record, Run
from refcomm.report.folding import fold_alike

# A rank writes its totals every 2 s.
_STALE = 6.0
# A rank that has begun and ended no call for this long shows no progress, whatever it made before.
_STALLED = 2.0
_CELLS = "{:>8}{:>5}{:>6}{:>8}"
_FIGURES = _CELLS.format("CALLS/S", "WAIT", "CPU", "MEMORY")


class _Status(NamedTuple):
    """A figure that is not known is NaN."""

    state: str
    line: str = ""
    rate: float = math.nan
    waiting: float = math.nan
    processor: float = math.nan
    memory: float = math.nan


def screen(name: str, run: Run, findings: list[Finding], width: int, height: int) -> list[str]:
    """At most `height` lines of at most `width` letters."""
    age = max(record.heartbeat for record in run.records.values()) / 1e9
    about = headline(run) + ("" if run.gaps else f", {duration(age)}")
    lines = [f"{clip(printable(name), max(10, width - len(about) - 2))}: {about}"]
    lines += [*_verdict(findings, width, height // 2 - 2), ""]
    culprits = {rank: finding.where.get(str(rank)) for finding in findings[::-1] for rank in finding.culprits}
    statuses = [_status(run, run.records.get(rank), culprits.get(rank)) for rank in range(run.world_size)]
    room = max(1, height - len(lines) - 1)
    folds = sorted(_folds(statuses, set(culprits), room), key=lambda ranks: (ranks[0] not in culprits, ranks[0]))
    rows = [_row(ranks, [statuses[rank] for rank in ranks]) for ranks in folds]
    return [line[:width] for line in lines + _table(rows, width)][:height]


def _verdict(findings: list[Finding], width: int, room: int) -> list[str]:
    text = printable("\n".join(f"[{finding.kind}] {finding.message}" for finding in findings))
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, width, subsequent_indent="    ")]
    return lines if len(lines) <= room else [*lines[: max(1, room - 1)], "... refcomm analyze has the rest."]


def _status(run: Run, record: Record | None, blamed_line: str | None) -> _Status:
    if record is None:
        return _Status("no record")
    blocked = next((call for call in record.calls if call.blocks_now), None)
    call = blocked or (record.calls[-1] if record.calls else None)
    line = ("" if blocked else "after ") + file_and_line(call.site) if call else ""
    if record.presence in (KILLED, SILENT):
        state = "killed" if record.presence == KILLED else "unresponsive"
    elif blocked and not record.has_exited:
        state = f"in {blocked.op}"
    else:
        state = record.ending.get("how", "ended" if run.over else "working")
    is_current = not run.over and not record.has_exited
    line = without_library(blamed_line or record.ending.get("where") or line)
    return _Status(state, line, *_rates(record, is_current, bool(blocked)), *_usage(record, is_current))


def _rates(record: Record, is_current: bool, is_blocked: bool) -> tuple[float, float]:
    """Calls a second, and the share of the time in calls: of late, or else over the whole run."""
    if not record.totals:
        return math.nan, math.nan
    note = json.loads(record.totals)
    is_stale = record.presence in (KILLED, SILENT) or record.heartbeat / 1e9 - note["noted"] > _STALE
    latest = max((call.ended or call.created for call in record.calls), default=0)
    if is_current and (is_stale or (record.heartbeat - latest) / 1e9 > _STALLED):
        return 0.0, float(is_blocked)
    lifetime = max(note["until"], record.heartbeat / 1e9) - note["first"]
    seconds, calls, inside = note["recent"] if is_current else (lifetime, *note["all"])
    return (calls / seconds, min(1.0, inside / seconds)) if seconds > 0 else (math.nan, math.nan)


def _usage(record: Record, is_current: bool) -> tuple[float, float]:
    samples = usage.unpack(record.usage.get("samples", ""))
    if len(samples) < 2:
        return math.nan, samples[0].memory if samples else math.nan
    first, last = samples[-2 if is_current else 0], samples[-1]
    memory = last.memory if is_current else max(sample.memory for sample in samples)
    return (last.processor - first.processor) / (last.time - first.time), memory


def _folds(statuses: list[_Status], culprits: set[int], room: int) -> list[list[int]]:
    """The finest that fit. A rank whose figures stand out from the median's keeps its own row longest."""
    waiting, processor, memory = _medians(statuses)[1:]

    def standing(one: _Status, step: float) -> Hashable:
        offsets = (
            one.waiting - waiting,
            (one.processor - processor) / 2,
            math.log((one.memory + 1) / (memory + 1)) / 2,
        )
        return tuple(round(offset / step) if math.isfinite(offset) else None for offset in offsets)

    likenesses: list[Callable[[_Status], Hashable]] = [
        lambda one: (one.state, one.line, standing(one, 0.25)),
        lambda one: (one.state, one.line, standing(one, 0.5)),
        lambda one: (_in_short(one.state), standing(one, 0.5)),
        lambda one: _in_short(one.state),
    ]
    return fold_alike(statuses, culprits.__contains__, likenesses, room)


def _in_short(state: str) -> str:
    return "running" if state == "working" or state.startswith("in ") else state


def _medians(statuses: list[_Status]) -> list[float]:
    columns = zip(*(one[2:] for one in statuses), strict=True)
    return [statistics.median([value for value in column if not math.isnan(value)] or [math.nan]) for column in columns]


def _row(ranks: list[int], statuses: list[_Status]) -> tuple[list[int], str, str, str]:
    states, lines = {one.state for one in statuses}, {one.line for one in statuses}
    rate, waiting, processor, memory = _medians(statuses)
    size = f"{memory / 1e6:.0f} MB" if memory < 9.995e9 else f"{memory / 1e9:.0f} GB"
    texts = (f"{rate:.1f}" if rate < 99.95 else f"{rate:.0f}", f"{waiting:.0%}", f"{processor:.0%}", size)
    cells = ["-" if text.startswith("nan") else text for text in texts]
    return (
        ranks,
        printable(statuses[0].state if len(states) == 1 else _in_short(statuses[0].state)),
        ascii(statuses[0].line)[1:-1] if len(lines) == 1 else f"{len(lines)} lines",
        _CELLS.format(*cells),
    )


def _table(rows: list[tuple[list[int], str, str, str]], width: int) -> list[str]:
    room = max(20, width - len(_FIGURES))
    for_ranks = min(room * 3 // 10, max(5, *(len(fold(ranks)) for ranks, *_ in rows)))
    for_state = min(room * 3 // 10, max(5, *(len(state) for _, state, *_ in rows)))
    for_line = min(room - for_ranks - for_state - 4, max(4, *(len(line) for *_, line, _ in rows)))

    def text(ranks: str, state: str, line: str, figures: str) -> str:
        # The end of a line has its number.
        line = line if len(line) <= for_line else "..." + line[3 - for_line :]
        return f"{ranks:<{for_ranks}}  {clip(state, for_state):<{for_state}}  {line:<{for_line}}{figures}"

    def name(ranks: list[int]) -> str:
        folded, count = fold(ranks), f" ({len(ranks)})"
        return (
            folded
            if len(folded) <= for_ranks
            else f"{folded[: for_ranks - len(count) - 2].rpartition(',')[0]}..{count}"
        )

    return [text("RANKS", "STATE", "LINE", _FIGURES), *(text(name(ranks), *rest) for ranks, *rest in rows)]
