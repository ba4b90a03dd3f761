"""Start-up that cannot work says why."""

import pytest

from tests import jobs

START = "import refcomm; refcomm.init_process_group()"
LAUNCHER_RANK = "import os; rank = int(os.environ.get('OMPI_COMM_WORLD_RANK') or os.environ['PMI_RANK']); "


def test_importing_starts_nothing(tmp_path):
    program = "import refcomm, sys; print([m for m in ('mpi4py.MPI', 'torch', 'cupy') if m in sys.modules])"
    assert jobs.run(0, ["-c", program], tmp_path).output == "[]\n"


def test_no_mpi_library(tmp_path):
    program = f"import sys; sys.modules['mpi4py.MPI'] = None; {START}"
    job = jobs.run(0, ["-c", program], tmp_path)
    assert "DistBackendError: no MPI library" in job.output and "pip install mpich" in job.output


def test_a_launcher_whose_tasks_each_see_a_world_of_one(tmp_path):
    job = jobs.run(0, ["-c", START], tmp_path, SLURM_STEP_NUM_TASKS=4)
    assert job.status != 0 and "DistBackendError: srun started 4 tasks" in job.output and "--mpi=" in job.output


def test_processes_of_torchrun_are_refused_unless_they_ask_to_be_alone(tmp_path):
    variables = {"RANK": 1, "WORLD_SIZE": 4, "TORCHELASTIC_RUN_ID": "x"}
    job = jobs.run(0, ["-c", START], tmp_path, **variables)
    assert job.status != 0 and "DistBackendError: torchrun started 4" in job.output and "mpiexec -n 4" in job.output
    job = jobs.run(0, ["-c", START.replace("()", "(world_size=1)")], tmp_path, **variables)
    assert job.status == 0, job.output


def test_no_ucc_library(tmp_path):
    job = jobs.run(2, ["-c", START], tmp_path, REFCOMM_BACKEND="ucc", REFCOMM_UCC_LIBRARY="absent.so")
    assert job.status != 0 and "ranks 0-1: REFCOMM_UCC_LIBRARY cannot be loaded" in job.output


def test_settings_that_must_agree(tmp_path):
    job = jobs.run(3, ["-c", f"{LAUNCHER_RANK}os.environ['REFCOMM_CHECK'] = str(int(rank != 1)); {START}"], tmp_path)
    assert job.status != 0
    assert "REFCOMM_CHECK must be the same on all ranks, but is 1 on ranks 0,2; 0 on rank 1" in job.output


@pytest.mark.parametrize(
    ("program", "text"),
    [
        ("import refcomm; refcomm.init_process_group(rank=0)", "ValueError: rank: expected 1"),
        (
            "from mpi4py import MPI; import refcomm, time; MPI.COMM_WORLD.rank and time.sleep(999); "
            "refcomm.init_process_group(timeout=1)",
            "DistTimeoutError: init_process_group on rank 0",
        ),
    ],
    ids=["wrong rank", "absent rank"],
)
def test_one_rank_failing_to_start_ends_the_job(program, text, tmp_path):
    job = jobs.run(2, ["-c", program], tmp_path)
    assert job.status != 0 and text in job.output
