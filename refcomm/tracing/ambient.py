"""State outside an operation's arguments that changes what it does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from refcomm.tracing.watches import Watch
from refcomm.tracker.sites import user_line


class Ambient:
    """As a traced function found it. Make and use this while the tracer is paused."""

    def __init__(self) -> None:
        self._errors = np.geterr()
        self._autocast = _autocast()
        self._random = _random_state()
        # As the recorded operations have left it, and as the latest one found it.
        self._grad = self._grad_before = _grad_is_on()
        self._grad_mode = Watch(lambda: {"torch.is_grad_enabled()": _grad_is_on()}, str)
        self._switches_grad = False

    def before_operation(self, name: str, operands: list[Any]) -> dict[str, Any]:
        """Refuse what a replay would lose. Returns what the function has set with `np.errstate`."""
        if _autocast() != self._autocast:
            raise RuntimeError(
                f"trace: {name} at {user_line()} runs under a torch.autocast that a replay would not repeat; "
                "put autocast around trace and around each replay"
            )
        if self._random is not None and _random_state() != self._random:
            raise RuntimeError(
                f"trace: PyTorch's generator was seeded before {name} at {user_line()}, which a replay would not "
                "repeat; seed it outside the function"
            )
        self._grad_before = _grad_is_on()
        differentiable = name == "set_grad_enabled" or any(getattr(one, "requires_grad", False) for one in operands)
        if self._grad_before != self._grad and differentiable:
            raise RuntimeError(
                f"trace: {name} at {user_line()} runs inside an autograd.Function or under torch.inference_mode, which "
                "a replay would not repeat, so its gradients would differ; use PyTorch's functions, or torch.no_grad"
            )
        if _is_in_ddp():
            raise RuntimeError(
                f"trace: {name} at {user_line()} runs inside DistributedDataParallel, whose gradients a replay would "
                "not reduce; trace its .module, and all_reduce the gradients in the function"
            )
        return {kind: action for kind, action in np.geterr().items() if action != self._errors.get(kind)}

    def after_operation(self) -> bool:
        """Whether the operation has drawn from PyTorch's generator."""
        before, self._random = self._random, _random_state()
        if _grad_is_on() != self._grad_before:
            self._grad, self._switches_grad = _grad_is_on(), True
        return before is not None and before != self._random

    def watches(self) -> list[Watch]:
        """The end of a `torch.no_grad` is recorded as a switch to the mode that the function was called in."""
        return [self._grad_mode] if self._switches_grad else []


@contextlib.contextmanager
def keeping_grad_mode() -> Iterator[None]:
    """A replay has `torch.no_grad` as two nodes, and may fail between them."""
    before = _grad_is_on()
    try:
        yield
    except BaseException:
        if _grad_is_on() != before:
            sys.modules["torch"].set_grad_enabled(before)
        raise


def _grad_is_on() -> bool:
    return "torch" not in sys.modules or bool(sys.modules["torch"].is_grad_enabled())


def _is_in_ddp() -> bool:
    ddp = getattr(sys.modules.get("torch.nn.parallel"), "DistributedDataParallel", None)
    return getattr(ddp, "_active_ddp_module", None) is not None


def _autocast() -> list[object]:
    torch = sys.modules.get("torch")
    on = [device for device in ("cpu", "cuda") if torch is not None and torch.is_autocast_enabled(device)]
    return [(device, sys.modules["torch"].get_autocast_dtype(device)) for device in on]


def _random_state() -> bytes | None:
    torch = sys.modules.get("torch")
    return None if torch is None else bytes(torch.get_rng_state().numpy())
