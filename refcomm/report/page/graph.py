"""Draws who waits for whom. Arrows run left to right, towards the ranks that hold the others up."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from refcomm.analysis.timing.units import span_text
from refcomm.analysis.wording import clip
from refcomm.ranks import name_ranks
from refcomm.report.page.markup import Markup, tag
from refcomm.report.page.scene import Fold, Scene

_MOST_NODES, _UNFOLDED, _MOST_COLUMNS = 10, 4, 4
_WIDTH, _NODE_HEIGHT, _PITCH, _GAP, _LOOP_ROOM = 1060.0, 48.0, 66.0, 96.0, 96.0
# Of a node's waits, the arrows drawn are the longest few, down to this share of the longest.
_ARROWS_OF_A_NODE, _LEAST_SHARE = 2, 0.3

Point = tuple[float, float]


@dataclass
class _Arrow:
    source: int
    target: int
    label: str
    weight: float


def draw_graph(scene: Scene) -> list[Markup]:
    folds = scene.folds(_MOST_NODES, _UNFOLDED)
    node_of = {rank: node for node, fold in enumerate(folds) for rank in fold.ranks}
    if arrows := _stalled(scene, node_of):
        hint = "An arrow points at those that a rank was still waiting for when its call failed or its record ended."
    elif arrows := _disputed(scene, node_of):
        hint = "Nobody is left waiting. An arrow points at the ranks whose call differs."
    elif arrows := _waited(scene, folds, node_of):
        hint = "Arrows show each rank's longest waits, added up over the timeline; for folded ranks, their mean."
    else:
        return [tag("p", "No wait for another rank is on record.", class_="hint")]
    columns = _columns(folds, arrows)
    # Between two columns there is no room for the waits within a fold.
    inner = {node for column in columns[1:-1] for node in column}
    arrows = [arrow for arrow in arrows if arrow.source != arrow.target or arrow.source not in inner]
    width = min(250.0, (_WIDTH - 2 * _LOOP_ROOM - _GAP * (len(columns) - 1)) / len(columns))
    pitch, height = width + _GAP * (1 + (len(columns) < 3)), _PITCH * max(map(len, columns)) + 10
    left = (_WIDTH - pitch * (len(columns) - 1) - width) / 2
    places = {
        node: (left + pitch * across, height / 2 + _PITCH * (down - (len(column) - 1) / 2))
        for across, column in enumerate(reversed(columns))
        for down, node in enumerate(column)
    }
    curves = [
        (arrow, _curve(places[arrow.source], places[arrow.target], width, arrow.source in columns[0]))
        for arrow in arrows
    ]
    shapes = [_edge(arrow, folds, curve) for arrow, curve in curves]
    shapes += [_node(scene, folds[node], *place, width) for node, place in places.items()]
    shapes += _captions(curves)
    picture = tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label="Who waits for whom")
    return [tag("div", picture, class_="scroll"), tag("p", hint, class_="hint")]


def _disputed(scene: Scene, node_of: dict[int, int]) -> list[_Arrow]:
    pairs: dict[tuple[int, int], None] = {}
    for members, culprits in scene.disputes:
        odd = {node_of[rank] for rank in culprits if rank in node_of}
        pairs |= {
            (source, target): None for source in {node_of[r] for r in members if r in node_of} - odd for target in odd
        }
    return [_Arrow(*pair, "disagree", 0.5) for pair in pairs]


def _stalled(scene: Scene, node_of: dict[int, int]) -> list[_Arrow]:
    table = scene.timing.table
    nodes: dict[int, set[int]] = {}
    longest: dict[tuple[int, int], float] = defaultdict(float)
    for rank, awaited in scene.stalls.items():
        if id(awaited) not in nodes:
            nodes[id(awaited)] = {node_of[peer] for peer in awaited if peer in node_of}
        row = scene.stuck[rank]
        for target in nodes[id(awaited)]:
            pair = node_of[rank], target
            longest[pair] = max(longest[pair], float(table.ended[row] - table.blocked[row]))
    return [_Arrow(*pair, span_text(seconds) if seconds else "", 0.5) for pair, seconds in longest.items()]


def _waited(scene: Scene, folds: list[Fold], node_of: dict[int, int]) -> list[_Arrow]:
    means: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for rank, peer, seconds in scene.waits:
        means[node_of[rank]][node_of[peer]] += seconds / len(folds[node_of[rank]].ranks)
    top = max((seconds for targets in means.values() for seconds in targets.values()), default=0.0)
    return [
        _Arrow(source, target, span_text(seconds), seconds / top)
        for source, targets in means.items()
        for target, seconds in Counter(targets).most_common(_ARROWS_OF_A_NODE)
        if seconds >= max(_LEAST_SHARE * max(targets.values()), top / 10)
    ]


def _columns(folds: list[Fold], arrows: list[_Arrow]) -> list[list[int]]:
    """From the right: the ranks that are to blame or most waited for, those that wait for them, and so on."""
    awaited = [sum(a.weight for a in arrows if a.target == node != a.source) for node in range(len(folds))]
    waiting = {arrow.source for arrow in arrows}
    roots = [node for node, fold in enumerate(folds) if fold.role]
    roots = roots or [node for node, weight in enumerate(awaited) if weight and node not in waiting]
    columns = [roots or [awaited.index(max(awaited))]]
    left = [node for node in range(len(folds)) if node not in columns[0]]
    while left:
        # Each goes beside what it waits for, which keeps arrows from crossing.
        near = [a.source for node in columns[-1] for a in arrows if a.target == node and a.source in left]
        if not near and len(columns) > 1:
            columns[-1] += left
            break
        columns.append(list(dict.fromkeys(near)) if near and len(columns) < _MOST_COLUMNS - 1 else left)
        left = [node for node in left if node not in columns[-1]]
    return columns


def _node(scene: Scene, fold: Fold, x: float, y: float, width: float) -> Markup:
    state = scene.state_of(fold.ranks) or f"waited {scene.shares[fold.ranks].mean():.0%} of the time"
    name = fold.name(int(width / 7.6) - len(fold.role))
    return tag(
        "g",
        tag("title", f"{name_ranks(fold.ranks)}\n{state}"),
        tag("rect", x=x, y=y - _NODE_HEIGHT / 2, width=width, height=_NODE_HEIGHT, rx=8),
        tag("text", name + f" ({fold.role})" * bool(fold.role), x=x + width / 2, y=y - 4, class_="name middle"),
        tag("text", clip(state, int(width / 5.9)), x=x + width / 2, y=y + 13, class_="tick middle"),
        class_=f"node {fold.role}",
    )


def _curve(source: Point, target: Point, width: float, rightmost: bool) -> list[Point]:
    """The four points of a Bezier curve between two nodes."""
    (x0, y0), (x1, y1) = source, target
    if x0 == x1:
        # Within a column, an arc at the side: a wide one upwards and a tight one downwards, so that both show.
        x, side = (x0 + width, 1) if rightmost else (x0, -1)
        bulge = 60.0 if y0 == y1 else (45 if y1 > y0 else 80) + min(20.0, abs(y1 - y0) / 20)
        y0, y1 = (y0 + 16, y1 - 16) if y0 >= y1 else (y0 + 5, y1 - 5)
        return [(x, y0), (x + side * bulge, y0), (x + side * bulge, y1), (x, y1)]
    if x1 > x0:
        x0, y0, y1 = x0 + width, y0 - 4, y1 - 4 + max(-12.0, min(12.0, (y0 - y1) / 5))
    else:
        x1, y0, y1 = x1 + width, y0 + 16, y1 + 16
    return [(x0, y0), ((x0 + x1) / 2, y0), ((x0 + x1) / 2, y1), (x1, y1)]


def _edge(arrow: _Arrow, folds: list[Fold], curve: list[Point]) -> Markup:
    x, y = curve[3]
    way = math.copysign(1, x - curve[2][0])
    start, *rest = (f"{across:.1f} {down:.1f}" for across, down in (*curve[:3], (x - 9 * way, y)))
    source, target = folds[arrow.source], folds[arrow.target]
    return tag(
        "g",
        tag("title", f"{name_ranks(source.ranks)} \u2192 {name_ranks(target.ranks)} {arrow.label}".strip()),
        tag("path", d=f"M{start}C{' '.join(rest)}", stroke_width=1.2 + 2.3 * arrow.weight, class_="line"),
        tag("path", d=f"M{x:.1f} {y:.1f}l{-11 * way:g} -5.5v11z", class_="head"),
        class_=f"edge {target.role}",
    )


def _captions(curves: list[tuple[_Arrow, list[Point]]]) -> Iterator[Markup]:
    """Each arrow's label, on its middle, unless that of a heavier arrow is in the way."""
    taken: list[Point] = []
    for arrow, curve in sorted(curves, key=lambda item: -item[0].weight):
        x, y = ((a + 3 * b + 3 * c + d) / 8 for a, b, c, d in zip(*curve, strict=True))
        if arrow.label and all(abs(x - across) > 44 or abs(y - down) > 13 for across, down in taken):
            taken.append((x, y))
            width = 6.0 * len(arrow.label) + 6
            box = tag("rect", x=x - width / 2, y=y - 7, width=width, height=14, rx=4)
            yield tag("g", box, tag("text", arrow.label, x=x, y=y + 4, class_="middle"), class_="caption")
