"""Where in the user's program a call was made."""

from __future__ import annotations

import linecache
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from sys import _getframe
from threading import get_ident
from types import CodeType, FrameType

from refcomm.config import PACKAGE_FOLDER
from refcomm.records import layout
from refcomm.records.frames import NO_CALLERS_FILE, Frame, file_and_line, is_surely_users, library_file, place, site_of
from refcomm.records.lines import lines_of

_MAX_SITES = 8192
_INNER_FRAMES, _OUTER_FRAMES = 48, 16
# The files and folders of a framework that calls refcomm on the user's behalf.
_frameworks: tuple[str, ...] = ()
# The files of refcomm's that call it as a program does.
_programs: set[str] = set()
# The functions that make calls on one rank only to match those of other ranks, from whichever line.
_shadowing: set[CodeType] = set()
# A generator that is never started, for a frame that stands for no line.
NO_CALLER = eval(compile("(_ for _ in ())", NO_CALLERS_FILE, "eval"))


class Via:
    """The compiled library and the MPI function through which a call comes, and whether the library holds the GIL."""

    __slots__ = ("about",)

    def __init__(self, library: str, function: str, holds_gil: bool) -> None:
        self.about = {"library": f"{library}, {function}"} | ({"holds_gil": True} if holds_gil else {})


class Site:
    """One line of the user's, as reached by one thread. `position` is where its text last went in the record."""

    __slots__ = ("_about", "_inner", "codes", "frame", "key", "lines", "place", "position", "text", "thread")

    def __init__(self, frames: list[FrameType], key: tuple[int, ...]) -> None:
        thread = threading.current_thread()
        self.key = key
        # Keeps the codes' ids, which caches use since hashing a code is slow, from being given to others.
        self.codes = [frame.f_code for frame in frames]
        self.thread = get_ident()
        about = {"thread_id": thread.ident, "thread_name": thread.name[:100]}
        self._about = about | ({"daemon": True} if thread.daemon else {}) | ({"shadows": True} if _shadows() else {})
        self._inner: dict[Via, Site] = {}
        frame = site_of([describe(frame) for frame in frames if _is_a_caller(frame)] or [describe(frames[0])])
        if source := linecache.getline(frame["filename"], frame["line"]).partition("#")[0].strip():
            self._about["source"] = f"{zlib.crc32(source.encode(errors='replace')):x}"
        self._show(frame)

    def through(self, via: Via) -> Site:
        """The same line, for a call that a compiled library makes."""
        if (site := self._inner.get(via)) is None:
            # Not `copy.copy`, which imports. A library may get here from a finalizer, where imports fail.
            site = object.__new__(Site)
            site.key, site.codes, site.thread = self.key, self.codes, self.thread
            site._about, site._inner = self._about, {}
            site._show(self.frame | via.about)
            self._inner[via] = site
        return site

    def _show(self, frame: Frame) -> None:
        self.frame, self.place = frame, place(frame).encode(errors="replace")[:120]
        self.text, self.position = layout.encode(frame | self._about), -1
        self.lines = [(line,) for line in lines_of(frame | self._about)]


