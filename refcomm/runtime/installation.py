"""Which MPI library this process has loaded, the launcher that came with it, and the files that it keeps."""

from __future__ import annotations

import shutil
from pathlib import Path

LIBRARIES = ("libmpi.so", "libmpich.so", "libmpi_abi.so", "libmpi_cray.so", "libmpi_gnu")
_SHARED_MEMORY = ("/dev/shm/mpich_", "/dev/shm/sm_segment", "/dev/shm/vader_")
# Debian installs several MPIs in one prefix, and plain mpiexec is whichever was chosen last.
_SUFFIXES = {"Open MPI": ".openmpi", "MPICH": ".mpich"}


def loaded_library() -> Path | None:
    return next((Path(file) for file in _mapped_files("/libmpi") if Path(file).name.startswith(LIBRARIES)), None)


def shared_memory_files() -> list[str]:
    """Those that MPI has mapped, and leaves behind if it is killed."""
    return sorted({file for file in _mapped_files("/dev/shm/") if file.startswith(_SHARED_MEMORY)})


def _mapped_files(containing: str) -> list[str]:
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    return [line.split(maxsplit=5)[-1] for line in lines if containing in line]


def own_mpiexec(library: Path, vendor: str | None) -> str | None:
    names = ("mpiexec" + _SUFFIXES.get(vendor or "", ""), "mpiexec")
    found = (shutil.which(name, path=folder / "bin") for folder in list(library.parents)[1:3] for name in names)
    return next(filter(None, found), None)
