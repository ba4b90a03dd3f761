"""What `trace` returns: a list of nodes that can be printed, drawn and run again."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from refcomm.api import dispatch
from refcomm.commtensor import arrays
from refcomm.commtensor.claims import Handle, settle
from refcomm.commtensor.tensor import wrap
from refcomm.commtensor.trees import by_path, leaves, mapped
from refcomm.runtime.world import ProcessGroup
from refcomm.tracing import watches
from refcomm.tracing.ambient import keeping_grad_mode

_LONGEST_ARGUMENT = 200


class StaleError(Exception):
    """A guard's way to name what has changed. The graph words the error."""


class Slot:
    """Stands for one result of a node. `number` is given when the graph is complete."""

    __slots__ = ("form", "number")

    def __init__(self, form: str = "") -> None:
        self.form, self.number = form, -1

    def __repr__(self) -> str:
        return f"%{self.number}"


@dataclass(eq=False)
class Node:
    """`run` takes `args` and `kwargs` with values in place of slots, and returns a value for each of `results`."""

    name: str
    run: Callable[[tuple[Any, ...], dict[str, Any]], list[Any]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Slot]
    line: str
    communicates: bool = False
    # Checks of the graph's own assumptions are no part of the program.
    listed: bool = True
    # Whether it changes nothing and needs nothing that a replay changes, so that it can be run ahead of the others.
    early: bool = False
    # The slots that no later node needs.
    spent: list[Slot] = field(default_factory=list)

    def needs(self) -> list[Slot]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Slot)]

    def __str__(self) -> str:
        given = [*map(_shown, self.args)]
        given += [f"{name}={_shown(value)}" for name, value in self.kwargs.items() if value is not None]
        results = ", ".join(f"{slot}: {slot.form}" if slot.form else str(slot) for slot in self.results)
        return f"{results}{' = ' if results else ''}{self.name}({', '.join(given)})"


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _shown(tree: Any) -> str:
    def short(leaf: Any) -> Any:
        if isinstance(leaf, enum.Enum):
            return _Text(leaf.name)
        if isinstance(leaf, ProcessGroup):
            return leaf.group_name
        return _Text(leaf.__name__) if callable(leaf) and hasattr(leaf, "__name__") else leaf

    text = " ".join(repr(mapped(short, tree)).split())
    return text if len(text) <= _LONGEST_ARGUMENT else f"{text[:_LONGEST_ARGUMENT]}..."


