import contextlib
import itertools
import os
import re
import socket
from pathlib import Path

from tests import jobs

HERE = Path(__file__).parent
FAULTS, HEALTHY = HERE / "faults.py", HERE / "healthy.py"
RUN = ["-m", "refcomm", "run"]
_ports = itertools.count()


def at(mark, program=FAULTS):
    return jobs.marked_line(program, mark)


def free_port():
    """Not one that Linux hands out, since another job could be given it in the seconds before torchrun binds it."""
    first = 20000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = first + next(_ports) % 500
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def torchrun(ranks, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return ["-m", "torch.distributed.run", *address, "--nproc-per-node", ranks, *options]


class Watched(jobs.Job):
    """A job on gloo, in a Python that can load no MPI library unless it is launched on `mpi_ranks`."""

    def __init__(self, folder, arguments, mpi_ranks=0, **settings):
        without_mpi = {} if mpi_ranks else {"MPI4PY_LIBMPI": "/nonexistent"}
        super().__init__(mpi_ranks, arguments, folder, GLOO_SOCKET_IFNAME="lo", **without_mpi, **settings)
        self.mpi_ranks = mpi_ranks

    @property
    def records(self):
        return self.folder / "refcomm-runs"

    @property
    def said(self):
        """What refcomm has written to the log, without PyTorch's tracebacks, which name the same lines."""
        return "".join(re.findall(r"^refcomm: .*\n(?:  .*\n)*", self.output, re.MULTILINE))

    def release(self):
        (self.folder / "go").touch()

    def assert_verdict(self, kind, culprits, *texts):
        """The job has failed, its log ends with the verdict, and its records give the same one."""
        assert self.wait().status != 0, self.output
        self.until_nothing_is_left()
        findings = jobs.analyze(self.records)["findings"]
        assert [(finding["kind"], finding["culprits"]) for finding in findings] == [(kind, culprits)], self.output
        for text in texts:
            assert text in self.said, self.output
        # mpiexec has the last word, since it carries the monitor's.
        last = [line for line in self.output.splitlines() if line and not line.startswith(" ")][-1]
        assert self.mpi_ranks or last.startswith("refcomm: "), self.output

    def assert_healthy(self):
        assert self.wait().status == 0 and not self.said, self.output
        self.until_nothing_is_left()
