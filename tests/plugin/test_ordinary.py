"""Tests on ranks are ordinary tests to pytest and its plugins."""

import json
import sys

import pytest

FEATURES = """
import os, pathlib, unittest, warnings
import pytest

def note(text):
    with open("notes", "a") as file:
        file.write(text + "\\n")

@pytest.fixture(scope="module")
def shared(comm):
    comm.rank or note(f"set up for {comm.size}")
    yield comm.allreduce(1)
    comm.barrier()
    comm.rank or note(f"torn down for {comm.size}")

@pytest.fixture
def broken(comm):
    assert comm.rank != 1, "no data"

@pytest.fixture
def breaks(comm):
    yield
    assert comm.rank != 1, "no clean-up"

@pytest.mark.ranks([1, 2])
@pytest.mark.parametrize("word", ["a", "b"])
def test_sizes(shared, word, comm, request):
    assert shared == comm.size and f"{comm.size}ranks" in request.node.name

def test_in_pytests_own_process(shared_tmp_path):
    assert "PMI_RANK" not in os.environ and "OMPI_COMM_WORLD_RANK" not in os.environ and shared_tmp_path.is_dir()

@pytest.mark.ranks(2)
class TestOnTwo:
    @pytest.mark.parametrize("turn", [0, 1])
    def test_folders(self, comm, tmp_path, shared_tmp_path, turn):
        assert not any(comm.allgather(list(shared_tmp_path.iterdir())))
        (shared_tmp_path / str(comm.rank)).touch()
        assert len(set(comm.allgather(tmp_path))) == len(list(shared_tmp_path.iterdir())) == 2
        comm.rank or note(f"process {os.getpid()}")

    def test_extras(self, record_property, capsys):
        record_property("answer", 42)
        print("seen")
        assert capsys.readouterr().out == "seen\\n"
        warnings.warn("going away", DeprecationWarning)

    def test_skips(self):
        pytest.skip("not today")

    def test_skips_on_one(self, comm):
        comm.rank and pytest.skip("too many")

    @pytest.mark.xfail(reason="known", strict=True)
    def test_xfails_on_one(self, comm):
        assert comm.rank == 0

    @pytest.mark.xfail(reason="known")
    def test_xfails_by_a_verdict(self, comm):
        comm.rank and comm.barrier()

    @pytest.mark.xfail(strict=True)
    def test_passes_unexpectedly(self):
        pass

    def test_setup(self, broken):
        pass

    def test_teardown(self, breaks):
        pass

@pytest.mark.ranks(2)
class Old(unittest.TestCase):
    def test_unittest(self):
        from mpi4py import MPI
        self.assertEqual(MPI.COMM_WORLD.size, 2)

@pytest.mark.ranks(500)
@pytest.mark.skipif(True, reason="too large")
def test_skipped_without_ranks():
    pass

@pytest.mark.parametrize("_", [pytest.param(0, marks=pytest.mark.ranks(*n)) for n in [(0,), ("2",), ([2],), ()]])
def test_bad(_):
    pass
"""


def test_fixtures_parameters_skips_and_xfails(pytester, run):
    pytester.makepyfile(FEATURES)
    outcomes = run()
    odd = {name: outcome for name, outcome in outcomes.by_name.items() if outcome != "passed"}
    assert len(outcomes) - len(odd) == 9, outcomes.output
    assert odd == {
        **dict.fromkeys(["test_skips", "test_skips_on_one", "test_skipped_without_ranks"], "skipped"),
        **dict.fromkeys(["test_xfails_on_one", "test_xfails_by_a_verdict"], "xfailed"),
        **dict.fromkeys(["test_setup", "test_teardown", *(f"test_bad[0_{index}]" for index in range(4))], "error"),
        "test_passes_unexpectedly": "failure",
    }, outcomes.output
    assert "rank 1: AssertionError: no data" in outcomes.text("test_setup")
    assert "ranks: expected a positive number" in outcomes.text("test_bad[0_0]")
    assert outcomes["test_extras"].find("properties/property").attrib == {"name": "answer", "value": "42"}
    assert outcomes.output.count("DeprecationWarning: going away") == 1
    notes = (pytester.path / "notes").read_text().splitlines()
    processes = [note for note in notes if note.startswith("process")]
    assert len(processes) == 2 and len(set(processes)) == 1, "the ranks were not reused"
    others = sorted(note for note in notes if note not in processes)
    assert others == [f"{what} for {n}" for what in ("set up", "torn down") for n in (1, 2)]


