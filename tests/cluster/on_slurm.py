"""The shipped templates, submitted to the Slurm of scripts/private_slurm. `make test-slurm` runs this."""

import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from refcomm.records.processes import read, stat
from tests import jobs
from tests.cluster.checks import KILLED, PATH, PROGRAM, SCRIPTS, ends_with_the_verdict, ready
from tests.watch import harness

IS_MPICH = b"HYDRA" in subprocess.check_output(["mpiexec", "--version"], env=jobs.environment(PATH=PATH))
RANKS = 3


def slurm(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def until(condition, limit=150):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.3)


class Batch:
    def __init__(self, folder, template, *arguments, local=False, **settings):
        self.folder, self.local = folder / "a user's folder", folder / "node disk"
        self.folder.mkdir(parents=True)
        self.local.mkdir()
        defaults = {"PATH": PATH, "OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
        # The node claims more processors than it has.
        defaults |= {"PRTE_MCA_hwloc_default_binding_policy": "none", "PRTE_MCA_rmaps_default_mapping_policy": "slot"}
        defaults |= {"SLURM_MPI_TYPE": "pmi2"} if IS_MPICH else {"PMIX_MCA_psec": "native"}
        defaults |= {"LOCAL_DIR": self.local} if local else {}
        command = ["sbatch", "--parsable", "--nodes=1", f"--ntasks-per-node={RANKS}", SCRIPTS / f"{template}.sbatch"]
        self.id = slurm(*command, *arguments, cwd=self.folder, env=jobs.environment(**defaults | settings)).strip()

    @property
    def log(self):
        return (self.folder / f"slurm-{self.id}.out").read_text()

    @property
    def state(self):
        return re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", self.id))[1]

    def started(self):
        until(lambda: len(ready(self.folder)) == RANKS or self.has_ended())
        assert len(ready(self.folder)) == RANKS, self.log
        return self

    def has_ended(self):
        """By the final states, since Slurm has many passing ones, such as SIGNALING."""
        return self.state in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY")

    def ends_as(self, state):
        """The job's hour is far off, so one that ends has not waited for it."""
        until(self.has_ended)
        assert self.state == state, self.log
        assert not list(self.local.iterdir())
        assert not any(Path(f"/proc/{rank['pid']}/cwd").exists() for rank in ready(self.folder).values())
        until(
            lambda: (
                not any(
                    f"SLURM_JOB_ID={self.id}\0" in read(int(path.name), "environ")
                    for path in Path("/proc").glob("[0-9]*")
                )
            ),
            10,
        )
        return self

    @property
    def verdict(self):
        return ends_with_the_verdict(self.log, self.folder, RANKS)


@pytest.mark.parametrize("template", ["slurm_srun", "slurm_mpirun"])
@pytest.mark.parametrize("local", [False, True], ids=["shared", "local"])
class TestEachLauncher:
    def test_a_hung_job_reaches_its_time_limit(self, template, local, tmp_path):
        job = Batch(tmp_path, template, PROGRAM, "load_shard", 1, local=local, REFCOMM_WARN_AFTER=999).started()
        time.sleep(2)
        slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=1")
        before, _, _ = job.ends_as("TIMEOUT").log.partition("DUE TO TIME LIMIT")
        assert job.log.count("state on SIGUSR1") == 1, job.log
        assert "for rank 1." in before and "in load_shard" in before and "ranks 0,2: waiting in all_reduce" in before
        assert job.verdict == [("missing", [1])]

    def test_a_healthy_job(self, template, local, tmp_path):
        arguments = ["two words", "$HOME", "it's", "*", "--grace"]
        job = Batch(tmp_path, template, PROGRAM, "healthy", -1, *arguments, local=local).ends_as("COMPLETED")
        assert job.log == "" and not (job.folder / "refcomm-runs").exists()
        for rank in ready(job.started().folder).values():
            assert rank["arguments"] == arguments and len(rank["nearby"]) == RANKS * local

    def test_a_killed_rank(self, template, local, tmp_path):
        job = Batch(tmp_path, template, PROGRAM, "killed", 2, local=local).ends_as("FAILED")
        assert job.verdict in KILLED
        assert next((job.folder / "refcomm-runs").iterdir()).name.startswith(f"job-{job.id}")


@pytest.mark.parametrize("template", ["slurm_srun_gpu", "slurm_mpirun_gpu"])
def test_every_rank_is_offered_the_nodes_gpus(template, tmp_path):
    job = Batch(tmp_path, template, PROGRAM, "healthy", -1, local=True).ends_as("COMPLETED")
    assert [rank["gpus"] for rank in ready(job.folder).values()] == ["0,1,2,3"] * RANKS


def test_a_cancelled_job_is_collected(tmp_path):
    job = Batch(tmp_path, "slurm_srun", PROGRAM, "holds_the_gil", 0, local=True).started()
    time.sleep(4)
    slurm("scancel", job.id)
    assert job.ends_as("CANCELLED").verdict == [("unresponsive", [0])]


@pytest.mark.parametrize("template", ["slurm_srun", "slurm_mpirun"])
def test_a_job_that_is_suspended_for_longer_than_its_timeout(template, tmp_path):
    job = Batch(tmp_path, template, PROGRAM, "works_in_steps", 1, REFCOMM_TIMEOUT=15, REFCOMM_WARN_AFTER=10).started()
    slurm("scontrol", "suspend", job.id)
    until(lambda: all(stat(rank["pid"]).letter == "T" for rank in ready(job.folder).values()))
    time.sleep(18)
    slurm("scontrol", "resume", job.id)
    time.sleep(3)
    (job.folder / "go").touch()
    assert "refcomm" not in job.ends_as("COMPLETED").log


def test_records_are_named_after_job_step_and_restart(tmp_path):
    job = Batch(tmp_path, "slurm_srun", PROGRAM, "load_shard", 1).started()
    time.sleep(3)
    # As a site's epilog would. MPICH names these after the job and step, and cannot start on what it left in them.
    for name in set(re.findall(r"/dev/shm/mpich_\S+", Path(f"/proc/{ready(job.folder)[0]['pid']}/maps").read_text())):
        Path(name).unlink(missing_ok=True)
    slurm("scontrol", "requeue", job.id)
    until(lambda: len(list(job.folder.glob("refcomm-runs/job-*"))) == 2)
    names = sorted(run.name for run in job.folder.glob("refcomm-runs/job-*"))
    assert re.match(rf"job-{job.id}\.0-\d{{8}}-", names[0]) and re.match(rf"job-{job.id}\.\d+-restart1-", names[1])
    (job.folder / "go").touch()
    assert "[missing]" in job.ends_as("COMPLETED").log


@pytest.mark.parametrize("wrong", ["none", "pmix" if IS_MPICH else "pmi2"])
def test_the_wrong_mpi_option(wrong, tmp_path):
    job = Batch(tmp_path, "slurm_srun", PROGRAM, "healthy", -1, SLURM_MPI_TYPE=wrong).ends_as("FAILED")
    assert not ready(job.folder) and "--mpi" in job.log.splitlines()[-1], job.log
    # MPICH aborts under pmix before any Python of ours runs.
    assert wrong == "pmix" or job.log.endswith(f"try `srun --mpi={'pmi2' if IS_MPICH else 'pmix'}`.\n")


def test_an_unchanged_mpi4py_program(tmp_path):
    program = tmp_path / "app.py"
    program.write_text("from mpi4py import MPI\nworld = MPI.COMM_WORLD\nworld.recv(source=(world.rank + 1) % 3)\n")
    job = Batch(tmp_path, "slurm_srun", "-m", "refcomm", "run", program, local=True).ends_as("FAILED")
    assert job.verdict == [("deadlock", [0, 1, 2])]


def test_the_pytorch_backend(tmp_path):
    program = (
        "import torch, torch.distributed as dist, refcomm.torch; "
        "dist.init_process_group('refcomm', init_method='mpi://'); "
        "x = torch.tensor([dist.get_rank() + 1]); dist.all_reduce(x); print(f'sum={x.item()}')"
    )
    assert Batch(tmp_path, "slurm_srun", "-c", program).ends_as("COMPLETED").log.count("sum=6") == RANKS


@pytest.mark.parametrize("fault", ["none", "late"])
def test_a_watched_pytorch_job(tmp_path, fault):
    program = [*harness.RUN, "--timeout", 30, harness.HERE / "launched.py", "from_the_launchers_variables", fault]
    job = Batch(tmp_path, "slurm_srun", *program, GLOO_SOCKET_IFNAME="lo", MPI4PY_LIBMPI="/nonexistent")
    if fault == "none":
        assert "refcomm" not in job.ends_as("COMPLETED").log
    else:
        assert job.ends_as("FAILED").verdict == [("missing", [2])]


@pytest.mark.parametrize("launcher", [None, "srun"])
def test_the_pytest_plugin_inside_an_allocation(launcher, tmp_path):
    """By itself it keeps to the host, and so may start more ranks than the allocation has tasks."""
    (tmp_path / "test_it.py").write_text(
        f"import pytest\npytestmark = pytest.mark.ranks({RANKS if launcher else RANKS + 1})\n"
        "def test_deadlock(comm):\n    comm.recv(source=(comm.rank + 1) % comm.size)\n"
        "def test_odd(comm):\n    assert comm.rank != 1\n    comm.barrier()\n"
        "def test_right(comm):\n    assert comm.allreduce(1) == comm.size > 2\n"
    )
    options = ["--ranks-launcher", f"srun -K --mpi={'pmi2' if IS_MPICH else 'pmix'}"] if launcher else []
    wrapped = shlex.join([sys.executable, "-m", "pytest", *options])
    command = ["sbatch", "--wait", "--nodes=1", f"--ntasks={RANKS}", "--output=log", f"--wrap={wrapped}"]
    subprocess.run(command, cwd=tmp_path, env=jobs.environment(PMIX_MCA_psec="native"), timeout=200)
    log = (tmp_path / "log").read_text()
    assert "2 failed, 1 passed" in log and "wait for each other" in log and "rank 1 failed" in log, log
