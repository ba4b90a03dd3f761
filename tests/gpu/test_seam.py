"""The simulated GPU against the real CuPy package, and what happens where there is no usable GPU."""

import ast
import inspect
import re

import pytest

from tests import jobs
from tests.gpu import simulated

CUPY_NAMES = {
    "cupy": "ndarray empty",
    "cupy.cuda": "Stream Event Device UnownedMemory MemoryPointer PinnedMemory PinnedMemoryPointer get_current_stream",
    "cupy.cuda.runtime": "eventRecord memcpyAsync getDeviceCount getDevice setDevice pointerGetAttributes "
    "deviceSynchronize eventQuery check_status",
    "cupy.cuda.driver": "ctxGetCurrent ctxSetCurrent",
}
ARRAY = "type('Array', (), {'__cuda_array_interface__': dict(version=3, data=(8, False), shape=(1,), typestr='<f4')})()"


def parameters(function):
    """Compiled functions have their signature in their docstring."""
    name = function.__name__
    for text in (function.__doc__, getattr(function.__init__, "__doc__", "")):
        if match := re.match(rf"\s*(?:{name}|__init__)\((.*?)\)(?: ->.*)?$", text or "", re.MULTILINE):
            return [part.split("=")[0].split()[-1] for part in match[1].split(",") if part]
    return list(inspect.signature(function).parameters)


@pytest.mark.filterwarnings("ignore:CUDA path")
def test_the_simulation_has_cupys_signatures():
    cupy = pytest.importorskip("cupy")
    for path, names in CUPY_NAMES.items():
        module = eval(path, {"cupy": cupy})
        for name in names.split():
            ours, theirs = (
                list(inspect.signature(getattr(simulated, name)).parameters),
                parameters(getattr(module, name)),
            )
            # These two take keywords that only their docs list.
            if name in ("Stream", "PinnedMemory"):
                assert ours[0] in getattr(module, name).__doc__ and (
                    name != "Stream" or "non_blocking" in module.Stream.__doc__
                )
            else:
                assert ours == theirs[: len(ours)], name
    for name in ("memcpyHostToDevice", "memcpyDeviceToHost"):
        assert getattr(simulated, name) == getattr(cupy.cuda.runtime, name)
    members = {
        cupy.cuda.Event: "synchronize",
        cupy.cuda.Device: "use synchronize __enter__",
        cupy.cuda.Stream: "__enter__ use",
    }
    members[cupy.ndarray] = " ".join(
        name for name in vars(simulated.ndarray) if name not in ("__weakref__", "__dict__")
    )
    for owner, names in members.items():
        assert [name for name in names.split() if not hasattr(owner, name)] == []


def test_only_the_seam_knows_cupy():
    for path in (jobs.ROOT / "refcomm").rglob("*.py"):
        imported = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, (ast.Import, ast.ImportFrom))
        ]
        assert not any("cupy" in ast.unparse(node) for node in imported), path
        assert ('import_module("cupy")' in path.read_text()) == (path.name == "cuda.py")


@pytest.mark.parametrize(
    ("before", "settings", "text"),
    [
        ("import sys; sys.modules['cupy'] = None", {}, "pip install 'cupy-cuda13x[ctk]'"),
        ("import cupy", {"CUDA_VISIBLE_DEVICES": ""}, "need a usable CUDA runtime"),
        ("from tests.gpu import simulated; simulated.install()", {"REFCOMM_GPU_TRANSFER": "direct"}, "not CUDA-aware"),
    ],
    ids=["no CuPy", "no GPU", "direct on an unaware MPI"],
)
def test_a_device_array_that_cannot_work(before, settings, text, tmp_path):
    if before == "import cupy":
        pytest.importorskip("cupy")
    program = f"{before}; import refcomm; refcomm.init_process_group('mpi'); refcomm.all_reduce({ARRAY})"
    job = jobs.run(0, ["-c", program], tmp_path, **settings)
    assert job.status == 1 and "DistBackendError" in job.output and text in job.output, job.output
