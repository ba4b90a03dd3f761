"""Says what to use in place of an mpi4py object that was passed where refcomm takes its own."""

from __future__ import annotations

import sys

# mpi4py's ops, and refcomm's for each. On bools, the bitwise ones are the logical ones.
_OPS = {
    **{name: f"refcomm.ReduceOp.{name}" for name in ("SUM", "MIN", "MAX", "BAND", "BOR", "BXOR")},
    **{f"L{name}": f"refcomm.ReduceOp.B{name} on bools" for name in ("AND", "OR", "XOR")},
    "PROD": "refcomm.ReduceOp.PRODUCT",
}


def described(value: object) -> str:
    """For the end of an error: "expected ..., got <this>"."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and isinstance(value, mpi.Comm):
        return "an mpi4py communicator; make a group of it with refcomm.group_from_comm(comm), and pass that as group"
    if mpi and isinstance(value, mpi.Op):
        name = next((name for name in _OPS if value == getattr(mpi, name)), None)
        if name is None:
            return "an mpi4py op that no refcomm.ReduceOp stands for; all_gather the values and combine them"
        return f"mpi4py's MPI.{name}; use {_OPS[name]}"
    return repr(value)
