"""Keeps the lines of one group's collectives, as the record's pages."""

from __future__ import annotations

from typing import Any

from refcomm.records.lines import PAGE, pack, page_of

# The first, where ranks that fall out of step early have parted, and the latest.
_FIRST_KEPT, _LATEST_KEPT = 16, 16


class LineHistory:
    """Like the ring it takes no lock. A page that is read while it turns is left out, and so is not known."""

    __slots__ = ("_last", "_pages", "_shown", "recent")

    def __init__(self) -> None:
        # By the call's number. The ring adds to it.
        self.recent: dict[int, str] = {}
        self._pages: list[list[Any]] = []
        self._last: list[str] = []
        self._shown: tuple[int, list[Any]] = (0, [])

    def turn_page(self, seq: int) -> None:
        """Collective `seq` is the first of a page, and has yet to be added."""
        if len(self.recent) < PAGE:
            return
        fresh: dict[int, str] = {}
        full, self.recent = self.recent, fresh
        number, pages = seq // PAGE - 1, self._pages
        if (lines := page_of(number, full, seq)) == self._last and sum(pages[-1][:2]) == number:
            pages[-1] = [pages[-1][0], pages[-1][1] + 1, *pages[-1][2:]]
        else:
            pages.append(pack(number, 1, lines))
            self._last = lines
            del pages[_FIRST_KEPT:-_LATEST_KEPT]

    def replace(self, seq: int, line: str) -> None:
        if seq in self.recent:
            self.recent[seq], self._shown = line, (0, [])

    def pages(self, calls: int) -> list[Any]:
        """Packed, up to collective number `calls`."""
        if calls != self._shown[0] and calls > 0:
            number, recent = (calls - 1) // PAGE, self.recent.copy()
            full = [page for page in self._pages if page[0] + page[1] <= number]
            self._shown = calls * (calls in recent), [*full, pack(number, 1, page_of(number, recent, calls))]
        return self._shown[1]
