"""No hang is silent, whatever the rank is doing. Without a timeout, a job that ends has had a proof."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import pytest

from refcomm.records.processes import open_files
from refcomm.tracker.tracker import Tracker
from tests import jobs

PROGRAMS = Path(__file__).with_name("hangs.py")
WAYS = {"api": [], "run": ["-m", "refcomm", "run"]}
both_ways = pytest.mark.parametrize("way", WAYS)


def at(mark):
    return jobs.marked_line(PROGRAMS, mark)


class Hang(jobs.Job):
    def __init__(self, folder, name, way="api", ranks=2, *more, **settings):
        super().__init__(ranks, [*WAYS[way], PROGRAMS, name, way, *more], folder, **settings)
        self.ranks = ranks

    def pids(self):
        """The ranks' process ids, once all have started."""
        files = [self.folder / f"pid.{rank}" for rank in range(self.ranks)]
        self.until(lambda: all(map(Path.exists, files)))
        return [int(file.read_text()) for file in files]

    def release(self):
        (self.folder / "go").touch()

    def fails_with(self, kind, culprits, *texts):
        """The log has `texts`, the records give the one finding, and nothing outlives the job."""
        assert self.wait().status != 0, self.output
        for text in texts:
            assert text in self.output, self.output
        findings = jobs.analyze(self.folder / "refcomm-runs")["findings"]
        assert [(finding["kind"], finding["culprits"]) for finding in findings] == [(kind, culprits)], findings
        self.until_nothing_is_left()
        return findings[0]

    def succeeds(self, warnings=0):
        assert (self.wait().status, self.output.count("refcomm:")) == (0, warnings), self.output
        assert not (self.folder / "refcomm-runs").exists()
        self.until_nothing_is_left()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(Hang(tmp_path, *arguments, **settings))


@both_ways
@pytest.mark.each_mpi
def test_a_rank_that_is_late_for_start_up(start, way):
    job = start("late_for_start_up", way, 3, REFCOMM_TIMEOUT=7, REFCOMM_WARN_AFTER=1)
    texts = "warning: ", "DistTimeoutError: ", "has not reached start-up", at("init" if way == "api" else "import")
    assert job.fails_with("missing", [2], *texts)["waiting"] == [0, 1]
    assert (at("idle") in job.output) == (way == "run")


@both_ways
def test_the_verdict_on_a_start_up_stands_if_the_rank_then_comes(start, way):
    job = start("late_for_start_up", way, REFCOMM_TIMEOUT=4)
    job.until(lambda: "DistTimeoutError" in job.output)
    job.release()
    job.fails_with("missing", [1])


def test_a_rank_that_its_verdict_wakes_makes_no_other_rank_a_culprit(start):
    start("sleeps_in_c_before_start_up", "run", 3, REFCOMM_TIMEOUT=4).fails_with("missing", [2])


def test_the_verdict_on_a_start_up_is_newer_than_a_run_that_was_cut_off_as_it_began(start, tmp_path):
    job = start("late_for_start_up", "api", REFCOMM_TIMEOUT=4)
    job.until(lambda: "DistTimeoutError" in job.output)
    begun = {"rank": 0, "world_size": 2, "epoch": time.monotonic_ns(), "start_time": time.time_ns()}
    Tracker(tmp_path / "refcomm-runs" / "begun" / "rank-0.rec", begun, 1).writer.close()
    job.fails_with("missing", [1])


def test_a_warning_does_not_cut_short_a_sleep_in_c(start):
    start("sleeps_in_c_before_start_up", "run", REFCOMM_WARN_AFTER=4).succeeds(warnings=1)


@both_ways
@pytest.mark.parametrize("name", ["exits_before_start_up", "fails_an_import"])
@pytest.mark.each_mpi
def test_a_rank_that_ends_before_start_up_ends_the_job(start, name, way):
    job = start(name, way)
    # Open MPI's launcher ends such a job by itself, and names the rank unless it fails in doing so.
    names_it = re.compile(rf"rank 1 (has exited|died|with PID)|(@1|\]),1\]|{jobs.LOST_CONNECTION}")
    assert job.wait().status != 0 and names_it.search(job.output), job.output
    assert "rank 0 died" not in job.output


def test_a_script_may_run_one_program_after_another(tmp_path):
    """The first program ends on one rank while the other rank's second one already waits for start-up."""
    script = '"$0" -m refcomm run first.py; [ "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" = 0 ] || sleep 5; "$0" "$@"'
    (tmp_path / "first.py").write_text("import time; time.sleep(1)")
    wrapper = [*jobs.launcher(2), "sh", "-c", script]
    (tmp_path / "go").touch()
    job = jobs.run(0, [PROGRAMS, "finishes_first", "api"], tmp_path, wrapper=wrapper)
    assert (job.status, job.output) == (0, "")


