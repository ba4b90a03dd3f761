"""Replaces methods of mpi4py's own classes.

Subclasses would miss `MPI.Comm.Send(comm, ...)`, re-wrapped handles and those that come back from C, and would
change `type`, identity and pickling. The classes are immutable from Python, so their dictionaries are edited.
"""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


def original(cls: type, name: str) -> Method:
    """mpi4py's own method. A class method takes its class as the first argument."""
    method = vars(cls)[name]
    function: Method = getattr(method, "__func__", method)
    return getattr(function, "__wrapped__", function)


def patch(cls: type, name: str, wrap: Callable[..., Method], *details: Any) -> None:
    """Replace a method by `wrap(method, *details)`, if this version of mpi4py has it."""
    if name not in vars(cls):
        return
    method = original(cls, name)
    wrapper = functools.wraps(method)(wrap(method, *details))
    replace_member(cls, name, classmethod(wrapper) if isinstance(vars(cls)[name], classmethod) else wrapper)


def patch_round(cls: type, name: str, wrap: Callable[..., Method], *details: Any) -> None:
    """As `patch`, but round any earlier wrapper."""
    if (member := vars(cls).get(name)) is not None:
        wrapper = functools.wraps(original(cls, name))(wrap(getattr(member, "__func__", member), *details))
        replace_member(cls, name, type(member)(wrapper) if isinstance(member, (classmethod, staticmethod)) else wrapper)


def replace_member(cls: type, name: str, member: object) -> None:
    (members,) = gc.get_referents(vars(cls))
    members[name] = member
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def renamed(wrapper: Method, **names: str) -> Method:
    """Give a wrapper's parameters the names that mpi4py gives them, for programs that pass them by keyword."""
    code = wrapper.__code__
    wrapper.__code__ = code.replace(co_varnames=tuple(names.get(name, name) for name in code.co_varnames))
    return wrapper
