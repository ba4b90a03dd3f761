import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import jobs

HERE = Path(__file__).parent
# As distributions link, with a read-only table that is filled at once; and with one that is filled call by call.
LINKING = {"libsolver": ["-fno-plt", "-Wl,-z,relro,-z,now"], "libplugin": ["-Wl,-z,lazy"]}


def mpicc(*arguments):
    def run(*arguments, **options):
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        command = ["env", "mpicc", *map(str, arguments)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=jobs.LIMIT, **options)

    if run("-E", "-x", "c", "-", input="#include <mpi.h>").returncode:
        pytest.skip("needs mpicc with MPI's headers, such as Debian's libopenmpi-dev")
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    for name, options in LINKING.items():
        mpicc(
            "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", *options, HERE / "library.c", "-o", folder / f"{name}.so"
        )
    return folder


@pytest.fixture
def start(tmp_path, libraries):
    """Starts a function of programs.py under `refcomm run`."""
    with contextlib.ExitStack() as stack:

        def start(name, ranks, *options, **settings):
            arguments = ["-m", "refcomm", "run", *options, HERE / "programs.py", name, libraries]
            return stack.enter_context(jobs.Job(ranks, arguments, tmp_path, **settings))

        yield start
