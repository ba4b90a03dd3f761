"""The library, its contexts and its teams: how each is made and torn down."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Generator, Sequence
from ctypes import byref, c_void_p
from typing import Any

from mpi4py import MPI

from refcomm.errors import DistBackendError
from refcomm.ranks import name_ranks
from refcomm.transports.awareness import ucc_is_cuda_aware
from refcomm.transports.base import Request
from refcomm.transports.communicators import duplicate, share
from refcomm.transports.ucc import binding
from refcomm.transports.ucc.binding import UccError, check

_IN_PROGRESS, _FAILED = 1, -6


class _OutOfBand:
    """The all-gather through which UCC finds its peers. UCC calls back for as long as its object lives."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._requests: dict[int, MPI.Request] = {}
        self._numbers = itertools.count(1)
        callbacks = binding.Allgather(self._start), binding.RequestCall(self._test), binding.RequestCall(self._free)
        self.struct = binding.OobColl(*callbacks, None, comm.Get_size(), comm.Get_rank())

    # ctypes would turn an exception into 0, which means success.
    def _start(self, source: int, target: int, size: int, _: int, handle: Any) -> int:
        try:
            everyone = MPI.buffer.fromaddress(target, size * self._comm.Get_size())
            handle[0] = number = next(self._numbers)
            self._requests[number] = self._comm.Iallgather(MPI.buffer.fromaddress(source, size), everyone)
        except BaseException:
            return _FAILED
        return binding.OK

    def _test(self, number: int) -> int:
        try:
            if self._requests[number].Test():
                return binding.OK
            os.sched_yield()
        except BaseException:
            return _FAILED
        return _IN_PROGRESS

    def _free(self, number: int) -> int:
        self._requests.pop(number, None)
        return binding.OK


class UccContext:
    """Making and destroying one are collective and blocking. `lock` guards what UCC does not make thread-safe."""

    def __init__(self, library: ctypes.CDLL, handle: c_void_p, comm: MPI.Intracomm, ranks: Sequence[int]) -> None:
        self.library = library
        self.ranks = frozenset(ranks)
        self.knows_gpu = ucc_is_cuda_aware(library)
        self.lock = threading.RLock()
        self.handle = c_void_p()
        self._comm = comm
        self._out_of_band = _OutOfBand(comm)
        config = c_void_p()
        check(library, library.ucc_context_config_read(handle, None, byref(config)), "ucc_context_config_read")
        parameters = binding.ContextParams(mask=binding.CONTEXT_PARAM_FIELD_OOB, oob=self._out_of_band.struct)
        status = library.ucc_context_create(handle, byref(parameters), config, byref(self.handle))
        library.ucc_context_config_release(config)
        check(library, status, "ucc_context_create")

    def destroy(self) -> None:
        self.library.ucc_context_destroy(self.handle)
        self._comm.Free()


class UccTeam:
    """One group's team. It is a request, which ends when the team is ready."""

    def __init__(self, context: UccContext, comm: MPI.Intracomm) -> None:
        self.context = context
        self.handle = c_void_p()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._out_of_band = _OutOfBand(comm)
        mask = binding.TEAM_PARAM_FIELD_EP | binding.TEAM_PARAM_FIELD_EP_RANGE | binding.TEAM_PARAM_FIELD_OOB
        parameters = binding.TeamParams(mask=mask, ep=self.rank, oob=self._out_of_band.struct)
        with context.lock:
            status = context.library.ucc_team_create_post(
                byref(context.handle), 1, byref(parameters), byref(self.handle)
            )
        check(context.library, status, "ucc_team_create_post")

    def Test(self) -> bool:
        library = self.context.library
        with self.context.lock:
            library.ucc_context_progress(self.context.handle)
            return check(library, library.ucc_team_create_test(self.handle), "ucc_team_create_test") == binding.OK

    def destroy(self) -> None:
        with self.context.lock:
            while self.context.library.ucc_team_destroy(self.handle) > 0:
                self.context.library.ucc_context_progress(self.context.handle)


class Ucc:
    """One run's use of the library."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._library: ctypes.CDLL | None = None
        self._handle = c_void_p()
        self._contexts: list[UccContext] = []

    def new_team(self, comm: MPI.Intracomm, ranks: Sequence[int]) -> Generator[Request, None, UccTeam]:
        """`ranks` are the global ranks of `comm`. If any of them lacks the library, all raise."""
        problem = None
        try:
            library = self._start()
        except UccError as error:
            problem = str(error)
        _raise_together(ranks, (yield from share(comm, problem)))
        # A context serves any group within its ranks, all of whom took part in making it.
        context = next((context for context in self._contexts if context.ranks.issuperset(ranks)), None)
        if context is None:
            own = yield from duplicate(comm)
            try:
                context = UccContext(library, self._handle, own, ranks)
            except UccError as error:
                problem = f"{error}; run with UCC_LOG_LEVEL=info to see why"
            _raise_together(ranks, (yield from share(comm, problem)))
            assert context is not None
            context.knows_gpu = all((yield from share(comm, context.knows_gpu)))
            self._contexts.append(context)
        team = UccTeam(context, comm)
        yield team
        return team

    def close(self) -> None:
        """Every rank must call this, once its teams are gone. Leaving it out only leaks memory."""
        for context in self._contexts:
            context.destroy()
        if self._library is not None:
            self._library.ucc_finalize(self._handle)

    def _start(self) -> ctypes.CDLL:
        if self._library is None:
            library, config = binding.load(self._path), c_void_p()
            check(library, library.ucc_lib_config_read(None, None, byref(config)), "ucc_lib_config_read")
            parameters = binding.LibParams(binding.LIB_PARAM_FIELD_THREAD_MODE, binding.THREAD_MULTIPLE)
            status = library.ucc_init_version(*binding.API_VERSION, byref(parameters), config, byref(self._handle))
            library.ucc_lib_config_release(config)
            check(library, status, "ucc_init")
            self._library = library
        return self._library


def _raise_together(ranks: Sequence[int], problems: list[str | None]) -> None:
    sharing = defaultdict(list)
    for rank, problem in zip(ranks, problems, strict=True):
        if problem:
            sharing[problem].append(rank)
    if sharing:
        lines = [f"  {name_ranks(having)}: {problem}" for problem, having in list(sharing.items())[:3]]
        culprits = [rank for having in sharing.values() for rank in having]
        raise DistBackendError("\n".join(["the UCC backend cannot start.", *lines]), culprits)
