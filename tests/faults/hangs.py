"""Programs that hang where no thread of a rank can tell: hangs.py NAME WAY, where WAY is api or run.

The last rank is the odd one. A comment of the form `at: mark` names a line for the tests.
"""

import atexit
import contextlib
import ctypes
import logging
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import refcomm as dist

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
SIZE = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["PMI_SIZE"])
IS_ODD, IS_API = RANK == SIZE - 1, sys.argv[2] == "api"
FOR_EVER = 3600


def start():
    global MPI, comm
    if IS_API:
        dist.init_process_group()  # at: init
    from mpi4py import MPI  # at: import

    comm = MPI.COMM_WORLD
    step()
    Path(f"pid.{RANK}.tmp").write_text(str(os.getpid()))
    os.replace(f"pid.{RANK}.tmp", f"pid.{RANK}")


def step(length=4):
    dist.all_reduce(np.ones(length)) if IS_API else comm.Allreduce(MPI.IN_PLACE, np.ones(length))  # at: step


def until_released():
    # On one line, so that a stack names that line whenever it is taken.
    while not os.access("go", os.F_OK): time.sleep(0.02)  # noqa: E701  # fmt: skip  # at: idle


def late_for_start_up():
    if IS_ODD:
        until_released()
    start()


def sleeps_in_c_before_start_up():
    if IS_ODD and ctypes.CDLL(None).sleep(9):
        never_stops()
    start()


def exits_before_start_up():
    if not IS_ODD:
        start()


def fails_an_import():
    if IS_ODD:
        __import__("no_such_module")
    start()


def between_two_runs(fault):
    start()
    dist.destroy_process_group()
    if IS_ODD:
        fault()
    dist.init_process_group()


def raises_between_two_runs():
    between_two_runs(lambda: {}["phase"])  # at: between


def exits_between_two_runs():
    between_two_runs(sys.exit)


def late_between_two_runs():
    between_two_runs(until_released)


def finishes_first():
    start()
    if not IS_ODD:
        until_released()


def leaves_a_thread(how):
    start()
    threading.Thread(target=threading.Event().wait if how != "exit" else until_released, daemon=not IS_ODD).start()
    if IS_ODD and how == "exit":
        sys.exit(1)  # at: exit
    if IS_ODD and how == "hook":
        sys.excepthook = lambda kind, error, trace: print("my hook:", error, flush=True)
        raise KeyError("no such shard")  # at: hooked
    if IS_ODD:
        raise SystemExit("no such shard")
    step()


def exits_past_a_thread():
    leaves_a_thread("exit")


def ends_past_a_thread_that_never_wakes():
    leaves_a_thread("SystemExit")


def raises_past_a_hook_and_a_thread():
    leaves_a_thread("hook")


def ends_past_a_thread_on_a_queue():
    start()
    threading.Thread(target=queue.SimpleQueue().get, daemon=not IS_ODD).start()


def ends_past_a_thread_that_sleeps():
    start()
    threading.Thread(target=time.sleep, args=(6 * IS_ODD,)).start()


def ends_past_a_thread_that_works():
    start()
    threading.Thread(target=churn, args=(6 * IS_ODD,)).start()


def churn(seconds=FOR_EVER):
    """Makes and drops frames, which is what crashes a reader that lacks the GIL."""

    def nest(depth):
        return nest(depth - 1) if depth else sum(number for number in range(5))

    end = time.monotonic() + seconds
    while time.monotonic() < end and not Path("go").exists():
        sorted(range(0, 400, 20), key=nest)


def churn_in_threads():
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(churn, [FOR_EVER] * 12))


def is_busy_in_threads_everywhere():
    start()
    if IS_ODD:
        (worker := multiprocessing.get_context("fork").Process(target=churn_in_threads)).start()
        worker.join(4)
        churn_in_threads()
        worker.join()
        assert worker.exitcode == 0
    step()


def is_busy_in_threads_before_start_up():
    if IS_ODD:
        churn_in_threads()
    start()


def all_exit_and_meet_later():
    start()
    atexit.register(step)
    threading.Thread(target=time.sleep, args=(3 * IS_ODD,)).start()
    sys.exit(7)


def a_hook_that_hangs():
    start()
    if IS_ODD:
        sys.excepthook = lambda *_: until_released()
        raise KeyError("no such shard")  # at: unhooked
    step()


class Receiver:
    def __del__(self):
        comm.recv(source=(RANK + 1) % SIZE)  # at: finalizer


def all_wait_in_finalizers():
    global kept
    start()
    kept = Receiver()


