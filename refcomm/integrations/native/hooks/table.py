"""Finds the hook for each tracked function."""

from __future__ import annotations

import os
from collections.abc import Callable

from mpi4py import MPI

from refcomm.integrations.mpi4py.session import Session
from refcomm.integrations.native.elf import Library, libc
from refcomm.integrations.native.functions import FUNCTIONS, tracked_name
from refcomm.integrations.native.hooks import abi, collectives, creation, messages, process, requests, windows
from refcomm.integrations.native.hooks.call import LibraryCall, Maker
from refcomm.integrations.native.libraries import MARK_OF_MPI, Import
from refcomm.tracker.sites import Via

MAKERS: dict[str, Maker] = collectives.MAKERS | creation.MAKERS | messages.MAKERS | requests.MAKERS | windows.MAKERS


class Hooks:
    def __init__(self, session: Session) -> None:
        self._session = session
        handle = libc.dlopen(os.fsencode(MPI.__file__), os.RTLD_LAZY | os.RTLD_NOLOAD)
        self._mpi = Library(handle).resolve(MARK_OF_MPI)
        self._threads_may_call = MPI.Query_thread() >= MPI.THREAD_SERIALIZED

    def why_not(self, imported: Import) -> str | None:
        if imported.mpi != self._mpi:
            return "it uses another MPI than mpi4py does"
        return None if abi.IS_KNOWN else f"refcomm does not know the ABI of {MPI.get_vendor()[0]}"

    def bind(self, imported: Import, missed: int) -> None:
        name, is_large = tracked_name(imported.symbol) or "", imported.symbol.endswith("_c")

        def hook(holds_gil: bool) -> Callable[..., Callable[[int], None] | None]:
            return MAKERS[name](
                LibraryCall(self._session, name, Via(imported.library, f"MPI_{name}", holds_gil), is_large)
            )

        # --check adds a collective to each of the program's, so no rank may pass one by.
        must_be_alone = (False, self._session.check is None)
        imported.gate.bind(abi.format_of(FUNCTIONS[name], is_large), (hook(False), hook(True)), must_be_alone, missed)

    def bind_thread_start(self, imported: Import, missed: int) -> None:
        if self._threads_may_call:
            imported.gate.bind("", (process.start_thread(self._session.tracker),) * 2, (False, True), missed)
