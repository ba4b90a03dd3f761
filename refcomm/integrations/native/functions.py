"""The functions of MPI's C interface that are tracked, each with a letter for the type of each argument.

`p` is a pointer or an address, `i` an int, `h` a handle, and `n` a count, which is 64 bits wide in the function's
large-count form. A file's handle is a pointer in every MPI. Arguments at the end that no hook reads may be left out.
"""

from __future__ import annotations

from refcomm.integrations.mpi4py.file_calls import BLOCKING_ON_A_FILE

# The blocking forms. Those that make a request take its address last.
COLLECTIVES = {
    "Barrier": "h",
    "Bcast": "pnhih",
    **dict.fromkeys(("Gather", "Scatter"), "pnhpnhih"),
    "Gatherv": "pnhppphih",
    "Scatterv": "ppphpnhih",
    **dict.fromkeys(("Allgather", "Alltoall", "Neighbor_allgather", "Neighbor_alltoall"), "pnhpnhh"),
    **dict.fromkeys(("Allgatherv", "Neighbor_allgatherv"), "pnhppphh"),
    **dict.fromkeys(("Alltoallv", "Neighbor_alltoallv"), "ppphppphh"),
    **dict.fromkeys(("Alltoallw", "Neighbor_alltoallw"), "pppppppph"),
    "Reduce": "ppnhhih",
    **dict.fromkeys(("Allreduce", "Scan", "Exscan", "Reduce_scatter_block"), "ppnhhh"),
    "Reduce_scatter": "ppphhh",
}
SENDS = ("Send", "Ssend", "Rsend", "Bsend")
# With mpi4py's name for each, which goes on record. The parent is the first argument, and the new one the last.
CONSTRUCTORS = {
    "Comm_dup": ("Dup", "hp"),
    "Comm_dup_with_info": ("Dup", "hhp"),
    "Comm_create": ("Create", "hhp"),
    "Comm_split": ("Split", "hiip"),
    "Comm_split_type": ("Split_type", "hiihp"),
    "Cart_create": ("Create_cart", "hippip"),
    "Cart_sub": ("Sub", "hpp"),
    "Graph_create": ("Create_graph", "hippip"),
    "Dist_graph_create": ("Create_dist_graph", "hipppphip"),
    "Dist_graph_create_adjacent": ("Create_dist_graph_adjacent", "hippipphip"),
    "Intercomm_merge": ("Merge", "hip"),
}
# With the place of the communicator. The new window or file is the last argument.
WINDOW_CONSTRUCTORS = {
    "Win_create": (4, "ppnhhp"),
    "Win_allocate": (3, "pnhhpp"),
    "Win_allocate_shared": (3, "pnhhpp"),
    "Win_create_dynamic": (1, "hhp"),
    "File_open": (0, "hpihp"),
}
# The first argument is the file. Those that make a request take its address last.
FILE_COLLECTIVES = {
    **{f"File_{name.lower()}": "p" for name in BLOCKING_ON_A_FILE},
    **dict.fromkeys(("File_iread_all", "File_iwrite_all"), "ppnhp"),
    **dict.fromkeys(("File_iread_at_all", "File_iwrite_at_all"), "pppnhp"),
}
FILE_WRITES = ("File_write", "File_write_at")
# The window is the last argument, except in Win_test.
EPOCH_CALLS = {
    **dict.fromkeys(("Win_post", "Win_start"), "hih"),
    **dict.fromkeys(("Win_complete", "Win_wait", "Win_unlock_all", "Win_flush_all", "Win_flush_local_all"), "h"),
    "Win_lock": "iiih",
    **dict.fromkeys(("Win_lock_all", "Win_unlock", "Win_flush", "Win_flush_local"), "ih"),
    "Win_test": "hp",
}
# They can wait for other ranks, and all that is recorded is that this one is inside.
UNSEEN = (
    *("Comm_join", "Comm_spawn", "Comm_spawn_multiple", "Comm_accept", "Comm_connect", "Comm_create_from_group"),
    *("Intercomm_create_from_groups", "Buffer_detach", "Comm_set_info", "Win_set_info", "File_set_info"),
)
ERROR_HANDLERS = ("Comm_create_errhandler", "Win_create_errhandler", "File_create_errhandler")
STARTS = ("Init", "Init_thread")
# Not MPI's: how C and libstdc++'s std::thread start a thread.
THREAD_STARTS = (
    "pthread_create",
    "_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE",
)

FUNCTIONS = {
    **COLLECTIVES,
    **{f"I{name.lower()}": f"{types}p" for name, types in COLLECTIVES.items()},
    **{f"{name}_init": f"{types}hp" for name, types in COLLECTIVES.items()},
    **dict.fromkeys(SENDS, "pnhiih"),
    **{form: "pnhiihp" for name in (*SENDS, "Recv") for form in (f"I{name.lower()}", f"{name}_init")},
    "Recv": "pnhiihp",
    **dict.fromkeys(("Sendrecv", "Isendrecv"), "pnhiipnhiihp"),
    **dict.fromkeys(("Sendrecv_replace", "Isendrecv_replace"), "pnhiiiihp"),
    **{"Probe": "iihp", "Iprobe": "iihpp", "Mprobe": "iihpp", "Improbe": "iihppp"},
    **{"Wait": "pp", "Waitall": "ipp", "Waitany": "ippp", "Waitsome": "ipppp"},
    **{"Test": "ppp", "Testall": "ippp", "Testany": "ipppp", "Testsome": "ipppp"},
    **{"Start": "p", "Startall": "ip", "Cancel": "p", "Request_free": "p", "Request_get_status": "hp"},
    **{name: types for name, (_, types) in (CONSTRUCTORS | WINDOW_CONSTRUCTORS).items()},
    **{"Comm_idup": "hpp", "Comm_idup_with_info": "hhpp", "Comm_create_group": "hhip", "Intercomm_create": "hihiip"},
    **{"Comm_free": "p", "Comm_disconnect": "p", "Win_fence": "ih", "Win_free": "p", "File_close": "p"},
    **FILE_COLLECTIVES,
    **dict.fromkeys(FILE_WRITES, "p"),
    **EPOCH_CALLS,
    **dict.fromkeys((*UNSEEN, *ERROR_HANDLERS, *STARTS), ""),
    "Abort": "hi",
}


def tracked_name(symbol: str) -> str | None:
    """As in "Allreduce", for "PMPI_Allreduce_c". Fortran's bindings call the profiling interface."""
    prefix, _, name = symbol.removesuffix("_c").partition("_")
    return name if prefix in ("MPI", "PMPI") and name in FUNCTIONS else None
