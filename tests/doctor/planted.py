"""`refcomm doctor` with a fault planted on one rank: planted.py FAULT RANK [OPTIONS]. A RANK of -1 is all of them."""

import ctypes
import os
import signal
import sys

from refcomm.cli import main
from refcomm.tools.doctor import examiner, surroundings

fault, victim, *options = sys.argv[1:]
rank = surroundings.first_facts().rank


def before(owner, name, action):
    original = getattr(owner, name)

    def replacement(*arguments, **keywords):
        action()
        return original(*arguments, **keywords)

    setattr(owner, name, replacement)


def hang_with_the_gil():
    ctypes.PyDLL(None).pause()


def freeze():
    """The whole rank, as on a host that has died."""
    os.kill(os.getppid(), signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)


if fault.startswith("gpu"):
    from tests.gpu import simulated

    simulated.install()
    if fault == "gpu-aware":
        simulated.offset = 0
else:
    # Importing CuPy takes longer than all the rest.
    sys.modules["cupy"] = None

if int(victim) in (rank, -1):
    if "=" in fault:
        os.environ.update(setting.split("=") for setting in fault.split(","))
    elif fault == "no-mpi":
        sys.modules["mpi4py.MPI"] = None
    elif fault == "absent":
        signal.pause()
    elif fault == "stuck":
        before(examiner, "RecordWriter", hang_with_the_gil)
    elif fault == "frozen":
        before(examiner, "RecordWriter", freeze)
    elif fault == "late":
        before(examiner.dist, "all_reduce", signal.pause)
    elif fault == "crash":
        before(examiner.dist, "all_reduce", lambda: ctypes.string_at(0))
    elif fault == "wrong-sum":
        reduce = examiner.dist.all_reduce
        examiner.dist.all_reduce = lambda array: (reduce(array), array.fill(1))
    else:
        assert fault.startswith("gpu")
sys.exit(main(["doctor", *options]))