@pytest.mark.parametrize(
    ("name", "text"), [("raises", "KeyError: 'phase' at "), ("exits", "called destroy_process_group()")]
)
def test_a_rank_that_ends_between_two_runs(start, name, text):
    job = start(f"{name}_between_two_runs", "api", 3)
    job.fails_with("exited", [2], text, "will not call it again")
    assert job.output.count("ending the job") == 1


def test_a_rank_that_is_late_between_two_runs(start):
    start("late_between_two_runs", REFCOMM_TIMEOUT=3).fails_with("missing", [1], at("idle"))


@both_ways
def test_a_rank_that_freezes_after_finishing(start, way):
    job = start("finishes_first", way, 3, REFCOMM_TIMEOUT=3)
    odd = job.pids()[-1]
    time.sleep(1)
    os.kill(odd, signal.SIGSTOP)
    job.release()
    job.fails_with("unresponsive", [2], "is stopped")


def test_a_job_that_is_killed_before_its_ranks_could_leave_is_not_called_healthy(start):
    job = start("finishes_first")
    odd = job.pids()[-1]
    time.sleep(1)
    os.kill(odd, signal.SIGSTOP)
    job.release()
    time.sleep(1)
    job.kill()
    job.until_nothing_is_left()
    assert "No fault found" not in jobs.refcomm_command("analyze", job.folder / "refcomm-runs").stdout


@pytest.mark.parametrize(
    ("name", "way", "text"),
    [
        ("exits_past_a_thread", "api", f"called sys.exit(1) at {at('exit')}"),
        ("exits_past_a_thread", "run", f"called sys.exit(1) at {at('exit')}"),
        ("ends_past_a_thread_that_never_wakes", "api", "waits for its other threads"),
        ("raises_past_a_hook_and_a_thread", "run", f"raised KeyError: 'no such shard' at {at('hooked')}"),
        ("catches_and_exits", "run", "rank 1 has exited"),
    ],
)
def test_a_program_that_has_ended_in_a_process_that_has_not(start, name, way, text):
    start(name, way).fails_with("exited", [1], text)


@both_ways
def test_a_thread_on_a_lock_that_keeps_a_finished_job_ends_it_at_the_timeout(start, way):
    job = start("ends_past_a_thread_on_a_queue", way, REFCOMM_TIMEOUT=5, REFCOMM_WARN_AFTER=2)
    job.fails_with("missing", [1], "warning: the program has ended, but a thread that waits keeps rank 1")


@pytest.mark.parametrize(("name", "warnings"), [("sleeps", 1), ("works", 0)])
def test_a_thread_that_will_end_may_keep_a_finished_job_past_the_timeout(start, name, warnings):
    start(f"ends_past_a_thread_that_{name}", REFCOMM_TIMEOUT=3, REFCOMM_WARN_AFTER=2.5).succeeds(warnings)


def test_ranks_that_all_exit_may_still_meet(start):
    job = start("all_exit_and_meet_later").wait()
    assert job.status == 7 and "refcomm:" not in job.output, job.output


def test_an_exception_hook_that_hangs(start):
    texts = at("idle"), f"is handling KeyError: 'no such shard' from {at('unhooked')}"
    start("a_hook_that_hangs", REFCOMM_TIMEOUT=3).fails_with("missing", [1], *texts)


def test_ranks_that_all_wait_in_finalizers(start):
    start("all_wait_in_finalizers", "run").fails_with("deadlock", [0, 1], at("finalizer"))


def test_a_slow_signal_handler(start):
    finding = start("a_slow_signal_handler", REFCOMM_TIMEOUT=3).fails_with("missing", [1], "in a signal handler")
    assert finding["where"]["1"] == at("idle")


@both_ways
def test_ranks_that_poll_for_each_other_end_at_the_timeout(start, way):
    job = start("all_poll", way, REFCOMM_TIMEOUT=3)
    assert job.wait().status != 0 and "DistTimeoutError" in job.output and "polls for" in job.output, job.output


def test_probing_for_a_rank_that_has_exited(start):
    job = start("probes_for_a_rank_that_exits", "run", REFCOMM_TIMEOUT=5, REFCOMM_WARN_AFTER=1)
    job.fails_with("exited", [1], "warning: ", f"rank 0: polls for Iprobe from rank 1 (any tag) at {at('probe')}")


def test_probing_between_calls_is_no_wait(start):
    start("listens_while_it_works", "run", REFCOMM_TIMEOUT=3, REFCOMM_WARN_AFTER=2).succeeds()


