"""`refcomm top`, on made-up runs that have ended."""

import os

import pytest

from refcomm.analysis.sources import open_run
from refcomm.cli import main
from refcomm.records import folder as folders
from refcomm.records import usage
from refcomm.tools.top import screen
from tests import jobs
from tests.timed import write_run
from tests.unit.test_records import unpack_sample
from tests.unit.test_report import hostile_run, slow_rank


@pytest.fixture
def top(capsys, monkeypatch):
    monkeypatch.setattr("shutil.get_terminal_size", lambda *_: os.terminal_size((80, 24)))

    def call(*arguments):
        assert main(["top", *map(str, arguments)]) == 0
        lines = capsys.readouterr().out.splitlines()
        assert len(lines) < 24 and max(map(len, lines)) <= 80
        return lines

    return call


def rows(lines):
    start = next(at for at, line in enumerate(lines) if line.startswith("RANKS"))
    return [line.split() for line in lines[start + 1 :]]


def test_a_straggler_has_a_row_of_its_own(tmp_path, top, monkeypatch):
    slow_rank(tmp_path / "run", ring=12)
    monkeypatch.setenv("REFCOMM_DIR", str(tmp_path))
    lines = top()
    assert lines[0].startswith("run: 8 ranks, 480 calls, ended")
    assert [(row[0], row[1], row[-3]) for row in rows(lines)] == [
        ("0-4,6-7", "finished", "21%"),
        ("5", "finished", "1%"),
    ]


@pytest.mark.extended
def test_a_hang_of_1024_ranks_fits_with_its_verdict_on_top(tmp_path, top):
    def program(rank):
        yield ("all_reduce", 0)
        yield (float("inf") if rank == 341 else 0.01,)
        yield ("all_reduce", 0)

    lines = top("--once", write_run(tmp_path, 1024, program, ring=4))
    assert lines[1].startswith("[missing] all_reduce #2") and "rank 341" in lines[1]
    assert [row[:2] for row in rows(lines)] == [["341", "terminated"], ["0-340,342-1023", "in"]]


def test_a_rank_that_hung_outside_its_calls_has_not_been_waiting(tmp_path, top):
    def program(rank):
        yield (0.01 * (rank == 0),)
        yield ("all_reduce", 0)
        yield (float("inf") if rank == 1 else 0.01,)
        yield ("all_reduce", 0)

    culprit, _ = rows(top("--once", write_run(tmp_path, 2, program, ring=4)))
    assert (culprit[0], culprit[-3]) == ("1", "0%")


@pytest.mark.parametrize(("width", "height"), [(80, 24), (40, 8), (200, 60), (1, 1)])
def test_unlike_ranks_fit_any_terminal(tmp_path, width, height):
    def program(rank):
        exec(f"{chr(10) * rank}def own(): yield ('all_reduce', 0)", found := {})
        return found["own"]()

    run = open_run(write_run(tmp_path, 100, program, ring=4))[1]
    for rank, record in run.records.items():
        record.usage = {"samples": usage.pack([usage.Sample(1, 10**8 * (1 + 30 * (rank == 77)), 0, 0, 0)], 0)}
    lines = screen("run", run, [], width, height)
    assert len(lines) <= height and max(map(len, lines)) <= width
    if width >= 80:
        assert [(row[0], row[-2]) for row in rows(lines)] == [("0-76,78-99", "100"), ("77", "3100")]


def test_the_users_text_stays_text(tmp_path, top):
    assert "\x1b" not in "".join(top(hostile_run(tmp_path / "\x1b[2Jrun")))


def test_old_records_and_dumps(tmp_path, top):
    unpack_sample("1.0", tmp_path)
    assert rows(top(tmp_path))[0][0] == "3"
    assert top(jobs.ROOT / "tests" / "samples" / "gloo" / "subgroup_hang")[1].startswith("[")


def test_a_path_without_a_run(tmp_path, capsys):
    assert main(["top", str(tmp_path / "nothing")]) == 2 and "no such folder" in capsys.readouterr().err


def test_a_run_on_another_host_is_waited_for_only_once(tmp_path, monkeypatch):
    record = open_run(slow_rank(tmp_path, 2, 1))[1].records[0]
    record.identity["start_time"] = 2**62
    waits, now, pulse = [], [100.0], folders.Pulse()
    monkeypatch.setattr(folders, "_moves", lambda *_: not waits.append(1))
    monkeypatch.setattr(folders.time, "monotonic", lambda: now[0])
    beats = []
    for later, moved in ((0, 0), (1, 0), (5, 1), (5, 0), (5, 0)):
        now[0], record.heartbeat = now[0] + later, record.heartbeat + moved
        beats.append(pulse.still_beats([record], {0: tmp_path}))
    assert (beats, waits) == ([True, True, True, True, False], [1])
