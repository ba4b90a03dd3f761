"""The results as a table and as a plot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refcomm.analysis.wording import plural
from refcomm.records.model import Json

_PLOT_COLUMNS = 4


def title(job: Json) -> str:
    place = f"{plural(job['ranks'], 'rank')} on {plural(job['hosts'], 'host')}"
    mode = ", async" * job["async"] + ", more ranks than cores" * job["oversubscribed"]
    return f"{place}, {job['mpi']}, backend {job['backend']}, check {'on' if job['check'] else 'off'}{mode}"


def heading(op: str, rivals: Sequence[str]) -> str:
    names = f"#{'size':>11} {'count':>10} {'type':>8} {'redop':>7} {'time':>10} {'algbw':>7} {'busbw':>7} {'#wrong':>6}"
    units = f"#{'(B)':>11} {'(elements)':>10} {'':>8} {'':>7} {'(us)':>10} {'(GB/s)':>7} {'(GB/s)':>7} {'':>6}"
    for name in rivals:
        names += f" {name:>10} {'ratio':>6} {'quartiles':>11}"
        units += f" {'(us)':>10} {'':>6} {'':>11}"
    return f"#\n# {op}\n{names}\n{units.rstrip()}"


def line(row: Json, rivals: Sequence[str]) -> str:
    text = (
        f"{row['size']:12} {row['count']:10} {row['dtype']:>8} {row['reduce_op'] or 'none':>7} {row['time_us']:10.2f} "
        f"{row['algbw_gbps']:7.2f} {row['busbw_gbps']:7.2f} {row['wrong']:6}"
    )
    for name in rivals:
        if rival := row["compare"].get(name):
            places = 3 if rival["ratio"] < 0.1 else 2
            spread = "-".join(f"{value:.{places}f}" for value in rival["quartiles"])
            text += f" {rival['time_us']:10.2f} {rival['ratio']:6.{places}f} {spread:>11}"
        else:
            text += f" {'n/a':>10} {'n/a':>6} {'n/a':>11}"
    return text


def plot(report: Json, path: Path) -> None:
    """A panel for each operation: time against size, for refcomm and what it was compared with."""
    from matplotlib.figure import Figure

    panels: dict[str, list[Json]] = defaultdict(list)
    for row in report["results"]:
        panels[row["op"]].append(row)
    columns = min(len(panels), _PLOT_COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(3.6 * columns, 6.4), 3 * rows + 0.6), layout="constrained")
    figure.suptitle(title(report), fontsize=10)
    for place, (op, results) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=op, ylabel="microseconds")
        (_draw_curves if results[0]["size"] else _draw_bars)(axes, results)
    figure.savefig(path, dpi=100)


def _times(row: Json) -> dict[str, float]:
    return {"refcomm": row["time_us"], **{name: rival["time_us"] for name, rival in row["compare"].items()}}


def _draw_curves(axes: Any, results: list[Json]) -> None:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    several = len({(row["dtype"], row["reduce_op"]) for row in results}) > 1
    for row in results:
        for name, time in _times(row).items():
            label = f"{name} {row['dtype']} {row['reduce_op'] or ''}" if several else name
            curves[label][row["size"]] = time
    for label, points in curves.items():
        axes.loglog(*zip(*sorted(points.items()), strict=True), marker=".", label=label)
    axes.set_xlabel("bytes")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


def _draw_bars(axes: Any, results: list[Json]) -> None:
    times = _times(results[0])
    axes.bar_label(axes.bar(list(times), list(times.values()), color=["C0", "C1", "C2"]), fmt="%.1f")
