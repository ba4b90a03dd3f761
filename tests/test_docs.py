"""The examples in the docs, the demo, and the package as a user installs it."""

import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests import jobs, manual

RELEASED = {}
for sample in (jobs.ROOT / "tests" / "samples").glob("examples-*.tar.xz"):
    with tarfile.open(sample) as archive:
        RELEASED |= {f"{sample.name}-{member.name}": archive.extractfile(member).read().decode() for member in archive}


@pytest.mark.parametrize(
    "page", [*filter(manual.commands, manual.PAGES)], ids=lambda page: f"{page.parent.name}-{page.stem}"
)
def test_a_page_shows_what_its_commands_print(page, tmp_path):
    for command, status, output in manual.run(page, tmp_path):
        assert not manual.complaints(command, status, output), f"$ {command.line}\n{output}"


def test_a_shown_line_may_differ_only_in_what_varies():
    output = "barrier #3 has waited 61 s for rank 5.\n  rank 5 (a, pid 7): now at data.py:77 in load\n"
    same = ["barrier #3 has waited 60 s for rank 5.", "rank 5 (b, pid 4121): ... data.py:77"]
    other = ["barrier #3 has waited 60 s for rank 4.", "rank 5 (b, pid 4121): ... data.py:78"]
    assert manual.missing(same + other, output) == other


@pytest.mark.parametrize("name", RELEASED)
def test_an_example_of_an_earlier_release_still_runs(name, tmp_path):
    (tmp_path / "example.py").write_text(RELEASED[name])
    job = jobs.run(2, ["example.py"], tmp_path)
    assert job.status == 0, job.output


def test_links_lead_somewhere():
    """`make docs` checks the manual's own links. This checks the pages outside it."""
    for page in jobs.ROOT.glob("*.md"):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_demo(tmp_path):
    job = jobs.run(0, [jobs.ROOT / "examples" / "demo.py"], tmp_path, limit=300)
    assert job.status == 0 and "Each fault was named" in job.output, job.output


@pytest.mark.parametrize("name", ["train.py", "overlap.py", "heat.py", "ddp.py"])
def test_the_examples_pass_every_check(name, tmp_path):
    if name == "ddp.py":
        pytest.importorskip("torch")
    job = jobs.run(2, [jobs.ROOT / "examples" / name], tmp_path, REFCOMM_VERIFY="all")
    assert job.status == 0 and "refcomm: " not in job.output, job.output


HEAT_ON_SOME_RANKS = """
from mpi4py import MPI
import refcomm as dist
from examples import heat, heat_mpi4py

results = set()
for size in (1, 2, 3, 4, 6):
    if comm := MPI.COMM_WORLD.Split(0 if MPI.COMM_WORLD.rank < size else MPI.UNDEFINED):
        (residual, field), (rough, twin) = heat.solve(comm), heat_mpi4py.solve(comm)
        dist.destroy_process_group()
        assert abs(residual / rough - 1) < 1e-12 and (comm.rank or (field == twin).all())
        results.add((residual, None if comm.rank else field.tobytes()))
assert len(results) == 1
"""


def test_the_heat_example_gives_the_same_bits_on_any_grid_and_is_no_longer_than_its_twin(tmp_path):
    job = jobs.run(6, ["-c", HEAT_ON_SOME_RANKS], tmp_path, limit=300)
    assert job.status == 0, job.output
    own, twin = ((jobs.ROOT / "examples" / name).read_text() for name in ("heat.py", "heat_mpi4py.py"))
    assert own.count("\n") <= twin.count("\n") and len(own) <= len(twin)


def test_an_installed_copy_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(jobs.ROOT / "refcomm", source / "refcomm")
    for name in ("pytest_refcomm.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(jobs.ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    assert (site / "refcomm" / "py.typed").exists() and (site / "bin" / "refcomm").exists()
    assert (site / "pytest_refcomm.py").exists()
    assert len(list(site.glob("refcomm/**/*.py"))) == len(list(source.glob("refcomm/**/*.py")))
    job = jobs.run(2, [jobs.ROOT / "examples" / "train.py"], tmp_path, PYTHONPATH=site)
    assert job.status == 0 and "2 ranks: accuracy" in job.output, job.output
