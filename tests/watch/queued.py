"""A stand-in for NCCL: gloo moves the data, but a call returns once it is queued. queued.py NAME"""

import os
import queue
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import refcomm.torch
from refcomm.integrations.torch.watch import streams

SUCCESS, COMM_ERROR = 0, 2
stream, really_wait = queue.Queue(), dist.Work.wait
capturing = threading.Event()
asked_during_a_capture = []


class Result:
    """What NCCL's `get_future_result` gives."""

    def __init__(self, work):
        self.outcome = None
        stream.put((work, self))

    def done(self):
        asked_during_a_capture.extend([self] * capturing.is_set())
        return self.outcome is not None

    def value(self):
        return self.outcome


def run_the_stream():
    while True:
        work, result = stream.get()
        try:
            really_wait(work)
            result.outcome = SUCCESS
        except RuntimeError:
            result.outcome = COMM_ERROR
        stream.task_done()


class Graph:
    def capture_begin(self):
        capturing.set()

    def capture_end(self):
        capturing.clear()


threading.Thread(target=run_the_stream, daemon=True).start()
synchronize = stream.join
dist.Work.wait = lambda work, timeout=None: True
dist.Work.get_future_result = lambda work: Result(work)
torch.cuda.CUDAGraph = Graph
streams.queues_calls = lambda group, device: True
streams.is_capturing = capturing.is_set

refcomm.torch.watch(timeout=5)
dist.init_process_group("gloo")
rank = dist.get_rank()


def until_released():
    # On one line, so that a stack names that line whenever it is taken.
    while not os.access("go", os.F_OK): time.sleep(0.02)  # noqa: E701  # fmt: skip  # at: late


def runs_ahead():
    if rank == 1:
        until_released()
    pieces = [torch.ones(4) for _ in range(5)]
    for piece in pieces:
        dist.all_reduce(piece)  # at: queued
    Path(f"queued.{rank}").touch()
    synchronize()
    assert all((piece == dist.get_world_size()).all() for piece in pieces)


def message_that_never_comes():
    if rank == 1:
        until_released()
    dist.recv(torch.empty(4), 1 - rank)  # at: receive
    dist.barrier()
    synchronize()


def captures():
    """Only one rank captures its call. The other makes it, as a replay would."""
    time.sleep(rank)
    dist.all_reduce(torch.ones(1))
    graph = Graph()
    if rank == 0:
        graph.capture_begin()
    dist.all_reduce(torch.ones(2))
    time.sleep(2)
    graph.capture_end()
    dist.all_reduce(torch.ones(3))
    synchronize()
    time.sleep(2)
    assert not asked_during_a_capture


globals()[sys.argv[1]]()
dist.destroy_process_group()
