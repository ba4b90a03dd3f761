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
    """Run `fn(*args)` once, with real communication, and return a graph of its array operations and calls.

    The arrays in `args`, which may be nested, arrive as CommTensors. `graph(*new_args)` gives what `fn` would,
    `str(graph)` lists one node a line, and `graph.to_dot()` is for Graphviz. What a graph cannot replay, such as a
    branch on traced data, raises `RuntimeError`, and so does a replay once a Python value that `fn` reads has changed.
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
