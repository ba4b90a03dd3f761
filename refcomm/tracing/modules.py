"""Tells the user's modules, whose variables a trace follows, from those of libraries."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from refcomm.records.frames import library_file


def users_modules(function: Callable[..., Any]) -> Callable[[object], bool]:
    """Tells by its name whether a module is the user's. The function's own package is, even if it is installed."""
    home = package(getattr(getattr(function, "func", function), "__module__", None))

    def is_users(module: object) -> bool:
        return not _is_library(module) or (package(module) == home and home not in ("numpy", "torch", "refcomm"))

    return is_users


def package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_library(module: object) -> bool:
    """Whether the module of this name is refcomm, is part of Python, or has been installed."""
    name = package(module)
    if name == "__main__":
        return False
    if name in ("refcomm", "numpy", "torch", "cupy") or name in sys.builtin_module_names:
        return True
    return library_file(getattr(sys.modules.get(str(module)), "__file__", None) or "") is not None
