"""The record format, and what `refcomm analyze` makes of files that are not as they should be."""

import errno
import gzip
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tarfile

import pytest

from refcomm.analysis.diagnosis import diagnose
from refcomm.cli import main
from refcomm.records import layout
from refcomm.records.flight_recorder import to_dump
from refcomm.records.model import Run
from refcomm.records.reader import read_file
from tests import generator, jobs
from tests.simulation import enter, new_tracker, simulate

BUSY = 4


@pytest.fixture
def run(tmp_path):
    """A hung run, and its culprit."""
    program = generator.generate(BUSY, 5)
    program.ring = 16
    simulate(program, tmp_path / "run", 0)
    return tmp_path / "run", program.culprits[0]


@pytest.fixture
def analyze(capsys):
    def call(path):
        status = main(["analyze", str(path), "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else err

    return call


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def unpack_sample(version, tmp_path):
    with tarfile.open(jobs.ROOT / "tests" / "samples" / f"format-{version}.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())


def test_a_stored_run_of_a_watched_pytorch_job_opens_whole(tmp_path, analyze):
    unpack_sample("1.3", tmp_path)
    status, report = analyze(tmp_path)
    assert (status, report["world_size"], report["calls"], report["notes"]) == (1, 3, 17, [])
    (finding,) = report["findings"]
    assert [finding[key] for key in ("kind", "culprits", "waiting")] == ["exited", [1], [0, 2]]


def test_a_stored_run_with_a_compiled_library_and_a_window_opens_whole(tmp_path, analyze):
    unpack_sample("1.4", tmp_path)
    status, report = analyze(tmp_path)
    assert (status, report["world_size"], report["calls"], report["notes"]) == (1, 3, 10, [])
    (finding,) = report["findings"]
    assert [finding[key] for key in ("kind", "culprits", "waiting")] == ["deadlock", [0, 1], [2]]
    calls = [call for rank in (0, 1) for call in read_file(tmp_path / f"rank-{rank}.rec").calls if call.is_open]
    assert [(call.op, call.spec.lock, call.site.get("library"), call.site.get("holds_gil")) for call in calls] == [
        ("Win.Lock", "exclusive", None, None),
        ("Allreduce", None, "libsolver, MPI_Allreduce", True),
        ("Win.Lock", "exclusive", None, None),
    ]


def test_a_stored_run_with_a_suspicion_and_a_nan_opens_whole(tmp_path, analyze):
    unpack_sample("1.5", tmp_path)
    status, report = analyze(tmp_path)
    assert (status, report["world_size"], report["notes"]) == (1, 3, [])
    assert [(finding["kind"], finding["culprits"]) for finding in report["findings"]] == [("nonfinite", [1])]
    # The swap has left the ring, and is found in the pages of lines.
    warnings = {warning["field"]: warning for warning in report["warnings"]}
    assert set(warnings) == {"dtype", "line"} and warnings["line"]["collective_seq_id"] == 2


def test_a_stored_run_with_totals_and_samples_opens_whole(tmp_path, analyze):
    unpack_sample("1.6", tmp_path)
    status, report = analyze(tmp_path)
    assert (status, report["notes"], report["time"]["whole_run"]) == (0, [], True)
    assert [(cause["kind"], cause["ranks"]) for cause in report["causes"]] == [("imbalance", [0, 1]), ("memory", [1])]
    assert [(line["where"], line["calls"], line["bytes"]) for line in report["lines"]] == [("train.py:10", 80, 5120)]


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
def test_a_stored_run_opens_whole(version, tmp_path, analyze):
    unpack_sample(version, tmp_path)
    status, report = analyze(tmp_path)
    assert (status, report["world_size"], report["calls"], report["notes"]) == (1, 4, 13, [])
    (finding,) = report["findings"]
    assert [finding[key] for key in ("kind", "culprits", "waiting", "group")] == ["missing", [3], [0, 1, 2], "2"]
    entries = to_dump(read_file(tmp_path / "rank-0.rec"))["entries"]
    assert [entry["profiling_name"] for entry in entries] == ["mpi:new_group"] * 2 + ["mpi:all_reduce", "mpi:barrier"]
    assert (entries[2]["input_sizes"], entries[2]["frames"][0]["name"]) == ([[4]], "step")


def test_a_live_record_is_read_only_so_that_nobody_truncates_it(tmp_path):
    writer = new_tracker(tmp_path, 0, 1).writer
    assert not writer.path.stat().st_mode & 0o222
    writer.close()
    assert writer.path.stat().st_mode & 0o200


def test_it_prints_in_an_ascii_locale(tmp_path):
    tracker = new_tracker(tmp_path, 0, 1)
    tracker.open_group("0", "default_pg", [0], 1.0)
    tracker.note(ending={"how": "raised", "error": "KeyError: 'größe'", "where": "données.py:1"})
    ascii_only = jobs.environment(LC_ALL="C", PYTHONCOERCECLOCALE=0, PYTHONUTF8=0)
    done = subprocess.run([sys.executable, "-m", "refcomm", "analyze", tmp_path], env=ascii_only, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"") and rb"gr\xf6\xdfe" in done.stdout


@pytest.mark.extended
def test_a_small_gzip_that_unpacks_to_too_much_is_refused(tmp_path):
    with gzip.open(tmp_path / "trace_0.json.gz", "wb", 1) as file:
        file.writelines([b'{"version": "2.10", "entries": [', *[b"{}," * (1 << 20)] * 80, b"{}]}"])
    command = ["sh", "-c", 'ulimit -v 2000000 && exec "$@"', "sh", sys.executable, "-m", "refcomm", "analyze", tmp_path]
    done = subprocess.run(command, env=jobs.environment(), capture_output=True, text=True)
    assert done.returncode == 2 and "need more memory than is allowed" in done.stderr, done.stderr


def test_it_needs_no_mpi(run):
    program = "import sys; sys.modules['mpi4py'] = None; from refcomm.cli import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run(
        [sys.executable, "-c", program, "analyze", run[0].parent],
        env=jobs.environment(),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, "") and f"for rank {run[1]}." in done.stdout


@pytest.mark.parametrize("name", ["absent", "empty", "file", "junk"])
def test_input_that_cannot_be_read(tmp_path, analyze, name):
    for folder in ("empty", "junk"):
        (tmp_path / folder).mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "junk" / "rank-0.rec").write_text("not a record")
    status, message = analyze(tmp_path / name)
    assert status == 2 and name in message


def test_foreign_files_and_copies_are_set_aside(run, analyze, tmp_path):
    folder, culprit = run
    new_tracker(tmp_path / "other", 1, 2, run_id="other").writer.close()
    shutil.copy(tmp_path / "other" / "rank-1.rec", folder / "stray.rec")
    shutil.copy(folder / "rank-0.rec", folder / "rank-0 (copy).rec")
    (folder / "._rank-0.rec").write_bytes(b"\0\5\26\7")
    (folder / "notes.txt").touch()
    _, report = analyze(folder)
    assert [finding["culprits"] for finding in report["findings"]] == [[culprit]]
    assert len(report["notes"]) == 3 and "another run" in str(report["notes"])


def test_a_newer_minor_version_is_read_and_a_newer_major_is_named(run, analyze):
    folder, culprit = run
    paths = sorted(folder.iterdir())
    for path in paths:
        patch(path, 12, struct.pack("<I", 7))
    assert analyze(folder)[1]["findings"][0]["culprits"] == [culprit]
    for path in paths:
        patch(path, 8, struct.pack("<I", 2))
    status, message = analyze(folder)
    assert status == 2 and "format version 2.7" in message


def test_a_half_written_entry_is_left_out(tmp_path):
    tracker = new_tracker(tmp_path, 0, 1)
    world = tracker.open_group("0", "default_pg", [0], 1.0)
    for _ in range(3):
        tracker.end(enter(tracker, world, "barrier"))
    tracker.writer.words[tracker._cursor - 1] = 0
    record = read_file(tracker.writer.path)
    assert [call.collective_seq for call in record.calls] == [1, 2]
    assert record.damage == ["1 half-written entry was left out"]


def test_the_file_is_bounded_and_open_calls_outnumbering_the_ring_are_kept(tmp_path):
    tracker = new_tracker(tmp_path, 0, 2, ring=4)
    size, world = tracker.writer.path.stat().st_size, tracker.open_group("0", "default_pg", [0, 1], 1.0)
    entries = [enter(tracker, world, "recv", peer=1, tag=tag) for tag in range(6)]
    for tag in range(10_000):
        tracker.end(enter(tracker, world, "send", length=tag, peer=1, tag=tag))
    record = tracker.read(whole=False)
    assert [(call.op, call.tag) for call in record.calls if call.is_open] == [("recv", tag) for tag in range(6)]
    assert sum(sent for sent, _ in record.channels["0", 1].values()) == 10_000
    for entry in entries:
        tracker.end(entry)
    assert not tracker.open_entries() and tracker.writer.path.stat().st_size == size


def test_a_full_disk_leaves_the_record_in_memory(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    tracker = new_tracker(tmp_path, 0, 1)
    enter(tracker, tracker.open_group("0", "default_pg", [0], 1.0), "barrier")
    assert "No space left" in tracker.writer.problem and not list(tmp_path.iterdir())
    assert tracker.read(whole=True).calls_made == 1


@pytest.mark.parametrize("age", [0, 8])
@pytest.mark.parametrize("damage", ["site is a spec", "spec is a site", "nowhere", "torn", "no filename", "no JSON"])
def test_a_damaged_text_is_noted(tmp_path, analyze, damage, age):
    """The last few calls are decoded as the file is read, and older ones only when they are needed."""
    tracker = new_tracker(tmp_path, 0, 1)
    world, writer = tracker.open_group("0", "default_pg", [0], 1.0), tracker.writer
    tracker.end(enter(tracker, world, "all_reduce"))
    for _ in range(age):
        tracker.end(enter(tracker, world, "barrier"))
    tracker.note(ending={"how": "finished"})
    spec, site = (tracker._first + word for word in (layout.SPEC_WORD, layout.SITE_WORD))
    if damage == "torn":
        writer.octets[writer.sections["texts"][0] + writer.words[spec] + layout.FRAME.size] = 0
    elif damage == "spec is a site":
        writer.words[spec] = writer.words[site]
    else:
        writer.words[site] = {
            "site is a spec": writer.words[spec],
            "nowhere": 3,
            "no filename": writer.add_text(b'{"line":1}'),
            "no JSON": writer.add_text(b"{"),
        }[damage]
    status, report = analyze(tmp_path)
    assert (status, report["notes"]) == (0, ["rank 0: the lines or arguments of some calls are damaged"])


def test_a_text_that_the_ring_has_overwritten_is_no_damage(tmp_path):
    tracker = new_tracker(tmp_path, 0, 1)
    tracker.end(enter(tracker, tracker.open_group("0", "default_pg", [0], 1.0), "barrier"))
    for _ in range(tracker.writer.sections["texts"][1] // 1000):
        tracker.writer.add_text(b" " * 1000)
    record = read_file(tracker.writer.path)
    assert (record.calls[0].site, record.damage) == ({}, [])


def test_ranks_that_pytorch_failed_are_not_blamed_when_the_culprits_record_is_lost(tmp_path, analyze):
    unpack_sample("1.3", tmp_path)
    (tmp_path / "rank-1.rec").unlink()
    [finding] = analyze(tmp_path)[1]["findings"]
    assert (finding["kind"], finding["culprits"]) == ("exited", [1])
    records = {record.rank: record for record in map(read_file, tmp_path.glob("*.rec"))}
    for record in records.values():
        record.state.pop("verdicts", None)
    [without_the_verdict] = diagnose(Run(3, records, over=True))
    assert (without_the_verdict.kind, without_the_verdict.culprits) == ("unknown", [])
    assert "PyTorch failed a call of ranks 0,2, and there is no whole record of rank 1." in without_the_verdict.message


@pytest.mark.parametrize("version", ["1.2", "1.3", "1.4", "1.5", "1.6"])
def test_fuzzed_files_never_crash_the_reader(version, tmp_path, analyze):
    """On stored runs, whose bytes are always the same, so that it cannot fail by chance."""
    unpack_sample(version, tmp_path)
    originals = {path: path.read_bytes() for path in sorted(tmp_path.glob("*.rec"))}
    findings = analyze(tmp_path)[1]["findings"]
    culprits = {rank for finding in findings for rank in finding["culprits"]}
    header = originals[tmp_path / "rank-0.rec"][layout.IDENTITY_AT + layout.FRAME.size : layout.HEADER_BYTES]
    sections = json.loads(header.rstrip(b"\0"))["sections"]
    starts = [0, *(offset + half for offset, size in sections.values() for half in (0, size // 2))]
    # Entries have no checksum, so their damage goes furthest.
    starts += [sections["entries"][0]] * len(starts)
    draw = random.Random(0)
    for _ in range(120):
        path = draw.choice(list(originals))
        data, truncate = bytearray(originals[path]), draw.random() < 0.25
        for _ in range(draw.randint(1, 6)):
            offset = draw.choice(starts) + draw.randrange(draw.choice([64, 400, 2000]))
            if truncate:
                del data[offset:]
            else:
                noise = draw.choice([draw.randbytes(1), draw.randbytes(8), b"\xff" * 8, bytes(8), b"\x7f" * 16])
                data[offset : offset + len(noise)] = noise
        path.write_bytes(data)
        status, report = analyze(tmp_path)
        assert status in (0, 1)
        if truncate:
            damaged = int(path.stem.partition("-")[2])
            assert status == 1 or not findings
            assert all(set(finding["culprits"]) <= {*culprits, damaged} for finding in report["findings"])
        path.write_bytes(originals[path])
