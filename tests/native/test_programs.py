"""Real jobs on a compiled library. Without --timeout, one that refcomm ends has had a proof."""

from pathlib import Path

import pytest

from tests import jobs
from tests.native.conftest import mpicc

PROGRAMS = Path(__file__).with_name("programs.py")


def at(mark):
    return jobs.marked_line(PROGRAMS, mark)


def alarms(job):
    """The warnings of a job that has ended well, with the right sum on both ranks."""
    assert job.wait().status == 0 and job.output.count("sum 4") == 2, job.output
    return [line for line in job.output.splitlines() if line.startswith("refcomm:")]


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("library_starts_mpi", 4),
        ("changes_a_function_pointer", 2),
        ("frames_are_kept_at_exit", 2),
        ("library_finalizes_mpi", 2),
        ("errors_reach_the_library", 2),
        ("every_way_into_mpi", 10),
        ("other_threads_go_on", 4),
        ("loads_a_plugin_beside_a_thread", 4),
        ("handlers_and_finalizers_stay_out", 32),
    ],
)
def test_a_correct_program_is_tracked_and_sees_no_difference(start, tmp_path, name, calls):
    job = start(name, 2, REFCOMM_DIR=tmp_path / "records")
    assert alarms(job) == []
    report = jobs.analyze(tmp_path / "records")
    assert report["findings"] == [] and calls <= report["calls"] <= calls + 1
    if name == "library_starts_mpi":
        assert job.output.count("finalized") == 2 and "mpi4py raises" in job.output


def test_errors_stay_fatal_for_a_library_that_has_started_mpi(start):
    job = start("library_expects_errors_to_be_fatal", 2).wait()
    assert job.status != 0 and "went on" not in job.output, job.output


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("on_a_c_thread", "a thread that is not Python's"),
        ("a_c_thread_sends_late", "a thread that is not Python's"),
        ("a_c_thread_sends_late_without_the_gil", "a thread that is not Python's"),
        ("jumps_out_of_a_call", "its own MPI error handler"),
        ("by_address", "looks MPI's functions up"),
        ("a_hook_fails", "failed to record"),
        ("other_threads_stay_out", "has other threads"),
    ],
)
def test_calls_that_are_missed_are_said_once_and_prove_nothing(start, name, reason):
    (warning,) = alarms(job := start(name, 2))
    assert reason in warning
    assert job.output.count("Traceback") == (name == "a_hook_fails")
    assert job.output.count("{0}") == 2 * (name == "other_threads_stay_out")


def test_an_option_of_mpi4py_that_comes_too_late_is_said(start):
    (warning,) = alarms(start("sets_an_option_too_late", 2))
    assert "mpi4py.rc.irecv_bufsz has no effect" in warning


def test_without_hooks_a_start_by_a_library_is_said_once(start):
    (warning,) = alarms(start("library_starts_mpi", 2, "--no-native"))
    assert "no call is tracked" in warning


def test_on_another_processor_it_stays_out_and_says_so(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import platform\nplatform.machine = lambda: 'ppc64le'")
    (warning,) = alarms(start("errors_reach_the_library", 2, PYTHONPATH=f"{jobs.ROOT}:{tmp_path}"))
    assert "calls of libsolver are not tracked" in warning and "x86-64" in warning


def test_a_slow_rank_is_only_warned_about(start, tmp_path):
    job = start("slow_but_healthy", 2, REFCOMM_WARN_AFTER=1)
    job.until(lambda: "for rank 0." in job.output and at("slow") in job.output)
    (tmp_path / "go").touch()
    assert alarms(job) and f"{at('waits')} (in libsolver, MPI_Allreduce)" in job.output


def test_a_wait_that_keeps_the_gil_times_out(start):
    assert jobs.findings_of(start("slow_but_healthy", 2, "--timeout", 2), "DistTimeoutError") == [("missing", [0])]


@pytest.mark.parametrize(
    ("name", "ranks", "finding", "texts"),
    [
        (
            "only_one_rank_reduces",
            4,
            ("deadlock", [0, 1, 2, 3]),
            [f"{at('sum')} (in libsolver, MPI_Allreduce)", f"{at('halo')} (in libsolver, MPI_Waitall)"],
        ),
        ("only_one_rank_reduces_without_the_gil", 2, ("deadlock", [0, 1]), [f"{at('sum')} (in libplugin, MPI_All"]),
        ("c_against_mpi4py", 3, ("mismatch", [2]), [at("gather"), at("barrier")]),
        ("silent_mismatch", 3, ("mismatch", [2]), ["dtype", f"{at('ints')} (in libsolver, MPI_Bcast)", at("floats")]),
        ("one_receive_too_many", 2, ("deadlock", [0, 1]), [f"{at('anyone')} (in libsolver, MPI_Recv)"]),
        ("raises_and_blocks_at_exit", 2, ("exited", [1]), ["Traceback", at("raise"), at("left waiting")]),
        (
            "exits_into_a_collective",
            3,
            ("mismatch", [1]),
            [f"made the call after it called sys.exit(0) at {at('exit')}"],
        ),
        ("cleans_up_after_an_exception", 2, ("deadlock", [0, 1]), [f"ValueError: no such block from {at('block')}"]),
        ("library_aborts", 2, ("exited", [1]), [f"called MPI_Abort(3) at {at('abort')}"]),
    ],
)
@pytest.mark.each_mpi
def test_provable_faults(start, name, ranks, finding, texts):
    assert jobs.findings_of(start(name, ranks), *texts) == [finding]


def test_check_stops_a_library_before_its_call(start):
    assert jobs.findings_of(start("silent_mismatch", 3, "--check"), "no rank has made the call") == [("mismatch", [2])]


@pytest.mark.parametrize("options", [[], ["--no-native"]])
def test_a_hang_that_is_not_seen_gets_stacks_and_the_timeout(start, options):
    job = start("hangs_beside_a_thread", 2, "--timeout", 0.5, *options)
    assert jobs.findings_of(job, at("unseen")) == [("unknown", [])]


def test_files_of_different_names_are_not_blamed_on_the_network(start):
    job = start("opens_a_file_of_its_own", 2, "--timeout", 2)
    if "OPEN_MPI" in mpicc("-E", "-dM", Path(__file__).with_name("library.c")):
        assert jobs.findings_of(job, "rank 0 opens 'out0', and rank 1 opens 'out1'") == [("unknown", [])]
    else:
        assert job.wait().status != 0 and "MPI.Exception" in job.output, job.output
