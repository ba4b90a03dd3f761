"""The command and the environment that start a test's ranks."""

from __future__ import annotations

import functools
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping

from refcomm.runtime.launchers import without_launch

# So that it runs as root and on few cores, and jobs side by side are not all bound to the first cores.
_OPEN_MPI = {
    **{"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"},
    **{"OMPI_MCA_rmaps_base_oversubscribe": "1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"},
    **{"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"},
}
# In a process of its own, since loading MPI is for the project to do.
_ASK_MPI = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
from refcomm.runtime.installation import loaded_library, own_mpiexec
library = loaded_library()
print(library and own_mpiexec(library, MPI.get_vendor()[0]) or "")
"""
# Has the launcher get SIGTERM when pytest dies, however that dies.
_TIED_TO_PYTEST = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"


class LaunchError(Exception):
    """The ranks could not be started."""


def command(launcher: str | None, size: int) -> list[str]:
    """`launcher` is the user's choice, if any."""
    name, *options = shlex.split(launcher or "") or [_find_mpiexec()]
    if (path := shutil.which(name)) is None:
        raise LaunchError(f"there is no launcher {name!r}; name one with --ranks-launcher")
    return [sys.executable, "-S", "-c", _TIED_TO_PYTEST, path, *options, "-n", str(size)]


def environment(launcher: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    """Unless the user has chosen a launcher, it does not learn of a scheduler, and so keeps to this host."""
    return _OPEN_MPI | without_launch(environ, keeps_allocation=bool(launcher))


@functools.cache
def _find_mpiexec() -> str:
    asked = subprocess.run([sys.executable, "-c", _ASK_MPI], capture_output=True, text=True, errors="replace")
    if asked.returncode:
        raise LaunchError(
            f"mpi4py cannot load an MPI library; load the site's, or `pip install mpich`.\n{asked.stderr.strip()}"
        )
    return asked.stdout.rstrip("\n").rpartition("\n")[2] or "mpiexec"
