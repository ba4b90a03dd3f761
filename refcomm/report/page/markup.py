"""Builds HTML in which every string is text unless it was made here."""

from __future__ import annotations

from html import escape

from refcomm.analysis.wording import printable


class Markup(str):
    """What `tag` returns, and the only kind of string that it does not escape."""

    __slots__ = ()


def tag(name: str, /, *children: str, **attributes: str | float | None) -> Markup:
    """An underscore in an attribute's name is a hyphen, and a last one is dropped, as in `class_`."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(round(value, 1) if isinstance(value, float) else value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("meta", "link", "input"):
        return Markup(f"<{name}{listed}>")
    inside = "".join(child if isinstance(child, Markup) else _text(child) for child in children)
    return Markup(f"<{name}{listed}>{inside}</{name}>")


def _text(value: object) -> str:
    return escape(printable(str(value)))
