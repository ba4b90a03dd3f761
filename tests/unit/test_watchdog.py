"""The watchdog's decisions, without MPI: when time is up, which waits fail, and when a job is ended."""

import math
import time

import pytest

from refcomm.records import layout, processes
from refcomm.records.model import Record, Run
from refcomm.watchdog import deadlines, endings, verdicts
from refcomm.watchdog.guard import Guard
from refcomm.watchdog.snapshot import Snapshot
from tests.simulation import SECOND, enter, new_tracker

TIMEOUT = 100.0
LEFT = {"leaving": True, "ending": {"how": "finished"}}
RAISED = {"ending": {"how": "raised"}}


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
        ("recv", layout.POLLED, True, 0, -math.inf),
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


@pytest.mark.parametrize(
    ("states", "silent", "reason", "grace"),
    [
        ([{}, {}], [], None, None),
        ([LEFT, LEFT], [], None, None),
        ([LEFT, {}], [], None, None),
        ([{}, {}], [1], None, None),
        ([LEFT, {"process": processes.RUNNING}], [1], None, None),
        ([LEFT | {"background": False}, {}], [1], None, None),
        ([LEFT, {}], [1], "no answer from rank 1", TIMEOUT),
        ([LEFT, {"process": processes.STOPPED}], [1], "no answer from rank 1", endings.FOR_A_STOPPED_RANK),
        ([RAISED, {}], [], "rank 0 raised an exception", endings.AFTER_AN_EXCEPTION),
        ([RAISED, {"handling": endings.JUST_CAUGHT}], [], "rank 1 went on after", endings.FOR_A_HANDLER),
        ([RAISED, {"handling": endings.WENT_ON}], [], "rank 0 raised an exception", endings.AFTER_AN_EXCEPTION),
        ([{"stuck": True}, {}], [], "inside a blocking MPI call", 0),
        ([LEFT | {"broken": {"0": "1"}}, {}], [], "all but rank 1 have finished", endings.FOR_A_CULPRIT),
    ],
)
def test_when_a_job_is_ended(states, silent, reason, grace):
    records = {rank: Record({"rank": rank}, state) for rank, state in enumerate(states)}
    end = endings.pending_end(Snapshot(Run(2, records, silent=set(silent)), {0, 1} - set(silent)), TIMEOUT)
    assert end is None if reason is None else (reason in end[0] and end[1] == grace)


def test_a_fault_is_reported_once_and_an_interrupt_passes(capfd):
    guard = Guard(3)
    for _ in range(2):
        with guard:
            raise KeyError("lost")
    with pytest.raises(KeyboardInterrupt), guard:
        raise KeyboardInterrupt
    assert capfd.readouterr().err.count("the watchdog of rank 3 has a fault") == 1
