import re

from refcomm.transports.ucc.table import TABLE
from tests import jobs

EVERY_CALL = """
import refcomm as dist
from tests.spmd.calls import MOVING, REDUCING, Call
dist.init_process_group()
for name in MOVING + REDUCING:
    Call(name, "float32", seed=1).start().check()
dist.barrier()
dist.exact_sum(float(dist.all_reduce_value(1)))
names = {entry["profiling_name"] for entry in dist.dump_trace()["entries"]}
assert {name for name in names if not name.startswith("ucc:")} == {"mpi:scan", "mpi:exscan"}
"""

BACKENDS_OF_GROUPS = """
import numpy as np
import refcomm as dist
dist.init_process_group("cpu:mpi,cuda:ucc")
assert dist.get_backend() == "cpu:mpi,cuda:ucc"

def ran_on(group):
    data = np.ones(2)
    dist.all_reduce(data, group=group)
    assert (data == dist.get_world_size(group)).all()
    return dist.dump_trace()["entries"][-1]["profiling_name"]

assert ran_on(None) == "mpi:all_reduce"
assert ran_on(dist.new_group(backend="ucc")) == "ucc:all_reduce"
dist.destroy_process_group()

dist.init_process_group("mpi")
for ranks in ([0, 1], [1, 2], [0, 1], [0, 1, 2], [2]):
    group = dist.new_group(ranks, backend="ucc", use_local_synchronization=len(ranks) == 2)
    if dist.get_rank() in ranks:
        assert (dist.get_backend(group), ran_on(group)) == ("ucc", "ucc:all_reduce")
        dist.destroy_process_group(group)
"""


def test_uccs_own_trace_shows_every_collective_and_stays_off_stdout(tmp_path):
    program = f"import os; os.dup2(os.open('stdout', os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)\n{EVERY_CALL}"
    job = jobs.run(2, ["-c", program], tmp_path, UCC_COLL_TRACE="info")
    assert job.status == 0, job.output
    traced = {name.lower() for name in re.findall(r"coll_init: (\w+)", job.output)}
    assert traced >= {
        *("allgather", "allgatherv", "allreduce", "alltoall", "alltoallv", "barrier", "bcast"),
        *("gatherv", "reduce", "reduce_scatter", "scatterv"),
    }, job.output
    assert (tmp_path / "stdout").read_text() == ""


def test_backends_by_device_and_by_group(tmp_path):
    job = jobs.run(3, ["-c", BACKENDS_OF_GROUPS], tmp_path)
    assert (job.status, job.output) == (0, "")


def test_one_rank_without_the_library_fails_them_all(tmp_path):
    program = (
        "import os, refcomm\n"
        "if os.environ['OMPI_COMM_WORLD_RANK'] == '1': os.environ['REFCOMM_UCC_LIBRARY'] = 'absent.so'\n"
        "try: refcomm.init_process_group()\n"
        "except refcomm.DistBackendError as error: print(f'culprits {error.culprits} {error}')\n"
    )
    job = jobs.run(3, ["-c", program], tmp_path)
    assert job.status == 0 and job.output.count("culprits [1]") == 3 and "path of libucc.so" in job.output


def test_the_docs_print_the_table():
    page = jobs.ROOT / "docs" / "reference" / "transports.md"
    rows = re.findall(r"^\| (cpu|cuda) \| (.*) \| (.*) \|$", page.read_text(), re.MULTILINE)
    printed = {
        (memory, dtype, op) for memory, dtypes, ops in rows for dtype in dtypes.split(", ") for op in ops.split(", ")
    }
    assert printed == {
        (memory, dtype, op) for memory, dtypes in TABLE.items() for dtype, ops in dtypes.items() for op in ops
    }


SLOW_TO_SEE_THE_CLOSE = """
import time
import refcomm as dist
from refcomm.transports.channel import MpiChannel

class Second:
    def __init__(self):
        self.end = time.monotonic() + 1

    def Test(self):
        return time.monotonic() > self.end

def close_late(*arguments, close=MpiChannel.close_with_peers):
    MpiChannel.close_with_peers = close
    for number, request in enumerate(close(*arguments)):
        yield request
        # The barrier, after which the other rank goes on.
        if number == 2:
            yield Second()

dist.init_process_group()
if dist.get_rank() == 1:
    MpiChannel.close_with_peers = close_late
dist.destroy_process_group()
dist.init_process_group()
time.sleep(0.5)
"""


def test_a_program_may_end_while_one_rank_is_closing_an_earlier_run(tmp_path):
    job = jobs.run(2, ["-c", SLOW_TO_SEE_THE_CLOSE], tmp_path)
    assert (job.status, job.output) == (0, "")
