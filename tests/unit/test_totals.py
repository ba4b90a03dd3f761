"""A rank's totals, on a real tracker."""

import gc
import json
import signal
import sys
import threading
import time
from _thread import interrupt_main

import pytest

from refcomm.records import layout
from refcomm.records.totals import BETWEEN, BYTES, CALLS, INSIDE
from refcomm.tracker.entries import CallRecord, Signature
from tests.simulation import enter, new_tracker


def opened(folder, ring):
    tracker = new_tracker(folder, 0, 2, ring)
    return tracker, tracker.open_group("0", "default_pg", range(2), 1800.0)


def noted(tracker):
    """The note, and a function that adds up a column for one operation or all."""
    tracker.note_totals()
    note = json.loads(tracker.read(True).totals)
    return note, lambda column, op=None: sum(row[4 + column] for row in note["rows"] if op in (None, row[2]))


@pytest.mark.parametrize("ring", [1, 7, 2000])
def test_every_call_counts_once(tmp_path, ring):
    tracker, world = opened(tmp_path, ring)
    # Each new size is a new text, so the ring of texts wraps too.
    for length in range(1, 5001):
        tracker.end(enter(tracker, world, "all_reduce", length))
        tracker.end(enter(tracker, world, "broadcast", 2))
    note, total = noted(tracker)
    assert (total(CALLS, "all_reduce"), total(BYTES, "all_reduce")) == (5000, 8 * 5000 * 5001 / 2)
    assert (total(CALLS, "broadcast"), total(BYTES, "broadcast")) == (5000, 16 * 5000)
    assert total(INSIDE) + total(BETWEEN) == pytest.approx(note["until"] - note["first"])


def test_calls_that_stay_open_count_once_and_are_no_waiting(tmp_path):
    tracker, world = opened(tmp_path, 16)
    signature, pending = Signature({"op": "recv"}), [CallRecord() for _ in range(100)]
    for entry in pending:
        tracker.begin(entry, world, signature, tracker.find_site(), layout.UNWATCHED, layout.RECV, 1, 0)
        tracker.end(enter(tracker, world, "barrier"))
    for entry in pending:
        tracker.end(entry)
    note, total = noted(tracker)
    assert sum(row[4 + CALLS] for row in note["rows"]) == 200 and total(INSIDE, "recv") == 0


def test_a_wait_counts_while_it_lasts(tmp_path):
    tracker, world = opened(tmp_path, 16)
    entry = enter(tracker, world, "barrier")
    time.sleep(0.02)
    so_far = noted(tracker)[1](INSIDE)
    time.sleep(0.02)
    tracker.end(entry)
    total = noted(tracker)[1]
    assert 0.02 <= so_far <= total(INSIDE) - 0.02 and total(CALLS) == 1
    assert total(INSIDE) == pytest.approx((entry.read("ended") - entry.read("created")) / 1e9)


def test_threads_that_add_up_at_once(tmp_path):
    tracker, world = opened(tmp_path, 64)

    def calls():
        for _ in range(3000):
            tracker.end(enter(tracker, world, "barrier"))

    threads, interval = [threading.Thread(target=calls) for _ in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            tracker.note_totals()
    finally:
        sys.setswitchinterval(interval)
    assert noted(tracker)[1](CALLS) == 9000


def test_any_number_of_lines_fits_and_the_costliest_stays(tmp_path):
    tracker, world = opened(tmp_path, 100)
    for number in range(3000):
        code = compile(
            f"sleep({0.2 * (number == 1500)}); end(enter(t, w, 'barrier'))", f"/{'x' * 380}/{number}.py", "exec"
        )
        exec(code, {"sleep": time.sleep, "end": tracker.end, "enter": enter, "t": tracker, "w": world})
    note, total = noted(tracker)
    assert total(CALLS) == 3000 and any(line.get("filename", "").endswith("/1500.py") for line in note["lines"])


@pytest.fixture
def collecting(tmp_path):
    tracker, world = opened(tmp_path, 16)
    callbacks = gc.callbacks.copy()
    gc.disable()
    tracker.totals.pauses.start()
    yield tracker, world
    tracker.totals.pauses.stop()
    gc.enable()
    assert gc.callbacks == callbacks


def test_only_collections_between_calls_count(collecting):
    tracker, world = collecting
    for _ in range(3):
        gc.collect()
        tracker.end(enter(tracker, world, "barrier"))
    gc.collect()
    note, total = noted(tracker)
    assert note["gc"]["count"] == 2 and 0 < note["gc"]["seconds"] <= total(BETWEEN)


def test_a_signal_during_a_collection_still_raises(collecting):
    class Interrupts:
        # No Python runs in the collection, so the handler is due when it ends.
        __del__ = staticmethod(interrupt_main)

    cycle = Interrupts()
    cycle.itself = cycle
    del cycle
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gc.collect()
            time.sleep(1)
    finally:
        signal.signal(signal.SIGINT, earlier)
