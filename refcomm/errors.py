"""The exceptions that refcomm raises when a job, rather than an argument, is at fault."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

# For a class, a subclass that is made in its place. The PyTorch backend's also derive from PyTorch's errors.
STAND_INS: dict[type, type] = {}


class DistError(RuntimeError):
    """A distributed call failed. `culprits` lists the global ranks at fault, and may be empty."""

    # Equal on every rank that fails for the same reason, so that the job's log shows the reason once.
    _incident: str | None = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return super().__new__(STAND_INS.get(cls, cls), *arguments)

    def __init__(self, message: str = "", culprits: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.culprits: list[int] = sorted(culprits)


class DistBackendError(DistError):
    """MPI or UCC failed or is missing, or the launch is wrong."""


class DistTimeoutError(DistError):
    """A call waited for as long as it was allowed to."""


class CollectiveMismatchError(DistError):
    """Ranks disagree about a call. `field` names the first difference."""

    def __init__(self, message: str = "", culprits: Iterable[int] = (), field: str = "") -> None:
        super().__init__(message, culprits)
        self.field = field


class BufferMisuseError(DistError):
    """An array was changed, or given to another call, while a call was using it."""


class NonFiniteError(DistError):
    """A rank has given a call a NaN or an infinity, or a reduction of finite values has overflowed."""


class PeerExitedError(DistError):
    """A rank that this one waits for has finished or raised."""


class DeadlockError(DistError):
    """Ranks wait for each other, and no thread can break the cycle."""


class MonitoredBarrierError(DistError):
    """A monitored barrier failed. `missing_ranks` lists the global ranks that did not arrive."""

    def __init__(self, message: str = "", culprits: Iterable[int] = (), missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message, culprits)
        self.missing_ranks: list[int] = sorted(missing_ranks)
