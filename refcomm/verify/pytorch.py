"""What the `finite` check needs to know of a PyTorch program: its loss scalers, and its DDP models."""

from __future__ import annotations

import functools
import sys
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from refcomm.analysis.wording import clip
from refcomm.tracker.sites import is_own

_GRADIENTS_NAMED = 3

# For each loss scaler that is in use, whether its latest loss was a number.
_scalers: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
models: WeakSet[Any] = WeakSet()


def expects_overflow() -> bool:
    """A loss scaler finds its scale by letting gradients overflow. A loss that is a NaN is another matter."""
    return any(list(_scalers.values()))


def follow_scalers() -> None:
    """If the program has imported PyTorch."""
    if "torch" not in sys.modules:
        return
    base = sys.modules["torch"].amp.GradScaler

    def follow_subclass(cls: Any, /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        _follow(cls)

    # FSDP has a scaler of its own, which may be imported later.
    base.__init_subclass__ = classmethod(follow_subclass)
    _follow(base)


def _follow(cls: Any) -> None:
    if (scale := vars(cls).get("scale")) and not is_own(scale.__code__.co_filename):

        @functools.wraps(scale)
        def noted(scaler: Any, outputs: Any) -> Any:
            if scaler.is_enabled():
                _scalers[scaler] = not (hasattr(outputs, "isnan") and outputs.isnan().any())
            return scale(scaler, outputs)

        cls.scale = noted
    for subclass in cls.__subclasses__():
        _follow(subclass)


def nonfinite_gradients() -> str:
    """A DDP bucket is a copy of gradients, and they are still there. The backward pass comes to the last one first."""
    named = [pair for model in list(models) for pair in model.module.named_parameters()][::-1]
    grads = [(name, parameter.grad) for name, parameter in named if parameter.grad is not None]
    names = [clip(name, 80) for name, grad in grads if not grad.is_sparse and not grad.isfinite().all()]
    more = f" and {len(names) - _GRADIENTS_NAMED} more" * (len(names) > _GRADIENTS_NAMED)
    return f"the gradient is not finite for parameter {', '.join(names[:_GRADIENTS_NAMED])}{more}" * bool(names)
