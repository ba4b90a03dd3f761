"""Calls that can wait for other ranks in ways that are not tracked. Only that a rank is inside one is recorded."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from refcomm.integrations.mpi4py.interceptor import Interceptor
from refcomm.transports.patching import Method, patch

_CALLS: dict[type, str] = {
    MPI.Comm: "Join Agree Shrink Flush_buffer Detach_buffer Set_info",
    MPI.Intracomm: "Spawn Spawn_multiple Accept Connect Create_from_group",
    MPI.Intercomm: "Create_from_groups",
    MPI.Win: "Set_info",
    MPI.File: "Set_info",
}


def install(interceptor: Interceptor) -> None:
    def wrap(method: Method, name: str) -> Method:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return interceptor.unseen(name, method, args, kwargs)

        return wrapper

    for cls, names in _CALLS.items():
        for name in names.split():
            patch(cls, name, wrap, f"{cls.__name__}.{name}")
