"""Each collective as its UCC call. Ranks must make the same calls in the same order, as everywhere."""

from __future__ import annotations

import itertools
from ctypes import addressof, byref, c_int, c_uint64, c_void_p
from typing import Any

import numpy as np
from mpi4py import MPI

from refcomm.buffers.dtypes import NATIVE, Array
from refcomm.transports.base import Arguments, Counts, Start, Steps
from refcomm.transports.ucc import binding, table
from refcomm.transports.ucc.binding import UccError, check
from refcomm.transports.ucc.context import UccTeam

_NAMES = {
    **{"barrier": "BARRIER", "broadcast": "BCAST", "all_reduce": "ALLREDUCE", "reduce": "REDUCE"},
    **{"reduce_scatter": "REDUCE_SCATTER", "all_gather": "ALLGATHER", "all_to_all": "ALLTOALL"},
    **{"gather": "GATHER", "scatter": "SCATTER"},
}
_WIDE_COUNTS = binding.COLL_ARGS_FLAG_COUNT_64BIT | binding.COLL_ARGS_FLAG_DISPLACEMENTS_64BIT
_PERSISTENT_BYTES = 4096
_PERSISTENT_KEPT = 64
_STEPS = range(32)


class _Request:
    """A request of UCC's, whose status is the int that its handle points at."""

    __slots__ = ("context", "handle", "kept", "status")

    def __init__(self, team: UccTeam, arguments: binding.CollArgs, kept: object) -> None:
        self.context, self.kept, self.handle = team.context, kept, c_void_p()
        library, given = team.context.library, (byref(arguments), byref(self.handle), team.handle)
        # UCC lets threads post and progress without the lock.
        with team.context.lock:
            status = library.ucc_collective_init(*given)
        check(library, status, "ucc_collective_init")
        self.status = c_int.from_address(self.handle.value or 0)

    def post(self) -> _Request:
        if status := self.context.library.ucc_collective_post(self.handle):
            check(self.context.library, status, "ucc_collective_post")
        return self

    def Test(self) -> bool:
        # UCC's own timeout can report success with incomplete data, so deadlines are kept by the watchdog.
        context = self.context
        progress, handle = context.library.ucc_context_progress, context.handle
        # Each step of UCC's algorithm takes a call, so make several.
        for _ in _STEPS:
            if (status := self.status.value) <= 0:
                return not status or bool(check(context.library, status, "a collective failed"))
            progress(handle)
        return False

    def release(self) -> None:
        self.status = c_int(binding.OK)
        with self.context.lock:
            self.context.library.ucc_collective_finalize(self.handle)


class UccTransport:
    """UCC has no blocking calls. `memory` is where the arrays lie."""

    name = "ucc"

    def __init__(self, team: UccTeam, memory: str = "cpu") -> None:
        self.team = team
        self._memory = memory
        # A persistent request keeps the tag that it got when it was made, so all ranks must make the same ones
        # at the same points. Hence they are made only as a call starts, and never dropped.
        self._persistent: dict[tuple[Arguments, int], tuple[_Request, Array, Array]] = {}

    def supports(self, pattern: str, wire: np.dtype[Any] | None, op: str | None) -> bool:
        return table.computes(self._memory, pattern, None if wire is None else wire.name, op)

    def bind(self, arguments: Arguments) -> Start:
        pattern, dtype, reduce_op, root, send_counts, recv_counts = arguments
        if reduce_op and not self.supports(pattern, dtype, reduce_op):
            raise UccError(f"{reduce_op} of {dtype} in {self._memory} memory is not in the table of what UCC computes")
        # Data that only moves goes as bytes.
        datatype, unit = (
            (binding.DATATYPES[dtype.name], 1) if reduce_op else (binding.DATATYPES["uint8"], dtype.itemsize)
        )
        name = _NAMES[pattern] + "V" * arguments.is_uneven
        # UCC copies the struct, and the group makes one call at a time.
        struct = binding.CollArgs(binding.COLL_ARGS_FIELD_FLAGS, binding.COLLECTIVES[name], root=root)
        struct.op = binding.OPS[reduce_op or "SUM"]
        memory_type, is_native = binding.MEMORY_TYPES[self._memory], dtype in NATIVE

        def describe(offset: int, array: Array | None, counts: Counts | None) -> object:
            """Fill in one side, and return what must outlive the call."""
            address = 0 if array is None else MPI.buffer(array if is_native else array.view(np.uint8)).address
            if counts is None:
                count = 0 if array is None else array.size * unit
                binding.INFO.pack_into(struct, offset, address, count, datatype, memory_type)
                return None
            sizes = [count * unit for count in counts]
            numbers = (c_uint64 * (2 * len(sizes)))(*sizes, 0, *itertools.accumulate(sizes[:-1]))
            at = addressof(numbers)
            binding.INFO_V.pack_into(struct, offset, address, at, at + 8 * len(sizes), datatype, memory_type)
            return numbers

        def make(send: Array | None, recv: Array | None, flags: int = 0) -> _Request:
            if pattern == "broadcast":
                send, recv = recv if send is None else send, None
            in_place = binding.COLL_ARGS_FLAG_IN_PLACE if send is recv and send is not None else 0
            struct.flags = flags | in_place | (_WIDE_COUNTS if name.endswith("V") else 0)
            source, target = binding.CollArgs.src.offset, binding.CollArgs.dst.offset
            kept = describe(source, send, send_counts), describe(target, recv, recv_counts)
            return _Request(self.team, struct, kept)

        def start(send: Array | None, recv: Array | None, blocking: bool) -> Steps:
            request = make(send, recv)
            yield request.post()
            request.release()

        def start_all_reduce(send: Array, recv: Array, blocking: bool) -> Steps:
            """A small one is a persistent request, on buffers of its own.

            It is not in place, because UCC's trace overflows a buffer as it describes one that is both.
            """
            if (found := self._persistent.get((arguments, recv.size))) is None:
                if recv.nbytes > _PERSISTENT_BYTES or len(self._persistent) >= _PERSISTENT_KEPT:
                    yield from start(send, recv, blocking)
                    return
                buffers = np.empty_like(recv), np.empty_like(recv)
                found = make(*buffers, binding.COLL_ARGS_FLAG_PERSISTENT), *buffers
                self._persistent[arguments, recv.size] = found
            request, given, result = found
            given[...] = recv
            yield request.post()
            recv[...] = result

        return start_all_reduce if pattern == "all_reduce" and self._memory == "cpu" else start

    def close(self) -> None:
        for request, _, _ in self._persistent.values():
            request.release()
        self.team.destroy()
