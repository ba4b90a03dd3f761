"""Each kind of fault fails its own test with a verdict, and the next test passes."""

import re

import pytest

HEAD = """
import ctypes, os, sys, threading, time
from unittest import mock
import numpy as np
import pytest
import refcomm as dist

pytestmark = pytest.mark.ranks(3, timeout=60)

@pytest.fixture
def world():
    dist.init_process_group()
    yield
    dist.destroy_process_group()
"""
NEXT = """
def test_next(comm):
    assert comm.allreduce(10) == 30 and comm.sendrecv(7, (comm.rank + 1) % 3) == 7
"""
# The body of each test, and what its report must say. A number stands for that line of the body.
FAULTS = {
    "deadlock": ("comm.recv(source=(comm.rank + 1) % 3)", ["deadlock: ranks 0-2 wait for each other", 1]),
    "returns early": (
        "if comm.rank:\n    comm.barrier()",
        ["rank 0 has left the test", "ranks 1-2: waiting in Barrier", 2],
    ),
    "skips alone": ("comm.rank or pytest.skip('lacking')\ncomm.barrier()", ["rank 0", "has skipped the test", 2]),
    "exits": ("comm.rank == 2 and os._exit(3)\ncomm.barrier()", ["rank 2", "called os._exit(3)", 1, 2]),
    "crashes": (
        "print('last words')\ncomm.rank == 1 and ctypes.string_at(0)\ncomm.barrier()",
        ["rank 1", "Segmentation fault", "last words", 2],
    ),
    "silent mismatch": (
        "comm.Bcast(np.ones(4, np.int32 if comm.rank else np.float32))\n[comm.barrier() for _ in range(2500)]",
        ["mismatch in dtype at Bcast #4", "rank 0 differs", 1],
    ),
    "message of another type": (
        "comm.rank == 0 and comm.Send(np.ones(2, np.int32), 1)\ncomm.rank == 1 and comm.Recv(np.ones(2, np.float32))",
        ["mismatch in dtype in a message", 1, 2],
    ),
    "unreceived": ("comm.rank or comm.send(1, 1, tag=5)", ["never received", "rank 0 sent rank 1", "tag 5", 1]),
    "unreceived and freed": (
        "own = comm.Dup()\ncomm.rank or own.send(1, 1, tag=5)\nrequest.addfinalizer(own.Free)",
        ["never received", 2],
    ),
    "one more collective": ("comm.rank or comm.bcast(1)", ["rank 0 made bcast", "ranks 1-2 never did", 1]),
    "open is mocked": (
        "request.getfixturevalue('monkeypatch').setattr('builtins.open', mock.mock_open())\nassert not comm.rank",
        ["rank 1 failed"],
    ),
    "API, returns early": (
        "request.getfixturevalue('world')\ncomm.rank and dist.all_reduce(np.ones(3))",
        ["all_reduce #1", "rank 0 has left the test", 2],
    ),
    "API, unreceived": (
        "request.getfixturevalue('world')\ncomm.rank or dist.send(np.ones(3), 1)",
        ["never received", 2],
    ),
}
# One of each way to a verdict runs on both MPIs.
ON_EACH_MPI = ("deadlock", "crashes")


def write(pytester, body, decorator=""):
    """Between two tests that pass. Gives the number of the line before the body."""
    head = f"{HEAD}\ndef test_first(comm):\n    [comm.barrier() for _ in range(3)]\n{decorator}\n"
    head += "def test_fault(comm, request):\n"
    (pytester.path / "test_it.py").write_text(head + re.sub("(?m)^", "    ", body) + f"\n{NEXT}")
    return head.count("\n")


def assert_only_it_fails(outcomes):
    expected = {"test_first": "passed", "test_fault": "failure", "test_next": "passed"}
    assert (outcomes.status, outcomes.by_name) == (1, expected), outcomes.output
    return outcomes.text("test_fault")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.each_mpi] * (name in ON_EACH_MPI)) for name in FAULTS]
)
def test_a_fault_gets_its_verdict(name, pytester, run):
    body, texts = FAULTS[name]
    before = write(pytester, body)
    report = assert_only_it_fails(run())
    for text in texts:
        assert (text if isinstance(text, str) else f"test_it.py:{before + text}") in report
    assert "timeout" not in report


