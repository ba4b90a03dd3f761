"""Who waits for whom: which waits can never end, and where each chain of waits leads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from refcomm.analysis.queues import find_all_waits
from refcomm.analysis.waits import Wait
from refcomm.records import layout
from refcomm.records.model import Run

Node = int | Wait


class WaitGraph:
    """A wait points at the ranks that hold it up, and a rank at the waits that it is blocked in."""

    def __init__(self, run: Run, min_age: float) -> None:
        self.run = run
        self.waits = find_all_waits(run, min_age)
        self.blocked: dict[int, list[Wait]] = {}
        for wait in self.waits:
            for rank, call in wait.calls.items():
                if call.blocks:
                    self.blocked.setdefault(rank, []).append(wait)

        # `hopeless` allows for every way out. `stuck` assumes that nobody takes one.
        self.hopeless, pinned = self._cannot_end({rank for rank in self.blocked if not self.way_out(rank)})
        self.stuck, held = self._cannot_end(set(self.blocked))
        self._holders = {
            wait: self._hold_up(wait, pinned if wait in self.hopeless else held if wait in self.stuck else None)
            for wait in self.waits
        }
        self._sources: dict[Node, list[Node]] = defaultdict(list)
        nodes: list[Node] = [*self.waits, *self.blocked]
        for node in nodes:
            for target in self.targets(node):
                self._sources[target].append(node)

    def targets(self, node: Node) -> Iterable[Node]:
        return self._holders[node] if isinstance(node, Wait) else self.blocked.get(node, ())

    def sources(self, node: Node) -> Iterable[Node]:
        return self._sources.get(node, ())

    def way_out(self, rank: int) -> str | None:
        """Why a blocked rank might yet act, if it might."""
        record = self.run.records[rank]
        calls = [call for call in record.calls if call.blocks_now]
        if any(call.mode == layout.BOUNDED for call in calls):
            return "waits with a timeout of its own"
        if self.run.gaps is None and any(call.spec.queued for call in calls):
            return "has only queued its call on the GPU"
        if record.state.get("threads", 1) > len(self.blocked[rank]):
            return "has another live thread"
        # Only a rank that is asked counts its threads. Its file has the stacks of its last answer.
        is_from_a_file = "threads" not in record.state and not self.run.over
        if is_from_a_file and len(record.state.get("other_threads", ())) >= max(1, len(self.blocked[rank])):
            return "may have another live thread"
        return None

    def components(self) -> list[list[Wait]]:
        """The waits, split into sets that have nothing to do with each other."""
        seen: set[Node] = set()
        parts = []
        for wait in self.waits:
            if wait not in seen:
                nodes = reach([wait], lambda node: (*self.targets(node), *self.sources(node)))
                seen.update(nodes)
                parts.append([node for node in nodes if isinstance(node, Wait)])
        return parts

    def on_cycles(self, nodes: Iterable[Node]) -> list[int]:
        """The ranks among `nodes` that wait, through others, for themselves."""

        def stuck_targets(node: Node) -> Iterable[Node]:
            return () if isinstance(node, Wait) and node not in self.stuck else self.targets(node)

        cycles = (part for part in _strong_components(nodes, stuck_targets) if len(part) > 1)
        return sorted(node for part in cycles for node in part if isinstance(node, int))

    def _cannot_end(self, held: set[int]) -> tuple[set[Wait], set[int]]:
        """Free each rank one of whose waits can end, until none is left. Returns what stays."""
        awaiting = defaultdict(list)
        obstacles = {}
        for wait in self.waits:
            lost = set(wait.lost)
            holding = [] if wait.met else [rank for rank in wait.awaited if rank in held and rank not in lost]
            obstacles[wait] = len(lost) + len(holding)
            for rank in holding:
                awaiting[rank].append(wait)

        def can_end(wait: Wait) -> bool:
            if wait.mismatch:
                return False
            return obstacles[wait] < len(wait.awaited) if wait.any_of and not wait.met else not obstacles[wait]

        ending = [wait for wait in self.waits if can_end(wait)]
        left = set(self.waits).difference(ending)
        while ending:
            for rank, call in ending.pop().calls.items():
                if call.blocks and rank in held:
                    held.remove(rank)
                    for wait in awaiting[rank]:
                        obstacles[wait] -= 1
                        if wait in left and can_end(wait):
                            left.remove(wait)
                            ending.append(wait)
        return left, held

    def _hold_up(self, wait: Wait, held: set[int] | None) -> list[int]:
        """The ranks to blame for a wait. One that is merely slow is not blamed beside one that cannot come."""
        lost = set(wait.lost)
        coming = [rank for rank in wait.awaited if rank not in lost]
        if wait.mismatch:
            return []
        if held is None:
            return coming
        if wait.any_of and coming:
            # A sender that finished in good order owes nothing to a receive from any source.
            failed = [rank for rank in wait.lost if self.run.records[rank].ending.get("how") != "finished"]
            return failed or coming
        return wait.lost or [rank for rank in coming if rank in held]


def reach(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Every node that can be reached from `starts`, nearest first."""
    order = list(dict.fromkeys(starts))
    seen = set(order)
    for node in order:
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen.add(neighbour)
                order.append(neighbour)
    return order


def _strong_components(nodes: Iterable[Node], targets: Callable[[Node], Iterable[Node]]) -> Iterator[list[Node]]:
    """Tarjan's algorithm, without recursion because a chain can be as long as the world is large."""
    low: dict[Node, float] = {}
    pending: list[Node] = []
    path: list[tuple[Node, int, int, Iterator[Node]]] = []

    def visit(node: Node) -> None:
        low[node] = number = len(low)
        path.append((node, number, len(pending), iter(targets(node))))
        pending.append(node)

    for start in nodes:
        if start not in low:
            visit(start)
        while path:
            node, number, depth, remaining = path[-1]
            for target in remaining:
                if target not in low:
                    visit(target)
                    break
                low[node] = min(low[node], low[target])
            else:
                path.pop()
                if low[node] == number:
                    part, pending[depth:] = pending[depth:], []
                    low.update(dict.fromkeys(part, float("inf")))
                    yield part
                elif path:
                    low[path[-1][0]] = min(low[path[-1][0]], low[node])
