"""What a test asks of its ranks: how many, and for how long."""

from __future__ import annotations

from typing import Any, NamedTuple

import pytest
from _pytest.skipping import Xfail, evaluate_skip_marks, evaluate_xfail_marks

from refcomm.config import seconds

_PARAMETER = "_ranks"


class Case(NamedTuple):
    key: str
    size: int
    timeout: float
    # The reason, if any failure of it is expected.
    xfail: str | None


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    """Make a test for each number in a list. A bad marker is left for its test to fail on."""
    sizes = marker.args[0] if marker.args else marker.kwargs.get("n")
    if isinstance(sizes, (list, tuple, range)) and sizes:
        metafunc.fixturenames.append(_PARAMETER)
        metafunc.parametrize(_PARAMETER, sizes, ids=lambda size: f"{size}ranks")


def key_of(item: pytest.Item) -> str:
    """The same in every process. A test's id is not: it depends on pytest's arguments, and xdist may add to it."""
    names = [node.name for node in item.listchain() if not isinstance(node, (pytest.Session, pytest.Directory))]
    return "::".join([str(item.path), *names[1:]])


def case_of(item: pytest.Item, size: int | None = None) -> Case | None:
    """`size` is for a test without the marker. Raises TypeError or ValueError for a marker that makes no sense."""
    timeout = item.config.getoption("ranks_timeout")
    if marker := item.get_closest_marker("ranks"):
        try:
            size, given = _arguments(*marker.args, **marker.kwargs)
        except TypeError:
            raise TypeError("ranks: expected ranks(n) or ranks([n, ...]), with timeout=SECONDS if wanted") from None
        if isinstance(size, (list, tuple, range)):
            size = getattr(getattr(item, "callspec", None), "params", {}).get(_PARAMETER, size)
        if type(size) is not int or size < 1:
            raise ValueError(
                f"ranks: expected a positive number, or on a test that pytest can parametrize a list, got {size!r}"
            )
        timeout = timeout if given is None else seconds(given, "ranks: timeout")
    if size is None:
        return None
    xfail = _xfail(item)
    return Case(key_of(item), size, timeout, xfail.reason if xfail and xfail.raises is None else None)


def _arguments(n: Any, timeout: Any = None) -> tuple[Any, Any]:
    return n, timeout


def _xfail(item: pytest.Item) -> Xfail | None:
    return None if item.config.getoption("runxfail") else evaluate_xfail_marks(item)


def is_not_to_run(item: pytest.Item) -> bool:
    """Whether its marks or --setup-plan say so, which needs no ranks."""
    xfail = _xfail(item)
    return bool(item.config.getoption("setupplan") or evaluate_skip_marks(item) or (xfail and not xfail.run))
