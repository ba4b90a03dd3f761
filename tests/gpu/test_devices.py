"""Which GPU a rank gets, what a call does to the current one, and what MPI is trusted with."""

import pytest

from refcomm.runtime.launchers import local_rank
from tests import jobs

PRELUDE = (
    "import os, numpy as np, refcomm as dist\nfrom tests.gpu import simulated as cupy\ncupy.install()\n"
    "def hide_local_rank():\n"
    "    for name in ('OMPI_COMM_WORLD_LOCAL_RANK', 'MPI_LOCALRANKID'): os.environ.pop(name, None)\n"
)
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_LOCALID": "0"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "0"}
GUESS = "warning: select_gpu() has taken GPU 0 of 2"


def run(ranks, program, folder, **settings):
    return jobs.run(ranks, ["-c", PRELUDE + program], folder, **settings)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, None),
        (BATCH_SCRIPT, None),
        (SRUN, 0),
        ({"SLURM_LOCALID": "3"}, 3),
        (BATCH_SCRIPT | {"PMI_LOCAL_RANK": "3"}, 3),
        (BATCH_SCRIPT | {"PALS_LOCAL_RANKID": "3"}, 3),
        (SRUN | {"FLUX_TASK_LOCAL_ID": "3"}, 3),
        (SRUN | {"MPI_LOCALRANKID": "3"}, 3),
        ({"JSM_NAMESPACE_LOCAL_RANK": "3"}, 3),
        ({"LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}, 3),
        ({"LOCAL_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}, 3),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "", "LOCAL_RANK": "3"}, 3),
    ],
)
def test_the_innermost_launcher_gives_the_local_rank(environ, expected):
    assert local_rank(environ) == expected


@pytest.mark.parametrize(
    ("ranks", "program", "warnings"),
    [
        (2, "hide_local_rank(); assert dist.select_gpu() == 0; dist.init_process_group()", 2),
        (2, "dist.api.gpus._has_peers = bool; hide_local_rank(); dist.select_gpu(); dist.init_process_group()", 1),
        (2, "dist.init_process_group(); hide_local_rank(); assert dist.select_gpu() == dist.get_rank()", 0),
        (2, "cupy.getDeviceCount = lambda: 1; hide_local_rank(); dist.select_gpu(); dist.init_process_group()", 0),
        (0, "dist.select_gpu(); dist.init_process_group()", 0),
    ],
    ids=["peers are known", "only MPI knows of peers", "MPI gives the local rank", "one GPU", "one rank"],
)
def test_a_guess_among_several_ranks_and_gpus_is_said(ranks, program, warnings, tmp_path):
    job = run(ranks, program, tmp_path)
    assert job.status == 0 and job.output.count(GUESS) == warnings, job.output


def test_an_array_that_is_not_on_the_current_device(tmp_path):
    program = """
dist.init_process_group()
with cupy.cuda.Device(1):
    theirs = cupy.cuda.Stream(non_blocking=True).use()
    array = cupy.asarray(np.ones(8, np.float16))[::2]
own = cupy.cuda.Stream().use()
dist.all_reduce(array)
assert cupy.cuda.Device().id == 0 and [cupy.cuda.get_current_stream(index) for index in (0, 1)] == [own, theirs]
assert (array.memory == 2).all()
"""
    job = run(2, program, tmp_path)
    assert (job.status, job.output) == (0, "")


def test_a_missing_compiler_is_an_error_before_the_call_is_made(tmp_path):
    program = """
dist.init_process_group()
array = cupy.asarray(np.ones(4, np.float32))
cupy.has_compiler = False
try:
    dist.all_reduce(array, dist.ReduceOp.AVG)
except dist.DistBackendError as error:
    print(error)
assert not dist.dump_trace()["entries"] and (array.get() == 1).all()
dist.barrier()
"""
    job = run(2, program, tmp_path)
    assert job.status == 0 and "libnvrtc" in job.output and "cupy-cuda13x[ctk]" in job.output, job.output


def test_a_failed_gpu_is_an_error_and_no_wait(tmp_path):
    program = """
dist.init_process_group()
array = cupy.asarray(np.ones(4))
cupy.failure = 700 * dist.get_rank()
dist.all_reduce(array)
"""
    assert [culprits for _, culprits in jobs.findings_of(run(2, program, tmp_path), "CUDA error 700")] == [[1]]


def of_mpich(answer):
    """MPICH 3.4, with its assertion."""
    return f"""int MPIX_GPU_query_support(int kind, int *is_supported) {{ *is_supported = {answer}; return 0; }}
    void abort(void); int MPIX_Query_cuda_support(void) {{ abort(); }}"""


def of_open_mpi(answer, switch):
    return f"int MPIX_Query_cuda_support(void) {{ return {answer}; }} _Bool opal_cuda_support = {switch};"


@pytest.mark.parametrize(
    ("vendor", "source", "expected"),
    [
        (("MPICH", (3, 4, 3)), of_mpich(1), True),
        (("MPICH", (3, 4, 3)), of_mpich(0), False),
        (("MPICH", (3, 3, 2)), "int unrelated;", None),
        (("Open MPI", (4, 1, 6)), of_open_mpi(0, 0), False),
        (("Open MPI", (4, 1, 6)), of_open_mpi(1, 0), False),
        (("Open MPI", (4, 1, 6)), of_open_mpi(1, 1), None),
        (("Open MPI", (5, 0, 0)), of_open_mpi(1, 0), True),
    ],
    ids=["MPICH, on", "MPICH, off", "no query", "not built", "built, off", "built, on", "Open MPI 5"],
)
def test_only_a_sure_answer_makes_mpi_cuda_aware(vendor, source, expected, tmp_path):
    """No MPI here has a GPU, so a library of two functions answers as each would."""
    library = jobs.compile_c(tmp_path, source, "-shared", "-fPIC")
    program = f"""
import types
from refcomm.transports import awareness
awareness.MPI = types.SimpleNamespace(__file__="{library}", Get_library_version=str, get_vendor=lambda: {vendor})
print(awareness.mpi_is_cuda_aware())
"""
    assert run(0, program, tmp_path).output == f"{expected}\n"
