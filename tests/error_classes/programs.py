"""Runs the programs one after another: programs.py faulty|correct MODULE.NAME ..."""

import importlib
import sys


def run(path, faulty):
    module, name = path.split(".")
    program = getattr(importlib.import_module(f"tests.error_classes.{module}"), name)
    # Only now, since the module may turn off mpi4py's call of Init.
    from mpi4py import MPI

    if faulty or not MPI.Is_initialized():
        # A Free after the fault would be one more call to find it by.
        program(MPI.COMM_WORLD, faulty)
    else:
        comm = MPI.COMM_WORLD.Dup()
        program(comm, faulty)
        comm.Free()


if __name__ == "__main__":
    for path in sys.argv[2:]:
        run(path, {"faulty": True, "correct": False}[sys.argv[1]])
