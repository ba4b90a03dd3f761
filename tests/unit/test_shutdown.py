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

FINALIZERS = """
import atexit, sys, types
atexit.register(print, "handler")
from refcomm.runtime.finalizers import run_communicating_finalizers
from refcomm.runtime.teardown import after_exit_handlers

def thing(name, imports, body):
    sys.modules[name] = module = types.ModuleType(name)
    methods = f" def __del__(self): self.close()\\n def close(self): print(__name__.split('_')[0]); {body}"
    exec(f"{imports}\\nclass Thing:\\n{methods}", vars(module))
    return module.Thing()

kept = [
    thing("idle_socket", "", "False and self.send()"),
    thing("idle_file", "import mpi4py", "False and self.flush()"),
    thing("communicator", "import mpi4py\\ndef leave(): comm.Barrier()", "False and leave()"),
]
after_exit_handlers(run_communicating_finalizers)
after_exit_handlers(lambda: print("finished"))
"""

# Plain Python never finalizes these globals, and joining the thread would hang.
DAEMON = """
import mpi4py, threading, time
from refcomm.runtime.finalizers import run_communicating_finalizers
from refcomm.runtime.teardown import after_exit_handlers

class Prefetcher:
    def __del__(self):
        print("finalized")
        comm.Barrier()

kept = Prefetcher()
threading.Thread(target=lambda: time.sleep(99), daemon=True).start()
time.sleep(0.1)
after_exit_handlers(run_communicating_finalizers)
"""


@pytest.mark.parametrize(
    ("program", "words"),
    [(THREADS, []), (FINALIZERS, ["handler", "communicator", "finished", "idle", "idle"]), (DAEMON, [])],
    ids=["threads", "finalizers", "daemon"],
)
def test_in_a_process_of_its_own(program, words):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=jobs.environment(), capture_output=True, text=True, timeout=jobs.LIMIT)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", words)
