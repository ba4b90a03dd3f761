"""What each call should give, in plain NumPy, and arrays of every kind to try it on."""

import functools
import os

import numpy as np

from tests.gpu.arrays import OnDevice

# The library of the suite's arrays: numpy, cupy, cuda-torch or cuda-interface; or on the simulated GPU, simulated,
# simulated-cupy or simulated-aware.
ARRAYS = os.environ.get("TEST_ARRAYS", "numpy")
try:
    from ml_dtypes import bfloat16
except ImportError:
    # A GPU machine may lack it, and tests bfloat16 through PyTorch.
    if ARRAYS == "numpy":
        raise
    bfloat16 = np.float16
BFLOAT16 = np.dtype(bfloat16)
IS_NUMPY_1 = np.__version__.startswith("1.")
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
NUMERIC = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]
MOVED_ONLY = [np.dtype(spec) for spec in ("M8[s]", "S5", "U3", "longdouble", [("a", "<i2"), ("b", ">f8", (2,))], "V3")]
if ARRAYS != "numpy":
    MOVED_ONLY = [np.dtype(spec) for spec in ("M8[s]", "S4", "V16")]
UFUNCS = {
    "SUM": np.add,
    "AVG": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def reductions(dtype):
    if dtype in COMPLEX:
        return ["SUM", "AVG", "PRODUCT"]
    if dtype in FLOATS:
        return ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]
    return [name for name in UFUNCS if name != "AVG"] if dtype in NUMERIC else []


def values(seed, dtype, shape):
    """Integers span their whole range, so that sums wrap. Floats are exact in any order of reduction."""
    random = np.random.default_rng(seed)
    if dtype in INTEGERS:
        return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    numbers = np.asarray(random.integers(-12, 13, shape) / 4)
    if dtype in COMPLEX:
        return np.asarray(numbers + 1j * random.integers(-3, 4, shape), dtype)
    if dtype in FLOATS or dtype.kind == "f":
        return numbers.astype(dtype)
    whole = np.asarray(random.integers(0, 999, shape))
    return (
        whole.astype(f"S{dtype.itemsize}").view(dtype) if dtype.kind == "V" and not dtype.names else whole.astype(dtype)
    )


def hard_to_sum(random, dtype):
    """Values over some range of exponents, of which many may cancel."""
    info, count = np.finfo(dtype), random.choice([1, 7, 300, 70_000], p=[0.1, 0.3, 0.5, 0.1])
    # math.fsum refuses what overflows on the way.
    lowest, highest = info.minexp - info.nmant, min(info.maxexp - 1, 1000)
    low = random.choice([lowest, random.integers(lowest, highest)])
    high = min(low + random.choice([1, 30, 120, 300, 3000]), highest)
    values = np.ldexp(random.uniform(-1, 1, count), random.integers(low, high, count, np.int32)).astype(dtype)
    if random.random() < 0.3:
        values = abs(values)
    opposites = -values[random.random(count) < random.choice([0, 0.9, 1])]
    return random.permutation(np.concatenate([values, opposites, values[:1]]))


def reduce(op, arrays):
    dtype = arrays[0].dtype
    wide = [one.astype(np.float32) for one in arrays] if dtype in FLOATS[:2] else arrays
    with np.errstate(all="ignore"):
        result = np.asarray(functools.reduce(UFUNCS[op], wide))
        if op == "AVG" and dtype in COMPLEX:
            result = result.real / len(arrays) + 1j * (result.imag / len(arrays))
        elif op == "AVG":
            result = result / len(arrays)
        return np.asarray(result).astype(dtype)


def identity(op, dtype, shape):
    if op == "BAND":
        return np.asarray(~np.zeros(shape, dtype))
    if dtype in INTEGERS:
        extremes = {"MIN": np.iinfo(dtype).max, "MAX": np.iinfo(dtype).min}
    else:
        extremes = {"MIN": True, "MAX": False} if dtype.kind == "b" else {"MIN": np.inf, "MAX": -np.inf}
    return np.full(shape, extremes.get(op, int(op == "PRODUCT")), dtype)


def assert_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype == BFLOAT16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    assert actual.shape == expected.shape
    assert np.array_equal(actual, expected, equal_nan=expected.dtype.kind in "fc"), f"{actual} is not {expected}"


class Exporter:
    """Offers DLPack and nothing else."""

    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def _strided(like):
    return np.zeros((*like.shape, 3), like.dtype)[..., 1]


def _reversed(like):
    return np.flip(np.zeros_like(like)) if like.ndim else like.copy()


def _swapped(like):
    return np.zeros(like.shape, like.dtype if like.dtype == BFLOAT16 else like.dtype.newbyteorder())


def _unaligned(like):
    return np.ndarray(like.shape, like.dtype, bytearray(like.nbytes + 1), 1)


LAYOUTS = {
    "dense": lambda like: np.zeros(like.shape, like.dtype),
    "strided": _strided,
    "fortran": lambda like: np.zeros(like.shape, like.dtype, order="F"),
    "reversed": _reversed,
    "swapped": _swapped,
    "unaligned": _unaligned,
}


class Held:
    """An array as refcomm is given it (`passed`), and a way to read its logical value back."""

    def __init__(self, content, layout="dense", library=None):
        self._view = LAYOUTS[layout](content)
        self._view[...] = content
        library = library or ARRAYS
        if library in LIBRARIES:
            self.passed = LIBRARIES[library](self._view)
        else:
            on_device = OnDevice(self._view, library)
            self.passed, self.read = on_device.passed, on_device.read

    def read(self):
        return self._view


def _to_torch(view):
    import torch

    if view.dtype == BFLOAT16:
        return torch.from_numpy(view.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(view)


LIBRARIES = {
    "numpy": lambda view: view,
    "memoryview": memoryview,
    "dlpack": Exporter,
    "torch": _to_torch,
    "torch-dlpack": lambda view: Exporter(_to_torch(view)),
}
