"""The blocking collectives on a file that stays open, by mpi4py's names. C's table needs them before MPI is loaded."""

_FORMS = ("all", "at_all", "ordered")
BLOCKING_ON_A_FILE = (
    *("Set_size", "Preallocate", "Set_view", "Set_atomicity", "Sync", "Seek_shared"),
    *(f"{verb}_{form}{half}" for verb in ("Read", "Write") for form in _FORMS for half in ("", "_begin", "_end")),
)