class Graph:
    """The array operations and the communication of one run of a function on this rank, as `trace` returns them.

    `str(graph)` lists one node a line, in order. Array operations have their NumPy names.

    Examples:
        >>> def total(x):
        ...     dist.all_reduce(x, async_op=True)
        ...     return x.sum(keepdims=True)
        >>> graph = dist.trace(total, np.zeros(2, int))
        >>> graph(np.array([1, 2]) * 10**rank)
        array([33])
        >>> graph.to_dot().splitlines()[0]
        'digraph refcomm {'
    """

    def __init__(self, parameters: tuple[Any, ...], nodes: list[Node], state: list[watches.Watch]) -> None:
        """`parameters` are the arguments, with slots in place of arrays. The last node's argument is the result."""
        self._parameters, self._nodes = by_path(parameters, "args"), nodes
        self._count = len(parameters)
        last: dict[Slot, Node] = {}
        for node in nodes:
            last |= dict.fromkeys([*node.results, *node.needs()], node)
        for number, (slot, node) in enumerate(last.items()):
            slot.number = number
            node.spent.append(slot)
        self._state, self._early = state, _early_guards(nodes)
        try:
            self._check_early()
        except StaleError as stale:
            raise RuntimeError(
                f"trace: the function depends on {stale}, and has changed that, so that a replay would be refused. "
                "If only a first run does this, trace again; if each does, use array operations on it"
            ) from None

    def __call__(self, *args: Any) -> Any:
        """Replay the graph, with real communication. It changes in place what the function changes.

        Args:
            *args: Arguments like those that were traced. Only the contents of arrays may differ.

        Returns:
            What the function would return, with plain arrays.

        Raises:
            TypeError: The number of arguments differs, or an array has been replaced by something else.
            ValueError: A shape, a dtype, the nesting or an argument that is not an array differs.
            RuntimeError: A Python value that the function reads has changed, or a trace is under way on this thread.
        """
        if dispatch.is_tracing():
            raise RuntimeError("trace: a graph cannot be replayed while tracing; call the function that it came from")
        values = self._bind(args)
        watches.check(self._state)
        try:
            self._check_early()
            with keeping_grad_mode():
                return self._replay(values)
        except StaleError as stale:
            raise RuntimeError(
                f"replay: the function depends on {stale}, and that has changed since it was traced; trace again"
            ) from None

    def _check_early(self) -> None:
        values: dict[Slot, Any] = {}
        for node in self._early:
            _run(node, values)

    def _replay(self, values: dict[Slot, Any]) -> Any:
        for node in self._nodes[:-1]:
            if node.name != "input":
                _run(node, values)
            for slot in node.spent:
                del values[slot]
        return mapped(_plain, _filled(self._nodes[-1].args[0], values))

    def _bind(self, args: tuple[Any, ...]) -> dict[Slot, Any]:
        """Checks every argument before anything is sent."""
        if len(args) != self._count:
            raise TypeError(f"replay: expected {self._count} arguments, as were traced, got {len(args)}")
        given, values = by_path(args, "args"), {}
        # Their order counts, since a function may loop over a dict.
        if list(given) != list(self._parameters):
            raise ValueError(
                f"replay: expected arguments nested as those traced ({', '.join(self._parameters)}), "
                f"got {', '.join(given)}"
            )
        for path, traced in self._parameters.items():
            value = given[path]
            array = value._array if isinstance(value, Handle) else value
            if not isinstance(traced, Slot):
                if value is not traced and (type(value) is not type(traced) or value != traced):
                    raise ValueError(
                        f"replay: {path}: expected {traced!r}, as was traced, got {value!r}; "
                        "only arrays may differ, so pass it as one or trace again"
                    )
            elif not arrays.is_array(array):
                raise TypeError(f"replay: {path}: expected an array, {traced.form}, got {type(value).__name__}")
            elif arrays.form(array) != traced.form:
                raise ValueError(
                    f"replay: {path}: expected the dtype and shape that were traced, {traced.form}, "
                    f"got {arrays.form(array)}; trace again for these"
                )
            else:
                values[traced] = value if isinstance(value, Handle) else wrap(value)
        return values

    def __str__(self) -> str:
        return "\n".join(str(node) for node in self._nodes if node.listed)

    def __repr__(self) -> str:
        return f"<refcomm graph of {sum(node.listed for node in self._nodes)} nodes>"

    def to_dot(self) -> str:
        """Return the graph as the text of a Graphviz file, in which communication is shaded."""
        lines = ["digraph refcomm {", '  node [shape=box, fontname="monospace"];']
        makers: dict[Slot, int] = {}
        for index, node in enumerate(node for node in self._nodes if node.listed):
            label = str(node).replace("\\", "\\\\").replace('"', '\\"')
            style = ", style=filled, fillcolor=lightblue" if node.communicates else ""
            lines.append(f'  n{index} [label="{label}"{style}];')
            lines += [f"  n{maker} -> n{index};" for maker in dict.fromkeys(makers[slot] for slot in node.needs())]
            makers |= dict.fromkeys(node.results, index)
        return "\n".join([*lines, "}", ""])


def _early_guards(nodes: list[Node]) -> list[Node]:
    """The guards that can be checked before anything is changed or sent, with the nodes that they need."""
    early: set[Slot] = set()
    able = []
    for node in nodes:
        if node.early and early.issuperset(node.needs()):
            early.update(node.results)
            able.append(node)
    needed: set[Slot] = set()
    chosen = []
    for node in reversed(able):
        if not node.listed or needed.intersection(node.results):
            needed.update(node.needs())
            chosen.append(node)
    return chosen[::-1]


def _filled(tree: Any, values: dict[Slot, Any]) -> Any:
    return mapped(lambda leaf: values[leaf] if type(leaf) is Slot else leaf, tree)


def _run(node: Node, values: dict[Slot, Any]) -> None:
    results = node.run(_filled(node.args, values), _filled(node.kwargs, values))
    if len(results) != len(node.results):
        raise StaleError(f"how many arrays {node.name} at {node.line} gives ({len(node.results)}, now {len(results)})")
    values.update(zip(node.results, results, strict=True))


def _plain(leaf: Any) -> Any:
    if not isinstance(leaf, Handle):
        return leaf
    settle(leaf, False)
    return leaf._array