THREE = """
import pytest

pytestmark = pytest.mark.ranks(2)

def test_one(comm):
    from project import work
    print("from", work(comm.rank))

def test_two(comm):
    assert comm.rank == 0

def test_three(comm):
    comm.barrier()
"""
PROJECT = "def work(rank):\n    if rank:\n        return 'others'\n    return 'first'\n\ndef unused():\n    return 0"


def test_selection(pytester, run):
    pytester.makepyfile(test_three=THREE, project=PROJECT)
    assert run("-x").by_name == {"test_one": "passed", "test_two": "failure"}
    assert run("--lf").by_name == {"test_two": "failure"}
    outcomes = run("-k", "one", "-s")
    assert outcomes.by_name == {"test_one": "passed"} and "rank 1: from others" in outcomes.output


@pytest.mark.parametrize(
    ("lead", "options"),
    [
        ((), ["--cov=project", "--cov-report=json", "-W", "error"]),
        ((), ["--cov=project", "--cov-report=json", "-n", "2"]),
        ((sys.executable, "-m", "coverage", "run", "--source=project", "-m", "pytest"), []),
    ],
    ids=["pytest-cov", "xdist", "coverage run"],
)
def test_coverage_adds_up_over_the_ranks(lead, options, pytester, run):
    pytester.makepyfile(test_three=THREE, project=PROJECT)
    outcomes = run(*options, lead=lead)
    assert outcomes.by_name == {"test_one": "passed", "test_two": "failure", "test_three": "passed"}, outcomes.output
    assert "rank 1 failed:" in outcomes.output and "never imported" not in outcomes.output
    if lead:
        pytester.run(*lead[:3], "json")
    assert json.loads((pytester.path / "coverage.json").read_text())["files"]["project.py"]["missing_lines"] == [7]


def test_under_xdist_a_session_fixture_that_fails_at_the_end_is_an_error(pytester, run):
    pytester.makepyfile(
        "import pytest\n@pytest.fixture(scope='session')\ndef store():\n    yield\n    raise OSError('not saved')\n"
        "@pytest.mark.ranks(2)\ndef test_ranks(store):\n    pass\ndef test_last():\n    pass"
    )
    outcomes = run("-n", "1")
    assert outcomes.by_name == {"test_ranks": "passed", "test_last": "error"} and "not saved" in outcomes.output


def test_the_ranks_get_nothing_from_fixtures_of_pytests_process(pytester, run):
    pytester.makepyfile(
        "import os, pathlib, sys, pytest\nsys.path.append(pathlib.Path('odd'))\n"
        "@pytest.fixture(scope='module')\ndef solver():\n    os.environ['SOLVER'] = 'cg'\n"
        "def test_serial(solver):\n    pass\n"
        "@pytest.mark.ranks(2)\ndef test_ranks():\n    assert 'SOLVER' not in os.environ"
    )
    assert run().by_name == {"test_serial": "passed", "test_ranks": "passed"}


def test_the_worlds_of_tests_that_pass_leave_no_records(pytester, run):
    pytester.makepyfile(
        "import pytest, refcomm\n@pytest.mark.ranks(2)\n@pytest.mark.parametrize('_', range(5))\n"
        "def test_world(_):\n    refcomm.init_process_group()\n    refcomm.destroy_process_group()"
    )
    assert list(run().by_name.values()) == ["passed"] * 5
    assert len(list(pytester.path.glob("runpytest-0/ranks-2-0/records/*/rank-0.*"))) <= 2


def test_a_projects_own_comm_wins(pytester, run):
    pytester.makeconftest("import pytest\n@pytest.fixture\ndef comm(comm):\n    return comm.Split(comm.rank)")
    pytester.makepyfile("import pytest\n@pytest.mark.ranks(2)\ndef test_alone(comm):\n    assert comm.size == 1")
    assert run("-W", "error", "--strict-markers").by_name == {"test_alone": "passed"}


def test_a_project_that_does_not_use_it_gets_nothing(pytester, run):
    pytester.makepyfile(
        "import sys\ndef test_plain(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('refcomm')\n"
        "    assert not {'mpi4py', 'numpy', 'refcomm'} & set(sys.modules)"
    )
    assert run().by_name == {"test_plain": "passed"}
