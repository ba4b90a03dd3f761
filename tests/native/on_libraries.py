"""Real jobs on conda-forge's PETSc and parallel h5py. `make test-libraries` runs this."""

import re
from pathlib import Path

import pytest

from refcomm.records.folder import load_run
from tests import jobs, manual

PROGRAMS = Path(__file__).with_name("libraries.py")
RUN = ["-m", "refcomm", "run"]


def at(mark):
    return jobs.marked_line(PROGRAMS, mark)


def callers_in_a_correct_job(name, ranks, folder, *options):
    """The libraries whose calls were tracked, in a job that gives plain Python's results and no alarm."""
    results = []
    for way, lead in (("plain", []), ("tracked", [*RUN, *options])):
        (folder / way).mkdir()
        settings = {"REFCOMM_DIR": folder / "records", "REFCOMM_BUFFER_SIZE": 50_000}
        job = jobs.run(ranks, [*lead, PROGRAMS, name], folder / way, 300, **settings)
        assert job.status == 0 and "refcomm" not in job.output, job.output
        results.append(re.findall("result.*", job.output))
    assert results[0] == results[1] != []
    assert jobs.analyze(folder / "records")["findings"] == []
    record = load_run(next((folder / "records").iterdir())).records[0]
    return {record.decode(row).site.get("library", "").partition(",")[0] for row in record.entries}


def findings_of(name, ranks, folder, *texts):
    with jobs.Job(ranks, [*RUN, PROGRAMS, name], folder) as job:
        return jobs.findings_of(job, *texts)


@pytest.mark.parametrize("options", [[], ["--check"]])
def test_a_solver_gives_the_same_results(tmp_path, options):
    callers = callers_in_a_correct_job("solves_and_saves", 3, tmp_path, *options)
    assert {"libpetsc", "libhdf5"} <= callers and callers & {"libmpifort", "libmpi_mpifh"}


def test_mpi4py_is_imported_late_on_one_rank(tmp_path):
    assert "libpetsc" in callers_in_a_correct_job("imports_mpi4py_on_one_rank", 2, tmp_path)


def test_without_hooks_a_late_import_does_no_harm(tmp_path):
    job = jobs.run(2, [*RUN, "--no-native", PROGRAMS, "imports_mpi4py_on_one_rank"], tmp_path)
    assert job.status == 0 and "result 24.0" in job.output, job.output
    assert job.output.count("refcomm:") == job.output.count("no call is tracked") == 1


@pytest.mark.parametrize("name", ["takes_a_norm_on_one_rank", "takes_a_norm_on_one_rank_after_mpi4py"])
def test_a_norm_on_one_rank(tmp_path, name):
    texts = f"{at('norm')} (in libpetsc, MPI_Allreduce)", f"{at('halo')} (in libpetsc, MPI_Wait"
    assert findings_of(name, 4, tmp_path, *texts) == [("deadlock", [0, 1, 2, 3])]


def test_an_exception_is_printed_before_petsc_finalizes(tmp_path):
    texts = "Traceback", "ValueError: no such material", at("material")
    assert findings_of("raises_between_exchanges", 2, tmp_path, *texts) == [("exited", [1])]


def test_an_early_exit_is_named_whatever_mpi_makes_of_petscs_last_calls(tmp_path):
    job = jobs.run(2, [*RUN, PROGRAMS, "exits_before_a_dot_product"], tmp_path)
    assert job.status != 0 and f"made the call after it called sys.exit(0) at {at('leaves')}" in job.output, job.output


def test_a_dataset_on_one_rank(tmp_path):
    text = f"only rank 0 wrote to the file at {at('dataset')} (in libhdf5"
    assert findings_of("makes_a_dataset_on_one_rank", 3, tmp_path, text) == [("deadlock", [0, 1, 2])]


def test_an_exception_that_closes_a_file(tmp_path):
    text = f"rank 1: is handling ValueError: no such block from {at('block')}"
    assert findings_of("raises_in_an_open_file", 2, tmp_path, text) == [("deadlock", [0, 1])]


def test_the_guide_shows_the_petsc_example_and_its_verdict(tmp_path):
    page, example = jobs.ROOT / "docs" / "guides" / "mpi4py.md", jobs.ROOT / "examples" / "norm_petsc.py"
    # As `py`, since the manual's own test would run a `python` block where there is no PETSc.
    assert manual.blocks(page, "py") == [example.read_text()]
    (verdict,) = manual.blocks(page, "text")
    job = jobs.run(2, [*RUN, example], tmp_path)
    assert job.status != 0 and not manual.missing(verdict.splitlines(), job.output), job.output
