"""Whether a library takes device pointers. One that does not, and is given one, crashes."""

from __future__ import annotations

import ctypes
import os
from functools import cache

from mpi4py import MPI

_MPIX_GPU_SUPPORT_CUDA = 0


@cache
def mpi_is_cuda_aware() -> bool | None:
    """None if this MPI has no sure way to say."""
    if "CRAY" in MPI.Get_library_version().upper():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    # Symbols are looked up in what mpi4py's module is linked to, which is the MPI in use.
    library = ctypes.CDLL(MPI.__file__)
    # This one comes first, because MPICH 3.4's MPIX_Query_cuda_support asserts that the query has failed.
    if hasattr(library, "MPIX_GPU_query_support"):
        answer = ctypes.c_int()
        return not library.MPIX_GPU_query_support(_MPIX_GPU_SUPPORT_CUDA, ctypes.byref(answer)) and bool(answer.value)
    if not hasattr(library, "MPIX_Query_cuda_support"):
        return None
    if not library.MPIX_Query_cuda_support():
        return False
    vendor, version = MPI.get_vendor()
    if vendor != "Open MPI" or version >= (5,):
        return True
    # Before 5, that says only how it was compiled. The switch can be off, and a transport can lack CUDA even so.
    is_off = hasattr(library, "opal_cuda_support") and not ctypes.c_bool.in_dll(library, "opal_cuda_support")
    return False if is_off else None


def aware_mpi_takes(pattern: str, blocking: bool) -> bool:
    """Open MPI's nonblocking collectives are not CUDA-aware, or only in some builds."""
    return blocking or pattern == "message" or MPI.get_vendor()[0] != "Open MPI"


def ucc_is_cuda_aware(library: ctypes.CDLL) -> bool:
    """For a UCC context that is about to be made: it learns of the GPU only from the current CUDA context."""
    try:
        driver, context = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY), ctypes.c_void_p()
    except OSError:
        return False
    return not driver.cuCtxGetCurrent(ctypes.byref(context)) and bool(context) and not library.ucc_mc_available(1)
