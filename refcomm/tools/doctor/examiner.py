"""One rank's examination. Any step may hang or crash, so it runs in a child, and announces each step first."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import importlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpi4py
import numpy as np

import refcomm as dist
from refcomm.buffers import cuda
from refcomm.config import NO_TIMEOUT, Settings
from refcomm.records.folder import record_path
from refcomm.records.writer import RecordWriter
from refcomm.runtime.installation import loaded_library
from refcomm.runtime.launchers import refuse_split_world
from refcomm.runtime.world import current
from refcomm.tools.doctor import facts as steps
from refcomm.tools.doctor import surroundings
from refcomm.tools.doctor.device_pointer import try_device_pointer
from refcomm.tools.doctor.facts import Examination, Facts
from refcomm.tools.doctor.judgement import exit_status, may_run_collective
from refcomm.transports.startup import start_mpi
from refcomm.transports.ucc import binding

_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")
# Rank 0 waits this much longer than a rank may take over a step, so that a stuck rank can speak for itself.
ROLL_CALL_GRACE = 2.0
# How long a shared filesystem may take to show another host's new file.
_VISIBLE_AFTER = 3.0
# Enough to leave the path that MPI keeps for small messages.
_ELEMENTS = 1 << 17


class _Dismissed(Exception):
    """A rank has not answered, so nothing that needs all ranks can follow, MPI_Finalize included."""


class Examiner:
    def __init__(self, state: Examination, limit: float, announce: Callable[[], None]) -> None:
        self._state, self._facts = state, state.own
        self._limit = limit
        self._announce = announce
        self._mpi: Any = None
        self._gpu: int | None = None

    def run(self) -> None:
        facts = self._facts
        settings = surroundings.note_settings(facts)
        # First, since a GPU in exclusive mode serves one process at a time.
        self._enter(steps.POINTER)
        trial = try_device_pointer(0.8 * self._limit)
        # As in a job, the GPU is chosen before MPI starts.
        self._enter(steps.GPU)
        self._choose_gpu()
        if self._gpu is not None:
            facts.takes_pointer, facts.pointer_outcome = trial
        try:
            self._start_mpi()
        except dist.DistBackendError as error:
            facts.mpi_problem = str(error)
            return
        self._enter(steps.UCC)
        self._load_ucc(settings)
        with contextlib.suppress(_Dismissed):
            self._with_the_others(settings)

    def _with_the_others(self, settings: Settings | None) -> None:
        state = self._state
        # No rank makes a folder before the first roll call, so all find the same ones lacking.
        self._enter(steps.RECORDS)
        lacking = _folders_to_remove(settings) if settings else []
        name = self._roll_call(lambda: f"doctor-{os.urandom(8).hex()}")
        trial = settings.directory / name if settings else None
        state.made = [str(trial), *lacking] if trial else []
        self._enter(steps.RECORDS)
        if settings and trial:
            self._write_record(trial, settings)
        first = self._roll_call(lambda: next((one.rank for one in state.ranks if _has_written(one)), None))
        self._enter(steps.RECORDS)
        # Under a supervisor with --local-dir, each node is meant to have a folder of its own.
        if settings and trial and _has_written(self._facts) and not settings.is_node_local:
            self._facts.sees_first_record = _appears(record_path(trial, first), min(_VISIBLE_AFTER, self._limit / 2))
        if self._roll_call(lambda: may_run_collective(state)):
            assert settings and trial
            self._enter(steps.COLLECTIVE)
            self._run_collective(dataclasses.replace(settings, directory=trial))
        status = self._roll_call(lambda: exit_status(state))
        state.status = status if self._facts.rank else None
        self._enter(steps.FINALIZE)
        self._mpi.Finalize()

    def _enter(self, step: str) -> None:
        self._state.step = step
        self._announce()

    def _choose_gpu(self) -> None:
        self._facts.expects_gpu = surroundings.expects_gpu()
        try:
            self._gpu = index = dist.select_gpu()
        except dist.DistBackendError as error:
            self._facts.gpu_problem = str(error)
            return
        self._facts.gpu_count = cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self._facts.gpu = (visible[index].strip() if index < len(visible) else "") or str(index)

    def _start_mpi(self) -> None:
        """Loading and starting are kept apart, so that an MPI that cannot start can still be named."""
        facts = self._facts
        self._enter(steps.LOAD)
        binding.prepare_environment()
        os.environ["MPI4PY_RC_INITIALIZE"] = "0"
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            self._mpi = importlib.import_module("mpi4py.MPI")
        if mpi := self._mpi:
            facts.vendor, version = mpi.get_vendor()
            facts.mpi_version = ".".join(map(str, version))
        surroundings.note_installation(facts, loaded_library() if mpi else None)
        if mpi:
            levels = {name: getattr(mpi, f"THREAD_{name.upper()}") for name in _THREAD_LEVELS}
            self._enter(steps.INIT)
            # What importing mpi4py would have asked for.
            wanted = mpi4py.rc.thread_level if mpi4py.rc.threads else "single"
            provided = mpi.Init_thread(levels.get(wanted, mpi.THREAD_MULTIPLE))
            facts.thread_level = next(name.upper() for name, level in levels.items() if level == provided)
            facts.world_size = mpi.COMM_WORLD.Get_size()
        # This says why nothing could be loaded, or why each task is alone.
        start_mpi()
        refuse_split_world()
        facts.rank = mpi.COMM_WORLD.Get_rank()
        from refcomm.transports.awareness import mpi_is_cuda_aware

        facts.cuda_aware = {True: "yes", False: "no", None: "unknown"}[mpi_is_cuda_aware()]

    def _load_ucc(self, settings: Settings | None) -> None:
        try:
            library = binding.load(settings.ucc_library if settings else os.environ.get("REFCOMM_UCC_LIBRARY") or None)
        except binding.UccError as error:
            self._facts.ucc_problem = str(error)
            self._facts.expects_ucc = not isinstance(error, binding.UccNotFoundError)
        else:
            library.ucc_get_version_string.restype = ctypes.c_char_p
            self._facts.ucc = f"{library.ucc_get_version_string().decode()}, {library._name}"

    def _write_record(self, trial: Path, settings: Settings) -> None:
        """A record of the job's own size, so that a full disk or a filesystem that cannot map files shows."""
        facts = self._facts
        writer = RecordWriter(record_path(trial, facts.rank), {"world_size": facts.world_size}, settings.buffer_size)
        facts.folder_problem = writer.problem and writer.problem.replace(str(trial), str(settings.directory))
        writer.close()

    def _run_collective(self, settings: Settings) -> None:
        # The parent keeps the time. By then the host monitor's warning has named the rank that is waited for.
        settings = dataclasses.replace(settings, timeout=NO_TIMEOUT, warn_after=self._limit / 2, control=None)
        try:
            current.start(settings, None, -1, -1)
            rank, size = dist.get_rank(), dist.get_world_size()
            ramp = np.arange(_ELEMENTS, dtype=np.int64)
            dist.all_reduce(values := ramp + rank)
            results = [values]
            # Ranks may differ in having a GPU, but under REFCOMM_CHECK=0 they may not in one call.
            dist.all_reduce(gpus := np.array([self._gpu is not None], np.int32))
            if self._gpu is not None and gpus[0] == size:
                results.append(_sum_on_gpu(ramp + rank, cuda.gpu(self._gpu)))
            dist.destroy_process_group()
        except dist.DistError as error:
            self._facts.collective_problem = str(error)
            return
        if not all(np.array_equal(result, ramp * size + sum(range(size))) for result in results):
            self._facts.collective_problem = "all_reduce gave wrong values"
        where = "host and GPU memory" if len(results) > 1 else "host memory"
        self._facts.collective = f"all_reduce of {ramp.nbytes >> 20} MiB in {where}, backend {settings.backend}"

    def _roll_call(self, decide: Callable[[], Any]) -> Any:
        """Rank 0 collects everyone's facts, and all get its answer. Unlike a collective, this shows who is absent."""
        state, world = self._state, self._mpi.COMM_WORLD
        self._enter(steps.MEET)
        if self._facts.rank:
            world.Send(json.dumps(dataclasses.asdict(self._facts)).encode(), 0)
            reply = self._receive(NO_TIMEOUT)[1]
        else:
            heard, deadline = {0: self._facts}, time.monotonic() + self._limit + ROLL_CALL_GRACE
            known = {field.name for field in dataclasses.fields(Facts)}
            with contextlib.suppress(TimeoutError):
                while len(heard) < world.Get_size():
                    rank, document = self._receive(deadline - time.monotonic())
                    heard[rank] = Facts(**{name: document[name] for name in known.intersection(document)})
            latest = {one.rank: one for one in state.everyone} | heard
            state.everyone = [latest[rank] for rank in sorted(latest)]
            state.silent = [rank for rank in range(world.Get_size()) if rank not in heard]
            self._enter(steps.MEET)
            reply = {"dismissed": True} if state.silent else {"answer": decide()}
            for rank in heard.keys() - {0}:
                world.Send(json.dumps(reply).encode(), rank)
        if "answer" not in reply:
            state.status = 1 if self._facts.rank else None
            raise _Dismissed
        return reply["answer"]

    def _receive(self, patience: float) -> tuple[int, Any]:
        world, status, deadline = self._mpi.COMM_WORLD, self._mpi.Status(), time.monotonic() + patience
        while not world.Iprobe(status=status):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.001)
        world.Recv(text := bytearray(status.Get_count()), status.Get_source())
        return status.Get_source(), json.loads(text)


def _folders_to_remove(settings: Settings) -> list[str]:
    """Those that the trial will make; and the default one if it is left empty, as after any run."""
    folder = settings.directory
    lacking = [str(path) for path in (folder, *folder.parents) if not os.path.lexists(path)]
    return lacking if lacking or settings.keep_records else [str(folder)]


def _has_written(facts: Facts) -> bool:
    return facts.folder is not None and facts.folder_problem is None


def _appears(path: Path, patience: float) -> bool:
    deadline = time.monotonic() + patience
    # Listing the folder makes an NFS client forget that the file was absent.
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
        with contextlib.suppress(OSError):
            os.listdir(path.parent)
    return True


def _sum_on_gpu(values: Any, gpu: cuda.Gpu) -> Any:
    with gpu.current():
        array = gpu.from_host(values)
    dist.all_reduce(array)
    gpu.download(array, values)
    gpu.fence().wait()
    return values
