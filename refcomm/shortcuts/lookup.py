"""Finds the shortcut for a line and its arguments, and makes one when they come a second time.

Each `repeat` function is called by a public function. It runs the call and returns something true, or does nothing
and returns False. Bad arguments are left for the general path to report.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from sys import _getframe
from types import FrameType
from typing import Any

from numpy import may_share_memory, ndarray

from refcomm.core.group import Group
from refcomm.ops import Op
from refcomm.shortcuts import collectives, messages
from refcomm.tracker.sites import is_own

Shortcut = Callable[..., Any]

KEPT = 1024
_allowed = True


def repeat(group: Group, op: Op, send: Any, recv: Any, label: Any, reduce_op: Any, root: int | None) -> Any:
    """For a collective on one array, or from one into another."""
    if type(send) is not ndarray or not send.flags.carray:
        return False
    try:
        frame = _getframe(2)
        key: object = (id(frame.f_code), frame.f_lasti, op, label, reduce_op, root, send.dtype, send.shape)
        if recv is not send:
            if type(recv) is not ndarray or not recv.flags.carray or may_share_memory(send, recv):
                return False
            key = (key, recv.dtype, recv.shape)
        shortcut = group.shortcuts[key]
    except KeyError:
        return _learn(group, key, frame, partial(collectives.build, group, op, label, reduce_op, root))
    except (TypeError, ValueError):
        return False
    return shortcut(send, recv)


def repeat_listed(group: Group, op: Op, send: Any, recv: Any, label: Any, reduce_op: Any, root: int | None) -> Any:
    """For a collective whose input or output is a list of arrays, or absent."""
    try:
        frame, reads = _getframe(2), _form(send)
        key = (id(frame.f_code), frame.f_lasti, op, label, reduce_op, root, reads, recv is send or _form(recv))
        shortcut = group.shortcuts[key]
    except KeyError:
        return _learn(group, key, frame, partial(collectives.build, group, op, label, reduce_op, root))
    except (TypeError, ValueError):
        return False
    return shortcut(send, recv)


def repeat_message(group: Group, op: Op, data: Any, peer: int | None, tag: int) -> Any:
    """For a send or a receive. The peer and the tag are not in the key, since many loops change them."""
    if type(data) is not ndarray or not data.flags.carray:
        return False
    try:
        frame = _getframe(2)
        shortcut = group.shortcuts[key := (id(frame.f_code), frame.f_lasti, op, data.dtype, data.shape)]
    except KeyError:
        return _learn(group, key, frame, partial(messages.build, group, op))
    except (TypeError, ValueError):
        return False
    return shortcut(data, peer, tag)


def allow(allowed: bool, groups: Iterable[Group]) -> None:
    """A tracer must see calls on plain arrays too. Dropping the shortcuts costs them nothing, as a flag would."""
    global _allowed
    _allowed = allowed
    for group in groups:
        group.shortcuts.clear()


def keep(group: Group, key: object, shortcut: Shortcut | None, *referents: object) -> Shortcut:
    """`referents` are objects whose ids are in the key, and so must not be given to others."""
    if len(group.shortcuts) >= KEPT:
        group.shortcuts.clear()
    shortcut = shortcut or (lambda *_: False)
    shortcut.referents = referents  # type: ignore[union-attr]
    if _allowed:
        group.shortcuts[key] = shortcut
    return shortcut


def _learn(group: Group, key: object, frame: FrameType, build: Callable[..., Shortcut | None]) -> bool:
    """A call whose label or shape never comes again should not pay for a shortcut, so wait until it does."""
    code = frame.f_code

    def on_second_use(*arguments: Any) -> bool:
        try:
            # Called through a `repeat` and a public function.
            keep(group, key, build(_getframe(3), *arguments), code)
        except (TypeError, ValueError):
            keep(group, key, None, code)
        return False

    # A frame of refcomm's own stands for many of the user's lines.
    keep(group, key, on_second_use if group.watchdog.threaded and not is_own(code.co_filename) else None, code)
    return False


def _form(arrays: Any) -> object:
    """Dtypes and shapes. Anything but dense NumPy arrays is a TypeError."""
    if type(arrays) is ndarray and arrays.flags.carray:
        return arrays.dtype, arrays.shape
    if arrays is None:
        return None
    if type(arrays) is not list and type(arrays) is not tuple:
        raise TypeError
    form: list[object] = [None]
    for array in arrays:
        if type(array) is not ndarray or not array.flags.carray:
            raise TypeError
        form += array.dtype, array.shape
    return tuple(form)
