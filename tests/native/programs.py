"""Programs that use library.c: `programs.py NAME FOLDER`, where the folder has the compiled libraries."""

import atexit
import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time

FOLDER = sys.argv[2]
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])


def load(keep_the_gil=True, name="libsolver"):
    return (ctypes.PyDLL if keep_the_gil else ctypes.CDLL)(f"{FOLDER}/{name}.so")


def with_mpi4py(keep_the_gil=True, name="libsolver"):
    from mpi4py import MPI

    return MPI.COMM_WORLD, load(keep_the_gil, name)


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def is_inside(library):
    return ctypes.c_int.in_dll(library, "inside").value


# Correct programs.


def library_starts_mpi():
    library = load()
    library.start()
    library.finish_at_exit()
    if rank == 1:
        from mpi4py import MPI

        try:
            MPI.COMM_WORLD.Send(b"", 1000)
        except MPI.Exception:
            say("mpi4py raises")
        window = MPI.Win.Allocate(8, comm=MPI.COMM_SELF)
        with contextlib.suppress(MPI.Exception):
            window.Lock(1000)
        window.Free()
    say("sum", library.sum(2))


def sets_an_option_too_late():
    (library := load()).start()
    if rank == 0:
        import mpi4py

        mpi4py.rc.irecv_bufsz = 1 << 20
        from mpi4py.MPI import COMM_WORLD  # noqa: F401
    say("sum", library.sum(2), library.finish())


def library_finalizes_mpi():
    library = load(name="libplugin")
    assert "mpi4py" not in sys.modules
    library.start()
    say("sum", library.sum(2), library.finish())


def library_expects_errors_to_be_fatal():
    library = load()
    library.start()
    library.broadcast_from_nowhere()
    say("went on")


def errors_reach_the_library():
    _, library = with_mpi4py()
    if rank == 0:
        assert library.broadcast_from_nowhere()
    say("sum", library.sum(2))


def every_way_into_mpi():
    comm, library = with_mpi4py()
    plugin = f"{FOLDER}/libplugin.so".encode()
    for call in (library.barrier, library.barrier_from_a_table, *[lambda: library.barrier_in_a_plugin(plugin)] * 2):
        call() if rank == 0 else comm.Barrier()
    say("sum", library.sum(2))


def changes_a_function_pointer():
    _, library = with_mpi4py()
    if rank == 0:
        library.change_the_table()
        assert load().barrier_from_a_table() == 7
    say("sum", library.sum(2))


def a_c_thread_sends_late(keep_the_gil=True):
    _, library = with_mpi4py(keep_the_gil)
    if rank == 0:
        library.send_late_on_a_thread(1)
        library.barrier()
    say("sum", library.receive_from_anyone() if rank else 4)
    if rank == 1:
        library.barrier()


def a_c_thread_sends_late_without_the_gil():
    a_c_thread_sends_late(keep_the_gil=False)


def jumps_out_of_a_call():
    # With THREAD_MULTIPLE, the jump would leave one of MPICH's mutexes locked.
    (library := load()).start()
    library.jump_out_of_a_call()
    time.sleep(3)
    say("sum", library.sum(2), library.finish())


def loads_a_plugin_beside_a_thread():
    comm, library = with_mpi4py(keep_the_gil=False)
    threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
    library.barrier_in_a_plugin(f"{FOLDER}/libplugin.so".encode()) if rank == 0 else comm.Barrier()
    say("sum", library.sum(2))


def frames_are_kept_at_exit():
    """As a profiler does, or the watchdog, on some of the ranks."""
    _, library = with_mpi4py()
    say("sum", library.sum(2))
    if rank == 0:
        frames = []
        sys.setprofile(lambda frame, *_: frames.append(frame) if frame.f_code.co_name == "__call__" else None)


def _one_rank_is_unseen(function):
    import numpy as np

    comm, library = with_mpi4py()
    getattr(library, function)(5) if rank == 0 else comm.Bcast(np.zeros(1, "i"))
    time.sleep(3 * rank)
    comm.Barrier()
    say("sum", library.sum(2))


def on_a_c_thread():
    _one_rank_is_unseen("broadcast_on_a_thread")


def by_address():
    _one_rank_is_unseen("broadcast_by_address")


def a_hook_fails():
    comm, library = with_mpi4py()
    from refcomm.integrations.mpi4py.calls import KnownCall

    begin, KnownCall.begin = KnownCall.begin, KnownCall.begin if rank else None
    total = library.broadcast(2 - rank) + library.broadcast(2 - rank)
    KnownCall.begin = begin
    comm.Barrier()
    say("sum", total)


