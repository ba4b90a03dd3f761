"""What keeps a large run cheap must not change what is found in it."""

import io
import os
import pickle
import sys
import time

import numpy as np
import pytest

from refcomm.analysis.diagnosis import diagnose, suspicions
from refcomm.cli import _progress, main
from refcomm.records import bulk_reader, layout, torch_export
from refcomm.records.folder import UnreadableRun, load_run, record_path
from refcomm.records.lines import EXEMPT, PageReader, pages_in
from refcomm.records.packed import PackedEntries
from refcomm.records.reader import Reader
from tests.simulation import enter, new_tracker

SIZE = 40


def write_run(folder, play, size=SIZE, ring=2000):
    epoch = time.monotonic_ns()
    for rank in range(size):
        tracker = new_tracker(folder, rank, size, ring, epoch=epoch)
        world = tracker.open_group("0", "default_pg", range(size), 1800.0)
        play(rank, tracker, world)
        tracker.note(ending={"how": "finished"})
        tracker.writer.close()
    return folder


def steps(rank, tracker, world):
    for step in range(20):
        tracker.end(enter(tracker, world, "all_reduce", 2 if (rank, step) == (33, 7) else 1))


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(bulk_reader, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(torch_export, "_WORTH_WORKERS", 0)


@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize("span", [1, 256, 257, 65_536, 65_537, 1 << 32])
@pytest.mark.parametrize("base", [0, -3, (1 << 31) - 2])
def test_packing_loses_nothing(count, span, base):
    words = np.random.default_rng(0).integers(span, size=(count, 30))
    words[:1], words[-1:] = 0, span - 1
    rows = (words + base).astype("<i4").view(layout.ENTRY)[:, 0]
    packed = PackedEntries(rows)
    assert packed.take(np.arange(count)[::-1]).tobytes() == rows[::-1].tobytes()
    for field in layout.ENTRY.names:
        assert packed[field].dtype == rows[field].dtype and np.array_equal(packed[field], rows[field])


def test_a_key_tells_apart_only_its_fields():
    rows = np.zeros(5, layout.ENTRY)
    rows["fingerprint"] = range(5)
    shifted, later = rows.copy(), rows.copy()
    shifted["fingerprint"] += 1 << 40
    later["created"] = 9
    same, *others = (PackedEntries(one).key("fingerprint") for one in (later, shifted, rows[:4], rows[::-1]))
    assert PackedEntries(rows).key("fingerprint") == same and same not in others


def test_workers_read_the_same_run(tmp_path, workers):
    record_path(write_run(tmp_path, steps), 3).write_bytes(b"")
    alone, together = load_run(tmp_path), load_run(tmp_path, may_fork=True)
    assert together.notes == alone.notes == ["skipped rank-3.rec: the file is empty", "no record of rank 3"]
    for rank, record in together.records.items():
        assert record.to_json() == alone.records[rank].to_json()
        assert record.entries.tobytes() == alone.records[rank].entries.tobytes()
    assert len({id(record.groups["0"].ranks) for record in together.records.values()}) == 1
    (finding,) = diagnose(together)
    assert (finding.kind, finding.culprits, finding.collective_seq_id) == ("mismatch", [33], 8)


def test_a_killed_worker_is_an_error(tmp_path, workers, monkeypatch, capsys):
    write_run(tmp_path, steps)
    monkeypatch.setattr(torch_export, "_dump", lambda *_: os._exit(1))
    assert main(["export", str(tmp_path), "--format", "torch", "-o", str(tmp_path / "out")]) == 2
    assert "wrote the dumps was killed" in capsys.readouterr().err
    monkeypatch.setattr(bulk_reader, "read_file", lambda _: os._exit(1))
    with pytest.raises(UnreadableRun, match="read the records was killed"):
        load_run(tmp_path, may_fork=True)


def test_ranks_with_like_rings_keep_their_own_lines(tmp_path):
    def play(rank, tracker, world):
        for op in ("all_reduce", "broadcast"):
            if rank == 2:
                tracker.end(enter(tracker, world, op))
            else:
                tracker.end(enter(tracker, world, op))

    records, reader = load_run(write_run(tmp_path, play, 4)).records.values(), PageReader("0")
    pages = [reader.read(record) for record in records]
    assert pages == [pages_in(record, "0") for record in records]
    assert pages[0] == pages[1] == pages[3] != pages[2]
    assert [line.startswith(EXEMPT) for line in pages[2][0].lines] == [False, True]


def test_comparing_lines_decodes_few_calls(tmp_path, monkeypatch):
    decoded, decode = [], Reader.decode
    monkeypatch.setattr(Reader, "decode", lambda reader, row: decoded.append(row) or decode(reader, row))
    run = load_run(write_run(tmp_path, steps))
    decoded.clear()
    assert not suspicions(run) and len(decoded) < 2 * SIZE


def test_workers_write_the_same_dumps(tmp_path, request, capsys):
    def export(name):
        assert main(["export", str(tmp_path / "run"), "--format", "torch", "-o", str(tmp_path / name)]) == 0
        return [pickle.loads((tmp_path / name / f"trace_{rank}").read_bytes()) for rank in range(SIZE)]

    write_run(tmp_path / "run", steps, ring=16)
    alone = export("alone")
    request.getfixturevalue("workers")
    assert export("together") == alone and len(alone[0]["entries"]) == 16


@pytest.mark.parametrize(
    ("terminal", "times", "shown"),
    [
        (False, [0.5, 1, 1.5, 9], ""),
        (False, [3, 4, 9, 10], "step: 1/4\nstep: 3/4\nstep: 4/4\n"),
        (True, [0.1, 0.1, 0.1, 0.1], ""),
        (True, [0.1, 0.3, 0.4, 0.4], "\rstep: 2/4\rstep: 4/4\r\033[K"),
    ],
)
def test_progress(monkeypatch, terminal, times, shown):
    stream, now = io.StringIO(), [0.0]
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "monotonic", lambda: now[0])
    with _progress.Progress("step") as progress:
        for done, now[0] in enumerate(times, 1):
            progress(done, len(times))
    assert stream.getvalue() == shown


def test_a_long_export_shows_progress_in_a_log(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_IN_A_LOG", (0.0, 0.0))
    assert main(["export", str(write_run(tmp_path, steps)), "--format", "torch", "-o", str(tmp_path / "out")]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert "reading records: 40/40" in lines and lines[-2:] == ["writing dumps: 32/40", "writing dumps: 40/40"]