def test_a_failure_shows_its_assertion_once_and_a_line_for_those_who_waited(pytester, run):
    before = write(pytester, "print('I am', comm.rank)\nassert [comm.rank, 2] != [1, 2], 'odd'\ncomm.allreduce(1)")
    outcomes = run()
    assert_only_it_fails(outcomes)
    for text in (
        "rank 1 failed:",
        "E       assert [1, 2] != [1, 2]",
        f"ranks 0,2: waiting in allreduce #4 at test_it.py:{before + 3}",
        "FAILED test_it.py::test_fault - rank 1: AssertionError: odd",
    ):
        assert outcomes.output.count(text) == 1, outcomes.output
    assert re.findall(r"Captured stdout on rank (\d) -+\nI am (\d)", outcomes.output) == [(n, n) for n in "012"]


def test_ranks_that_fail_at_one_line_share_a_traceback(pytester, run):
    write(pytester, "assert min(comm.rank, 1) == 5")
    report = assert_only_it_fails(run())
    assert report.count(">       assert min") == 1
    assert "rank 0 failed:" in report and "ranks 1-2: assert 1 == 5" in report


def test_ranks_that_get_an_error_for_a_failed_rank_have_only_waited(pytester, run):
    write(pytester, "dist.init_process_group()\nassert comm.rank != 2\ndist.monitored_barrier(timeout=0.05)")
    report = assert_only_it_fails(run())
    assert "ranks 0-1 failed" not in report and "ranks 0-1: got MonitoredBarrierError for rank 2" in report


def test_a_test_that_is_out_of_time_names_the_rank_and_its_line(pytester, run):
    before = write(pytester, "comm.rank or time.sleep(600)\ncomm.barrier()", "@pytest.mark.ranks(3, timeout=2)")
    report = assert_only_it_fails(run())
    assert "timeout after 2.0 s: rank 0 is still running" in report
    assert f"now at test_it.py:{before + 1}" in report and "ranks 1-2: waiting in Barrier" in report


def test_the_timeout_holds_in_the_teardown_of_a_failed_test(pytester, run):
    body = "request.addfinalizer(lambda: time.sleep(600))\nassert not 'this'"
    write(pytester, body, "@pytest.mark.ranks(3, timeout=2)")
    report = assert_only_it_fails(run())
    assert "ranks 0-2 failed" in report and "timeout after 2.0 s" in report


def test_refcomms_own_frames_are_left_out(pytester, run):
    write(pytester, "request.getfixturevalue('world')\ndist.all_reduce(np.ones(1 + comm.rank))")
    report = assert_only_it_fails(run())
    assert "ranks 0-2 failed" in report and "mismatch in shape" in report and "dispatch.py" not in report


LOOK_ALIKES = """
def test_a_late_rank(comm):
    time.sleep(2 * (comm.rank == 0))
    comm.barrier()

def test_a_rank_that_is_through_while_others_work(comm):
    time.sleep(1.5 * (comm.rank == 1))
    comm.rank == 1 and comm.send(1, 2)
    comm.rank == 2 and comm.recv(source=1)

def test_a_thread_that_outlives_the_body(comm, request):
    if comm.rank == 0:
        (thread := threading.Timer(1.5, comm.send, [1, 1])).start()
        request.addfinalizer(thread.join)
    comm.rank == 1 and comm.recv(source=0)

def test_a_receive_that_has_failed(comm):
    comm.rank == 0 and comm.Send(np.ones(4), 1)
    if comm.rank == 1:
        with pytest.raises(Exception, match="(?i)truncat"):
            comm.Recv(np.ones(1))

def test_sends_that_nobody_waits_for(comm):
    comm.isend(1, (comm.rank + 1) % 3)
    comm.recv()

def test_a_message_for_the_teardown(comm, request):
    comm.rank == 0 and comm.send(1, 1)
    comm.rank == 1 and request.addfinalizer(comm.recv)

def test_errors_that_are_expected(world):
    with pytest.raises(dist.CollectiveMismatchError):
        dist.all_reduce(np.ones(1 + dist.get_rank()))
    group = dist.new_group()
    if dist.get_rank():
        with pytest.raises(dist.MonitoredBarrierError):
            dist.monitored_barrier(group, timeout=1.5)

def test_a_receive_that_is_left_pending(comm):
    comm.irecv()
"""


@pytest.mark.each_mpi
def test_what_only_looks_like_a_fault(pytester, run):
    pytester.makepyfile(HEAD + LOOK_ALIKES + NEXT)
    outcomes = run()
    assert outcomes.status == 0 and list(outcomes.by_name.values()) == ["passed"] * 9, outcomes.output
    assert "9 passed, 1 warning" in outcomes.output and "requests were left pending" in outcomes.output
