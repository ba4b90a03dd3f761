"""refcomm's own threads, told apart from the user's, any of which could still break a cycle of waits."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

_own: set[int] = set()


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        _own.add(threading.get_ident())
        try:
            target()
        finally:
            _own.discard(threading.get_ident())

    thread = threading.Thread(target=run, name=f"refcomm-{name}", daemon=True)
    thread.start()
    return thread


def count_user_threads() -> int:
    return len(sys._current_frames().keys() - _own)