def test_a_call_after_finalize(start):
    job = start("calls_after_finalize", "run", REFCOMM_DIR="refcomm-runs")
    job.fails_with("exited", [1], f"rank 1 called Send at {at('too late')}", at("finalize"))


@both_ways
def test_a_verdict_gets_past_pytests_capture(way, tmp_path):
    start, barrier, receive = {
        # MPI comes first, so that its descriptors are there to be mistaken for the job's stderr.
        "api": ("import mpi4py.MPI, refcomm as comm; comm.init_process_group()", "barrier()", "recv(np.ones(1), 0)"),
        "run": ("from mpi4py.MPI import COMM_WORLD as comm", "Barrier()", "recv(source=0)"),
    }[way]
    (tmp_path / "test_it.py").write_text(
        f"import os, numpy as np\n{start}\n"
        "def test_it():\n"
        "    first = (os.environ.get('OMPI_COMM_WORLD_RANK') or os.environ['PMI_RANK']) == '0'\n"
        f"    comm.{barrier} if first else comm.{receive}\n"
    )
    job = jobs.run(2, [*WAYS[way], "-m", "pytest", "--tb=no", "-rN", "-p", "no:cacheprovider", "test_it.py"], tmp_path)
    assert job.status != 0 and "refcomm: DeadlockError" in job.output and "test_it.py:5" in job.output, job.output


@pytest.mark.parametrize(("way", "with_the_monitor"), [("api", False), ("api", True), ("run", False), ("run", True)])
def test_suspension_does_not_count(start, way, with_the_monitor):
    job = start("works_in_steps", way, 3, REFCOMM_TIMEOUT=4, REFCOMM_WARN_AFTER=3)
    pids = job.pids() + job.monitors() * with_the_monitor
    time.sleep(2)
    for number, pause in ((signal.SIGSTOP, 6), (signal.SIGCONT, 2)):
        for pid in pids:
            os.kill(pid, number)
        time.sleep(pause)
    job.release()
    job.succeeds()


@both_ways
def test_the_stack_of_a_rank_that_holds_the_gil(start, way):
    job = start("holds_the_gil", way, 3, REFCOMM_TIMEOUT=6, REFCOMM_WARN_AFTER=4)
    odd = job.pids()[-1]
    time.sleep(1.5)
    os.kill(odd, signal.SIGUSR1)
    finding = job.fails_with("unresponsive", [2], "state on SIGUSR1", "rank 2: sleeping; ", "stack of ranks 0-1")
    # Asking for the stack has not cut the rank's sleep short.
    assert job.output.count(f"holding the GIL in native code at {at('native')}") >= 2
    assert finding["where"]["2"] == at("native")


def test_what_a_rank_does_and_its_memory(start):
    message = start("computes", REFCOMM_TIMEOUT=3).fails_with("missing", [1])["message"]
    assert int(re.search(r"rank 1: computing; (\d+) MB of memory", message)[1]) > 320


@both_ways
def test_the_exception_that_a_rank_is_unwinding(start, way):
    text = f"rank 2: is handling ValueError: bad batch from {at('unwind')}"
    job = start("unwinds_into_a_collective", way, 3, REFCOMM_CHECK=1)
    assert job.wait().status != 0 and text in job.output, job.output


def test_the_stack_of_a_child_that_a_rank_waits_for(start):
    job = start("waits_for_a_worker", REFCOMM_WARN_AFTER=1, PYTHONWARNINGS="ignore")
    job.until(lambda: "records:" in job.output)
    os.kill(int((job.folder / "worker").read_text()), signal.SIGKILL)
    child = job.output.partition("stack of a child process of rank 1")[2]
    assert f"{at('worker')} in load_sample" in child and "waits_for_a_worker" not in child.partition("stack of")[0]
    job.succeeds(warnings=2)


def test_a_child_that_runs_python_gives_its_stack_for_a_verdict(start):
    job = start("waits_for_a_worker", "api", 2, "busy", REFCOMM_TIMEOUT=3, PYTHONWARNINGS="ignore")
    job.until(lambda: "stack of a child process of rank 1" in job.output)
    job.release()
    assert job.wait().status != 0


@pytest.mark.parametrize("when", ["everywhere", "before_start_up"])
def test_processes_whose_threads_run_python_survive_being_looked_at(start, when):
    job = start(f"is_busy_in_threads_{when}", "run", REFCOMM_WARN_AFTER=1, PYTHONWARNINGS="ignore")
    for pid in job.pids()[:1] * 8 if when == "everywhere" else ():
        os.kill(pid, signal.SIGUSR1)
        time.sleep(1.1)
    job.until(lambda: "warning: " in job.output)
    job.release()
    assert job.wait().status == 0 and "in native code at" not in job.output, job.output


