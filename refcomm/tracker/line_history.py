"""Keeps the lines of one group's collectives, as the record's pages."""

from __future__ import annotations

from typing import Any

from refcomm.records.lines import PAGE, pack

# The first, where ranks that fall out of step early have parted, and the latest.
_FIRST_KEPT, _LATEST_KEPT = 16, 16
_FULL = slice(PAGE)


class LineHistory:
    """Like the ring it takes no lock. A page that is read while it turns is left out, and so is not known."""

    __slots__ = ("_last", "_number", "_pages", "_shown", "recent")

    def __init__(self) -> None:
        # The lines of page `_number` so far. The ring adds to them.
        self.recent: list[str] = []
        self._number = 0
        self._pages: list[list[Any]] = []
        self._last: list[str] = []
        self._shown: tuple[object, list[Any]] = (None, [])

    def turn_page(self) -> None:
        number, pages, lines = self._number, self._pages, self.recent[_FULL]
        is_full = len(lines) == PAGE
        # Atomic to the next page's number.
        if not is_full or number != self._number:
            return
        del self.recent[_FULL]
        self._number += 1
        if lines == self._last and sum(pages[-1][:2]) == number:
            pages[-1] = [pages[-1][0], pages[-1][1] + 1, *pages[-1][2:]]
        else:
            pages.append(pack(number, 1, lines))
            self._last = lines
            del pages[_FIRST_KEPT:-_LATEST_KEPT]

    def replace(self, seq: int, line: str) -> None:
        if 0 <= (index := seq - 1 - self._number * PAGE) < len(self.recent):
            self.recent[index] = line

    def pages(self, calls: int) -> list[Any]:
        """Packed, up to collective number `calls`."""
        number, lines = self._number, self.recent[: max(0, min(PAGE, calls - self._number * PAGE))]
        if number == self._number and (number, lines) != self._shown[0]:
            self._shown = (number, lines), [*self._pages, *([pack(number, 1, lines)] if lines else [])]
        return self._shown[1]
