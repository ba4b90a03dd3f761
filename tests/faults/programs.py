"""Small faulty or merely awkward programs. Run as `programs.py NAME ODD_RANK [catch]`.

A comment of the form `at: mark` names a line for the tests.
"""

import concurrent.futures
import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import refcomm as dist

FOR_EVER = 3600


def step(group=None):
    dist.all_reduce(np.ones(4), group=group)  # at: step


def steps(count, group=None):
    for _ in range(count):
        step(group)


def tell(name, **facts):
    """Leave facts for the test, in one piece."""
    Path(f"{name}.{RANK}.tmp").write_text(json.dumps(facts))
    os.replace(f"{name}.{RANK}.tmp", f"{name}.{RANK}.json")


def wait_for(name):
    # On one line, so that a stack names that line whenever it is taken.
    while not os.access(name, os.F_OK): time.sleep(0.02)  # noqa: E701  # fmt: skip  # at: idle


def load_shard():
    tell("late", pid=os.getpid())
    wait_for("go")


def stop():
    tell("stopping", pid=os.getpid())
    os.kill(os.getpid(), signal.SIGSTOP)


def mismatch():
    steps(2)
    dist.all_reduce(np.ones(100 if IS_ODD else 200))  # at: mismatch


def silent_mismatch():
    dist.all_reduce(np.ones(4, np.int32 if IS_ODD else np.float32))  # at: silent
    steps(3)


def forgotten_mismatch():
    dist.all_reduce(np.ones(1 + IS_ODD), async_op=True)
    step()


def uneven_input():
    steps(5 if IS_ODD else 6)


def skips_an_exchange():
    before, after = (peer if 0 <= peer < SIZE else dist.NO_PEER for peer in (RANK - 1, RANK + 1))
    data = np.ones(5000)
    if not IS_ODD:
        dist.sendrecv(data, after, data, before)  # at: halo
    dist.exact_sum(data)  # at: residual


def raises():
    step()
    try:
        if IS_ODD:
            raise KeyError("no such shard")  # at: raise
        step()
    finally:
        if "catch" not in sys.argv:
            dist.destroy_process_group()


def all_raise():
    step()
    raise KeyError("no such shard")


def raises_while_others_compute():
    step()
    if IS_ODD:
        raise KeyError("no such shard")
    time.sleep(FOR_EVER)


def raises_with_a_hook_of_its_own():
    sys.excepthook = lambda kind, error, trace: print("my hook:", error, flush=True)
    raises_while_others_compute()


def raises_while_a_peer_is_stopped():
    step()
    if RANK == 0:
        stop()
    if IS_ODD:
        time.sleep(0.5)
        raise KeyError("no such shard")
    step()


def exits():
    step()
    if IS_ODD:
        sys.exit(0)
    step()


def finalizes():
    from mpi4py import MPI

    step()
    MPI.Finalize() if IS_ODD else step()


def exit_down_a_chain():
    groups = [dist.new_group([rank, rank + 1]) for rank in range(SIZE - 1)]
    if RANK > 0:
        dist.recv(np.ones(1), RANK - 1, groups[RANK - 1])


def checkpoints():
    step()
    if IS_ODD:
        raise KeyError("no such shard")
    try:
        step()
    except dist.PeerExitedError:
        time.sleep(6)
        tell("saved")
        raise


def busy():
    steps(2)
    tell("ready", pid=os.getpid())
    if IS_ODD:
        load_shard()
    step()


def busy_with_handlers():
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, frame: tell(signal.Signals(number).name))
    busy()


def stopped():
    steps(2)
    if IS_ODD:
        stop()
    step()


def stopped_at_the_end():
    step()
    if IS_ODD:
        stop()


def holds_the_gil():
    steps(2)
    if IS_ODD:
        ctypes.PyDLL(None).sleep(FOR_EVER)
    step()


def stopped_inside_the_transfer():
    step()
    data = np.ones(20_000_000)

    def stop_once_it_has_begun():
        while data[0] == 1:
            time.sleep(0)
        stop()

    if IS_ODD:
        sys.setswitchinterval(1e-5)
        threading.Thread(target=stop_once_it_has_begun, daemon=True).start()
    dist.all_reduce(data)


def halts_in_shared_memory(how):
    from refcomm.transports.shared_memory.rounds import Rounds

    step()
    swap, swaps = Rounds.swap, itertools.count()

    def halting(*arguments):
        if IS_ODD and next(swaps) == 3:
            how()
        return swap(*arguments)

    Rounds.swap = halting
    dist.all_reduce(np.ones(2_000_000))  # at: halted


def stopped_in_shared_memory():
    halts_in_shared_memory(stop)


