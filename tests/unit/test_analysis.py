"""The analyzer on simulated runs."""

import time
from collections import Counter

import pytest

from refcomm.analysis.diagnosis import diagnose
from refcomm.analysis.finding import Finding
from refcomm.records.folder import load_run
from refcomm.tracker.failure import local_failure
from tests import generator
from tests.simulation import SECOND, enter, new_tracker, simulate


def verdicts(folder):
    return [(finding.kind, finding.culprits) for finding in diagnose(load_run(folder))]


@pytest.mark.extended
def test_generated_faults(tmp_path):
    kinds = {"exit": "exited", "raise": "exited", "busy": "missing", "stop": "unresponsive", "kill": "unresponsive"}
    kinds |= {"mismatch": "mismatch", "deadlock": "deadlock", "tag": "unmatched_p2p"}
    outcomes = Counter()
    for seed in range(300):
        program = generator.generate(seed, 9)
        simulate(program, tmp_path, seed)
        found = verdicts(tmp_path)
        outcomes[generator.score(program, found)] += 1
        assert [kind for kind, _ in found] == ([kinds[program.fault]] if program.fault in kinds else []), (seed, found)
        # Losing a record may cost the verdict, but must never move the blame to a rank known to be innocent.
        lost = seed % program.size
        (tmp_path / f"rank-{lost}.rec").unlink()
        for _, culprits in verdicts(tmp_path):
            assert set(culprits) <= {*program.culprits, lost}, seed
        for path in tmp_path.iterdir():
            path.unlink()
    assert outcomes == {"right culprit": 240, "rightly silent": 60}


class World:
    """Ranks whose calls a test makes by hand."""

    def __init__(self, folder, size):
        epoch = time.monotonic_ns()
        self.folder = folder
        self.trackers = [new_tracker(folder, rank, size, epoch=epoch) for rank in range(size)]
        self.groups = [tracker.open_group("0", "default_pg", range(size), 1800.0) for tracker in self.trackers]

    def enter(self, ranks, op, done=False, **details):
        for rank in ranks:
            entry = enter(self.trackers[rank], self.groups[rank], op, **details)
            if done:
                self.trackers[rank].end(entry)

    def end(self, after, how="terminated", **others):
        """`others` maps "r3" to that rank's own ending, or to None for a rank that left no mark."""
        for rank, tracker in enumerate(self.trackers):
            own = others.get(f"r{rank}", how)
            tracker.note(ending=own and {"how": own})
            tracker.beat(time.monotonic_ns() + int(after * SECOND))
            tracker.writer.close()
        return verdicts(self.folder)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, 4)


def test_all_entered_and_agree(world):
    world.enter(range(4), "all_reduce")
    assert world.end(60) == [("transport", [])]


def test_a_healthy_job_that_is_cut_off_blames_nobody(world):
    world.enter([0, 1], "all_reduce")
    assert world.end(0) == [("unknown", [])]


def test_the_rank_that_got_no_sigterm_died_first(world):
    world.enter([0, 1], "all_reduce")
    assert world.end(0, r3=None) == [("unresponsive", [3])]


def test_without_marks_only_a_lone_suspect_is_named(world, tmp_path):
    world.enter([0, 1], "all_reduce")
    assert world.end(0, None) == [("unknown", [])]
    other = World(tmp_path / "other", 4)
    other.enter([0, 1, 3], "all_reduce")
    assert other.end(0, None) == [("unresponsive", [2])]


def test_a_slow_rank_is_not_blamed_beside_one_that_has_exited(world):
    world.enter([0, 1], "all_reduce")
    assert world.end(60, r2="finished") == [("exited", [2])]


def test_any_source_blames_only_senders_that_could_still_send(world):
    world.enter([0], "recv", tag=0)
    assert world.end(60, r1="finished", r2="finished") == [("missing", [3])]


def test_a_tie_singles_nobody_out(world):
    world.enter([0, 1], "all_reduce", done=True, length=1)
    world.enter([2, 3], "all_reduce", done=True, length=2)
    assert world.end(0, "finished") == [("mismatch", [])]


def test_a_message_that_nobody_took(world):
    world.enter([1], "send", done=True, peer=2, tag=5)
    assert world.end(0, "finished") == [("unmatched_p2p", [])]
    assert "rank 1 sent rank 2 1 message with tag 5" in diagnose(load_run(world.folder))[0].message


def test_a_long_cycle_fits_a_screen(tmp_path):
    world = World(tmp_path, 200)
    for rank in range(200):
        world.enter([rank], "recv", peer=(rank + 1) % 200, tag=0)
    assert world.end(60) == [("deadlock", list(range(200)))]
    assert len(diagnose(load_run(tmp_path))[0].message.splitlines()) <= 14


def test_an_abort_explains_the_deaths_of_the_others(world):
    """Rank 2 is slow, rank 3 got no SIGTERM, and neither is why the job ended."""
    world.enter([0], "recv", peer=2, tag=0)
    for rank, tracker in enumerate(world.trackers):
        abort = {"how": "aborted", "by": "called Abort(7) at app.py:9", "where": "app.py:9"}
        tracker.note(ending={1: abort, 3: None}.get(rank, {"how": "terminated"}))
        tracker.beat(time.monotonic_ns() + 60 * SECOND)
    (finding,) = diagnose(load_run(world.folder))
    assert (finding.kind, finding.culprits, finding.where) == ("exited", [1], {"1": "app.py:9"})


@pytest.mark.parametrize("waiting", [[], [0]])
def test_a_rank_that_raises_as_its_job_is_ended_is_no_second_fault(tmp_path, waiting):
    """On gloo it loses the peers that refcomm has ended first, which may have been waiting for it."""
    world = World(tmp_path, 2)
    world.enter(waiting, "all_reduce")
    for tracker, how in zip(world.trackers, ("aborted", "raised"), strict=True):
        tracker.keep_verdicts([Finding("mismatch", [0], "rank 0 differs", [], "0").to_stored_json()])
        ending = {"how": how, "error": "RuntimeError: Connection closed by peer", "where": "program.py:1"}
        tracker.note(ending=ending, ended="its results may be wrong")
    assert verdicts(tmp_path) == [("mismatch", [0])]


def test_a_call_that_the_jobs_end_cuts_off_blames_no_network(tmp_path):
    world = World(tmp_path, 2)
    world.enter([0, 1], "all_reduce")
    assert world.end(60) == [("transport", [])]
    world.trackers[0].keep_verdicts([Finding("missing", [1], "rank 1 has not reached start-up", [0]).to_stored_json()])
    assert verdicts(tmp_path) == [("missing", [1])]


def test_a_late_call_on_a_broken_group_is_no_second_fault(tmp_path):
    """Open MPI wakes a stopped rank as it ends the job, and that rank may enter its call before it hears anything."""
    world = World(tmp_path, 2)
    peer, verdict = world.trackers[1], Finding("unresponsive", [0], "rank 0 is stopped", [1], "0")
    peer.end(enter(peer, world.groups[1], "all_reduce"), failed=True)
    peer.break_group(local_failure("0", "DistTimeoutError", verdict, None))
    peer.note(ending={"how": "raised", "error": "DistTimeoutError", "where": "program.py:1", "culprits": "0"})
    world.enter([0], "all_reduce")
    world.trackers[0].note(ending={"how": "terminated"})
    assert verdicts(tmp_path) == [("unresponsive", [0])]