class Sites:
    """A cache, so that finding the caller costs one lookup."""

    def __init__(self) -> None:
        # Other frames leave their code, for the same reason that a site keeps it. A library's is in a list.
        self._sites: dict[tuple[int, ...], Site | CodeType | list[CodeType]] = {}

    def find_site(self, depth: int = 1) -> Site:
        """The user's line behind the current call, which is known to be `depth` or more frames up."""
        try:
            frame = _getframe(depth)
        except ValueError:
            frame = _getframe()
        while True:
            try:
                site = self._sites[key := (id(frame.f_code), frame.f_lasti, get_ident())]
            except KeyError:
                code = frame.f_code
                site = Site([frame], key) if _ends_the_search(code) else [code] if _is_a_caller(frame) else code
                self._keep(key, site)
            if type(site) is Site:
                return site
            if type(site) is list:
                return self._behind_a_library(frame)
            if frame.f_back is None:
                return self._behind_a_library(_starter_of_backward() or NO_CALLER.gi_frame)
            frame = frame.f_back

    def _behind_a_library(self, innermost: FrameType) -> Site:
        """A library's line stands for many of the user's, so the site goes by every frame up to theirs."""
        frames, path = [], [get_ident(), -1]
        for frame in outwards(innermost):
            frames.append(frame)
            path += id(code := frame.f_code), frame.f_lasti
            if _ends_the_search(code):
                break
        if not isinstance(site := self._sites.get(key := tuple(path)), Site):
            self._keep(key, site := Site(frames, key))
        return site

    def _keep(self, key: tuple[int, ...], site: Site | CodeType | list[CodeType]) -> None:
        if len(self._sites) >= _MAX_SITES:
            self._sites.clear()
        self._sites[key] = site


_outside_calls = Sites()


def user_line() -> str:
    """As in "train.py:28", for an error that belongs to no recorded call."""
    return file_and_line(_outside_calls.find_site().frame)


def look_through(*paths: str) -> None:
    """From now on, a call made from these files or folders belongs to the line that called them."""
    global _frameworks
    _frameworks += paths


def count_as_shadowing(code: CodeType) -> None:
    _shadowing.add(code)


def _shadows() -> bool:
    return bool(_shadowing) and any(frame.f_code in _shadowing for frame in outwards(_getframe()))


def calling_lines(site: Site) -> str | None:
    """The lines of the user's that have led to the current call, innermost first. None if they say nothing.

    A callback is run by whichever thread or call comes to it first, so what lies beyond refcomm's frames is left out.
    """
    lines: list[str] = []
    for frame in outwards(_getframe()):
        filename = frame.f_code.co_filename
        if library_file(filename) is None:
            lines.append(f"{filename.rpartition('/')[2]}:{frame.f_lineno}")
        elif lines and is_own(filename):
            break
    # A thread that C++ has started runs nothing but callbacks.
    if not site.lines[0][0] or isinstance(threading.current_thread(), threading._DummyThread):
        return None
    own = file_and_line(site.frame)
    return " < ".join(lines[lines.index(own) :] if own in lines else [own])


def count_as_program(filename: str) -> None:
    _programs.add(filename)


def _is_a_caller(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return not is_own(filename) and not is_frameworks(filename)


def _ends_the_search(code: CodeType) -> bool:
    filename = code.co_filename
    return (is_surely_users(filename) and not is_frameworks(filename)) or filename in _programs


def _starter_of_backward() -> FrameType | None:
    """PyTorch runs a GPU's backward pass on a thread of its own, while the thread that asked for it waits."""
    waiting = [frame for frame in sys._current_frames().values() if frame.f_code.co_name == "_engine_run_backward"]
    return next(filter(_is_a_caller, outwards(waiting[0])), None) if len(waiting) == 1 else None


def is_own(filename: str) -> bool:
    return filename.startswith(PACKAGE_FOLDER) and filename not in _programs


def is_frameworks(filename: str) -> bool:
    return filename.startswith(_frameworks)


def describe(frame: FrameType, line: int | None = None) -> Frame:
    code = frame.f_code
    return {"name": code.co_name[:100], "filename": code.co_filename[-400:], "line": line or frame.f_lineno or 0}


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def shortened(stack: Iterable[Frame]) -> list[Frame]:
    """A stack without refcomm's frames, and without the middle if it is very deep."""
    kept = [frame for frame in stack if not is_own(frame["filename"])]
    return kept[:_INNER_FRAMES] + kept[_INNER_FRAMES:][-_OUTER_FRAMES:]


def stack_from(innermost: FrameType | None) -> list[Frame]:
    return shortened(map(describe, outwards(innermost)))


def main_stack() -> list[Frame]:
    return stack_from(sys._current_frames().get(threading.main_thread().ident or 0))
