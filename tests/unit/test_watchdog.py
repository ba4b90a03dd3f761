"""The watchdog's decisions, without MPI: when time is up, and which waits fail."""

import math
import time

import pytest

from refcomm.monitor import verdicts
from refcomm.monitor.guard import Guard
from refcomm.records import layout
from refcomm.records.model import Run
from refcomm.watchdog import deadlines
from tests.simulation import SECOND, enter, new_tracker

TIMEOUT = 100.0
LEFT = {"leaving": True, "ending": {"how": "finished"}}


@pytest.fixture
def ranks(tmp_path):
    epoch = time.monotonic_ns() - 1000 * SECOND
    trackers = [new_tracker(tmp_path, rank, 2, epoch=epoch) for rank in range(2)]
    for tracker in trackers:
        tracker.open_group("0", "default_pg", range(2), TIMEOUT)
    return trackers


def call(tracker, op, age=10, waited=None, **details):
    entry = enter(tracker, tracker.groups["0"], op, **details)
    now = time.monotonic_ns()
    entry.words[entry.base + layout.CREATED_WORD] = now - age * SECOND
    entry.words[entry.base + layout.WAITED_WORD] = now - (age if waited is None else waited) * SECOND
    return entry


@pytest.mark.parametrize(
    ("op", "mode", "raises", "quiet", "overdue"),
    [
        ("all_reduce", layout.BLOCKED, True, 0, 50),
        ("all_reduce", layout.UNWATCHED, True, 0, 50),
        ("all_reduce", layout.UNWATCHED, False, 0, -math.inf),
        ("all_reduce", layout.BLOCKED, False, 0, 20),
        ("recv", layout.BLOCKED, True, 0, 20),
        ("recv", layout.UNWATCHED, True, 0, -math.inf),
        ("recv", layout.POLLED, True, 0, -100),
        ("recv", layout.POLLED, False, 5, -95),
        ("recv", layout.POLLED, False, 500, 20),
    ],
)
def test_when_time_is_up(ranks, op, mode, raises, quiet, overdue):
    entry = call(ranks[0], op, age=150, waited=120)
    ranks[0].watch(entry, mode)
    assert deadlines.timing(entry, raises, quiet)[1] == pytest.approx(overdue, abs=5)
    ranks[0].end(entry)
    assert deadlines.timing(entry, raises, quiet) == (0, -math.inf)


def test_polling_never_times_out_at_the_default_timeout_or_for_a_future(ranks):
    entry = call(ranks[0], "recv", age=900)
    ranks[0].watch(entry, layout.POLLED)
    entry.polled = 1 << 62
    assert deadlines.timing(entry, True, 900)[1] == -math.inf
    entry.polled = 0
    ranks[0].set_timeout(entry.counters, 1800.0)
    assert deadlines.timing(entry, True, 900)[1] == -math.inf


def test_a_pause_does_not_count(ranks):
    now = time.monotonic_ns()
    waited, overdue = deadlines.timing(
        call(ranks[0], "all_reduce", age=150), True, 0, [(now - 200 * SECOND, now - 10 * SECOND)]
    )
    assert (waited, overdue) == pytest.approx((10, -90), abs=5)


def test_a_queued_collective_is_timed_from_its_turn(ranks):
    entry = call(ranks[0], "all_reduce", age=150)
    entry.turn = math.inf
    assert deadlines.timing(entry, True, 0)[1] == -math.inf
    entry.turn = time.monotonic_ns() - 30 * SECOND
    assert deadlines.timing(entry, True, 0)[1] == pytest.approx(-70, abs=5)


def graph_of(ranks):
    for tracker in ranks:
        tracker.note(threads=1)
    return verdicts.live_graph(Run(2, {tracker.rank: tracker.read(False) for tracker in ranks}), 60)


def test_a_late_rank_is_no_proof_and_is_named_at_the_deadline(ranks):
    call(ranks[0], "all_reduce")
    graph = graph_of(ranks)
    (wait,) = graph.waits
    assert verdicts.confirmed(graph, verdicts.call_keys(wait)) == [] and not verdicts.has_expired(graph.run, wait)
    ranks[0].note(expired=[wait.call.id])
    graph = graph_of(ranks)
    assert verdicts.has_expired(graph.run, graph.waits[0])
    (failure,) = verdicts.failures(graph, [], graph.waits, None)
    assert (failure.error, failure.culprits) == ("DistTimeoutError", "1")


@pytest.mark.parametrize("error", ["PeerExitedError", "DeadlockError", "CollectiveMismatchError"])
def test_a_proof_needs_two_snapshots(ranks, error):
    call(ranks[0], "all_reduce")
    if error == "PeerExitedError":
        ranks[1].note(**LEFT)
    elif error == "DeadlockError":
        call(ranks[1], "recv", peer=0, tag=0)
    else:
        call(ranks[1], "all_reduce", length=2)
    graph = graph_of(ranks)
    assert graph.hopeless and verdicts.confirmed(graph, set()) == []
    proven = verdicts.confirmed(graph, {key for wait in graph.waits for key in verdicts.call_keys(wait)})
    assert [failure.error for failure in verdicts.failures(graph, proven, [], None)] == [error]


def test_a_cycle_of_one_rank_is_worded_in_the_singular(ranks):
    call(ranks[0], "recv", peer=0, tag=0)
    graph = graph_of(ranks)
    (failure,) = verdicts.failures(graph, graph.waits, [], None)
    assert "deadlock: rank 0 waits for itself." in failure.message


def test_a_fault_is_reported_once_and_an_interrupt_passes(capfd):
    guard = Guard("the watchdog of rank 3")
    for _ in range(2):
        with guard:
            raise KeyError("lost")
    with pytest.raises(KeyboardInterrupt), guard:
        raise KeyboardInterrupt
    assert capfd.readouterr().err.count("the watchdog of rank 3 has a fault") == 1
