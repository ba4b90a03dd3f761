"""The straggler summary, on programs played in made-up time."""

import json
import random

import numpy as np
import pytest

from refcomm.analysis.sources import open_run
from refcomm.analysis.timing.lateness import time_run
from refcomm.analysis.timing.profile import find_profile
from refcomm.analysis.timing.sites import note_lateness
from refcomm.analysis.timing.stragglers import find_all_stragglers
from refcomm.cli import main
from tests import jobs
from tests.timed import write_run

SIZE, STEPS, WORK = 12, 30, 0.02
PAIRS = [[rank, rank + 1] for rank in range(0, SIZE, 2)]


def skewed(host, time):
    return time * (1 + 2e-4 * host) + (0, 40, -7)[host]


def data_parallel(rank, extra):
    for step in range(STEPS):
        yield (WORK + extra(step),)
        yield ("all_reduce", 0)


def subgroups(rank, extra):
    for step in range(STEPS):
        yield (WORK + extra(step),)
        yield ("all_reduce", 1 + rank // 2)
        yield (2 * WORK,)
        yield ("all_reduce", 0)


def pipeline(rank, extra):
    for step in range(4 * STEPS):
        if rank:
            yield ("recv", rank - 1)
        yield (WORK + extra(step),)
        if rank < SIZE - 1:
            yield ("send", rank + 1)


def pipeline_and_barrier(rank, extra):
    for step in range(STEPS):
        yield from [("recv", rank - 1)] * (rank > 0)
        yield (WORK / 4 + extra(step),)
        yield from [("send", rank + 1)] * (rank < SIZE - 1)
    yield ("all_reduce", 0)


def relay(rank, extra):
    for step in range(STEPS):
        if rank:
            yield ("recv", rank - 1)
        yield (WORK / 4 + extra(step),)
        if rank < SIZE - 1:
            yield ("send", rank + 1)
        yield ("all_reduce", 0)


def halo(rank, extra):
    for step in range(2 * STEPS):
        yield (WORK + extra(step),)
        for op in ("irecv", "isend"):
            yield from ((op, (rank + way) % SIZE) for way in (-1, 1))
        yield ("wait",)


def broadcasts(rank, extra):
    for step in range(STEPS):
        yield (WORK + extra(step),)
        yield ("broadcast", 0)
        yield ("all_reduce", 0)


PROGRAMS = [data_parallel, subgroups, pipeline, pipeline_and_barrier, relay, halo, broadcasts]
SETTINGS = {"plain": {}, "unchecked and skewed": {"check": False, "clock": skewed}, "wrapped": {"ring": 50}}
SETTINGS["wrapped, without totals"] = {"ring": 50, "totals": False}


def timed(folder, program, extra, size=SIZE, **settings):
    """`extra(rank, step)` is added to a step's work."""
    groups = PAIRS if program is subgroups else []
    write_run(folder, size, lambda rank: program(rank, lambda step: extra(rank, step)), groups, **settings)
    return time_run(open_run(folder)[1])


def named(timing):
    return [straggler.rank for straggler in find_all_stragglers(find_profile(timing))]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("slow", [[], [0], [7]], ids=str)
def test_the_root_is_named_and_no_victim(tmp_path, program, settings, slow):
    assert named(timed(tmp_path, program, lambda rank, _: 0.015 * (rank in slow), jitter=0.05, **settings)) == slow


@pytest.mark.parametrize("size", [2, 3, 12])
def test_chance_names_nobody(tmp_path, size):
    for seed in range(5):
        unlucky = random.Random(seed).choices(range(size), k=STEPS)
        timing = timed(
            tmp_path / str(seed), data_parallel, lambda rank, step, by=unlucky: 0.05 * (by[step] == rank), size
        )
        assert named(timing) == [], seed


@pytest.mark.parametrize(
    ("extra", "size", "slow"),
    [
        (lambda rank, step: 0.01 * rank, 2, [1]),
        (lambda rank, step: 0.01 * (4 <= rank < 8), 12, [4, 5, 6, 7]),
        (lambda rank, step: 2.0 * (rank == 3 and step == 0), 4, [3]),
        (lambda rank, step: 0.1 * (rank == 3 and step == 0), 4, []),
        (lambda rank, step: 0.03 * (rank == 2 and step % 2), 4, [2]),
        (lambda rank, step: 0.4 * (rank == 3 and step == 0) + 0.01 * (rank == 1), 4, [1]),
        (lambda rank, step: 0.3 * (step % 5 == 0) + 0.01 * (rank == 1), 4, [1]),
    ],
    ids=[
        "of two",
        "a whole host",
        "one long pause",
        "a hiccup",
        "every other step",
        "beside a hiccup",
        "beside pauses",
    ],
)
def test_kinds_of_slowness(tmp_path, extra, size, slow):
    assert sorted(named(timed(tmp_path, data_parallel, extra, size, jitter=0.005))) == slow


def test_a_busy_rank_that_nobody_waits_for(tmp_path):
    def program(rank, extra):
        for _ in range(STEPS):
            yield (WORK * (1 + (rank >= 10)),)
            yield ("all_reduce", 1 + rank // 2)

    write_run(tmp_path, SIZE, lambda rank: program(rank, None), PAIRS)
    assert named(time_run(open_run(tmp_path)[1])) == []


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("program", PROGRAMS)
def test_skew_changes_no_wait(tmp_path, program, check):
    plain, off = (
        timed(tmp_path / name, program, lambda rank, _: 0.015 * (rank == 5), check=check, clock=clock, jitter=0.05)
        for name, clock in (("plain", None), ("off", skewed))
    )
    assert plain.waited.max() > 0.01
    np.testing.assert_allclose(off.waited, plain.waited, atol=0.002)


def test_ranks_with_one_host_name_and_different_clocks(tmp_path):
    timing = timed(tmp_path, data_parallel, lambda rank, _: 0.015 * (rank == 9), clock=skewed, host="localhost")
    assert set(timing.table.rank[timing.cause[timing.cause >= 0]]) == {9}


def test_the_table_of_call_sites(tmp_path):
    timing = timed(tmp_path, subgroups, lambda rank, _: 0.015 * (rank == 5), jitter=0.002)
    profile = find_profile(timing)
    note_lateness(timing, profile.sites, profile.site_of_call, {})
    pairs, world = sorted(profile.sites, key=lambda site: site.frame["line"])
    assert (pairs.calls, pairs.ranks, pairs.size) == (SIZE * STEPS, SIZE, SIZE * STEPS * 65536 * 4)
    assert pairs.last == (5, STEPS, len(PAIRS) * STEPS) and world.last[0] in (4, 5)
    assert pairs.waited == pytest.approx(0.015 * STEPS, rel=0.05)
    assert world.waited == pytest.approx(0.015 * STEPS * (SIZE - 2), rel=0.05)


def test_analyze_says_it_in_a_few_lines_and_in_json(tmp_path, capsys):
    timed(tmp_path / "run", subgroups, lambda rank, _: 0.015 * (rank == 5), clock=skewed)
    where = f"test_stragglers.py:{subgroups.__code__.co_firstlineno + 3}"
    assert main(["analyze", str(tmp_path / "run")]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "No fault found.",
        "Ranks waited for each other for 18% of 2.2 s. With even work it could take 1.8 s, 1.2 times as fast.",
        "Straggler: rank 5. Costs 450 ms, 20% of the time.",
        "  rank 5 (node1): 450 ms longer between calls than the median rank; "
        f"last in 30 of 30 calls of all_reduce at {where}",
        "  next: see what that rank does before that line. If its work is the same as the others', suspect its host.",
    ]
    # PyTorch's format carries each host's wall clock, which is off too.
    assert main(["export", str(tmp_path / "run"), "--format", "torch", "-o", str(tmp_path / "dumps")]) == 0
    for source in ("run", "dumps"):
        capsys.readouterr()
        assert main(["analyze", str(tmp_path / source), "--json"]) == 0
        expected = {"rank": 5, "seconds": pytest.approx(0.45, rel=0.05), "op": "all_reduce", "where": where}
        assert json.loads(capsys.readouterr().out)["stragglers"] == [expected]


def test_dumps_without_times_say_so(capsys):
    assert main(["analyze", str(jobs.ROOT / "tests" / "samples" / "gloo" / "healthy_p2p")]) == 0
    assert "Stragglers are not known: the dumps do not say when calls ended." in capsys.readouterr().out
