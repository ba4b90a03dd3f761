"""Runs real MPI jobs: on this host only, under a time limit, leaving no process behind."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from refcomm.records.processes import descendants, read

ROOT = Path(__file__).resolve().parent.parent
LIMIT = 90
# The suite's backend, which `make test-ucc` sets.
BACKEND = os.environ.get("REFCOMM_BACKEND", "mpi")
# Open MPI 5's launcher says this if it has killed a rank that was connecting to it. It may then deadlock as it exits,
# with every rank gone, under plain mpi4py too.
LOST_CONNECTION = "PMIX_ERR_UNREACH"
# What keeps a job on this host, with one thread for each rank.
ON_THIS_HOST = {
    "OMPI_MCA_pml": "ob1",
    # Open MPI 4 knows its shared memory only by this name, and 5 by this one too.
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_osc": "^ucx",
    "UCX_TLS": "sm,self",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def environment(**settings):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("REFCOMM_", "PYTEST_"))}
    env |= ON_THIS_HOST | {"PYTHONPATH": str(ROOT), "REFCOMM_BACKEND": BACKEND}
    return env | {name: str(value) for name, value in settings.items()}


def launcher(ranks):
    return [str(ROOT / "scripts" / "mpiexec"), "-n", str(ranks)]


class Job:
    """A job that runs in `folder`. As a context manager, it is killed on the way out if it is still there."""

    def __init__(self, ranks, arguments, folder, wrapper=(), **settings):
        self.folder = Path(folder)
        self.log = self.folder / "job.log"
        # Killed jobs leak their session and shared-memory files, so give them a folder that is removed.
        self.scratch = tempfile.mkdtemp(prefix="refcomm-test-", dir="/dev/shm")
        env = environment(PYTHON=sys.executable, TMPDIR=self.scratch, **settings)
        env["OMPI_MCA_btl_vader_backing_directory"] = self.scratch
        command = [*wrapper, *(launcher(ranks) if ranks else []), sys.executable, *map(str, arguments)]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def status(self):
        return self.process.returncode

    def wait(self, limit=LIMIT):
        deadline = time.monotonic() + limit
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"the job did not end within {limit} s:\n{self.output}"
            if LOST_CONNECTION in self.output and self.processes() == [self.process.pid]:
                self.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(min(5, limit))
        return self

    def until(self, condition, limit=LIMIT):
        deadline = time.monotonic() + limit
        while not condition():
            assert self.process.poll() is None or condition(), f"the job ended early:\n{self.output}"
            assert time.monotonic() < deadline, f"gave up waiting:\n{self.output}"
            time.sleep(0.05)

    def processes(self):
        """All that have the job's environment, whoever their parent is."""
        pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
        return [pid for pid in pids if f"TMPDIR={self.scratch}\0" in read(pid, "environ")]

    def monitors(self):
        return [pid for pid in self.processes() if "monitor/boot.py" in read(pid, "cmdline")]

    def until_nothing_is_left(self):
        deadline = time.monotonic() + 10
        while left := self.processes():
            assert time.monotonic() < deadline, [read(pid, "cmdline") for pid in left]
            time.sleep(0.05)

    def kill(self):
        if self.process.poll() is None:
            for pid in [self.process.pid, *descendants(self.process.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()


def run(ranks, arguments, folder, limit=LIMIT, **settings):
    """Run a job to its end. With 0 ranks, there is no launcher."""
    with Job(ranks, arguments, folder, **settings) as job:
        return job.wait(limit)


def compile_c(folder, source, *options):
    (folder / "probe.c").write_text(source)
    command = [os.environ.get("CC", "cc"), f"-I{sys.prefix}/include", *options, "-o", "probe", "probe.c"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "probe"


def marked_line(program, mark):
    """Where `program` has the comment "# at: MARK", as a verdict names it."""
    lines = enumerate(program.read_text().splitlines(), 1)
    return f"{program.name}:{next(number for number, line in lines if line.endswith(f'# at: {mark}'))}"


def refcomm_command(*arguments):
    command = [sys.executable, "-m", "refcomm", *map(str, arguments)]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=LIMIT)


def analyze(path):
    """The JSON of `refcomm analyze`, whose exit status must suit it."""
    done = refcomm_command("analyze", path, "--json")
    assert done.returncode in (0, 1) and not done.stderr, done.stderr
    document = json.loads(done.stdout)
    assert done.returncode == bool(document["findings"])
    return document


def findings_of(job, *texts):
    """The kind and culprits of each finding about a job that has failed, and has said `texts`."""
    assert job.wait().status != 0, job.output
    for text in texts:
        assert text in job.output, job.output
    findings = analyze(job.folder / "refcomm-runs")["findings"]
    return [(finding["kind"], finding["culprits"]) for finding in findings]
