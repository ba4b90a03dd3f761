"""Which threads could still end a wait, and which of the program's code runs before a rank is finished."""

import subprocess
import sys

import pytest

from tests import jobs

THREADS = """
import threading, time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from refcomm.watchdog.threads import count_user_threads

def settles_at(expected):
    while count_user_threads() != expected:
        time.sleep(0.01)

def start(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread

never, pool, idle = threading.Event(), ThreadPoolExecutor(), ThreadPoolExecutor()
sleeper, running = start(never.wait), pool.submit(never.wait)
idle.submit(int).result()
for follower in [(sleeper.join,), (running.result,), (wait, [running])]:
    start(*follower)
settles_at(3)
for count, actor in enumerate([(sleeper.join, 99), (running.result, 99), (Future().result,), (wait, [Future()])], 4):
    start(*actor)
    time.sleep(0.05)
    settles_at(count)
never.set()
"""

# Each finalizer says its name, and whether the globals and the imports that it needs still work.
FINALIZERS = """
import atexit, os, sys, types, weakref

class Thing:
    def __init__(self, name, inner=None):
        self.name, self.inner = name, inner

    def __del__(self, write=os.write):
        write(1, f"{self.name}:{sys is not None} ".encode())

atexit.register(os.write, 1, b"handler ")
outer, cycle = Thing("outer", Thing("inner")), Thing("cycle")
cycle.inner = cycle
weakref.finalize(outer, os.write, 1, b"weakref ")
sys.modules["library"] = types.ModuleType("library")
sys.modules["library"].kept = Thing("library")
"""
# Globals that are in no cycle go by their reference counts, which gives another order than the collector's.
NO_CYCLE = """
import os, sys, types
library = sys.modules["library"] = types.ModuleType("library")
exec("class Thing(list):\\n def __del__(self, write=__import__('os').write): write(1, self[0])", vars(library))
Thing = library.Thing
outer = Thing([b"outer ", Thing([b"inner "])])
"""
FINISH = """
import functools
from refcomm.runtime.teardown import after_exit_handlers, after_finalizers
after_exit_handlers(functools.partial(after_finalizers, functools.partial(os.write, 1, b"finished")))
"""
# Python never finalizes the globals of a daemon thread.
DAEMON = """
import threading, time
threading.Thread(target=lambda: time.sleep(99), daemon=True).start()
time.sleep(0.1)
"""


def words_of(program):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=jobs.environment(), capture_output=True, text=True, timeout=jobs.LIMIT)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_which_threads_could_end_a_wait():
    assert words_of(THREADS) == []


@pytest.mark.parametrize(
    ("program", "count"), [(FINALIZERS, 6), (FINALIZERS + DAEMON, 3), (NO_CYCLE, 2)], ids=["plain", "daemon", "script"]
)
def test_a_rank_finishes_after_finalizers_that_run_as_in_plain_python(program, count):
    plain = words_of(program)
    assert len(plain) == count and words_of(program + FINISH) == [*plain, "finished"]