def test_a_helper_that_failed_does_not_hide_a_later_death(start):
    job = start("outlives_a_helper", "run")
    pid = job.pids()[0]
    time.sleep(4)
    os.kill(pid, signal.SIGKILL)
    job.fails_with("unresponsive", [0], "was killed by SIGKILL, before any other rank")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.each_mpi
def test_the_rank_that_died_first(start, number):
    job = start("never_stops", "run", 4)
    pid = job.pids()[1]
    time.sleep(2)
    os.kill(pid, number)
    job.fails_with("unresponsive", [1], f"was killed by {number.name}, before any other rank")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_nobody_died_first_in_a_job_that_was_killed_whole(start, number):
    job = start("never_stops", "api", 4)
    job.pids()
    job.kill() if number == signal.SIGKILL else job.process.terminate()
    job.fails_with("unknown", [])
    assert "refcomm:" not in job.output


@pytest.mark.parametrize(
    ("name", "way", "text"),
    [
        ("sends_on_another_communicator", "run", f"sent on another communicator, group 0.1, at {at('other send')}"),
        ("never_starts_a_request", "run", f"matching Send_init at {at('unstarted')}, and never started it"),
        ("a_wildcard_takes_the_message", "run", f"wildcard receive at {at('wildcard')} took the last message"),
        ("a_wildcard_takes_the_message", "api", f"wildcard receive at {at('wildcard')} took the last message"),
    ],
)
def test_a_deadlock_names_the_near_miss(start, name, way, text):
    start(name, way).fails_with("deadlock", [0, 1], text)


TOOLKIT = """import numpy as np, refcomm
def finish(is_api, length):
    from mpi4py import MPI
    refcomm.all_reduce(np.ones(length)) if is_api else MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, np.ones(length))
"""


@both_ways
def test_a_librarys_call_is_shown_at_the_users_line(start, way, tmp_path):
    (packages := tmp_path / "lib" / "site-packages").mkdir(parents=True)
    (packages / "toolkit.py").write_text(TOOLKIT)
    job = start("calls_through_a_library", way, PYTHONPATH=f"{jobs.ROOT}:{packages}")
    finding = job.fails_with("exited", [1], *(f"{at(use)} (in toolkit.py:4)" for use in ("first use", "second use")))
    assert finding["where"]["0"] == at("second use")
    assert job.output.count("Traceback") == (way == "api") and job.output.count("cannot complete") == 1


@both_ways
@pytest.mark.each_mpi
def test_the_monitor_is_one_process_that_is_nobodys_child_and_has_no_port(start, way):
    job = start("finishes_first", way, 3)
    job.pids()
    (monitor,) = job.monitors()
    assert monitor not in jobs.descendants(job.process.pid)
    listening = [
        line.split()[9] for name in ("tcp", "udp") for line in Path(f"/proc/net/{name}").read_text().splitlines()
    ]
    # Files come and go meanwhile, as it samples its ranks.
    files = set(open_files(monitor).values())
    assert files and not {f"socket:[{inode}]" for inode in listening} & files
    # Even a monitor that is stopped does not hold up the launcher.
    os.kill(monitor, signal.SIGSTOP)
    job.release()
    job.succeeds()


@both_ways
@pytest.mark.parametrize("is_healthy", [True, False])
def test_a_monitor_that_is_killed_costs_one_warning(start, way, is_healthy):
    job = start("goes_on_and_then_exits", way, 3, *["healthy"] * is_healthy)
    job.pids()
    (monitor,) = job.monitors()
    # One that dies before it has answered the ranks is simply started again.
    job.until(lambda: len({name for name in open_files(monitor).values() if name.endswith(".rec")}) == 3)
    time.sleep(1)
    os.kill(monitor, signal.SIGKILL)
    job.until(lambda: "has died" in job.output)
    job.release()
    job.succeeds(warnings=1) if is_healthy else job.fails_with("exited", [2], "rank 2 has exited")
    assert job.output.count("warning") == 1


def test_a_monitor_that_cannot_start_costs_one_warning(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.executable = '/no/such/python'")
    job = start("goes_on_and_then_exits", "api", 3, "healthy", PYTHONPATH=f"{jobs.ROOT}:{tmp_path}")
    job.until(lambda: "could not start" in job.output)
    job.release()
    job.succeeds(warnings=1)


def test_a_full_disk_costs_one_warning_and_no_verdict(start, tmp_path):
    (tmp_path / "full").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k none full && "$@"', "sh"]
    job = start("holds_the_gil", wrapper=mount, REFCOMM_DIR="full", REFCOMM_TIMEOUT=3).wait()
    assert job.output.count("warning") == 1 and "No space left" in job.output, job.output
    assert job.status != 0 and f"holding the GIL in native code at {at('native')}" in job.output
