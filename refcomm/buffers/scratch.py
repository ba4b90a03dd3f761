"""Scratch arrays on the host. Middling ones are reused, since malloc would give each call fresh pages."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomm.buffers.dtypes import Array

_LEAST_BYTES, _MOST_BYTES = 64 << 10, 2 << 20
# Pages cost nothing until they are touched. The first that is free is taken, so it is likely to be in the cache.
_memories = [np.empty(_MOST_BYTES, np.uint8).data for _ in range(4)]
# The array that was last made of each. Every view of it keeps it alive, so the memory is free once it has gone.
_users: list[Callable[[], object]] = [type(None)] * len(_memories)


def empty(count: int, dtype: np.dtype[Any]) -> Array:
    if _LEAST_BYTES <= count * dtype.itemsize <= _MOST_BYTES:
        for index, user in enumerate(_users):
            if user() is None:
                array = np.frombuffer(_memories[index], dtype, count)
                claim = weakref.ref(array)
                # Atomic to the return. Another thread or a finalizer may have come first.
                if _users[index] is user:
                    _users[index] = claim
                    return array
    return np.empty(count, dtype)
