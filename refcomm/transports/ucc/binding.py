"""libucc's structs and functions. tests/ucc compares each layout with the installed header."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    Union,
    c_char_p,
    c_double,
    c_int,
    c_size_t,
    c_uint,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

from refcomm.transports.base import TransportError

# The first version whose structs are the ones below. Within a major version, UCC only adds fields behind mask bits.
API_VERSION = (1, 5)

OK = 0
THREAD_MULTIPLE = 2
MEMORY_TYPES = {"cpu": 0, "cuda": 1}
COLLECTIVES = {
    "ALLGATHER": 1 << 0, "ALLGATHERV": 1 << 1, "ALLREDUCE": 1 << 2, "ALLTOALL": 1 << 3, "ALLTOALLV": 1 << 4,
    "BARRIER": 1 << 5, "BCAST": 1 << 6, "GATHERV": 1 << 10, "REDUCE": 1 << 11, "REDUCE_SCATTER": 1 << 12,
    "SCATTERV": 1 << 15,
}  # fmt: skip
_TYPE_NUMBERS = {
    "int8": 0, "int16": 1, "int32": 2, "int64": 3, "uint8": 5, "uint16": 6, "uint32": 7, "uint64": 8,
    "float32": 11, "float64": 12, "complex64": 15, "complex128": 16,
}  # fmt: skip
DATATYPES = {name: number << 3 for name, number in _TYPE_NUMBERS.items()}
OPS = {"SUM": 0, "PRODUCT": 1, "MAX": 2, "MIN": 3, "BAND": 7, "BOR": 8, "BXOR": 9}

# A field counts only if its bit is set in the struct's mask.
LIB_PARAM_FIELD_THREAD_MODE = 1 << 0
CONTEXT_PARAM_FIELD_OOB = 1 << 2
TEAM_PARAM_FIELD_EP, TEAM_PARAM_FIELD_EP_RANGE, TEAM_PARAM_FIELD_OOB = 1 << 2, 1 << 4, 1 << 7
COLL_ARGS_FIELD_FLAGS = 1 << 0
COLL_ARGS_FLAG_IN_PLACE, COLL_ARGS_FLAG_PERSISTENT = 1 << 0, 1 << 1
COLL_ARGS_FLAG_COUNT_64BIT, COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 1 << 2, 1 << 3

Allgather = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p, POINTER(c_void_p))
RequestCall = CFUNCTYPE(c_int, c_void_p)


class LibParams(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("thread_mode", c_int),
        ("coll_types", c_uint64),
        ("reduction_types", c_uint64),
        ("sync_type", c_int),
    )


class OobColl(Structure):
    _fields_ = (
        ("allgather", Allgather),
        ("req_test", RequestCall),
        ("req_free", RequestCall),
        ("coll_info", c_void_p),
        ("n_oob_eps", c_uint32),
        ("oob_ep", c_uint32),
    )


class ContextParams(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("type", c_int),
        ("sync_type", c_int),
        ("oob", OobColl),
        ("ctx_id", c_uint64),
        ("mem_params", c_uint64 * 2),
    )


class TeamParams(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("flags", c_uint64),
        ("ordering", c_int),
        ("outstanding_colls", c_uint64),
        ("ep", c_uint64),
        ("ep_list", c_void_p),
        ("ep_range", c_int),
        ("team_size", c_uint64),
        ("sync_type", c_int),
        ("oob", OobColl),
        ("p2p_conn", c_uint64 * 5),
        ("mem_params", c_uint64 * 2),
        ("ep_map", c_uint64 * 4),
        ("id", c_uint64),
    )


class CollBufferInfo(Structure):
    _fields_ = (("buffer", c_void_p), ("count", c_uint64), ("datatype", c_uint64), ("mem_type", c_int))


class CollBufferInfoV(Structure):
    _fields_ = (
        ("buffer", c_void_p),
        ("counts", c_void_p),
        ("displacements", c_void_p),
        ("datatype", c_uint64),
        ("mem_type", c_int),
    )


class BufferSide(Union):
    _fields_ = (("info", CollBufferInfo), ("info_v", CollBufferInfoV))


# The same two, for packing in one call, because setting ctypes fields one by one is slow.
INFO, INFO_V = struct.Struct("PQQi"), struct.Struct("PPPQi")


class CollArgs(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("coll_type", c_int),
        ("src", BufferSide),
        ("dst", BufferSide),
        ("op", c_int),
        ("flags", c_uint64),
        ("root", c_uint64),
        ("error_type", c_int),
        ("tag", c_uint16),
        ("global_work_buffer", c_void_p),
        ("cb", c_uint64 * 2),
        ("timeout", c_double),
        ("active_set", c_uint64 * 3),
        ("src_memh", c_void_p),
        ("dst_memh", c_void_p),
    )


class UccError(TransportError):
    """libucc cannot be used, or has returned an error."""


class UccNotFoundError(UccError):
    """No libucc is installed, and none was named."""


def prepare_environment() -> None:
    """Keep logs off the user's stdout, and UCX from taking SIGHUP. Call it before MPI can load UCX."""
    os.environ.setdefault("UCC_LOG_FILE", "stderr")
    try:
        # UCX reads its settings as it is loaded, and complains of any that come later.
        ctypes.CDLL("libucs.so.0", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        os.environ.setdefault("UCX_LOG_FILE", "stderr")
        os.environ.setdefault("UCX_DEBUG_SIGNO", "0")


def load(path: str | None) -> ctypes.CDLL:
    """MPI must have been loaded first: an MPI wheel bundles another UCX, and the other order crashes."""
    prepare_environment()
    library = _open(path)
    try:
        numbers = [c_uint() for _ in range(3)]
        library.ucc_get_version(*map(ctypes.byref, numbers))
    except AttributeError:
        raise UccError(f"{library._name} is not libucc; set REFCOMM_UCC_LIBRARY to the path of libucc.so") from None
    version = tuple(number.value for number in numbers)
    major, minor = API_VERSION
    if version[0] != major or version[1] < minor:
        raise UccError(
            f"{library._name} is UCC {'.'.join(map(str, version))}, and refcomm knows the structs of {major}.{minor} "
            f"and later {major}.x only; install one of those, and set REFCOMM_UCC_LIBRARY to its libucc.so"
        )
    library.ucc_status_string.restype = c_char_p
    return library


def check(library: ctypes.CDLL, status: int, what: str) -> int:
    """Pass on a status that is not an error."""
    if status < 0:
        raise UccError(f"{what}: {library.ucc_status_string(status).decode()}")
    return status


def _open(path: str | None) -> ctypes.CDLL:
    if path is not None:
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            raise UccError(f"REFCOMM_UCC_LIBRARY cannot be loaded ({error}); set it to the path of libucc.so") from None
    prefixes = [sys.prefix, sys.base_prefix, *filter(None, [os.environ.get("CONDA_PREFIX")])]
    for name in [*(str(Path(prefix, "lib", "libucc.so.1")) for prefix in prefixes), "libucc.so.1", "libucc.so"]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise UccNotFoundError(
        "libucc is neither in this Python's environment nor on the loader's path; install it with "
        "`conda install -c conda-forge ucc` (PyPI's ucc is unrelated), "
        "or set REFCOMM_UCC_LIBRARY to the path of libucc.so"
    )
