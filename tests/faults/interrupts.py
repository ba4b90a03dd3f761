"""Interrupts a warm all_reduce at every point where Python could run a signal handler. One rank."""

import itertools
import sys

import numpy as np

import refcomm as dist


def interrupt_at(moment):
    def count_down(frame, event, argument):
        nonlocal moment
        # Handlers run as a function begins, and as one written in C returns.
        if event in ("call", "c_return") and (moment := moment - 1) == 0:
            raise KeyboardInterrupt

    return count_down


def is_interrupted(data, moment):
    group = dist.new_group()
    try:
        for turn in range(4):
            sys.setprofile(interrupt_at(moment) if turn == 3 else None)
            dist.all_reduce(data, group=group)
        sys.setprofile(None)
        return False
    except KeyboardInterrupt:
        inner = group._group
        assert not inner.context.tracker.open_entries() and inner._queue.turn == inner.counters.collectives + 1, moment
        return True


dist.init_process_group()
for name, data in {"dense": np.ones(2), "strided": np.ones(4)[::2]}.items():
    print(name, next(moment for moment in itertools.count(1) if not is_interrupted(data, moment)))
