"""Runs before the program: removes the traces of `refcomm run`, and waits for MPI or torch to be loaded.

Until then it imports neither refcomm nor NumPy, whose settings the program may be about to choose.
"""

from __future__ import annotations

import _ctypes
import _imp
import contextlib
import faulthandler
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)


class _ImportHook:
    """An import finder that lets the others find a module, and starts tracking as it is loaded."""

    def __init__(self, handover: dict[str, Any]) -> None:
        self._handover = handover
        self._pid = os.getpid()
        self._awaited = {"mpi4py.MPI": self._track_mpi, "torch": self._track_torch}
        # What starts tracking when MPI starts, and what is told of each library from then on.
        self._starter: Any = None
        self._native: Any = None
        self._is_loading_refcomm = False

    def watch_libraries(self) -> None:
        """A compiled library may start MPI before its module has run, and without mpi4py."""
        create, dlopen = _imp.create_dynamic, _ctypes.dlopen

        def open_library(*args: Any) -> int:
            self._note_library(handle := dlopen(*args))
            return handle

        def look_at(path: str, flags: int) -> None:
            handle = None
            # Python is about to say what is wrong with it.
            with contextlib.suppress(OSError):
                handle = dlopen(path, flags)
            if handle:
                self._note_library(handle)

        def create_module(spec: Any, *args: Any) -> ModuleType:
            look_at(spec.origin, sys.getdlopenflags())
            module = create(spec, *args)
            # One that loads only with lazy binding has not been seen yet.
            look_at(spec.origin, os.RTLD_NOLOAD)
            return module

        _imp.create_dynamic, _ctypes.dlopen = create_module, open_library
        if ctypes := sys.modules.get("ctypes"):
            vars(ctypes)["_dlopen"] = open_library

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited or os.getpid() != self._pid:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader

        def load_and_track(module: ModuleType) -> None:
            del loader.exec_module

            def load() -> None:
                loader.exec_module(module)
                del self._awaited[name]

            self._awaited[name](load)

        loader.exec_module = load_and_track
        return spec

    def _track_mpi(self, load: Callable[[], None]) -> None:
        self._prepare_for_mpi()
        self._starter.import_mpi4py(load)

    def _note_library(self, handle: int) -> None:
        if os.getpid() != self._pid or self._is_loading_refcomm:
            return
        # A serial stand-in for MPI has no profiling interface.
        if initialized := _address(handle, "PMPI_Initialized"):
            self._prepare_for_mpi()
            self._starter.note_mpi(initialized)
        if self._native is not None:
            self._native.add_library(handle)

    def _prepare_for_mpi(self) -> None:
        if self._starter is not None:
            return
        self._is_loading_refcomm = True
        try:
            files = self._load_refcomm()
            from refcomm.integrations.mpi4py.start import Starter

            self._starter = Starter(self._handover["settings"], self._handover["flags"], files)
            if self._handover["flags"]["native"]:
                from refcomm.integrations.native.start import watch_libraries

                self._native = watch_libraries(self._starter)
        finally:
            self._is_loading_refcomm = False

    def _track_torch(self, load: Callable[[], None]) -> None:
        load()
        if sys.modules["torch"].distributed.is_available():
            files = self._load_refcomm()
            from refcomm.integrations.torch.watch.start import watcher

            watcher.start(self._handover["settings"], files)

    def _load_refcomm(self) -> dict[str, int]:
        """Returns the files of the link to the monitor, which refcomm then takes over."""
        if "refcomm" not in sys.modules:
            # The copy that the command came from, which need not be on the program's path.
            start = os.path.join(self._handover["package"], "__init__.py")
            spec: Any = importlib.util.spec_from_file_location("refcomm", start)
            sys.modules["refcomm"] = package = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
        files: dict[str, int] = self._handover["files"]
        self._handover["files"] = {}
        return files


def _address(handle: int, symbol: str) -> int | None:
    try:
        return _ctypes.dlsym(handle, symbol)
    except OSError:
        return None


def _stay_in_touch(handover: dict[str, Any]) -> None:
    """The command has joined the host monitor, which can so tell where a rank is that has yet to start MPI."""

    def let_go() -> None:
        for name in handover["files"].keys() - {"stacks"}:
            os.close(handover["files"].pop(name))

    for descriptor in handover["files"].values():
        os.set_inheritable(descriptor, False)
    if "stacks" in handover["files"]:
        faulthandler.register(handover["stack_signal"], handover["files"]["stacks"], all_threads=False)
    os.register_at_fork(after_in_child=let_go)


def _take_over(handover: dict[str, Any]) -> None:
    sys.path.remove(_HERE)
    if handover["path"] is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = handover["path"]
    _stay_in_touch(handover)
    sys.meta_path.insert(0, hook := _ImportHook(handover))
    hook.watch_libraries()
    # This module has hidden the installation's own of the same name.
    del sys.modules[__name__]
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        # Not this one, whose names Python would clear while its hooks are still in use.
        sys.modules.setdefault(__name__, ModuleType(__name__))


if __name__ == "sitecustomize":
    _take_over(json.loads(os.environ.pop("_REFCOMM_RUN")))
