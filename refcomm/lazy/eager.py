"""Runs an array operation or a communication call on CommTensors: wait for what is in the way, unwrap, call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from refcomm.api.detour import Call
from refcomm.lazy.arrays import is_view
from refcomm.lazy.claims import Handle, claims, obstacles, settle, stake
from refcomm.lazy.operations import Effect, Operation, first_operand
from refcomm.lazy.trees import leaves, mapped
from refcomm.work import Work

_DESCRIBES, _VIEWS, _READS, _EXPORTS = Effect.DESCRIBES, Effect.VIEWS, Effect.READS, Effect.EXPORTS
_PLAIN = frozenset({np.ndarray, int, float, bool, complex, str, type, type(None), type(...), np.float32, np.float64})


def unwrapped(items: Any, found: list[Handle]) -> list[Any]:
    """`items` with plain arrays in place of wrappers, which are added to `found`. This is `mapped`, made quick."""
    plain = []
    for item in items:
        kind = type(item)
        if kind in _PLAIN:
            pass
        elif isinstance(item, Handle):
            found.append(item)
            item = item._array
        elif kind is tuple or kind is list:
            item = kind(unwrapped(item, found))
        elif not (kind is slice and type(item.start) in _PLAIN and type(item.stop) in _PLAIN and item.step is None):
            item = _unwrapped_tree(item, found)
        plain.append(item)
    return plain


def _unwrapped_tree(tree: Any, found: list[Handle]) -> Any:
    return mapped(lambda leaf: unwrapped((leaf,), found)[0] if isinstance(leaf, Handle) else leaf, tree)


def run(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Views come back wrapped, an operand that was written as it was passed, and all else plain."""
    found: list[Handle] = []
    plain = unwrapped(args, found)
    named = dict(zip(kwargs, unwrapped(kwargs.values(), found), strict=True)) if kwargs else kwargs
    effect = op.effect
    if effect is _VIEWS and args and isinstance(args[0], Handle):
        return _view(op, args, found, plain, named)
    if claims and effect is not _DESCRIBES:
        if effect is _READS and not kwargs and op.out_at is None and not op.imitates:
            for handle in found:
                settle(handle, False)
        else:
            for handle, writing in uses(op, args, kwargs, found):
                settle(handle, writing)
    result = op.call(*plain, **named)
    for handle in found:
        if result is handle._array:
            if effect is Effect.WRITES or any(handle is target for target in op.targets(args, kwargs)):
                return handle
            if claims:
                # Such as a cast that had nothing to do. The caller can now write unseen.
                settle(handle, True)
    return result


def uses(
    op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Handle]
) -> Iterator[tuple[Handle, bool]]:
    """The data that an operation needs, and whether it writes there. `found` are the wrappers in its arguments."""
    targets = [args[0]] if op.effect is _EXPORTS else op.targets(args, kwargs)
    if found and found[0] is first_operand(args, kwargs):
        if op.name in ("getitem", "setitem"):
            yield _indexed(found[0], args[1]), bool(targets)
            found, targets = found[1:], []
        elif op.imitates and not targets:
            found = found[1:]
    for handle in found:
        yield handle, any(handle is target for target in targets)


def _indexed(handle: Handle, key: Any) -> Handle:
    """The part that a key of numbers and slices picks. Any other key may pick any part."""
    parts = key if type(key) is tuple else (key,)
    simple = all(
        leaf is None or leaf is ... or (isinstance(leaf, (int, np.integer)) and type(leaf) is not bool)
        for leaf in leaves(parts)
    )
    if not simple or any(isinstance(part, (list, tuple)) for part in parts) or isinstance(handle._array, np.generic):
        return handle
    return handle._wrap(handle._array[parts if any(part is ... for part in parts) else (*parts, ...)])


def _view(op: Operation, args: tuple[Any, ...], found: list[Handle], plain: list[Any], named: dict[str, Any]) -> Any:
    """Whether `reshape` or an index copies depends on the layout and the key, so try it and see."""
    source = found[0]
    array, early = source._array, False
    if claims:
        for handle in found[1:]:
            settle(handle, False)
        early = bool(obstacles(source, False))
    result = op.call(*plain, **named)
    if isinstance(result, (list, tuple)):
        if all(is_view(part, array) for part in result):
            return type(result)(map(source._wrap, result))
    elif is_view(result, array):
        if result.ndim or op.name != "getitem" or any(leaf is ... for leaf in leaves(args[1])):
            return source._wrap(result)
        # PyTorch gives an element as a view, through which the caller can write.
        settle(source._wrap(result), True)
        return result
    if not early:
        return result
    for handle, writing in uses(op, args, {}, found):
        settle(handle, writing)
    return op.call(*plain, **named)


def operands(call: Call) -> list[tuple[list[Any], list[Any]]]:
    """For each part of a call, the leaves that it reads and those that it writes."""
    return [(leaves(given.get(op.reads, ())), leaves(given.get(op.writes, ()))) for op, given in call.parts]


def communicate(call: Call) -> Any:
    """Make a call on the plain arrays, and stake its claims if it is still pending."""
    parts = operands(call)
    handles = [[[leaf for leaf in side if isinstance(leaf, Handle)] for side in part] for part in parts]
    found: list[Handle] = []
    plain = dict(zip(call.arguments, unwrapped(call.arguments.values(), found), strict=True))
    for handle in found if claims else ():
        settle(handle, False)
    for _, written in handles if claims else ():
        for handle in written:
            settle(handle, True)
    result = call.function(**plain)
    for work, (read, written), (_, passed) in zip(works(result), handles, parts, strict=False):
        stake(work, read, written)
        # So that `Work.result` gives the arrays as they were passed.
        for buffer, source in zip(work._outputs, passed, strict=False):
            buffer.source = source
    return result


def works(result: Any) -> list[Work]:
    return [work for work in (result if isinstance(result, list) else [result]) if isinstance(work, Work)]