def other_threads_stay_out():
    _, library = with_mpi4py()
    seen, done = set(), threading.Event()

    def look():
        while not done.is_set():
            seen.add(is_inside(library))

    (thread := threading.Thread(target=look)).start()
    for _ in range(5):
        library.critical_section(0)
    done.set()
    thread.join()
    say("sum", library.sum(2), seen)


def other_threads_go_on():
    """The library lets go of the GIL, and waits for what another thread is to send."""
    import numpy as np

    comm, library = with_mpi4py(keep_the_gil=False)
    threading.Timer(2.5, lambda: comm.Send(np.array([4], "i"), 1 - rank)).start()
    say("sum", library.receive_from_anyone())


def handlers_and_finalizers_stay_out():
    _, library = with_mpi4py()
    seen = []

    def handler(number, frame):
        seen.append((is_inside(library), frame.f_code.co_name))

    signal.signal(signal.SIGALRM, handler)
    assert signal.getsignal(signal.SIGALRM) is handler
    library.critical_section(signal.SIGALRM)
    assert seen == [(0, "handlers_and_finalizers_stay_out")], seen
    try:
        library.critical_section(signal.SIGINT)
        say("no interrupt")
    except KeyboardInterrupt:
        assert not is_inside(library)
    seen.clear()
    gc.callbacks.append(lambda *_: seen.append(is_inside(library)))
    gc.set_threshold(1)
    library.critical_section(0)
    gc.collect()
    assert set(seen) == {0} and gc.isenabled()
    gc.callbacks.clear()
    gc.set_threshold(700)
    say("sum", library.sum(2))


def slow_but_healthy():
    _, library = with_mpi4py()
    # As PETSc does.
    ctypes.CDLL(None).signal(signal.SIGURG, ctypes.CDLL(None).abort)
    # On one line, so that a stack names that line whenever it is taken.
    while rank == 0 and not os.access("go", os.F_OK): time.sleep(0.02)  # noqa: E701  # fmt: skip  # at: slow
    say("sum", library.sum(2))  # at: waits


# Faults.


def only_one_rank_reduces(**options):
    comm, library = with_mpi4py(**options)
    library.prepare_halo((rank - 1) % comm.size, (rank + 1) % comm.size)
    for _ in range(3):
        library.exchange_halo()  # at: halo
        if rank == 0:
            library.sum(1)  # at: sum


def only_one_rank_reduces_without_the_gil():
    only_one_rank_reduces(keep_the_gil=False, name="libplugin")


def c_against_mpi4py():
    from mpi4py import MPI

    _, library = with_mpi4py()
    made = MPI.Intracomm()
    library.duplicate(ctypes.c_void_p(MPI._addressof(made)))
    if rank == 2:
        made.allgather(1)  # at: gather
    made.Barrier()  # at: barrier


def silent_mismatch():
    import numpy as np

    comm, library = with_mpi4py()
    if rank == 2:
        library.broadcast(1)  # at: ints
    else:
        comm.Bcast(np.zeros(1, "f"))  # at: floats


def one_receive_too_many():
    import numpy as np

    comm, library = with_mpi4py()
    comm.Send(np.zeros(1, "i"), 1 - rank)
    for _ in range(2):
        library.receive_from_anyone()  # at: anyone


def raises_and_blocks_at_exit():
    library = load()
    library.start()
    atexit.register(library.receive_from_anyone)
    if rank == 1:
        raise ValueError("no such material")  # at: raise
    library.sum(1)  # at: left waiting


def exits_into_a_collective():
    _, library = with_mpi4py()
    if rank == 1:
        atexit.register(library.barrier)
        sys.exit(0)  # at: exit
    library.sum(1)


def cleans_up_after_an_exception():
    comm, library = with_mpi4py()
    try:
        if rank == 1:
            raise ValueError("no such block")  # at: block
        comm.recv(source=1)
    finally:
        library.barrier()


def library_aborts():
    comm, library = with_mpi4py()
    if rank == 1:
        library.give_up(3)  # at: abort
    comm.Barrier()


def opens_a_file_of_its_own():
    from mpi4py import MPI

    comm, _ = with_mpi4py()
    MPI.File.Open(comm, f"out{rank}", MPI.MODE_CREATE | MPI.MODE_WRONLY).Close()


def hangs_beside_a_thread():
    _, library = with_mpi4py()
    threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
    library.receive_from_anyone()  # at: unseen


globals()[sys.argv[1]]()
