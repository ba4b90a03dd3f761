"""Draws each rank's memory over time."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from refcomm.analysis.memory import memory_of
from refcomm.analysis.timing.units import span_text
from refcomm.records.model import Run
from refcomm.report.page.markup import Markup, tag

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 1060.0, 190.0, 70.0, 980.0, 10.0, 165.0
_MOST_DRAWN, _MOST_NAMED, _TICKS = 32, 6, 4
_TEXT_HEIGHT = 13.0


def draw_memory(run: Run, suspects: Collection[int], until: float) -> list[Markup]:
    """Nothing if the records have no samples."""
    series = {rank: some for rank, record in run.records.items() if len(some := memory_of(record, end=until)) > 1}
    if not series:
        return []
    by_size = sorted(series, key=lambda rank: -series[rank][-1][1])
    named = [rank for rank in by_size if rank in suspects][:_MOST_NAMED] or by_size[:1]
    spread = [by_size[at] for at in np.linspace(0, len(by_size) - 1, _MOST_DRAWN).round().astype(int)]
    drawn = [rank for rank in dict.fromkeys(spread) if rank not in named] + named
    end, most = np.concatenate([series[rank] for rank in drawn]).max(axis=0).tolist()

    def x(time: float) -> float:
        return float(_LEFT + (_RIGHT - _LEFT) * time / end)

    def y(memory: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * memory / max(most, 1)

    parts = []
    for share in np.linspace(0, 1, _TICKS + 1).tolist():
        level = y(share * most)
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=level, y2=level, class_="grid"))
        parts.append(tag("text", f"{share * most / 1e6:,.0f} MB", x=_LEFT - 8, y=level + 4, class_="tick end"))
        parts.append(tag("text", span_text(share * end), x=x(share * end), y=_HEIGHT - 6, class_="tick middle"))
    for rank in drawn:
        points = " ".join(f"{x(time):.1f},{y(memory):.1f}" for time, memory in series[rank])
        tone = "series suspect" if rank in suspects else "series"
        parts.append(tag("polyline", tag("title", f"rank {rank}"), points=points, class_=tone))
    level = 0.0
    for rank in named:
        level = max(level + _TEXT_HEIGHT, y(series[rank][-1][1]) + 4)
        parts.append(tag("text", f"rank {rank}", x=_RIGHT + 8, y=level))
    hint = "Resident memory without mapped files and shared memory, as the host monitor sampled it."
    if len(drawn) < len(series):
        hint += f" {len(drawn)} of {len(series)} ranks are drawn, from the largest to the smallest."
    chart = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    return [tag("div", chart, class_="scroll"), tag("p", hint, class_="hint")]