def killed_in_shared_memory():
    halts_in_shared_memory(lambda: os.kill(os.getpid(), signal.SIGKILL))


def reports_its_transports():
    for length in (1, 300_000):
        dist.all_reduce(data := np.ones(length))
        assert (data == SIZE).all()
    tell("transports", names=[entry["transport"] for entry in dist.dump_trace()["entries"]])


def link_is_cut():
    from tests.faults import loopback

    steps(2)
    time.sleep(0.5)
    if IS_ODD:
        loopback.switch(False)
    time.sleep(0.5)
    step()


def dies(how):
    steps(2)
    if IS_ODD:
        time.sleep(1.2)
        how()
    step()


def killed():
    dies(lambda: os.kill(os.getpid(), signal.SIGKILL))


def segfaults():
    dies(lambda: ctypes.string_at(0))  # at: segfault


def late_in_a_subgroup():
    pair, _ = dist.new_subgroups(2)
    if IS_ODD:
        load_shard()
    step(pair)
    dist.barrier()


def both_receive():
    """Only in the last turn, when the calls have been planned."""
    for turn in range(4 if RANK < 2 else 0):
        if turn < 3:
            dist.send(np.ones(1), 1 - RANK)
        dist.recv(np.ones(1), 1 - RANK)  # at: receive
    dist.barrier()


def all_send():
    for turn in range(4):
        early = dist.irecv(np.ones(100_000), (RANK - 1) % SIZE) if turn < 3 else None
        dist.send(np.ones(100_000), (RANK + 1) % SIZE)  # at: send
        early.wait()


def groups_in_other_orders():
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if IS_ODD else 1]:
        step(group)


def wrong_tag():
    if RANK == 0:
        dist.send(np.ones(1), 1, tag=1)  # at: tag one
    elif RANK == 1:
        dist.recv(np.ones(1), 0, tag=2)  # at: tag two
    dist.barrier()


def cycle_with_a_thread():
    def send_later():
        wait_for("go")
        dist.send(np.ones(1), 1)

    if RANK == 0:
        threading.Thread(target=send_later, daemon=True).start()
    dist.recv(np.ones(1), 1 - RANK)
    if RANK == 1:
        dist.send(np.ones(1), 0)


def cycle_with_a_short_timeout():
    work = dist.irecv(np.ones(1), 1 - RANK)
    try:
        work.wait(4 if RANK == 0 else None)
    except dist.DistTimeoutError:
        assert RANK == 0
    dist.send(np.ones(1), 1 - RANK)
    work.wait()


def healthy_oddities():
    """Everything here looks like a fault at first sight."""
    early = SIZE - 1
    rest = dist.new_group(range(early))
    pending = dist.irecv(np.ones(1), 1, tag=9) if RANK == 0 else None
    for tag in range(5000 * (RANK < 2)):
        (dist.send if RANK else dist.recv)(np.ones(1), 1 - RANK, tag=10 + tag)
    if early == RANK:
        return
    if RANK == 0:
        assert dist.recv(np.ones(1)) == 1
    elif RANK == 1:
        ctypes.PyDLL(None).sleep(3)
        dist.send(np.ones(1), 0)
        dist.send(np.ones(1), 0, tag=9)
    steps(3, rest)
    assert pending is None or pending.wait()


def send_and_go():
    if RANK == 0:
        dist.isend(np.arange(1_000_000), 1)
    else:
        data = np.zeros(1_000_000, int)
        time.sleep(2)
        dist.recv(data, 0)
        assert data[-1] == 999_999


def forks():
    def worker():
        assert dist.get_rank() == RANK
        try:
            step()
        except dist.DistBackendError:
            return
        os._exit(9)

    step()
    finishing, terminated = (multiprocessing.get_context("fork").Process(target=job) for job in (worker, signal.pause))
    for process in (finishing, terminated):
        process.start()
    time.sleep(0.2)
    terminated.terminate()
    for process in (finishing, terminated):
        process.join()
    assert (finishing.exitcode, terminated.exitcode) == (0, -signal.SIGTERM)
    if not (child := os.fork()):
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    step()
    assert len(dist.dump_trace()["entries"]) == 2


def restarts():
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(RANK % 2, -RANK)
    for comm in (half, None):
        dist.destroy_process_group()
        assert not dist.is_initialized() and dist.group.WORLD is None
        dist.init_process_group(comm=comm)
        data = np.ones(1)
        dist.all_reduce(data)
        assert (data[0], dist.get_rank()) == ((half.size, half.rank) if comm else (SIZE, RANK))
    MPI.Finalize()


