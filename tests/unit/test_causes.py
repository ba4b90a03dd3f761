"""Why a run is slow, on programs played in made-up time and on made-up samples."""

import json
import random

import numpy as np
import pytest

from refcomm.analysis.memory import find_growth
from refcomm.analysis.sources import open_run
from refcomm.analysis.timing.lateness import time_run
from refcomm.analysis.timing.profile import find_profile
from refcomm.analysis.timing.summary import summarize
from refcomm.records import layout, usage
from tests.timed import write_run
from tests.unit.test_report import report
from tests.unit.test_stragglers import PAIRS, PROGRAMS, SIZE, STEPS, WORK, data_parallel, halo, skewed, subgroups

RINGS = pytest.mark.parametrize("ring", [2000, 12])


def play(folder, program, extra=lambda rank, step: 0, size=SIZE, **settings):
    groups = PAIRS if program is subgroups else []
    write_run(folder, size, lambda rank: program(rank, lambda step: extra(rank, step)), groups, **settings)
    return open_run(folder)[1]


def explain(run):
    return summarize(find_profile(time_run(run)))


def kinds(summary):
    return [cause.kind for cause in summary.causes]


def line(program, offset):
    return f"{program.__code__.co_filename.rpartition('/')[2]}:{program.__code__.co_firstlineno + offset}"


def sample(run, seconds, processors=lambda rank: "0-63", running=lambda rank: 1.0, ready=lambda rank: 0.0):
    """Give each rank samples, in which it has run and been ready for these shares of the time."""
    for rank, record in run.records.items():
        shares = (1, 0, running(rank), running(rank), ready(rank))
        samples = [usage.Sample(*(int(share * seconds * 1e9 * n / 20) for share in shares)) for n in range(21)]
        record.usage = {"processors": processors(rank), "samples": usage.pack(samples, 0)}
    return run


@RINGS
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_balanced_job_names_nothing(tmp_path, program, ring):
    assert kinds(explain(play(tmp_path, program, ring=ring, jitter=0.05, clock=skewed))) == []


@RINGS
@pytest.mark.parametrize("size", [2, 3, 12])
def test_ranks_that_take_turns(tmp_path, size, ring):
    summary = explain(play(tmp_path, data_parallel, lambda rank, step: 0.08 * (step % size == rank), size, ring=ring))
    (cause,) = summary.causes
    assert (cause.kind, cause.seconds) == ("imbalance", pytest.approx(0.08 * STEPS, rel=0.1))
    assert summary.gain == pytest.approx(0.08 * STEPS * (size - 1) / size, rel=0.1)
    assert summary.waiting == pytest.approx(0.8 * (size - 1) / size, rel=0.1) and "take turns" in cause.evidence[0]


@RINGS
def test_the_lines_between_which_the_work_is_uneven(tmp_path, ring):
    def program(rank, extra):
        for step in range(STEPS):
            # This varies more, and alike on all ranks.
            yield (0.2 * (step % 3 == 0),)
            yield ("all_reduce", 0)
            yield (extra(step),)
            yield ("isend", (rank + 1) % 4)
            yield ("recv", (rank - 1) % 4)
            yield ("all_reduce", 0)

    (cause,) = explain(play(tmp_path, program, lambda rank, step: 0.06 * (step % 4 == rank), 4, ring=ring)).causes
    assert cause.where == (line(program, 4), line(program, 6)) and len(cause.evidence) == 1


def test_a_wait_for_several_calls_at_once_counts_in_full(tmp_path):
    run = play(tmp_path, halo, lambda rank, step: 0.08 * (step % 3 == rank))
    timing = time_run(run)
    # As if the sends had been waited for too, from a moment earlier.
    sends = np.flatnonzero(timing.table.kind == layout.SEND)
    waits = np.flatnonzero(timing.table.kind == layout.RECV)
    for rank, record in run.records.items():
        entries, first = record.entries.copy(), timing.table.rows_of[rank].start
        own_sends, own_waits = (rows[timing.table.rank[rows] == rank] - first for rows in (sends, waits))
        entries["waited"][own_sends] = entries["created"][own_sends]
        entries["ended"][own_sends] = np.maximum(entries["ended"][own_sends], entries["ended"][own_waits])
        record.entries = entries
    waited = timing.per_rank(timing.waited).mean()
    assert explain(run).waiting == pytest.approx(waited / (timing.end - timing.start), rel=0.02)


