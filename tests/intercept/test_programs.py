"""A program under `refcomm run` behaves as it does under plain Python."""

from pathlib import Path

import pytest

from tests import jobs

LEGAL = Path(__file__).with_name("legal.py")
RUN = ["-m", "refcomm", "run"]


@pytest.mark.parametrize(("level", "options"), [("THREAD_MULTIPLE", []), ("THREAD_FUNNELED", ["--check"])])
def test_a_correct_program_sees_no_difference(tmp_path, level, options):
    outputs = []
    for name, way in (("plain", []), ("tracked", [*RUN, *options])):
        (tmp_path / name).mkdir()
        job = jobs.run(3, [*way, LEGAL, level, 0, "--check", "-m"], tmp_path / name, REFCOMM_DIR=tmp_path / "records")
        assert job.status == 0, job.output
        outputs.append(job.output)
    assert outputs[0] == outputs[1] and "errors_on_one_rank" in outputs[0]
    document = jobs.analyze(tmp_path / "records")
    assert document["findings"] == [] and document["calls"] > 500


def test_a_module_with_its_exit_code_and_no_launcher(tmp_path):
    (tmp_path / "app.py").write_text(
        "import sys\nfrom mpi4py import MPI\nprint(__spec__.name, sys.argv[1:], sys.flags.optimize, "
        "MPI.COMM_WORLD.allreduce(2))\nsys.exit(7)"
    )
    job = jobs.run(0, ["-O", *RUN, "-m", "app", "--timeout", "--", "-h"], tmp_path)
    assert (job.status, job.output) == (7, "app ['--timeout', '--', '-h'] 1 2\n")
    assert not (tmp_path / "refcomm-runs").exists()


def test_the_installations_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'")
    (tmp_path / "app.py").write_text("import sys\nprint(sys.modules['sitecustomize'].MARK, 'refcomm' in sys.modules)")
    job = jobs.run(0, [*RUN, "app.py"], tmp_path, PYTHONPATH=f"{jobs.ROOT}:{tmp_path}")
    assert (job.status, job.output) == (0, "own False\n")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [([], "expected a program"), (["python", "app.py"], "second `python`"), (["--timeout", "0", "x"], "positive")],
)
def test_bad_command_lines(arguments, text):
    done = jobs.refcomm_command("run", *arguments)
    assert done.returncode == 2 and text in done.stderr
