"""Posts collectives to a UCC team. Ranks must make the same calls in the same order, as everywhere."""

from __future__ import annotations

import itertools
import struct
from ctypes import addressof, byref, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI

from refcomm.buffers.dtypes import NATIVE, Array
from refcomm.transports.base import BothCounts, Counts, Direct, Request
from refcomm.transports.ucc import binding, table
from refcomm.transports.ucc.binding import UccError, check
from refcomm.transports.ucc.context import UccTeam

_BYTES = binding.DATATYPES["uint8"]
_IN_PLACE = binding.COLL_ARGS_FLAG_IN_PLACE
_WIDE_COUNTS = binding.COLL_ARGS_FLAG_COUNT_64BIT | binding.COLL_ARGS_FLAG_DISPLACEMENTS_64BIT
_STANDING_BYTES = 4096
_STANDING_KEPT = 64
_SPINS, _STEPS = range(2000), range(32)
# The members of the union `binding.BufferSide`, packed in one call because setting ctypes fields one by one is slow.
_INFO, _INFO_V = struct.Struct("PQQi"), struct.Struct("PPPQi")


def _address(array: Array) -> int:
    return MPI.buffer(array if array.dtype in NATIVE else array.view(np.uint8)).address


class _Posted:
    """A request of UCC's, whose status is the int that its handle points at."""

    __slots__ = ("context", "handle", "kept", "persistent", "status")

    def __init__(self, team: UccTeam, arguments: binding.CollArgs, kept: object) -> None:
        self.context, self.kept, self.handle = team.context, kept, c_void_p()
        self.persistent = arguments.flags & binding.COLL_ARGS_FLAG_PERSISTENT
        library = team.context.library
        with team.context.lock:
            check(
                library,
                library.ucc_collective_init(byref(arguments), byref(self.handle), team.handle),
                "ucc_collective_init",
            )
        self.status = c_int.from_address(self.handle.value or 0)

    def post(self) -> _Posted:
        with self.context.lock:
            check(self.context.library, self.context.library.ucc_collective_post(self.handle), "ucc_collective_post")
        return self

    def Test(self) -> bool:
        # UCC's own timeout can report success with incomplete data, so deadlines are kept by the watchdog.
        context, status = self.context, self.status
        progress, handle = context.library.ucc_context_progress, context.handle
        with context.lock:
            # Each step of UCC's algorithm takes a call, so make several.
            for _ in _STEPS:
                if status.value <= 0:
                    break
                progress(handle)
            else:
                return False
            check(context.library, status.value, "a collective failed")
            if not self.persistent:
                self.release()
        return True

    def release(self) -> None:
        if self.handle:
            self.status = c_int(binding.OK)
            self.context.library.ucc_collective_finalize(self.handle)
            self.handle = c_void_p()


class _Standing:
    """A small all_reduce as a persistent request, on buffers of its own.

    It is not in place, because UCC's trace overflows a buffer as it describes one that is both.
    """

    __slots__ = ("request", "result", "room", "target")

    def __init__(self, request: _Posted, room: Array, result: Array) -> None:
        self.request, self.room, self.result, self.target = request, room, result, room

    def start(self, data: Array) -> _Standing:
        self.room[...] = self.target = data
        self.request.post()
        return self

    def Test(self) -> bool:
        if not self.request.Test():
            return False
        self.target[...], self.target = self.result, self.room
        return True