def test_a_halo_exchange_in_which_half_the_ranks_have_more_to_do(tmp_path):
    (cause,) = explain(play(tmp_path, halo, lambda rank, step: 0.03 * (rank % 3 > 0))).causes
    assert cause.kind == "imbalance" and "is longest on ranks 1-2,4-5,7-8,10-11" in cause.evidence[0]


@pytest.mark.parametrize(
    ("extra", "kind"),
    [(lambda rank, step: 0.1 * (rank == 2), "straggler"), (lambda rank, step: 0.1 * (step % 4 == rank), "imbalance")],
)
@pytest.mark.parametrize("same_line", [True, False])
def test_a_cause_that_has_long_left_the_ring(tmp_path, extra, kind, same_line):
    def program(rank, extra):
        for step in range(STEPS + 100 * same_line):
            yield (WORK + extra(step) if step < STEPS else 1e-3,)
            yield ("all_reduce", 0)
        for _ in range(100):
            yield (1e-3,)
            yield ("all_reduce", 0)

    summary = explain(play(tmp_path / "new", program, extra, 4, ring=150 if same_line else 50))
    (cause,) = summary.causes
    assert (cause.kind, cause.where[-1]) == (kind, line(program, 3))
    assert cause.seconds == pytest.approx(0.1 * STEPS, rel=0.1) and summary.to_public_json()["time"]["whole_run"]
    old = explain(play(tmp_path / "old", program, extra, 4, ring=50, totals=False))
    assert kinds(old) == [] and "of the last" in old.headline