def stale_messages():
    for value in range(6):
        group, data = dist.new_group(), np.full(1, value)
        if RANK == 0:
            dist.send(data, 1, group)
            dist.send(data + 100, 1, group)
        else:
            # The rare group that shares its tags with an earlier one raises instead.
            with contextlib.suppress(RuntimeError):
                dist.recv(data, 0, group)
            assert data == value
        dist.barrier()
        dist.destroy_process_group(group)


def listens_in_vain(wait):
    if not IS_ODD:
        wait(dist.irecv(np.ones(1), 1 - RANK))


def waits_in_a_loop():
    def wait(work):
        while True:
            with contextlib.suppress(dist.DistTimeoutError):
                work.wait(0.3)

    listens_in_vain(wait)


def waits_on_a_future():
    listens_in_vain(lambda work: concurrent.futures.wait([work.get_future()]).done.pop().result())


def gives_up_waiting():
    if IS_ODD:
        load_shard()
    dist.all_reduce(np.ones(1), async_op=True).wait(1.5)


def is_interrupted():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    data = np.ones(1)
    if IS_ODD:
        wait_for("go")
    else:
        signal.setitimer(signal.ITIMER_REAL, 1.5)
    try:
        dist.all_reduce(data)
    except KeyboardInterrupt:
        data[0] = 100
        Path("go").touch()
        try:
            step()
        finally:
            assert data[0] == 100


def calls_from_a_handler():
    signal.signal(signal.SIGALRM, lambda *_: step())
    data = np.ones(20_000_000, np.float16)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    while True:
        dist.all_reduce(data)


def raises_long_after_a_caught_error():
    pair = dist.new_group([0, 1])
    with contextlib.suppress(dist.MonitoredBarrierError):
        time.sleep(1.5 * (RANK == 0))
        dist.monitored_barrier(pair, 0.3)
    steps(10)
    raises_while_others_compute()


def many_pending_calls():
    time.sleep(2 * RANK)
    arrays = [np.ones(1) for _ in range(10_000)]
    idle = [dist.irecv(np.ones(1), 1 - RANK, tag=tag) for tag in range(300)]
    threading.Thread(target=dist.recv, args=(np.ones(1), 1 - RANK, None, 999), daemon=True).start()
    for work in [dist.all_reduce(data, async_op=True) for data in arrays]:
        work.wait()
    assert arrays[-1] == SIZE and not idle[0].is_completed()
    dist.barrier()


def misses_a_barrier(absence=load_shard):
    absent = json.loads(os.environ["ABSENT"])
    step()
    if RANK in absent:
        absence()
    began = time.monotonic()
    try:
        dist.monitored_barrier(timeout=float(os.environ["LIMIT"]), wait_all_ranks=os.environ["ALL"] == "1")
    except dist.MonitoredBarrierError as error:
        tell("barrier", missing=error.missing_ranks, message=str(error), waited=time.monotonic() - began)
    try:
        step()
    except dist.DistError as error:
        tell("after", message=str(error))


def stopped_before_a_barrier():
    misses_a_barrier(stop)


def exits_before_a_barrier():
    misses_a_barrier(sys.exit)


def a_fault_in_the_diagnosis():
    from refcomm.watchdog import watchdog

    watchdog.self_report = None
    load_shard() if IS_ODD else step()


def a_receive_on_a_group_long_gone():
    group = dist.new_group(timeout=1)
    work = None if IS_ODD else dist.irecv(np.ones(1), 1, group)
    dist.destroy_process_group(group)
    for _ in range(70):
        dist.destroy_process_group(dist.new_group())
    work and work.wait()


def logs():
    records = []
    dist.register_logger(lambda record: records.append([record.strings, record.integers]))
    if IS_ODD:
        time.sleep(5)
        return
    work = dist.all_reduce(np.ones(1), async_op=True)
    while not any("work_nccl_exception" in strings for strings, _ in records):
        time.sleep(0.1)
    tell("records", records=records, error=str(work.exception()))


if __name__ == "__main__":
    if os.environ.get("THREAD_LEVEL"):
        import mpi4py

        mpi4py.rc.thread_level = os.environ["THREAD_LEVEL"]
    if os.environ.get("TEST_PROCESSORS") == "plenty":
        os.sched_getaffinity = lambda pid: set(range(64))
    dist.init_process_group()
    RANK, SIZE = dist.get_rank(), dist.get_world_size()
    IS_ODD = int(sys.argv[2]) == RANK
    try:
        globals()[sys.argv[1]]()
    except dist.DistError as error:
        tell("error", kind=type(error).__name__, culprits=error.culprits, message=str(error))
        if "catch" not in sys.argv:
            raise
