"""Each kind of fault, in a plain mpi4py program. Without --timeout, a job that ends has had a proof."""

import contextlib
from pathlib import Path

import pytest

from tests import jobs
from tests.jobs import findings_of

PROGRAMS = Path(__file__).with_name("programs.py")


def at(mark):
    return jobs.marked_line(PROGRAMS, mark)


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name, ranks, *options, **settings):
            arguments = ["-m", "refcomm", "run", *options, PROGRAMS, name]
            return stack.enter_context(jobs.Job(ranks, arguments, tmp_path, **settings))

        yield start


@pytest.mark.extended
def test_silent_mismatches_after_the_ring_has_wrapped(start):
    job = start("silent_mismatches", 3, REFCOMM_BUFFER_SIZE=20)
    texts = ("dtype at Allreduce #10151", "int32[4]", "in reduce_op", "in root", at("dtype"), at("op"), at("root"))
    assert findings_of(job, *texts) == [("mismatch", [2]), ("mismatch", [0]), ("mismatch", [2])]


@pytest.mark.parametrize("name", ["broadcasts_too_much", "broadcasts_too_much_and_goes_on"])
def test_a_rank_that_gets_mpis_error_for_another_ranks_mismatch_is_not_blamed(start, name):
    findings = findings_of(start(name, 3), "truncated", "rank 2 differs")
    assert findings[0] == ("mismatch", [2]) and all(culprits == [2] for _, culprits in findings), findings


def test_silent_mismatches_between_pairs(start):
    texts = (
        f"rank 1 sends float64[2] to rank 0 at {at('gatherv')}, which expects float64[3]",
        f"rank 0 sends int32[2] to rank 0 at {at('own buffers')}, which expects float32[2]",
        f"rank 0 sent int64 at {at('send int')}",
        f"rank 1 received it as float64 at {at('receive float')}",
    )
    assert [kind for kind, _ in findings_of(start("silent_counts", 2), *texts)] == ["mismatch"] * 3


def test_check_compares_calls_whose_descriptions_differ_in_length(start):
    """Freed memory is overwritten, so that MPI would show it if it read any."""
    job = start("unlike_calls", 3, "--check", PYTHONMALLOC="debug", MALLOC_PERTURB_=165)
    assert findings_of(job, "mismatch in op", at("long"), at("short")) == [("mismatch", [2])]


def test_check_stops_a_mismatch_before_the_call(start, tmp_path):
    job = start("unequal_counts", 3, "--check")
    assert findings_of(job, "mismatch in count", "float64[100]", "float64[200]", at("count")) == [("mismatch", [2])]
    assert not list(tmp_path.glob("passed.*"))


@pytest.mark.parametrize(
    ("name", "ranks", "kind", "culprits", "marks"),
    [
        ("hidden_collective", 3, "mismatch", [0], ["checkpoint", "first allreduce"]),
        ("another_root", 3, "mismatch", [2], ["other root"]),
        ("uneven_input", 2, "exited", [1], ["loop"]),
        ("one_raises", 2, "exited", [0], ["raise"]),
        ("one_finalizes", 2, "exited", [1], []),
        ("ring_of_waits", 4, "deadlock", [0, 1, 2, 3], ["pkl5", "waitall", "persistent", "waitany", "sendrecv"]),
        ("groups_in_other_orders", 2, "deadlock", [0, 1], ["order"]),
        ("collective_on_a_worker", 2, "exited", [1], ["submit"]),
        ("cycle_of_workers", 2, "deadlock", [0, 1], ["listen"]),
    ],
)
def test_provable_faults(start, name, ranks, kind, culprits, marks):
    assert findings_of(start(name, ranks), *map(at, marks)) == [(kind, culprits)]


def test_the_job_gets_the_status_of_the_rank_that_exited(start):
    job = start("one_exits_with_a_status", 2)
    assert findings_of(job, f"exited with status 5 at {at('exit')}") == [("exited", [1])]
    assert job.status == 5


def test_an_abort_is_on_record(start):
    job = start("one_aborts", 3).wait()
    (finding,) = jobs.analyze(job.folder / "refcomm-runs")["findings"]
    assert (job.status, finding["kind"], finding["culprits"], finding["where"]["1"]) == (7, "exited", [1], at("abort"))
    assert (
        f"called Abort(7) at {at('abort')} while handling KeyError: 'shard' from {at('lookup')}" in finding["message"]
    )


def test_a_hard_exit_does_not_hide_a_mismatch(start):
    assert findings_of(start("mismatch_and_then_a_hard_exit", 2), "in reduce_op") == [("mismatch", [])]


def test_a_hang_is_traced_to_the_mismatch_before_it(start):
    job = start("mismatch_and_then_a_hang", 3)
    assert findings_of(job, at("converged"))[0] == ("mismatch", [2])
    assert job.output.index("mismatch in reduce_op") < job.output.index("rank 2 has exited")


