"""A rank's memory and processor time, as its host monitor has sampled them. The monitor does that without NumPy."""

from __future__ import annotations

import base64
import os
import struct
import time
from collections.abc import Iterable
from typing import NamedTuple

from refcomm.records import processes

_SAMPLES_KEPT = 64
_SAMPLE = struct.Struct("<5q")


class Sample(NamedTuple):
    """Times are nanoseconds, and all but the first two count up from the process's start."""

    time: int
    # Resident bytes, without mapped files and shared memory.
    memory: int
    # The processor time of all threads, and of the main one.
    processor: int
    main: int
    # For how long the main thread was ready and had no processor; 0 if Linux does not say.
    delay: int


class Series:
    """Samples that are spread evenly over any length of time, and the latest two."""

    def __init__(self) -> None:
        self._spread: list[Sample] = []
        self._latest: list[Sample] = []
        self._spacing = 0

    @property
    def samples(self) -> list[Sample]:
        return sorted({*self._spread, *self._latest})

    def take(self, pid: int) -> None:
        pages = list(map(int, processes.read(pid, "statm").split()))
        # A process that is exiting has given up its memory.
        if pages and pages[1]:
            scheduled = map(int, processes.read(pid, "schedstat").split()[:2] or (0, 0))
            memory, worked = (pages[1] - pages[2]) * os.sysconf("SC_PAGE_SIZE"), processes.processor_time(pid)
            self.add(Sample(time.monotonic_ns(), memory, int(1e9 * worked), *scheduled))

    def add(self, sample: Sample) -> None:
        spread, self._latest = self._spread, [*self._latest[-1:], sample]
        if not spread or sample.time - spread[-1].time >= self._spacing:
            spread.append(sample)
        if len(spread) >= _SAMPLES_KEPT:
            self._spacing = 2 * (spread[-1].time - spread[0].time) // _SAMPLES_KEPT
            # Where samples are still sparse, none is dropped.
            self._spread = list({(one.time - spread[0].time) // self._spacing: one for one in spread[::-1]}.values())
            self._spread.reverse()


def pack(samples: Iterable[Sample], epoch: int) -> str:
    """Those since the run's start."""
    kept = (_SAMPLE.pack(sample.time - epoch, *sample[1:]) for sample in samples if sample.time >= epoch)
    return base64.b64encode(b"".join(kept)).decode()


def unpack(text: str) -> list[Sample]:
    return list(map(Sample._make, _SAMPLE.iter_unpack(base64.b64decode(text))))