def a_slow_signal_handler():
    start()
    if IS_ODD:
        signal.signal(signal.SIGALRM, lambda *_: until_released())
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    else:
        time.sleep(1)
    step(100_000)


def all_poll():
    start()
    peer = (RANK + 1) % SIZE
    request = dist.irecv(np.ones(1), peer) if IS_API else comm.irecv(source=peer)
    while not (request.is_completed() if IS_API else request.Get_status()):
        time.sleep(0.01)
    request.wait()


def probes_for_a_rank_that_exits():
    start()
    while not IS_ODD and not comm.Iprobe(source=SIZE - 1):  # at: probe
        pass


def listens_while_it_works():
    start()
    for _ in range(40):
        comm.iprobe(tag=9)
        time.sleep(0.1)
        step()
    comm.isend(None, (RANK + 1) % SIZE, 9).wait()
    while not comm.iprobe(tag=9):
        pass
    comm.recv(tag=9)


def catches_and_exits():
    start()
    try:
        comm.allgather(threading.Lock() if IS_ODD else None)
    except TypeError:
        logging.exception("failed")
        sys.exit(1)


def calls_after_finalize():
    start()
    MPI.Finalize()  # at: finalize
    if IS_ODD:
        comm.Send(np.ones(1), 0)  # at: too late


def works_in_steps():
    start()
    while not Path("go").exists() or not IS_ODD:
        time.sleep(0.3 * IS_ODD)
        if not vote(True):
            return
    vote(False)


def vote(goes_on):
    flag = np.array([goes_on], np.int32)
    if IS_API:
        dist.all_reduce(flag, dist.ReduceOp.MIN, async_op=True).wait(2.5)
    else:
        comm.Allreduce(MPI.IN_PLACE, flag, MPI.MIN)
    return flag[0]


def holds_the_gil():
    start()
    # SIGUSR1 may end the first.
    for _ in range(2 * IS_ODD):
        ctypes.PyDLL(None).sleep(FOR_EVER)  # at: native
    step()


def computes():
    start()
    ballast = np.empty(40_000_000 * IS_ODD)
    # In parts, since fresh pages can come so slowly that the whole would outlast the timeout.
    for part in np.split(ballast, 40):
        part[:] = 1
        step()
    while IS_ODD:
        ballast[0] += 1
    step()


@contextlib.contextmanager
def synchronised():
    try:
        yield
    finally:
        dist.barrier() if IS_API else comm.Barrier()


def unwinds_into_a_collective():
    start()
    with synchronised():
        if IS_ODD:
            raise ValueError("bad batch")  # at: unwind
        step()


def load_sample():
    time.sleep(FOR_EVER)  # at: worker


def waits_for_a_worker():
    start()
    if IS_ODD:
        target = churn if "busy" in sys.argv else load_sample
        (worker := multiprocessing.get_context("fork").Process(target=target)).start()
        Path("worker").write_text(str(worker.pid))
        worker.join()
    step()


def outlives_a_helper():
    if IS_ODD:
        Path("helper.py").write_text("raise SystemExit(3)")
        assert subprocess.call([sys.executable, "-m", "refcomm", "run", "helper.py"]) == 3
    never_stops()


def never_stops():
    start()
    while True:
        step()
        time.sleep(0.001)


def goes_on_and_then_exits():
    start()
    until_released()
    if not IS_ODD or "healthy" in sys.argv:
        step()


def sends_on_another_communicator():
    start()
    other = comm.Dup()
    if IS_ODD:
        other.Send(np.ones(4), 0)  # at: other send
        for _ in range(10):
            MPI.COMM_SELF.Barrier()
    else:
        comm.Recv(np.ones(4), 1)
    comm.Barrier()


def never_starts_a_request():
    start()
    if IS_ODD:
        comm.Send_init(np.ones(4), 0).Wait()  # at: unstarted
    else:
        comm.Recv(np.ones(4), 1)
    comm.Barrier()


def a_wildcard_takes_the_message():
    start()
    if RANK == 0:
        dist.recv(np.ones(1)) if IS_API else comm.recv()  # at: wildcard
        dist.recv(np.ones(1), 1) if IS_API else comm.recv(source=1)
    else:
        dist.send(np.ones(1), 0) if IS_API else comm.send(None, 0)
    step()


def calls_through_a_library():
    import toolkit

    start()
    toolkit.finish(IS_API, 4)  # at: first use
    if not IS_ODD:
        toolkit.finish(IS_API, 4)  # at: second use


if __name__ == "__main__":
    globals()[sys.argv[1]]()
