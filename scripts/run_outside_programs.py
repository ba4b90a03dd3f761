"""Run other projects' MPI programs with and without `refcomm run`, and compare.

python scripts/run_outside_programs.py [--ranks N] [--verify CHECKS] [NAME ...]

Each must give the same results, raise no alarm, and have calls tracked. They are downloaded to build/outside.
"""

import argparse
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests import jobs  # noqa: E402

FOLDER = ROOT / "build" / "outside"
LIBRARIES = FOLDER / f"libraries-{sys.implementation.cache_tag}"
LIMIT = 900
# Without their requirements, which would bring a second mpi4py and NumPy.
PACKAGES = ["mpipartition==1.5.0", "numba", "llvmlite"]
COMMUNICATION_TESTS = "^test_(cco_|p2p_|comm|request|grequest|msg|util_pkl5|subclass|objmodel|attributes|exceptions)"
UNITTEST = r"Ran \d+ tests|(?:OK|FAILED)(?: \([\w=, ]+\))?|(?:ERROR|FAIL): \w+ \([\w.]+\)"

FUTURES = """
from mpi4py.futures import MPIPoolExecutor
if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print("result", sum(pool.map(pow, range(200), [3] * 200)))
"""
MPIPARTITION = """
import mpipartition, numpy as np
partition = mpipartition.Partition(dimensions=1, create_neighbor_topo=True)
points = dict(zip("xyz", np.random.default_rng(partition.rank).random((3, 1000))))
own = mpipartition.distribute(partition, 1.0, points, ["x"])
padded = mpipartition.overload(partition, 1.0, own, 0.1, ["x"])
results = partition.comm.gather((len(own["x"]), len(padded["x"]), padded["y"].sum()))
if partition.rank == 0:
    print("result", results)
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


def source_of(package):
    version = importlib.metadata.version(package)
    source = FOLDER / f"{package}-{version}"
    if not source.exists():
        pip("download", "--no-binary", package, "--dest", FOLDER, f"{package}=={version}")
        with tarfile.open(FOLDER / f"{source.name}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return source


def mpi4py_tests():
    return [source_of("mpi4py") / "test" / "main.py", "--no-builddir", "--quiet", "-i", COMMUNICATION_TESTS], UNITTEST


def petsc4py_tests():
    # Or pip would build PETSc, only to read petsc4py's metadata.
    os.environ["PETSC_DIR"] = sys.prefix
    return [source_of("petsc4py") / "test" / "runtests.py", "--no-builddir", "--quiet"], UNITTEST


def h5py_tests():
    """They come with the package."""
    options = ["--pyargs", "h5py.tests.test_file", "--only-mpi", "-rA", "-p", "no:cacheprovider", "-c", os.devnull]
    return ["-m", "pytest", *options], r"(?:PASSED|FAILED|ERROR) \S+::\w+|\d+ passed"


def program(name, text, needs_libraries=True):
    if needs_libraries and not LIBRARIES.exists():
        pip("install", "--target", LIBRARIES, *PACKAGES)
    path = FOLDER / f"use_{name}.py"
    path.write_text(text)
    return path


# Each gives the arguments for Python, and a pattern for the results in the output.
PROGRAMS = {
    "mpi4py-tests": mpi4py_tests,
    "helloworld": lambda: (["-m", "mpi4py.bench", "helloworld"], r"Hello.*"),
    "ringtest": lambda: (["-m", "mpi4py.bench", "ringtest", "-l", 100], r"time for \d+ loops|\(\d+ processes.*"),
    "pingpong": lambda: (["-m", "mpi4py.bench", "pingpong", "-n", 4096, "-l", 20, "-s", 2], r"(?m)^ *\d+ "),
    "futures": lambda: (["-m", "mpi4py.futures", program("futures", FUTURES, False)], r"result.*"),
    "mpipartition": lambda: ([program("mpipartition", MPIPARTITION)], r"result.*"),
}
# These need the environment that `make test-libraries-outside` makes, and run only by name.
ON_LIBRARIES = {"petsc4py-tests": petsc4py_tests, "h5py-tests": h5py_tests}
KNOWN = PROGRAMS | ON_LIBRARIES


def compare(name, ranks, checks):
    """What is wrong, if anything is."""
    arguments, pattern = KNOWN[name]()
    results = []
    for way, lead in (("plain", []), ("tracked", ["-m", "refcomm", "run", "--verify", checks])):
        folder = FOLDER / "runs" / f"{name}-{way}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        settings = {"PYTHONPATH": f"{ROOT}:{LIBRARIES}", "REFCOMM_DIR": folder / "records"}
        job = jobs.run(ranks, [*lead, *arguments], folder, LIMIT, **settings)
        results.append((job.status, sorted(re.findall(pattern, job.output))))
    if results[0] != results[1] or results[0][0] or not results[0][1]:
        return f"without refcomm: {results[0]}\nwith it: {results[1]}"
    if alarms := re.findall(r"refcomm: .*", job.output):
        return "\n".join(alarms)
    report = jobs.analyze(folder / "records")
    if report["findings"] or not report["calls"]:
        return f"refcomm analyze says {report}"
    print(f"{name}: the same results, no alarm, {report['calls']} calls tracked", flush=True)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--verify", default="", metavar="CHECKS")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(KNOWN)}")
    options = parser.parse_args()
    if unknown := set(options.names) - set(KNOWN):
        parser.error(f"no such program: {', '.join(unknown)}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in options.names or PROGRAMS:
        if problem := compare(name, options.ranks, options.verify):
            failed = True
            print(f"{name}: FAILED; see {FOLDER / 'runs'}\n{problem}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
