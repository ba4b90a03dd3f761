"""Which threads could still end a wait, and which of the program's code runs before a rank is finished."""

import subprocess
import sys

import pytest

from tests import jobs

THREADS = """
import threading, time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from refcomm.monitor.threads import count_user_threads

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

FINALIZERS = """
import atexit, sys, types
atexit.register(print, "handler")
from refcomm.monitor.teardown import after_exit_handlers, run_finalizers

def library(name, imports):
    sys.modules[name] = module = types.ModuleType(name)
    module.__file__ = f"/site-packages/{name}.py"
    exec(f"{imports}\\nclass Thing:\\n def __del__(self): print(__name__)", vars(module))
    return module.Thing()

kept = library("bystander", ""), library("communicator", "import mpi4py")
after_exit_handlers(run_finalizers)
after_exit_handlers(lambda: print("finished"))
"""


@pytest.mark.parametrize(
    ("program", "words"),
    [(THREADS, []), (FINALIZERS, ["handler", "communicator", "finished", "bystander"])],
    ids=["threads", "finalizers"],
)
def test_in_a_process_of_its_own(program, words):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=jobs.environment(), capture_output=True, text=True, timeout=jobs.LIMIT)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", words)
