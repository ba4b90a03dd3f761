"""Suspicions, guards and checks under `refcomm run`."""

from pathlib import Path

import pytest

from tests import jobs

PROGRAMS = Path(__file__).with_name("programs.py")


def at(mark):
    return jobs.marked_line(PROGRAMS, mark)


def run(name, folder, *options, ranks=3):
    return jobs.run(ranks, ["-m", "refcomm", "run", *options, PROGRAMS, name], folder)


@pytest.mark.parametrize(
    ("name", "mark", "field", "text"),
    [
        ("swapped_once_in_a_long_run", "early", "line", "collective #6001"),
        ("declared_double", "declared", "dtype", "int64 as float64"),
        ("fortran_block", "block", "order", "Fortran-ordered array of shape [2, 3]"),
        ("fortran_on_the_root", "root", "order", "rank 0 sent a Fortran"),
        ("fortran_message", "message", "order", "rank 1 received it"),
        ("reads_past_the_allocation", "reads", "bounds", "8 bytes past the end of its allocation"),
        ("writes_past_the_view", "view", "view", "80 bytes past the end of its buffer"),
        ("two_arrays_by_their_addresses", "addresses", "bounds", "of its allocation"),
        ("offers_too_much_room", "room", "bounds", "past the end of its allocation"),
        ("puts_another_type", "accumulate", "dtype", "holds float64"),
    ],
)
def test_a_suspicion_is_said_once_and_changes_nothing(name, mark, field, text, tmp_path):
    job = run(name, tmp_path)
    assert job.status == 0 and job.output.count("refcomm: ") == 1, job.output
    assert text in job.output and at(mark) in job.output, job.output
    report = jobs.analyze(tmp_path / "refcomm-runs")
    assert not report["findings"] and [warning["field"] for warning in report["warnings"]] == [field]
    assert at(mark) in report["warnings"][0]["where"].values()


@pytest.mark.parametrize(
    ("name", "check", "mark", "kind", "culprits", "text"),
    [
        ("writes_past_the_allocation", "", "allocation", "misuse", [0], "8 bytes past the end of its allocation"),
        ("receives_too_much", "", "room", "misuse", [1], "BufferMisuseError"),
        ("receives_too_much_later", "", "room", "misuse", [1], "BufferMisuseError"),
        ("puts_past_the_window", "", "put", "misuse", [0], "window of rank 1: it reaches bytes 16 to 40 of 32"),
        ("reads_too_much_of_a_file", "", "file", "misuse", [2], "File.Read_at"),
        pytest.param(
            *("nan_in_a_persistent_collective", "finite", "init", "nonfinite", [2], "a NaN at element 1"),
            marks=pytest.mark.mpi_4,
        ),
        ("shifts_in_one_array", "buffers", "shift", "misuse", [2], "that its pending Sendrecv"),
        ("swapped_callers", "lines", "caller", "mismatch", [2], "no rank has made the call"),
        ("fortran_message", "buffers", "message", "misuse", [0], "BufferMisuseError"),
        ("puts_another_type", "buffers", "accumulate", "misuse", [0], "holds float64"),
        ("changes_a_persistent_send", "buffers", "persistent", "misuse", [0], "had its buffer changed"),
        ("changes_a_sent_column", "buffers", "column", "misuse", [0], "had its buffer changed"),
        (
            "nan_in_a_matrix",
            "finite",
            "nan",
            "nonfinite",
            [2],
            "Iallreduce #4 on group 0 (3 ranks).\n  rank 2: a NaN at element [2, 1]",
        ),
        ("nan_in_an_object", "finite", "object", "nonfinite", [2], "NonFiniteError"),
        ("overflow", "finite", "overflow", "nonfinite", [], "overflowed"),
    ],
)
@pytest.mark.each_mpi
def test_the_job_is_ended(name, check, mark, kind, culprits, text, tmp_path):
    job = run(name, tmp_path, "--verify", check)
    assert jobs.findings_of(job, text, at(mark)) == [(kind, culprits)], job.output


def test_a_hang_says_where_the_lines_parted_long_before(tmp_path):
    job = run("skipped_long_ago", tmp_path)
    parted = f"first parted at #21: ranks 0-1 at {at('skipped')}, rank 2 at {at('next')}"
    assert jobs.findings_of(job, parted, "rank 2 is a call behind") == [("exited", [2])]


def test_a_dropped_request_keeps_its_buffer(tmp_path):
    job = run("dropped_requests", tmp_path, ranks=2)
    assert job.status == 0 and "has kept their buffers alive" in job.output, job.output


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("look_alikes", ""),
        ("look_alikes", "all"),
        ("fixed_roles", ""),
        ("requests_that_leave_mpi4pys_sight", ""),
        ("declared_double", "none"),
    ],
)
def test_silent(name, check, tmp_path):
    job = run(name, tmp_path, "--verify", check)
    assert job.status == 0 and "refcomm" not in job.output, job.output
    assert not (tmp_path / "refcomm-runs").exists()


@pytest.mark.parametrize("words", ["finit", "none,lines"])
def test_an_unknown_check_is_refused(words):
    done = jobs.refcomm_command("run", "--verify", words, PROGRAMS)
    assert done.returncode == 2 and "--verify: expected some of lines, buffers" in done.stderr
