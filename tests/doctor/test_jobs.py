"""`refcomm doctor` on real ranks: one report, no traceback, and nothing left behind."""

import os

import pytest

from tests import jobs

PLANTED = jobs.ROOT / "tests" / "doctor" / "planted.py"


def examine(ranks, arguments, folder, **settings):
    job = jobs.run(ranks, arguments, folder, **settings)
    assert job.output.count("refcomm doctor") == 1 and "Traceback" not in job.output, job.output
    assert os.listdir(folder) == ["job.log"]
    return job


def test_alone_in_a_batch_script(tmp_path):
    batch = {"SLURM_JOB_ID": 12, "SLURM_NTASKS": 8, "SLURM_PROCID": 0}
    job = examine(0, ["-m", "refcomm", "doctor"], tmp_path, CUDA_VISIBLE_DEVICES="", **batch)
    assert job.status == 0 and "none, in Slurm job 12, world size 1" in job.output
    assert "advice: this is one process in Slurm job 12" in job.output and ": ok\n" in job.output
    assert "no GPU" not in job.output and "no UCC" not in job.output


def test_a_healthy_job_on_the_simulated_gpu(tmp_path):
    job = examine(3, [PLANTED, "gpu", -1], tmp_path, REFCOMM_DIR=tmp_path / "not" / "there")
    assert job.status == 0 and job.output.endswith("No problem found.\n")
    for text in ("world size 3", "THREAD_MULTIPLE", "writable, shared", "in host and GPU memory", "the same device"):
        assert text in job.output
    assert "GPU to MPI  crashed (" in job.output and "printed something" not in job.output, job.output


def test_an_mpi_that_takes_the_pointer(tmp_path):
    job = examine(2, [PLANTED, "gpu-aware", -1], tmp_path)
    assert job.status == 0 and "GPU to MPI  worked" in job.output, job.output


def test_one_rank_that_differs(tmp_path):
    odd = "REFCOMM_DIR=/dev/null/runs,REFCOMM_UCC_LIBRARY=absent.so,REFCOMM_CHECK=0,MPI4PY_RC_THREAD_LEVEL=funneled"
    job = examine(3, [PLANTED, odd, 1], tmp_path, REFCOMM_BACKEND="ucc")
    assert job.status == 1
    assert "problem: rank 1 cannot write records to /dev/null/runs (Not a directory)" in job.output
    assert "problem: REFCOMM_BACKEND asks for UCC, but on rank 1 REFCOMM_UCC_LIBRARY cannot be loaded" in job.output
    assert "problem: REFCOMM_CHECK differs between ranks: 1 on ranks 0,2; 0 on rank 1" in job.output
    assert "advice: MPI gives rank 1 THREAD_FUNNELED" in job.output


def test_mpi_init_that_aborts(tmp_path):
    # Open MPI aborts on the first, and MPICH on the second.
    job = examine(2, [PLANTED, "OMPI_MCA_pml=absent,MPIR_CVAR_CH4_NETMOD=absent", -1], tmp_path)
    assert job.status != 0 and "crashed while in MPI_Init" in job.output


def test_a_wrong_srun(tmp_path):
    job = examine(0, [PLANTED, "SLURM_STEP_NUM_TASKS=4", -1], tmp_path)
    assert job.status == 1 and "problem: srun started 4 tasks" in job.output and "srun --mpi=pmi" in job.output


FAULTS = [
    ("no-mpi", -1, 1, "no MPI library could be loaded"),
    ("no-mpi", 1, None, "problem: rank 1 ("),
    ("REFCOMM_BUFFER_SIZE=many", 0, 1, "problem: rank 0: REFCOMM_BUFFER_SIZE: expected"),
    ("REFCOMM_DIR=elsewhere", 1, 0, "advice: the records folder differs between ranks"),
    ("wrong-sum", 1, 1, "failed on rank 1: all_reduce gave wrong values"),
    ("crash", 1, None, "crashed while running a collective (Segmentation fault)"),
    ("absent", 1, None, "stuck for over 3 s while in MPI_Init"),
    ("stuck", 1, None, "stuck for over 3 s while trying the records folder"),
    ("frozen", 1, None, "started MPI, then did not answer"),
    ("late", 1, None, " s for rank 1."),
]


@pytest.mark.extended
@pytest.mark.parametrize(("fault", "rank", "status", "text"), FAULTS, ids=[f"{case[0]} {case[1]}" for case in FAULTS])
def test_planted_fault(fault, rank, status, text, tmp_path):
    """Where a launcher has to kill a rank, the status is its own."""
    hangs = fault in ("absent", "stuck", "frozen", "late")
    job = examine(2, [PLANTED, fault, rank, *["--timeout", 3] * hangs], tmp_path)
    assert text in job.output and (job.status != 0 if status is None else job.status == status), job.output
