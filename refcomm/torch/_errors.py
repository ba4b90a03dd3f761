"""refcomm's errors as PyTorch's too, so that a program may catch either."""

from __future__ import annotations

import torch.distributed as dist

from refcomm import errors


class DistError(errors.DistError, dist.DistError):
    pass


class DistBackendError(errors.DistBackendError, dist.DistBackendError):
    pass


class DistTimeoutError(errors.DistTimeoutError, dist.DistError):
    pass


class CollectiveMismatchError(errors.CollectiveMismatchError, dist.DistError):
    pass


class PeerExitedError(errors.PeerExitedError, dist.DistError):
    pass


class DeadlockError(errors.DeadlockError, dist.DistError):
    pass


class MonitoredBarrierError(errors.MonitoredBarrierError, dist.DistError):
    pass


class DistStoreError(errors.DistError, dist.DistStoreError):
    pass


def install() -> None:
    for twin in (
        *(DistError, DistBackendError, DistTimeoutError, CollectiveMismatchError),
        *(PeerExitedError, DeadlockError, MonitoredBarrierError),
    ):
        errors.STAND_INS[twin.__bases__[0]] = twin
