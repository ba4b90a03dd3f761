"""refcomm's errors as PyTorch's too, so that a program may catch either."""

from __future__ import annotations

import torch.distributed as dist

from refcomm import errors


class DistError(errors.DistError, dist.DistError):  # type: ignore[misc]
    pass


class DistBackendError(errors.DistBackendError, dist.DistBackendError):  # type: ignore[misc]
    pass


class DistTimeoutError(errors.DistTimeoutError, dist.DistError):  # type: ignore[misc]
    pass


class CollectiveMismatchError(errors.CollectiveMismatchError, dist.DistError):  # type: ignore[misc]
    pass


class BufferMisuseError(errors.BufferMisuseError, dist.DistError):  # type: ignore[misc]
    pass


class NonFiniteError(errors.NonFiniteError, dist.DistError):  # type: ignore[misc]
    pass


class PeerExitedError(errors.PeerExitedError, dist.DistError):  # type: ignore[misc]
    pass


class DeadlockError(errors.DeadlockError, dist.DistError):  # type: ignore[misc]
    pass


class MonitoredBarrierError(errors.MonitoredBarrierError, dist.DistError):  # type: ignore[misc]
    pass


class DistStoreError(errors.DistError, dist.DistStoreError):  # type: ignore[misc]
    pass


def install() -> None:
    for twin in (
        *(DistError, DistBackendError, DistTimeoutError, CollectiveMismatchError),
        *(PeerExitedError, DeadlockError, MonitoredBarrierError, BufferMisuseError, NonFiniteError),
    ):
        errors.STAND_INS[twin.__bases__[0]] = twin
