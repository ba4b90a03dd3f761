"""Jobs across the two hosts of scripts/two_hosts. `make test-hosts` runs this."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from refcomm.records.processes import descendants
from tests import jobs
from tests.cluster.checks import KILLED, PROGRAM, SCRIPTS, SUPERVISE, ends_with_the_verdict, ready
from tests.watch import harness

# Each host has a /dev/shm of its own.
LOCAL = "/dev/shm/records"
EACH_NODE = """sh -c 'for host in host-a host-b; do ssh $host "$@" & done; wait' sh env PYTHONPATH={}"""
# What the batch script does after the job, so that the test can see what is left on the hosts.
THEN_LIST = (
    '"$@"; status=$?; sleep 2; for h in a b; do ssh host-$h "find /dev/shm; ps -e -o args="; done | '
    'grep -E "record[s]/|boot[.]py|program[.]py (healthy|mismatch) [-0-9]+$" | grep -v supervise >left; exit $status'
)


def start(folder, fault, odd, ranks=4, local=True, options=(), outside=(), **settings):
    placement = ["--local-dir", LOCAL, "--each-node", EACH_NODE.format(jobs.ROOT)] if local else []
    passed_on = [f"{name}={value}" for name, value in {"LOCAL_DIR": LOCAL, "PYTHONPATH": jobs.ROOT, **settings}.items()]
    launch = ["mpiexec", "-n", ranks, "env", *passed_on, "python", PROGRAM, fault, odd]
    wrapper = [SCRIPTS / "two_hosts", "-n", "0", "sh", "-c", THEN_LIST, "sh"]
    return jobs.Job(0, [*SUPERVISE, *placement, *options, *launch], folder, wrapper, SLOTS=ranks // 2, **dict(outside))


def verdict(job, ranks=4):
    assert job.wait().status != 0, job.output
    assert (job.folder / "left").read_text() == ""
    return ends_with_the_verdict(job.output, job.folder, ranks)


def test_the_script_splits_the_ranks_and_passes_settings_on(tmp_path):
    with jobs.Job(0, [PROGRAM, "healthy", -1], tmp_path, [SCRIPTS / "two_hosts", "-n", "3"], REFCOMM_DIR="kept") as job:
        assert job.wait().status == 0 and "refcomm" not in job.output, job.output
    assert [facts["host"] for _, facts in sorted(ready(tmp_path).items())] == ["host-a", "host-a", "host-b"]
    assert jobs.analyze(tmp_path / "kept")["findings"] == []


def test_a_healthy_job_keeps_its_records_apart_and_leaves_none(tmp_path):
    with start(tmp_path, "healthy", -1) as job:
        assert job.wait().status == 0 and "refcomm" not in job.output, job.output
    nearby = {facts["host"]: facts["nearby"] for facts in ready(tmp_path).values()}
    assert nearby == {"host-a": ["rank-0.rec", "rank-1.rec"], "host-b": ["rank-2.rec", "rank-3.rec"]}
    assert (tmp_path / "left").read_text() == "" and not (tmp_path / "refcomm-runs").exists()


@pytest.mark.parametrize("name", ["swapped_once_in_a_long_run", "declared_double"])
def test_a_suspicion_is_said_once_for_two_hosts(name, tmp_path):
    arguments = ["-m", "refcomm", "run", jobs.ROOT / "tests" / "verify" / "programs.py", name]
    with jobs.Job(0, arguments, tmp_path, [SCRIPTS / "two_hosts", "-n", "2"]) as job:
        assert job.wait().status == 0 and job.output.count("refcomm: warning") == 1, job.output
    assert len(jobs.analyze(tmp_path / "refcomm-runs")["warnings"]) == 1


def test_the_check_crosses_hosts(tmp_path):
    with start(tmp_path, "mismatch", 3) as job:
        assert verdict(job) == [("mismatch", [3])]


def test_records_that_were_asked_for_are_collected_from_a_healthy_job(tmp_path):
    kept = {"REFCOMM_DIR": tmp_path / "kept"}
    with start(tmp_path, "healthy", -1, outside=kept) as job:
        assert job.wait().status == 0, job.output
    assert jobs.analyze(tmp_path / "kept")["findings"] == [] and (tmp_path / "left").read_text() == ""


def test_a_node_without_a_monitor_keeps_its_records_and_the_log_says_so(tmp_path):
    with start(tmp_path, "mismatch", 3, options=["--each-node", "env"]) as job:
        assert job.wait().status != 0 and f"look on their nodes, in {LOCAL}/refcomm-" in job.output
    assert (tmp_path / "left").read_text().count(".rec\n") == 2


def test_a_killed_rank_on_the_other_host(tmp_path):
    with start(tmp_path, "killed", 2) as job:
        assert verdict(job) in KILLED


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_silent_rank_whose_record_is_on_the_other_host(ranks, tmp_path):
    odd = ranks - 1
    with start(tmp_path, "holds_the_gil", odd, ranks, REFCOMM_TIMEOUT=4) as job:
        assert verdict(job, ranks) == [("unresponsive", [odd])]
        live = job.output.partition("Its records say")[0]
        assert "DistTimeoutError: all_reduce #2 on group 0" in live and f"for rank {odd}." in live
        assert "in holds_the_gil; last call all_reduce #1" in live
        assert "(refcomm analyze refcomm-runs/run-" in live


@pytest.mark.parametrize(("ranks", "threads"), [(4, "multiple"), (2, "funneled")])
def test_a_mute_rank_that_nobody_waits_for_is_left_alone(ranks, threads, tmp_path):
    with start(tmp_path, "works_late", ranks - 1, ranks, REFCOMM_TIMEOUT=4, MPI4PY_RC_THREAD_LEVEL=threads) as job:
        assert job.wait().status == 0, job.output


@pytest.mark.parametrize("threads", ["multiple", "funneled"])
def test_a_rank_that_holds_the_gil_alone_on_its_host_without_a_supervisor(threads, tmp_path):
    """It cannot carry its monitor's answer, so that goes through the run's folder."""
    hosts = [SCRIPTS / "two_hosts", "-n", "2", "env", f"MPI4PY_RC_THREAD_LEVEL={threads}"]
    with jobs.Job(0, [PROGRAM, "holds_the_gil", 1], tmp_path, hosts, REFCOMM_TIMEOUT=4) as job:
        assert job.wait().status != 0 and job.output.count("in holds_the_gil; last call") == 1, job.output
    assert [finding["culprits"] for finding in jobs.analyze(tmp_path / "refcomm-runs")["findings"]] == [[1]]


def test_a_rank_that_is_late_for_start_up(tmp_path):
    with start(tmp_path, "late_for_start_up", 3, REFCOMM_TIMEOUT=8) as job:
        assert job.wait().status != 0 and "rank 3 (host-b" in job.output, job.output
    assert [finding["culprits"] for finding in jobs.analyze(tmp_path / "refcomm-runs")["findings"]] == [[3]]
    assert (tmp_path / "left").read_text() == ""


def test_sigterm_during_a_hang(tmp_path):
    with start(tmp_path, "load_shard", 3, options=["--state-after", 10]) as job:
        job.until(lambda: "state on SIGUSR1" in job.output)
        (supervisor,) = [pid for pid in descendants(job.process.pid) if arguments(pid)[1:4] == SUPERVISE]
        os.kill(supervisor, signal.SIGTERM)
        assert verdict(job) == [("missing", [3])]
        assert job.output.count("state on SIGUSR1") == 1


def arguments(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return []


@pytest.mark.parametrize("local", [False, True], ids=["shared", "local"])
def test_a_cut_link_blames_no_ranks_code_and_the_job_ends(local, tmp_path):
    with start(tmp_path, "link_is_cut", 3, local=local, REFCOMM_TIMEOUT=5) as job:
        findings = verdict(job)
    assert findings and all(
        finding in [("transport", []), ("unresponsive", [0, 1]), ("unresponsive", [2, 3])] for finding in findings
    ), job.output


def start_torchrun(folder, *arguments):
    """Two ranks on each host, and no MPI library. Each host has a log of its own."""
    settings = f"PYTHONPATH={jobs.ROOT} GLOO_SOCKET_IFNAME=eth0 MPI4PY_LIBMPI=/nonexistent"
    options = "--nnodes 2 --nproc-per-node 2 --master-addr host-a --node-rank $node"
    each = f'ssh host-$host env {settings} "$1" -m torch.distributed.run {options} $2 >$host.log 2>&1'
    script = f"node=0; for host in a b; do ({each}; echo $? >$host.status) & node=1; done; wait; sleep 2"
    wrapper = [SCRIPTS / "two_hosts", "-n", "0", "sh", "-c", script, "sh"]
    return jobs.Job(0, [" ".join(map(str, [*harness.RUN, *arguments]))], folder, wrapper)


@pytest.mark.parametrize(
    ("name", "kinds", "mark"),
    [
        ("late_in_a_mesh", [("missing", [3])], "late"),
        ("shape", [("mismatch", [3])], "shape"),
        ("raises", [("exited", [0])], "raise"),
        ("link_is_cut", [("transport", []), ("unresponsive", [2, 3])], "cut"),
    ],
)
def test_a_fault_under_torchrun_ends_both_logs_with_the_verdict(tmp_path, name, kinds, mark):
    with start_torchrun(tmp_path, "--timeout", 20, harness.FAULTS, name) as job:
        job.wait(180)
    (finding,) = jobs.analyze(tmp_path / "refcomm-runs")["findings"]
    assert (finding["kind"], finding["culprits"]) in kinds and harness.at(mark) in finding["message"]
    for host in "ab":
        log = (tmp_path / f"{host}.log").read_text(errors="replace")
        assert int((tmp_path / f"{host}.status").read_text()) != 0
        assert log.splitlines()[-1].startswith("refcomm: the verdict was: "), log


def test_a_healthy_job_under_torchrun_leaves_nothing(tmp_path):
    with start_torchrun(tmp_path, harness.HEALTHY, "public_functions", "messages", "ddp") as job:
        job.wait(180)
    for host in "ab":
        log = (tmp_path / f"{host}.log").read_text()
        assert int((tmp_path / f"{host}.status").read_text()) == 0 and "refcomm: " not in log, log
    assert not (tmp_path / "refcomm-runs").exists()
