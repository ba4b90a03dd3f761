"""The oracle's arrays on a GPU, real or simulated: whichever `import cupy` gives."""

import functools

import numpy as np


class Interface:
    """Offers __cuda_array_interface__ and nothing else."""

    def __init__(self, interface, owner, dtype=None):
        self.__cuda_array_interface__, self.owner = interface, owner
        if dtype is not None:
            self.dtype = dtype


@functools.cache
def streams():
    """One on which arrays are written, and another on which they are read."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)


class OnDevice:
    """A copy of `view` with the same layout, written on a stream that nobody has waited for."""

    def __init__(self, view, library):
        import cupy

        reach = (
            [step * (length - 1) for step, length in zip(view.strides, view.shape, strict=True)] if view.size else []
        )
        # An unaligned array stays unaligned.
        self._start = view.ctypes.data % min(view.itemsize, 8) - sum(min(0, step) for step in reach)
        self._view = view
        octets = np.zeros(self._start + sum(max(0, step) for step in reach) + view.itemsize, np.uint8)
        self._over(octets)[...] = view
        with streams()[0]:
            self._octets = cupy.asarray(octets)
        interface = {"version": 3, "shape": view.shape, "strides": view.strides, "typestr": view.dtype.str}
        interface |= {"data": (self._octets.data.ptr + self._start, False), "stream": streams()[0].ptr}
        self.passed = Interface(interface, self._octets, view.dtype)
        plain = view.dtype.kind in "biufc" and view.dtype.isnative and view.size and view.itemsize <= 8
        if library.endswith(("cupy", "torch")) and plain and view.flags.aligned and min(view.strides, default=0) >= 0:
            streams()[0].synchronize()
            self.passed = cupy.asarray(self.passed)
            if library == "cuda-torch":
                import torch

                self.passed = torch.from_dlpack(self.passed)

    def _over(self, octets):
        return np.ndarray(self._view.shape, self._view.dtype, octets, self._start, self._view.strides)

    def read(self):
        # A call that does not touch an array still waits for it, so this stream need wait for nothing.
        with streams()[1]:
            return self._over(self._octets.get())