def test_a_wrong_tag_without_thread_multiple(start):
    job = start("wrong_tag", 2, MPI4PY_RC_THREAD_LEVEL="single")
    texts = f"tag 1 at {at('tag one')}", f"tag 2 at {at('tag two')}"
    assert findings_of(job, *texts) == [("unmatched_p2p", [0, 1])]


def test_strict_send_exposes_a_deadlock(start):
    assert findings_of(start("both_send_first", 2, "--strict-send"), at("small send")) == [("deadlock", [0, 1])]


def test_a_late_rank_is_only_warned_about(start, tmp_path):
    job = start("late_in_a_subgroup", 4, REFCOMM_WARN_AFTER=1)
    job.until(lambda: "for rank 3." in job.output and at("late") in job.output)
    (tmp_path / "go").touch()
    assert job.wait().status == 0, job.output
    assert at("pair") in job.output and "MPI that refcomm cannot see" in job.output
    assert not (tmp_path / "refcomm-runs").exists()


def test_a_stopped_rank_at_the_timeout(start):
    job = start("one_is_stopped", 2, REFCOMM_TIMEOUT=1)
    assert findings_of(job, "DistTimeoutError", "is stopped", at("before the stop")) == [("unresponsive", [1])]


def test_a_crash_is_found_afterwards(start):
    assert findings_of(start("one_crashes", 2)) == [("unresponsive", [1])]


def test_ranks_that_poll_for_each_other_time_out(start):
    assert findings_of(start("both_poll", 2, "--timeout", 1), "DistTimeoutError", "irecv from rank", "in both_poll")


@pytest.mark.parametrize(
    ("name", "finding", "texts"),
    [
        ("fence_against_barrier", ("deadlock", [0, 1, 2]), [f"Win.Fence() #1 on group 0.1 at {at('fence')}"]),
        ("lock_is_kept", ("deadlock", [0, 1]), [f"rank 0 holds the exclusive lock that it took at {at('lock')}"]),
        ("one_never_completes", ("deadlock", [0, 2]), [f"waiting in Win.Wait at {at('exposed')}"]),
        ("one_skips_a_write", ("mismatch", [2]), [f"File.Write_at_all() at {at('write')}", "File.Close()"]),
    ],
)
def test_faults_on_windows_and_files(start, name, finding, texts):
    assert findings_of(start(name, 3), *texts) == [finding]


def test_a_lock_that_is_held_for_long_is_only_warned_about(start, tmp_path):
    job = start("lock_is_held_for_long", 2, REFCOMM_WARN_AFTER=1)
    job.until(lambda: "has not released it" in job.output and at("late") in job.output)
    (tmp_path / "go").touch()
    assert job.wait().status == 0, job.output


@pytest.mark.mpi_4
def test_a_rank_in_mpi_that_is_not_tracked_proves_nothing(start):
    job = start("barrier_against_an_untracked_call", 2, "--timeout", 2)
    texts = "DistTimeoutError", "MPI that refcomm cannot see", "stack of rank 1", f"Request.Wait at {at('partition')}"
    assert findings_of(job, *texts) == [("unknown", [])]


def test_the_timeout_ends_ranks_that_all_hold_the_gil(start):
    job = start("all_hold_the_gil", 2, "--no-native", "--timeout", 0.5)
    assert job.wait().status != 0 and "in through_c" in job.output, job.output


def test_loose_ends_are_listed_and_are_no_failure(start):
    job = start("loose_ends", 2).wait()
    assert job.status == 0, job.output
    assert f"ranks 0-1: 3 isend requests from {at('dropped')}" in job.output
    assert f"rank 0 sent rank 1 a message with tag 0 on group 0 at {at('dropped')}" in job.output


def test_unreceived_messages_do_not_fail_mpi_finalize(start):
    job = start("finalizes_over_unreceived_messages", 2).wait()
    assert job.status == 0 and job.output.count(at("unreceived at the end")) == 4, job.output


def test_a_rank_may_send_as_python_shuts_down(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, sys\n"
        "def send():\n"
        "    comm = sys.modules['__main__'].__dict__.get('comm')\n"
        "    comm and comm.rank and comm.ssend('early handler', 0)\n"
        "atexit.register(send)"
    )
    job = start("last_words", 2, PYTHONPATH=f"{jobs.ROOT}:{tmp_path}").wait()
    assert (job.status, job.output) == (0, "['late handler', 'early handler', 'outer', 'generator', 'inner']\n")


def test_a_finalizer_that_python_never_runs_is_not_waited_for(start):
    assert findings_of(start("words_never_said", 2), "rank 1 has exited", at("never said")) == [("exited", [1])]


def test_a_finalizer_that_waits_for_a_finished_rank(start):
    job = start("last_words_unheard", 2)
    assert findings_of(job, "rank 0 has exited", at("farewell")) == [("exited", [0])]


@pytest.mark.parametrize(("options", "warnings"), [([], 0), (["--no-native"], 1)])
def test_what_only_looks_like_a_fault(start, options, warnings):
    job = start("looks_like_faults", 2, *options).wait()
    assert job.status == 0, job.output
    assert job.output.count("refcomm:") == job.output.count("were not compared") == warnings, job.output
