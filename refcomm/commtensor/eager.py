"""Runs an array operation on CommTensors: wait for what is in the way, unwrap, call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from refcomm.commtensor.arrays import is_view
from refcomm.commtensor.claims import Handle, claims, is_clear, obstacles, settle
from refcomm.commtensor.operations import Effect, Operation, first_operand
from refcomm.commtensor.trees import leaves, mapped

_DESCRIBES, _VIEWS, _WRITES, _EXPORTS = Effect.DESCRIBES, Effect.VIEWS, Effect.WRITES, Effect.EXPORTS
# Types that hold no wrapper. Each type of array that is wrapped joins them.
PLAIN: set[type] = {np.ndarray, int, float, bool, complex, str, type, type(None), type(...), np.float32, np.float64}


def unwrapped(items: Any, found: list[Handle]) -> list[Any]:
    """`items` with plain arrays in place of wrappers, which are added to `found`. This is `mapped`, made quick."""
    plain = []
    for item in items:
        kind = type(item)
        if kind in PLAIN:
            pass
        elif isinstance(item, Handle):
            found.append(item)
            item = item._array
        elif kind is tuple or kind is list:
            item = kind(unwrapped(item, found))
        elif not (kind is slice and type(item.start) in PLAIN and type(item.stop) in PLAIN and item.step is None):
            item = _unwrapped_tree(item, found)
        plain.append(item)
    return plain


def _unwrapped_tree(tree: Any, found: list[Handle]) -> Any:
    return mapped(lambda leaf: unwrapped((leaf,), found)[0] if isinstance(leaf, Handle) else leaf, tree)


def run(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Views come back wrapped, an operand that was written as it was passed, and all else plain."""
    found: list[Handle] = []
    plain = unwrapped(args, found)
    named = kwargs
    if kwargs:
        named = {}
        for name, value in kwargs.items():
            named[name] = value if type(value) in PLAIN else unwrapped((value,), found)[0]
    effect = op.effect
    if effect is _VIEWS and args and isinstance(args[0], Handle):
        return _view(op, args, found, plain, named)
    if claims and effect is not _DESCRIBES:
        for handle in found:
            if not is_clear(handle):
                _wait_for(op, args, kwargs, found)
                break
    result = op.call(*plain, **named) if named else op.call(*plain)
    for handle in found:
        if result is handle._array:
            if effect is _WRITES or (effect is not _EXPORTS and _is_target(handle, op, args, kwargs)):
                return handle
            if claims:
                # Such as a cast that had nothing to do. The caller can now write unseen.
                settle(handle, True)
    return result


def _wait_for(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Handle]) -> None:
    for handle, writing in uses(op, args, kwargs, found):
        settle(handle, writing)


def _is_target(handle: Handle, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    out = kwargs.get("out")
    if out is handle or (type(out) is tuple and out[0] is handle):
        return True
    return any(handle is target for target in op.targets(args, kwargs))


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
    return handle._wrap(handle._array[parts if _has_ellipsis(parts) else (*parts, ...)])


def _view(op: Operation, args: tuple[Any, ...], found: list[Handle], plain: list[Any], named: dict[str, Any]) -> Any:
    """Whether `reshape` or an index copies depends on the layout and the key, so try it and see."""
    source = found[0]
    early = False
    if claims:
        for handle in found[1:]:
            settle(handle, False)
        early = not is_clear(source) and bool(obstacles(source, False))
    result = op.call(*plain, **named) if named else op.call(*plain)
    views = wrapped_views(source, result)
    if views is not result:
        if op.name != "getitem" or result.ndim or _has_ellipsis(args[1]):
            return views
        # PyTorch gives an element as a view, through which the caller can write.
        if claims:
            settle(views, True)
        return result
    if not early:
        return result
    _wait_for(op, args, {}, found)
    return op.call(*plain, **named)


def wrapped_views(source: Handle, result: Any) -> Any:
    """`result` wrapped, if it is a view of `source` or a sequence of views, or else `result` itself."""
    if type(result) is np.ndarray and result.base is source._array:
        return source._wrap(result)
    if type(result) is list or type(result) is tuple:
        views = all(is_view(part, source._array) for part in result)
        return type(result)(map(source._wrap, result)) if views else result
    return source._wrap(result) if is_view(result, source._array) else result


def _has_ellipsis(key: Any) -> bool:
    return key is ... or (type(key) is tuple and any(part is ... for part in key))
