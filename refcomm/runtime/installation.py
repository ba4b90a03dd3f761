"""Which MPI library this process has loaded, and the launcher that came with it."""

from __future__ import annotations

import shutil
from pathlib import Path

LIBRARIES = ("libmpi.so", "libmpich.so", "libmpi_abi.so", "libmpi_cray.so", "libmpi_gnu")
# Debian installs several MPIs in one prefix, and plain mpiexec is whichever was chosen last.
_SUFFIXES = {"Open MPI": ".openmpi", "MPICH": ".mpich"}


def loaded_library() -> Path | None:
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    files = (Path(line.split(maxsplit=5)[-1]) for line in lines if "/libmpi" in line)
    return next((file for file in files if file.name.startswith(LIBRARIES)), None)


def own_mpiexec(library: Path, vendor: str | None) -> str | None:
    names = ("mpiexec" + _SUFFIXES.get(vendor or "", ""), "mpiexec")
    found = (shutil.which(name, path=folder / "bin") for folder in list(library.parents)[1:3] for name in names)
    return next(filter(None, found), None)
