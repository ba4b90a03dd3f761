"""Spreads work on many ranks' files over processes, since most of it holds the GIL."""

from __future__ import annotations

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_BATCH, _MAX_WORKERS = 16, 4
# In a worker. It comes by the fork, since it may hold a whole run.
_work: Callable[[Any], Any]


def map_batches(work: Callable[[Sequence[Item]], Outcome], items: Sequence[Item], large: bool) -> Iterator[Outcome]:
    """The outcome for each few items, in order. Only a `large` job is worth workers. Raises `BrokenProcessPool`."""
    batches = [items[start : start + _BATCH] for start in range(0, len(items), _BATCH)]
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    workers = min(processors, _MAX_WORKERS, len(batches))
    with _no_collection():
        if workers < 2 or not large:
            yield from map(work, batches)
            return
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,)) as pool:
            yield from pool.map(_work_on, batches)


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work


def _work_on(batch: Sequence[Any]) -> Any:
    return _work(batch)


@contextmanager
def _no_collection() -> Iterator[None]:
    """A dump or a record is a great many containers and no cycle. Collecting would take longer than the work."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
