"""State outside an operation's arguments that changes what it does."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from refcomm.lazy.places import user_line


class Ambient:
    """As a traced function found it. Make and use this while the recorder is paused."""

    def __init__(self) -> None:
        self._errors = np.geterr()
        self._autocast = _autocast()
        self._random = _random_state()

    def before_operation(self, name: str) -> dict[str, Any]:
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
        return {kind: action for kind, action in np.geterr().items() if action != self._errors.get(kind)}

    def after_operation(self) -> None:
        self._random = _random_state()


def _autocast() -> list[object]:
    torch = sys.modules.get("torch")
    on = [device for device in ("cpu", "cuda") if torch is not None and torch.is_autocast_enabled(device)]
    return [(device, sys.modules["torch"].get_autocast_dtype(device)) for device in on]


def _random_state() -> bytes | None:
    torch = sys.modules.get("torch")
    return None if torch is None else bytes(torch.get_rng_state().numpy())
