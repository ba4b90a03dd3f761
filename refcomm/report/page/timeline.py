"""Draws a row for each rank, or for each fold of ranks: its calls, its waits, and whom it waited for."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from refcomm.analysis import wording
from refcomm.analysis.timing.table import DONE, FAILED, Column
from refcomm.analysis.timing.units import span_text
from refcomm.ranks import name_ranks
from refcomm.records.frames import place
from refcomm.records.model import ALIVE, Record
from refcomm.records.totals import count_once
from refcomm.report.page.markup import Markup, tag
from refcomm.report.page.scene import Fold, Scene

_WIDTH, _RIGHT, _TOP, _NAME_LETTERS = 1060.0, 1005.0, 26.0, 28
_MOST_ROWS, _MOST_FOLDS = 32, 20
# A row with more calls than this is drawn as shares of time, in columns.
_MOST_CALLS, _COLUMNS = 150, 200
_LAST_CALLS = 16
_LETTER = 6.0


def draw_timeline(scene: Scene) -> list[Markup]:
    timing = scene.timing
    if not len(timing.table):
        return [tag("p", "No call is on record.", class_="hint")]
    folds = scene.folds(_MOST_FOLDS, _MOST_ROWS)
    span = max(timing.end - timing.start, 1e-6)
    # A dump does not say for how long its open calls went on, so they are given a margin.
    end = timing.start + span * (1.15 if timing.table.run.gaps and scene.stuck else 1.0)
    views = {"All calls": (timing.start, end)}
    if (close := _last_calls(scene, folds)) and close[1] - close[0] < 0.6 * span:
        views["The last calls"] = close
    parts = []
    for number, title in enumerate(views if len(views) > 1 else ()):
        parts.append(tag("input", type="radio", name="view", id=f"view{number}", checked=None if number else ""))
        parts.append(tag("label", title, for_=f"view{number}"))
    parts.append(_legend(scene))
    for number, window in enumerate(views.values()):
        parts.append(tag("div", _View(scene, folds, *window).draw(), class_=f"scroll view{number}"))
    hint = "A number is the rank waited for; point at a bar for more. In a crowded row, height is the share of time."
    if len(folds) < scene.size:
        hint += " Alike ranks share a row, drawn from the median one."
    return [*parts, tag("p", hint, class_="hint")]


def _legend(scene: Scene) -> Markup:
    kinds = {"own": "own work", "call": "in a call", "wait": "waiting"}
    if scene.stragglers:
        kinds |= {"wait": "waiting for another rank", "blame": "waiting for a straggler"}
    if (scene.timing.table.state != DONE).any():
        kinds["stuck"] = "failed or unfinished"
    return tag("div", *(tag("span", tag("i", class_=kind), text) for kind, text in kinds.items()), class_="legend")


def _last_calls(scene: Scene, folds: list[Fold]) -> tuple[float, float] | None:
    """The stretch of the last few calls, without the stall that may follow them."""
    table = scene.timing.table
    rows = [table.rows_of.get(fold.typical, slice(0)) for fold in folds]
    lasts = [created[-_LAST_CALLS:] for own in rows if len(created := table.created[own])]
    if not lasts:
        return None
    start = max(scene.timing.start, float(np.median([created[0] for created in lasts])))
    end = max(float(table.created.max()), float(table.ended[table.state == DONE].max(initial=start)))
    return (start, min(end + 0.15 * (end - start), max(end, scene.timing.end))) if end > start else None


class _View:
    def __init__(self, scene: Scene, folds: list[Fold], start: float, end: float) -> None:
        self._scene, self._timing, self._table = scene, scene.timing, scene.timing.table
        self._start, self._end = start, end
        self._folds = folds
        self._pitch, self._height = (26.0, 20.0) if len(folds) <= 16 else (18.0, 15.0)
        self._left = 16 + 7.0 * max(len(fold.name(_NAME_LETTERS)) for fold in folds)

    def draw(self) -> Markup:
        pitch, folds = self._pitch, self._folds
        bottom = _TOP + pitch * len(folds)
        rows = [
            tag("g", *self._row(fold), class_=f"lane {fold.role}", transform=f"translate(0 {_TOP + pitch * index})")
            for index, fold in enumerate(folds)
        ]
        head = tag("text", "waited", x=_WIDTH - 4, y=14, class_="tick end") if self._table.timed.any() else ""
        box = f"0 0 {_WIDTH} {bottom}"
        return tag("svg", *self._axis(bottom), head, *rows, viewBox=box, role="img", aria_label="Timeline")

    def _x(self, time: float) -> float:
        return self._left + (_RIGHT - self._left) * min(
            1.0, max(0.0, float(time - self._start) / (self._end - self._start))
        )

    def _axis(self, bottom: float) -> Iterator[Markup]:
        span = self._end - self._start
        power = 10.0 ** math.floor(math.log10(span / 8))
        step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 8.001)
        for index in range(int(span / step) + 1):
            x = self._x(self._start + index * step)
            yield tag("line", x1=x, x2=x, y1=19, y2=bottom, class_="grid")
            yield tag("text", span_text(index * step), x=x, y=14, class_="tick middle")

    def _row(self, fold: Fold) -> Iterator[Markup]:
        scene, table, middle = self._scene, self._table, self._height / 2 + 4
        record = table.run.records.get(fold.typical)
        about = [name_ranks(fold.ranks), scene.state_of(fold.ranks)]
        if record and (host := record.identity.get("host")):
            about.append(f"on {host}" if len(fold.ranks) == 1 else f"shown: rank {fold.typical} on {host}")
        title = tag("title", "\n".join(filter(None, about)))
        yield tag("text", fold.name(_NAME_LETTERS), title, x=self._left - 10, y=middle, class_="name end")
        if record is None:
            yield tag("text", "left no record", x=self._left + 6, y=middle, class_="tick")
            return
        own = table.rows_of[fold.typical]
        rows = np.arange(own.start, own.stop)
        yield self._bar("own", self._start, self._last_seen(record, rows))

        rows = rows[(table.created[rows] <= self._end) & (table.ended[rows] >= self._start)]
        done = rows[(table.state[rows] == DONE) & ((table.blocked[rows] < table.ended[rows]) | ~table.timed[rows])]
        room = self._x(table.ended[done].max()) - self._x(table.created[done].min()) if len(done) else 0.0
        yield from self._calls(done) if len(done) <= min(_MOST_CALLS, 20 + room / 4) else self._shares(done)
        for row in rows[table.state[rows] != DONE][-_MOST_CALLS:].tolist():
            if table.blocked[row] < table.ended[row] or not table.timed[row]:
                yield from self._unfinished(row)
        if fold.typical not in scene.stuck and (state := scene.state_of(fold.ranks)) and self._end >= self._timing.end:
            since = self._x(table.ended[own].max(initial=self._start))
            yield from self._label(state, since, _RIGHT, "state")
        if table.timed.any():
            share = self._waited(rows) / (self._end - self._start)
            yield tag("text", f"{share:.0%}", x=_WIDTH - 4, y=middle, class_="tick end")

    def _last_seen(self, record: Record, rows: Column) -> float:
        table = self._table
        if not len(rows) or table.run.gaps or (record.presence == ALIVE and not record.has_exited):
            return self._end
        # The heartbeat is on the rank's own clock.
        since_last_call = (record.heartbeat - table.call(rows[-1]).created) / 1e9
        return float(table.ended[rows].max() if record.has_exited else table.created[rows[-1]] + since_last_call)

    def _waited(self, rows: Column) -> float:
        timing, table = self._timing, self._table
        stalled = np.array([row in self._scene.awaited for row in rows.tolist()], bool)
        until = np.where(stalled, table.ended[rows], timing.ready[rows])
        return float(_covered(table.blocked[rows], until, np.array([self._start, self._end]))[0])

    def _bar(self, kind: str, start: float, end: float, title: str = "", least: float = 0.0) -> Markup:
        left = min(self._x(start), _RIGHT - least)
        inside = [tag("title", title)] if title else []
        return tag("rect", *inside, x=left, width=max(least, self._x(end) - left), height=self._height, class_=kind)

    def _label(self, text: str, left: float, right: float, kind: str, *shorter: str) -> Iterator[Markup]:
        for choice in (text, *shorter):
            if len(choice) * _LETTER + 4 <= right - left:
                yield tag("text", choice, x=(left + right) / 2, y=self._height / 2 + 3.5, class_=f"label middle {kind}")
                return

    def _about(self, row: int) -> str:
        call = self._table.call(row)
        arguments = wording.spec_text(call.spec, call.op)
        return f"{wording.call_name(call)} on group {call.group}\n{arguments}\nat {place(call.site)}"

    def _calls(self, rows: Column) -> Iterator[Markup]:
        timing, table = self._timing, self._table
        waits = []
        for row in rows.tolist():
            start, ready, end, about = table.blocked[row], timing.ready[row], table.ended[row], self._about(row)
            about += f"\ntook {span_text(end - start)}" if table.timed[row] else ""
            if timing.cause[row] >= 0:
                peer = int(table.rank[timing.cause[row]])
                about += f"\nwaited {span_text(ready - start)} for rank {peer}"
                waits.append((start, ready, peer, about))
            yield self._bar("call", start, end, about, 1.0)
        for start, ready, peer, about in waits:
            kind = "blame" if peer in self._scene.stragglers else "wait"
            yield self._bar(kind, start, ready, about)
            yield from self._label(f"for rank {peer}", self._x(start), self._x(ready), f"on-{kind}", str(peer))

    def _unfinished(self, row: int) -> Iterator[Markup]:
        table, awaited = self._table, self._scene.awaited.get(row)
        start, end = table.blocked[row], table.ended[row] if table.timed[row] else self._end
        fate = "failed" if table.state[row] == FAILED else "unfinished"
        whom = f"for {name_ranks(awaited)}" if awaited else fate
        about = f"{self._about(row)}\n{fate}{f' after {span_text(end - start)}' if table.timed[row] else ''}"
        yield self._bar("stuck", start, end, about + (f", waiting {whom}" if awaited else ""), 5.0)
        call = table.call(row)
        text = f"{call.op} at {place(call.site)}: {'waiting ' * bool(awaited)}{whom}"
        yield from self._label(text, self._x(start), self._x(end), "on-stuck", whom)

    def _shares(self, rows: Column) -> Iterator[Markup]:
        timing, table = self._timing, self._table
        edges = np.linspace(self._start, self._end, _COLUMNS + 1)
        waits = rows[timing.cause[rows] >= 0]
        peers = table.rank[timing.cause[waits]]
        blamed = waits[np.isin(peers, self._scene.stragglers)]
        layers = {"call": (rows, table.ended), "wait": (waits, timing.ready), "blame": (blamed, timing.ready)}
        for kind, (own, until) in layers.items():
            heights = _covered(table.blocked[own], until[own], edges) / (edges[1] - edges[0]) * self._height
            if kind == "call":
                # A call of unknown or of no length leaves a mark.
                heights = np.maximum(heights, np.histogram(table.created[own], edges)[0] > 0)
            steps, x = "", self._left
            for height, run in groupby(np.round(heights).tolist()):
                x += len(list(run)) * (_RIGHT - self._left) / _COLUMNS
                steps += f"V{self._height - height:g}H{x:.1f}"
            yield tag("path", d=f"M{self._left:g} {self._height:g}{steps}V{self._height:g}Z", class_=kind)
        yield from self._pointers(waits, peers)

    def _pointers(self, waits: Column, peers: Column) -> Iterator[Markup]:
        """Unseen bars that say, for each stretch of a crowded row, whom the rank waited for most."""
        timing, table = self._timing, self._table
        edges = np.linspace(self._start, self._end, _COLUMNS // 10 + 1)
        totals: dict[int, float] = defaultdict(float)
        for peer, seconds in zip(peers.tolist(), timing.waited[waits].tolist(), strict=True):
            totals[peer] += seconds
        most = sorted(totals, key=totals.__getitem__, reverse=True)[:8]
        times = [_covered(table.blocked[own := waits[peers == peer]], timing.ready[own], edges) for peer in most]
        for index, column in enumerate(zip(*times, strict=True)):
            longest = sorted(zip(column, most, strict=True), reverse=True)[:3]
            if lines := [f"waited {span_text(time)} for rank {peer}" for time, peer in longest if time > 0]:
                yield self._bar("pointer", edges[index], edges[index + 1], "\n".join(lines))


def _covered(starts: Column, ends: Column, edges: Column) -> Column:
    """How much of the time between each two edges lies in one of the intervals."""
    if not len(starts):
        return np.zeros(len(edges) - 1)
    order = np.argsort(starts)
    lengths, covered = count_once(starts[order], ends[order])
    totals = np.cumsum(lengths)
    times, amounts = (np.column_stack([after - lengths, after]) for after in (covered[1:], totals))
    return np.diff(np.asarray(np.interp(edges, times.ravel(), amounts.ravel())))
