"""refcomm for PyTorch programs.

`watch()` tracks a job that keeps its own backend. The import alone makes refcomm a backend of torch.distributed, and
"mpi://" an init method:

    import refcomm.torch
    torch.distributed.init_process_group("refcomm", init_method="mpi://")
"""

from __future__ import annotations

from datetime import timedelta as _timedelta

from refcomm.integrations.torch import registration as _registration
from refcomm.integrations.torch.watch.start import watcher as _watcher

__all__ = ["watch"]


def watch(*, timeout: float | _timedelta | None = None, check: bool | None = None) -> None:
    """Track this process's `torch.distributed` calls on NCCL, gloo or any other backend, as `refcomm run` does.

    Call it on every rank, before PyTorch's `init_process_group`. It needs no MPI library. Verdicts are printed to
    stderr, and are not raised as errors.

    Args:
        timeout: End the job once a call has waited this long. The default is `REFCOMM_TIMEOUT`. Without either, only
            PyTorch's own timeout applies.
        check: Have the ranks compare each blocking collective before they make it. The default is `REFCOMM_CHECK`, or
            else off.

    Raises:
        ValueError: `timeout` is not a positive duration, or a `REFCOMM_` setting is invalid.

    Examples:
        Under `torchrun`:

        >>> import torch
        >>> import refcomm.torch
        >>> refcomm.torch.watch(timeout=600)
        >>> torch.distributed.init_process_group("gloo")
        >>> x = torch.tensor([1, 2]) * 10**rank
        >>> torch.distributed.all_reduce(x)
        >>> x
        tensor([11, 22])
        >>> torch.distributed.destroy_process_group()
    """
    seconds = timeout.total_seconds() if isinstance(timeout, _timedelta) else timeout
    if seconds is not None and (isinstance(seconds, (bool, str)) or not seconds > 0):
        raise ValueError(f"timeout: expected a positive number of seconds or a timedelta, got {timeout!r}")
    given = {"REFCOMM_TIMEOUT": seconds, "REFCOMM_CHECK": None if check is None else int(bool(check))}
    _watcher.start({name: str(value) for name, value in given.items() if value is not None})


_registration.register()