def test_a_rank_whose_turn_fills_the_ring_is_no_straggler(tmp_path):
    def program(rank, extra):
        for step in range(160):
            yield (WORK + 0.05 * (step // 20 % 4 == rank),)
            yield ("all_reduce", 0)

    assert kinds(explain(play(tmp_path, program, size=4, ring=16))) == ["imbalance"]


def test_two_hiccups_are_no_imbalance(tmp_path):
    extra = lambda rank, step: 0.3 * ((rank, step) in ((0, 5), (2, 11)))  # noqa: E731
    assert kinds(explain(play(tmp_path, data_parallel, extra, 4, jitter=0.05))) == []


def test_causes_come_costliest_first(tmp_path):
    def extra(rank, step):
        return 0.03 * (rank == 5) + 0.3 * (step % 2 == 0 and step // 2 % 4 == rank)

    assert kinds(explain(play(tmp_path, data_parallel, extra)))[0] == "imbalance"
    swapped = lambda rank, step: 0.1 * (rank == 5) + 0.2 * (step % 2 == 0 and step // 2 % 4 == rank)  # noqa: E731
    assert kinds(explain(play(tmp_path / "b", data_parallel, swapped))) == ["straggler", "imbalance"]


@pytest.mark.parametrize(("turns", "cost"), [(lambda rank: rank, 3.0), (lambda rank: 0, 1.0), ({1: 0}.get, 1.0)])
def test_garbage_collection_costs_more_where_ranks_collect_in_turn(tmp_path, turns, cost):
    run = play(tmp_path, data_parallel, lambda rank, step: 0.1 * (step % 3 == turns(rank)), 3)
    table = time_run(run).table
    for rank, record in run.records.items():
        ends = table.created[table.rows_of[rank]]
        long = [[end - 0.1, 0.1] for step, end in enumerate(ends) if step % 3 == turns(rank)]
        pauses = {"count": len(long), "seconds": len(long) / 10, "long_count": len(long), "long": long[-5:]}
        record.totals = json.dumps(json.loads(record.totals) | {"gc": pauses | {"long_seconds": len(long) / 10}})
    (cause,) = explain(run).causes
    assert (cause.kind, cause.seconds) == ("garbage_collection", pytest.approx(cost, rel=0.1))


def test_ranks_on_one_processor_are_no_stragglers(tmp_path):
    run = play(tmp_path, data_parallel, lambda rank, step: WORK * (rank < 2), 4)
    halves = lambda rank: 0.5 if rank < 2 else 0.0  # noqa: E731
    summary = explain(sample(run, 1.2, lambda rank: str(max(1, rank)), lambda rank: 1 - halves(rank), halves))
    (cause,) = summary.causes
    assert (cause.kind, cause.ranks, summary.stragglers) == ("shared_processor", [0, 1], [])
    assert cause.seconds == pytest.approx(WORK * STEPS, rel=0.1)


def test_another_programs_load_is_no_cause(tmp_path):
    draw = random.Random(0)
    run = play(tmp_path, data_parallel, lambda rank, step: 4 * WORK * draw.random(), 2)
    summary = explain(sample(run, 2.2, lambda rank: "0-1", lambda rank: 0.3, lambda rank: 0.7))
    assert kinds(summary) == [] and summary.waiting > 0.1 and "The host was busy" in summary.remark


def test_a_busy_host_hides_no_straggler_that_sleeps(tmp_path):
    run = play(tmp_path, data_parallel, lambda rank, step: WORK * (rank == 0), 3)
    assert kinds(explain(sample(run, 1.2, running=lambda rank: 0.05, ready=lambda rank: 0.55))) == ["straggler"]


@pytest.mark.parametrize(("work", "expected"), [(2e-6, ["tiny_calls"]), (2e-3, [])], ids=["a loop", "a manager"])
def test_many_tiny_calls(tmp_path, work, expected):
    def program(rank, extra):
        for _ in range(2000):
            yield (work * (rank == 1),)
            yield ("all_reduce", 0)

    assert [kind for kind in kinds(explain(play(tmp_path, program, size=2, length=1))) if "tiny" in kind] == expected


def test_a_suspension_is_nobodys_fault(tmp_path):
    run = play(tmp_path, data_parallel, lambda rank, step: 60.0 * ((rank, step) == (1, 10)), 3)
    for record in run.records.values():
        record.state["pauses"] = [[0.3e9, 60.2e9]]
    assert explain(run).lines() == ["Waiting is not known: the job was suspended for 60 s."]


@pytest.mark.parametrize(
    ("megabytes", "grows"),
    [
        (lambda t: 500 + 20 * t, True),
        (lambda t: 500 + 20 * t + 300 * (t % 2), True),
        (lambda t: 500 + 50 * max(0, t - 40), True),
        (lambda t: 500 + 100 * (t // 8), True),
        (lambda t: 500 + 100 * min(t, 20), False),
        (lambda t: 500 + 2000 * (t > 30), False),
        (lambda t: 500 + 2000 * (t > 58), False),
        (lambda t: 500 + 200 * (t % 7), False),
        (lambda t: 500 + t, False),
        (lambda t: 50_000 + 10 * t, False),
    ],
)
def test_growing_memory(megabytes, grows):
    assert bool(find_growth([(t, megabytes(t) * 1e6) for t in range(60)])) == grows


def test_samples_stay_few_and_even():
    series = usage.Series()
    for second in range(100_000):
        series.add(usage.Sample(second * 10**9, 0, 0, 0, 0))
    times = [one.time // 10**9 for one in usage.unpack(usage.pack(series.samples, 0))]
    assert len(times) < 70 and times[0] == 0 and times[-2:] == [99_998, 99_999]
    assert max(map(int.__sub__, times[1:], times)) < 100_000 / 12


@pytest.mark.parametrize(("extra", "tone"), [(0.0, "healthy"), (0.08, "slow")])
def test_the_page_is_green_only_if_little_is_waiting(tmp_path, extra, tone):
    play(tmp_path / "run", data_parallel, lambda rank, step: extra * (step % 4 == rank), 4, ring=12)
    page = report(tmp_path / "run")
    assert {about["class"] for _, about in page.elements if about.get("class", "").startswith("card")} == {
        f"card {tone}"
    }
    assert ("Imbalance" in page.text("verdict")) == bool(extra) and str(4 * STEPS) in page.texts["sites"]["td"]
