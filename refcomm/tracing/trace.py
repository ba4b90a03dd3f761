"""`trace`: run a function once and keep what it did."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from refcomm.api.dispatch import tracers
from refcomm.tracing import live
from refcomm.tracing.capture import capturing
from refcomm.tracing.graph import Graph
from refcomm.tracing.modules import users_modules
from refcomm.tracing.state import State
from refcomm.tracing.tracer import Tracer

# A trace changes names that all threads share. Waiting for another thread's could deadlock with its peers.
_one_at_a_time = threading.Lock()


def trace(fn: Callable[..., Any], *args: Any) -> Graph:
    """Run a function once, with real communication, and return a graph of its array operations and calls.

    Args:
        fn: The function to run.
        *args: Its arguments, which may be nested in lists, tuples, dicts and dataclasses. Arrays arrive as CommTensors.

    Returns:
        This rank's `Graph`, which can be printed, drawn and run again.

    Raises:
        RuntimeError: `fn` does what a graph cannot replay, such as a branch on traced data, or another trace is under
            way in this process.
        TypeError: `fn` is not callable, or makes an asynchronous call of `torch.distributed`.

    Examples:
        >>> def step(x):
        ...     total = x + x
        ...     dist.all_reduce(total, async_op=True)
        ...     return total * x
        >>> print(dist.trace(step, np.ones(2)))
        %0: float64[2] = input()
        %1: float64[2] = add(%0, %0)
        %2 = allreduce_(tensor=%1, op=SUM, async_op=True)
        %3 = comm_result(%2, %1)
        %4: float64[2] = wait_comm(%3)
        %5: float64[2] = multiply(%4, %0)
        output(%5)
    """
    if not callable(fn):
        raise TypeError(f"fn: expected a function, got {type(fn).__name__}")
    if not _one_at_a_time.acquire(blocking=False):
        raise RuntimeError("trace: another trace is under way in this process, and there can be only one at a time")
    tracer = Tracer()
    try:
        args = tracer.begin(args)
        state = State(fn, args, users_modules(fn))
        with capturing(tracer, fn, args) as wrapped, live.recording(state.objects.values()):
            tracers[threading.get_ident()] = tracer
            try:
                result = fn(*wrapped)
            finally:
                tracers[threading.get_ident()] = None
        nodes = tracer.finish(result)
        return Graph(tracer.parameters, nodes, [*state.conclude(tracer.known.has_used), *tracer.ambient.watches()])
    finally:
        tracers.clear()
        tracer.close()
        _one_at_a_time.release()
