"""A finalizer or a handler may call refcomm at any step, and at exit."""

from pathlib import Path

import pytest

from tests import jobs

PROGRAMS = Path(__file__).with_name("finalizers.py")


@pytest.mark.parametrize("threshold", [1, 7])
@pytest.mark.parametrize(("name", "way"), [("waits", []), ("destroys", []), ("frees", ["-m", "refcomm", "run"])])
def test_the_collector_fires_inside_a_call(name, way, threshold, tmp_path):
    job = jobs.run(2, [*way, PROGRAMS, name, threshold], tmp_path)
    assert (job.status, job.output) == (0, "")


@pytest.mark.parametrize("name", ["at_every_line", "waits_at_every_line"])
def test_a_handler_interrupts_a_call(name, tmp_path):
    job = jobs.run(2, [PROGRAMS, name, 700], tmp_path, REFCOMM_BUFFER_SIZE=8)
    assert (job.status, job.output) == (0, "")


def test_finalizers_communicate_at_exit_in_pythons_order(tmp_path):
    job = jobs.run(3, [PROGRAMS, "at_exit", 700], tmp_path)
    assert (job.status, job.output) == (0, "")
    assert [path.read_text() for path in tmp_path.glob("log.*")] == ["3 ranks"] * 3
    assert [path.read_text() for path in tmp_path.glob("results.*")] == ["3"] * 3


def test_the_program_may_turn_the_collector_off(tmp_path):
    job = jobs.run(2, [PROGRAMS, "turns_the_collector_off", 700], tmp_path)
    assert (job.status, job.output) == (0, "")


def test_an_import_at_exit_never_runs_a_module_again(tmp_path):
    (tmp_path / "settings.py").write_text("print('settings')")
    (tmp_path / "library.py").write_text("print('library')\ndef close(): print('closed')")
    (tmp_path / "app.py").write_text(
        "import refcomm, library, settings\n"
        "refcomm.init_process_group()\n"
        "class Last:\n"
        "    def __del__(self):\n"
        "        __import__('library').close()\n"
        "        try: __import__('settings')\n"
        "        except ImportError: pass\n"
        "last = Last()"
    )
    job = jobs.run(1, ["app.py"], tmp_path)
    assert (job.status, job.output.split()) == (0, ["library", "settings", "closed"])
