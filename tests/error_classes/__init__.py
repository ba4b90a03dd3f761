"""One mpi4py program for each class of error in MPI-CorrBench and the MPI Bugs Initiative (MBI), and its correct twin.

The classes come from those taxonomies, not from what refcomm detects. There is one for each of MBI's detailed labels
and each kind of CorrBench case, and more only where the benchmarks test another rule of MPI under the same label.

A docstring's first line gives the labels. "# at: NAME" marks the MPI call that the fault makes wrong: for a missing
call, the one that is left without its partner, and for a misused buffer, the one that owns the buffer.

Left out, because mpi4py cannot express them:
- A null pointer for a request, flag, status or new datatype: these are return values, or optional.
- A handle that was never initialised: a new object is a null handle, which the `invalid_` classes cover.
- A count that disagrees with the arrays of a struct datatype: it is their length.
- A negative size of a window over an array, or a window over a dead stack frame: the size is the array's, and the
  window keeps the array alive.

Left out, because they are no class of their own:
- Faults that depend on the input or on control flow: in one run, each is one of the classes here.
- Windows that overlap: MPI allows them, and only conflicting accesses are wrong.
"""