class UccBackend:
    """UCC has no blocking calls, so each method returns a request. `memory` is where the arrays lie."""

    name = "ucc"

    def __init__(self, team: UccTeam, memory: str = "cpu") -> None:
        self.team = team
        self.rank = team.rank
        self._memory = memory
        self._memory_type = binding.MEMORY_TYPES[memory]
        # A persistent request keeps the tag that it got when it was made, so all ranks must make the same ones
        # at the same points. Hence they are made only in all_reduce, and never dropped.
        self._standing: dict[tuple[np.dtype[Any], int, str], _Standing] = {}
        # UCC copies the arguments, and the group makes one call at a time.
        self._arguments = binding.CollArgs(mask=binding.COLL_ARGS_FIELD_FLAGS)

    def supports(self, pattern: str, wire: np.dtype[Any] | None, op: str | None) -> bool:
        return table.computes(self._memory, pattern, None if wire is None else wire.name, op)

    def bind(
        self,
        pattern: str,
        op: str | None,
        root: int,
        model: Array,
        counts: BothCounts | None,
        blocking: bool,
    ) -> Direct:
        how, is_root = op or "SUM", root == self.rank
        starts: dict[str, Direct] = {
            "all_reduce": lambda send, recv: self.all_reduce(recv.ravel(), how, blocking),
            "reduce": lambda send, recv: self.reduce(send, how, root, blocking),
            "reduce_scatter": lambda send, recv: self.reduce_scatter(send, recv, how, blocking),
            "broadcast": lambda send, recv: self.broadcast(send, root, blocking),
            "all_gather": lambda send, recv: self.all_gather(send, recv, None, blocking),
            "gather": lambda send, recv: self.gather(send, recv if is_root else None, root, blocking),
            "scatter": lambda send, recv: self.scatter(send if is_root else None, recv, root, blocking),
            "all_to_all": lambda send, recv: self.all_to_all(send, recv, counts, blocking),
        }
        if pattern != "all_reduce":
            return starts[pattern]
        if blocking and (standing := self._standing.get((model.dtype, model.size, how))):
            return _bind_standing(standing, model.shape)
        # A small one that is not standing yet may be about to become so on the other ranks.
        return starts[pattern] if model.nbytes <= _STANDING_BYTES else self._bind_in_place(model, how)

    def _bind_in_place(self, model: Array, op: str) -> Direct:
        arguments = binding.CollArgs(binding.COLL_ARGS_FIELD_FLAGS, binding.COLLECTIVES["ALLREDUCE"])
        arguments.op, arguments.flags = binding.OPS[op], _IN_PLACE
        _SIDES.pack_into(arguments, binding.CollArgs.src.offset, *[self._elements(model, op)] * 2)
        team, source, target = self.team, arguments.src.info, arguments.dst.info

        def all_reduce(send: Array, recv: Array) -> Request | None:
            source.buffer = target.buffer = MPI.buffer(recv).address
            return _Posted(team, arguments, None).post()

        return all_reduce

    def barrier(self, blocking: bool) -> Request:
        return self._prepare("BARRIER").post()

    def broadcast(self, data: Array, root: int, blocking: bool) -> Request:
        return self._prepare("BCAST", self._octets(data), root=root).post()

    def all_reduce(self, data: Array, op: str, blocking: bool) -> Request:
        key = (data.dtype, data.size, op)
        standing = self._standing.get(key)
        small = data.nbytes <= _STANDING_BYTES and self._memory == "cpu"
        if standing is None and small and len(self._standing) < _STANDING_KEPT:
            room, result = np.empty_like(data), np.empty_like(data)
            sides = self._elements(room, op), self._elements(result, op)
            request = self._prepare("ALLREDUCE", *sides, op, binding.COLL_ARGS_FLAG_PERSISTENT)
            standing = self._standing[key] = _Standing(request, room, result)
        if standing is not None:
            return standing.start(data)
        side = self._elements(data, op)
        return self._prepare("ALLREDUCE", side, side, op, _IN_PLACE).post()

    def reduce(self, data: Array, op: str, root: int, blocking: bool) -> Request:
        side, is_root = self._elements(data, op), root == self.rank
        return self._prepare("REDUCE", side, side if is_root else None, op, _IN_PLACE * is_root, root).post()

    def reduce_scatter(self, send: Array, recv: Array, op: str, blocking: bool) -> Request:
        return self._prepare("REDUCE_SCATTER", self._elements(send, op), self._elements(recv, op), op).post()

    def all_gather(self, send: Array, recv: Array, counts: Counts | None, blocking: bool) -> Request:
        if counts is None:
            return self._prepare("ALLGATHER", self._octets(send), self._octets(recv)).post()
        side, kept = self._shares(recv, counts)
        return self._prepare("ALLGATHERV", self._octets(send), side, flags=_WIDE_COUNTS, kept=kept).post()

    def gather(self, send: Array, recv: Array | None, root: int, blocking: bool) -> Request:
        return self._prepare(
            "GATHER", self._octets(send), None if recv is None else self._octets(recv), root=root
        ).post()

    def scatter(self, send: Array | None, recv: Array, root: int, blocking: bool) -> Request:
        # UCC has scatterv, and no plain scatter.
        side, kept = (None, None) if send is None else self._shares(send, [recv.size] * self.team.size)
        return self._prepare("SCATTERV", side, self._octets(recv), flags=_WIDE_COUNTS, root=root, kept=kept).post()

    def all_to_all(self, send: Array, recv: Array, counts: BothCounts | None, blocking: bool) -> Request:
        if counts is None:
            return self._prepare("ALLTOALL", self._octets(send), self._octets(recv)).post()
        source, target = self._shares(send, counts[0]), self._shares(recv, counts[1])
        return self._prepare("ALLTOALLV", source[0], target[0], flags=_WIDE_COUNTS, kept=(source, target)).post()

    def close(self) -> None:
        with self.team.context.lock:
            for standing in self._standing.values():
                standing.request.release()
        self.team.destroy()

    def _octets(self, array: Array) -> bytes:
        return _INFO.pack(_address(array), array.nbytes, _BYTES, self._memory_type)

    def _elements(self, array: Array, op: str) -> bytes:
        return _INFO.pack(_address(array), array.size, _datatype(self._memory, array.dtype, op), self._memory_type)

    def _shares(self, array: Array, counts: Counts) -> tuple[bytes, object]:
        sizes = [count * array.itemsize for count in counts]
        numbers = (c_uint64 * (2 * len(sizes)))(*sizes, 0, *itertools.accumulate(sizes[:-1]))
        start = addressof(numbers)
        return _INFO_V.pack(_address(array), start, start + 8 * len(sizes), _BYTES, self._memory_type), numbers

    def _prepare(
        self, name: str, source: bytes | None = None, target: bytes | None = None, op: str = "SUM", flags: int = 0,
        root: int = 0, kept: object = None,
    ) -> _Posted:  # fmt: skip
        arguments = self._arguments
        arguments.coll_type, arguments.op = binding.COLLECTIVES[name], binding.OPS[op]
        arguments.flags, arguments.root = flags, root
        _SIDES.pack_into(arguments, binding.CollArgs.src.offset, source or b"", target or b"")
        return _Posted(self.team, arguments, kept)


_SIDES = struct.Struct(f"{binding.CollArgs.src.size}s{binding.CollArgs.dst.size}s")


@cache
def _datatype(memory: str, dtype: np.dtype[Any], op: str) -> int:
    if not table.computes(memory, "all_reduce", dtype.name, op):
        raise UccError(f"{op} of {dtype.name} in {memory} memory is not in the table of what UCC computes correctly")
    return binding.DATATYPES[dtype.name]


def _bind_standing(standing: _Standing, shape: tuple[int, ...]) -> Direct:
    request, context = standing.request, standing.request.context
    room, result = standing.room.reshape(shape), standing.result.reshape(shape)
    post, progress = context.library.ucc_collective_post, context.library.ucc_context_progress
    handle, status, context_handle = request.handle, request.status, context.handle

    def all_reduce(send: Array, recv: Array) -> Request | None:
        room[...] = recv
        # UCC lets threads post and progress without the lock.
        if posted := post(handle):
            check(context.library, posted, "ucc_collective_post")
        for _ in _SPINS:
            if not status.value:
                recv[...] = result
                return None
            progress(context_handle)
        standing.target = recv.ravel()
        return standing

    return all_reduce
