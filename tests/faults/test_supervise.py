"""`refcomm supervise` on one host. tests/cluster has it under a real Slurm and across hosts."""

import contextlib
import os
import signal
import sys

from tests import jobs
from tests.cluster.checks import KILLED, PATH, PROGRAM, SCRIPTS, SUPERVISE, ends_with_the_verdict, ready


def supervised(folder, *arguments, **settings):
    return jobs.Job(0, [*SUPERVISE, *arguments], folder, **settings)


def test_a_launcher_that_hangs_after_a_death_is_ended(tmp_path):
    hanging = ["sh", "-c", '"$@"; trap "" TERM; sleep 999', "sh"]
    local = ["--local-dir", tmp_path / "node", "--each-node", "env"]
    with supervised(tmp_path, *local, *hanging, *jobs.launcher(3), sys.executable, PROGRAM, "killed", 2) as job:
        assert job.wait().status == 1 and "is gone, and the launcher has not ended" in job.output
    assert ends_with_the_verdict(job.output, tmp_path, 3) in KILLED
    assert not list((tmp_path / "node").iterdir())


def test_sigusr1_gives_one_report_and_a_clean_job_leaves_nothing(tmp_path):
    with supervised(tmp_path, *jobs.launcher(3), sys.executable, PROGRAM, "load_shard", 0) as job:
        job.until(lambda: len(ready(tmp_path)) == 3)
        job.process.send_signal(signal.SIGUSR1)
        job.until(lambda: "in load_shard" in job.output)
        (tmp_path / "go").touch()
        assert job.wait().status == 0 and job.output.count("refcomm: ") == 1
    assert not (tmp_path / "refcomm-runs").exists()


def test_a_rank_that_the_launcher_kills_at_the_time_limit_is_not_blamed(tmp_path):
    with supervised(tmp_path, *jobs.launcher(3), sys.executable, PROGRAM, "load_shard", 1, REFCOMM_WARN_AFTER=1) as job:
        job.until(lambda: "warning: all_reduce #2" in job.output)
        job.process.terminate()
        # Rank 0 gets SIGKILL before it has seen its SIGTERM.
        pids = [facts["pid"] for _, facts in sorted(ready(tmp_path).items())]
        os.kill(pids[0], signal.SIGSTOP)
        for pid, number in zip(pids[::-1], (signal.SIGTERM, signal.SIGTERM, signal.SIGKILL), strict=True):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        assert job.wait().status == 128 + signal.SIGTERM
    assert ends_with_the_verdict(job.output, tmp_path, 3) in ([("missing", [1])], [("unknown", [])])


def test_the_pbs_template_with_what_pbs_would_give_it(tmp_path):
    work, tools = tmp_path / "a user's folder", tmp_path / "bin"
    for folder in (work, tools):
        folder.mkdir()
    (tools / "pbsdsh").write_text('#!/bin/sh\n[ "$1" = -- ] && shift && cd / && exec env -i "$@"\n')
    (tools / "mpirun").write_text(f'#!/bin/sh\nexec "{SCRIPTS}/mpiexec" "$@"\n')
    for tool in tools.iterdir():
        tool.chmod(0o755)
    (tmp_path / "nodes").write_text("localhost\n" * 2)
    pbs = {"PBS_JOBID": "77[4].server", "PBS_O_WORKDIR": work, "PBS_NODEFILE": tmp_path / "nodes"}
    given = {
        "PROGRAM": PROGRAM,
        "LOCAL_DIR": tmp_path / "node disk",
        "REFCOMM_WARN_AFTER": 3,
        "PATH": f"{tools}:{PATH}",
    }
    template = ["sh", "-c", 'shift; exec bash "$0" "$@"', SCRIPTS / "pbs_mpirun.pbs"]
    with jobs.Job(0, ["load_shard", 1], tmp_path, template, **pbs, **given) as job:
        job.until(lambda: "warning: all_reduce #2" in job.output)
        # At the walltime, PBS signals every process of the job.
        for pid in [job.process.pid, *jobs.descendants(job.process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        assert job.wait().status == 128 + signal.SIGTERM
    assert ends_with_the_verdict(job.output, work, 2) == [("missing", [1])]
    assert next((work / "refcomm-runs").iterdir()).name.startswith("job-77_4-")
    assert not list((tmp_path / "node disk").iterdir())
