"""Nested arguments and results: lists, tuples, dicts, slices and dataclasses, with anything else as a leaf."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with each leaf changed."""
    kind = type(tree)
    if kind is tuple or kind is list or kind is deque:
        return kind([mapped(change, item) for item in tree])
    if kind is dict:
        return {key: mapped(change, item) for key, item in tree.items()}
    if kind is slice:
        return slice(*mapped(change, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, (tuple, list)):
        items = [mapped(change, item) for item in tree]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        for key, item in tree.items():
            twin[key] = mapped(change, item)
        return twin
    if hasattr(kind, "__dataclass_fields__"):
        twin = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(twin, field.name, mapped(change, getattr(tree, field.name)))
        return twin
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    """In the order in which `mapped` visits them."""
    if isinstance(tree, (tuple, list, deque)):
        return [leaf for item in tree for leaf in leaves(item)]
    if isinstance(tree, (dict, slice)) or hasattr(type(tree), "__dataclass_fields__"):
        return [leaf for _, item in _fields(tree) for leaf in leaves(item)]
    return [tree]


def by_path(tree: Any, path: str = "") -> dict[str, Any]:
    """The leaves, under paths such as `[0]['bias']`."""
    if isinstance(tree, (tuple, list, deque)):
        children = [(f"[{index}]", item) for index, item in enumerate(tree)]
    elif isinstance(tree, (dict, slice)) or hasattr(type(tree), "__dataclass_fields__"):
        children = [(f"[{key!r}]" if isinstance(tree, dict) else f".{key}", item) for key, item in _fields(tree)]
    else:
        return {path: tree}
    return {where: leaf for step, item in children for where, leaf in by_path(item, path + step).items()}


def _fields(tree: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(tree, dict):
        return tree.items()
    names = ("start", "stop", "step") if isinstance(tree, slice) else [field.name for field in dataclasses.fields(tree)]
    return [(name, getattr(tree, name)) for name in names]
