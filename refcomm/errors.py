"""The exceptions that refcomm raises when a job, rather than an argument, is at fault."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

# For a class, a subclass that is made in its place. The PyTorch backend's also derive from PyTorch's errors.
STAND_INS: dict[type, type] = {}


class DistError(RuntimeError):
    """The base of refcomm's errors: a distributed call has failed.

    Attributes:
        culprits: The global ranks at fault, in ascending order. It is empty if no rank can be blamed.

    Examples:
        On 4 ranks:

        >>> try:
        ...     dist.all_reduce(np.ones(5 if rank == 2 else 4))
        ... except dist.DistError as error:
        ...     print(type(error).__name__, error.culprits)
        CollectiveMismatchError [2]
    """

    # Equal on every rank that fails for the same reason, so that the job's log shows the reason once.
    _incident: str | None = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return super().__new__(STAND_INS.get(cls, cls), *arguments)

    def __init__(self, message: str = "", culprits: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.culprits: list[int] = sorted(culprits)


class DistBackendError(DistError):
    """MPI, UCC or CuPy has failed or is missing, or the launch is wrong.

    It is also raised by a call that cannot be made safely, such as one in a forked child process. If the library
    fails during a call, the group is broken.
    """


class DistTimeoutError(DistError):
    """A call has waited for as long as it was allowed to.

    If the group's timeout ran out, the group is broken, and `culprits` are the ranks at the far end of the chain of
    waits. If only the timeout of a `Work.wait` ran out, the call stays pending and the group stays usable.

    Examples:
        >>> work = dist.irecv(np.empty(1), src=1 - rank)
        >>> work.wait(timeout=0.1)
        Traceback (most recent call last):
        refcomm.errors.DistTimeoutError: recv on group 0 (2 ranks), started at ..., is still pending after a wait of ...
        >>> dist.barrier()
        >>> dist.send(np.ones(1), dst=1 - rank)
        >>> work.wait()
        True
    """


class CollectiveMismatchError(DistError):
    """Ranks disagree about a collective, or a message does not fit its receive.

    No array has been changed, and the group stays usable. For a collective, every rank raises, and `culprits` are the
    minority, or empty on a tie. For a message, only the receiver raises, and the culprit is the sender.

    Attributes:
        field: The first thing that differs: `"op"`, `"label"`, `"dtype"`, `"root"`, `"reduce_op"`, `"splits"`,
            `"shape"`, `"ranks"`, `"backend"`, `"line"` or `"value"`.

    Examples:
        >>> x = np.ones(4, np.float32 if rank == 0 else np.float64)
        >>> try:
        ...     dist.all_reduce(x)
        ... except dist.CollectiveMismatchError as error:
        ...     print(error.field, x)
        dtype [1. 1. 1. 1.]
    """

    def __init__(self, message: str = "", culprits: Iterable[int] = (), field: str = "") -> None:
        super().__init__(message, culprits)
        self.field = field


class BufferMisuseError(DistError):
    """An array was changed, or given to another call, while a call was using it.

    The `buffers` check of `REFCOMM_VERIFY` raises it, on the rank at fault only. The group stays usable, but after a
    change its peers may have wrong data.

    Examples:
        With `REFCOMM_VERIFY=buffers`:

        >>> x = np.empty(4)
        >>> first = dist.irecv(x[:3], src=1 - rank)
        >>> try:
        ...     dist.recv(x[2:], src=1 - rank)
        ... except dist.BufferMisuseError as error:
        ...     print(error.culprits)
        [0]  # rank 0
        [1]  # rank 1
        >>> dist.barrier()
        >>> dist.send(np.ones(3), dst=1 - rank)
        >>> first.wait()
        True
    """


class NonFiniteError(DistError):
    """A rank has given a call a NaN or an infinity, or a reduction of finite values has overflowed.

    The `finite` check of `REFCOMM_VERIFY` raises it. `culprits` are the ranks that brought such a value, and empty for
    an overflow. No array has been changed, and the group stays usable.

    Examples:
        With `REFCOMM_VERIFY=finite`:

        >>> try:
        ...     dist.all_reduce(np.array([1.0 if rank == 0 else np.nan]))
        ... except dist.NonFiniteError as error:
        ...     print(error.culprits)
        [1]
    """


class PeerExitedError(DistError):
    """A rank that this one waits for has finished, raised, died or destroyed the group.

    That rank is the culprit, and the group is broken. The error does not wait for the timeout.

    Examples:
        >>> try:
        ...     dist.barrier() if rank == 0 else dist.destroy_process_group()
        ... except dist.PeerExitedError as error:
        ...     print(error.culprits)
        [1]  # rank 0
    """


class DeadlockError(DistError):
    """Ranks wait for each other, and no thread can break the cycle.

    The ranks on the cycle are the culprits, and the group is broken. The error does not wait for the timeout.

    Examples:
        >>> try:
        ...     dist.recv(np.empty(1), src=1 - rank)
        ... except dist.DeadlockError as error:
        ...     print(error.culprits)
        [0, 1]
    """


class MonitoredBarrierError(DistError):
    """Some ranks have not come to a `monitored_barrier`. The group is broken.

    Attributes:
        missing_ranks: The global ranks that did not arrive. Some may only be waiting for others, so `culprits` are the
            ranks at the far end of the chain of waits.
    """

    def __init__(self, message: str = "", culprits: Iterable[int] = (), missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message, culprits)
        self.missing_ranks: list[int] = sorted(missing_ranks)
