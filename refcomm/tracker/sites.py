"""Where in the user's program a call was made."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from itertools import islice
from sys import _getframe
from threading import get_ident
from types import CodeType, FrameType

from refcomm.config import PACKAGE_FOLDER
from refcomm.records import layout
from refcomm.records.model import Json, place

_MAX_SITES = 8192
_MAX_FRAMES = 32
# The files and folders of a framework that calls refcomm on the user's behalf.
_frameworks: tuple[str, ...] = ()
# The files of refcomm's that call it as a program does.
_programs: set[str] = set()


class Site:
    """One line, as reached by one thread. `position` is where its text last went in the record."""

    __slots__ = ("code", "frame", "place", "position", "text", "thread")

    def __init__(self, frame: FrameType) -> None:
        thread = threading.current_thread()
        # Keeps the code's id, which caches use since hashing the code itself is slow, from being given to another.
        self.code = frame.f_code
        self.frame = describe(frame)
        self.thread = get_ident()
        self.place = place(self.frame).encode(errors="replace")[-120:]
        about = {"thread_id": thread.ident, "thread_name": thread.name[:100]}
        self.text = layout.encode(self.frame | about | ({"daemon": True} if thread.daemon else {}))
        self.position = -1


class Sites:
    """A cache, so that finding the caller costs one lookup."""

    def __init__(self) -> None:
        # A frame that is not the user's leaves only its code, for the same reason that a site keeps it.
        self._sites: dict[tuple[int, int, int], Site | CodeType] = {}

    def find_site(self, depth: int = 1) -> Site:
        """The innermost frame outside refcomm and the frameworks. It is known to be `depth` or more frames up."""
        try:
            frame = _getframe(depth)
        except ValueError:
            frame = _getframe()
        while True:
            try:
                site = self._sites[key := (id(frame.f_code), frame.f_lasti, get_ident())]
            except KeyError:
                if len(self._sites) >= _MAX_SITES:
                    self._sites.clear()
                site = self._sites[key] = Site(frame) if _is_users(frame) else frame.f_code
            if type(site) is Site:
                return site
            if frame.f_back is None:
                return Site(_starter_of_backward() or frame)
            frame = frame.f_back


def look_through(*paths: str) -> None:
    """From now on, a call made from these files or folders belongs to the line that called them."""
    global _frameworks
    _frameworks += paths


def count_as_program(filename: str) -> None:
    _programs.add(filename)


def _is_users(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return not is_own(filename) and not filename.startswith(_frameworks)


def _starter_of_backward() -> FrameType | None:
    """PyTorch runs a GPU's backward pass on a thread of its own, while the thread that asked for it waits."""
    waiting = [frame for frame in sys._current_frames().values() if frame.f_code.co_name == "_engine_run_backward"]
    return next(filter(_is_users, outwards(waiting[0])), None) if len(waiting) == 1 else None


def is_own(filename: str) -> bool:
    return filename.startswith(PACKAGE_FOLDER) and filename not in _programs


def describe(frame: FrameType) -> Json:
    code = frame.f_code
    return {"name": code.co_name[:100], "filename": code.co_filename[-400:], "line": frame.f_lineno or 0}


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_from(innermost: FrameType | None) -> list[Json]:
    """A thread's frames outside refcomm, innermost first."""
    frames = (frame for frame in outwards(innermost) if not is_own(frame.f_code.co_filename))
    return list(map(describe, islice(frames, _MAX_FRAMES)))


def main_stack() -> list[Json]:
    return stack_from(sys._current_frames().get(threading.main_thread().ident or 0))
