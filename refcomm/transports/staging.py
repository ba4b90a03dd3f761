"""Puts a transport's call on GPU arrays: by pointer where the library takes one, through the host where not.

Either way the library gets the same calls as from a rank with host arrays, so ranks need not choose alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refcomm.buffers import dtypes
from refcomm.buffers.cuda import Fence, Gpu
from refcomm.buffers.dtypes import Array
from refcomm.buffers.foreign import Memory
from refcomm.buffers.pinned import pool
from refcomm.transports.base import Request, Start, Steps


class _Nothing:
    def Test(self) -> bool:
        return True


class _InContext:
    """A library may touch a device pointer in any test of its request, on whichever thread makes that."""

    def __init__(self, gpu: Gpu, request: Request) -> None:
        self._gpu, self._request = gpu, request

    def Test(self) -> bool:
        with self._gpu.selected():
            return self._request.Test()


def staged(start: Start, gpu: Gpu, takes_pointers: Callable[[bool], bool]) -> Start:
    """`takes_pointers` is given whether the call blocks. It runs with `gpu.current()` in force.

    Its first request always comes before the library is called, so a later segment may be taken that far ahead of time.
    """

    def run(send: Any, recv: Any, blocking: bool) -> Steps:
        if takes_pointers(blocking):
            yield _packed(gpu)
            for request in start(*_replaced(send, recv, lambda array: _by_pointer(gpu, array)), blocking):
                yield _InContext(gpu, request)
            return
        reads, writes = ({id(array): array for array in _listed(side)} for side in (send, recv))
        leases = {key: pool.lease(array.nbytes) for key, array in reads.items()}
        for key, array in reads.items():
            gpu.download(array, leases[key].octets)
        yield _downloaded(gpu) if reads else _Nothing()
        leases |= {key: pool.lease(array.nbytes) for key, array in writes.items() if key not in leases}
        yield from start(*_replaced(send, recv, lambda array: leases[id(array)].octets.view(array.dtype)), blocking)
        for key, array in writes.items():
            gpu.upload(leases[key].octets, array)
        uploaded = gpu.fence() if writes else None
        for lease in leases.values():
            pool.give_back(lease, uploaded)

    return run


def _packed(gpu: Gpu) -> Request:
    """A library knows no stream, so what refcomm has queued on its own must be done."""
    return gpu.fence()


def _downloaded(gpu: Gpu) -> Fence:
    """A function of its own, so that a test can show what goes wrong without this wait."""
    return gpu.fence()


def _listed(side: Any) -> list[Array]:
    return side if isinstance(side, list) else [] if side is None else [side]


def _replaced(send: Any, recv: Any, change: Callable[[Array], Array]) -> tuple[Any, Any]:
    sides = [
        side if side is None else [*map(change, side)] if type(side) is list else change(side) for side in (send, recv)
    ]
    return sides[0], sides[recv is not send]


def _by_pointer(gpu: Gpu, array: Array) -> Array:
    """A NumPy array at the device's address. Only the library may look inside."""
    return np.asarray(
        Memory(gpu.pointer(array), (array.size,), None, dtypes.NATIVE[array.dtype], gpu.name, False, array)
    )
