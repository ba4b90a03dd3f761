import inspect
import pickle

import pytest

import refcomm
from refcomm.config import read_settings
from refcomm.monitor.election import candidates
from refcomm.ranks import fold, unfold
from refcomm.runtime.launchers import split_world_problem


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TIMEOUT", "10min"),
        ("TIMEOUT", "nan"),
        ("WARN_AFTER", "-1"),
        ("CHECK", "maybe"),
        ("BUFFER_SIZE", "0"),
        ("BUFFER_SIZE", "99999999999"),
        ("BACKEND", "nccl"),
        ("BACKEND", "cpu:mpi,cpu:ucc"),
        ("TOPOLOGY", "ring"),
        ("SHARED_MEMORY", "some"),
        ("DIR", "~no-such-user/runs"),
        ("SEGMENT_SIZE", "12"),
        ("SEGMENT_SIZE", "large"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"REFCOMM_{name}: expected .*, got '{value}'"):
        read_settings({f"REFCOMM_{name}": value})


def test_ordinary_spellings():
    settings = read_settings(
        {"REFCOMM_TIMEOUT": " 2.5 ", "REFCOMM_CHECK": "Off", "REFCOMM_DIR": "", "REFCOMM_BACKEND": "MPI"}
    )
    assert (settings.timeout, settings.check, settings.keep_records, settings.backend) == (2.5, False, False, "mpi")


@pytest.mark.parametrize(
    ("environ", "advice"),
    [
        ({"SLURM_NTASKS": "8"}, None),
        ({"SLURM_STEP_NUM_TASKS": "8", "OMPI_COMM_WORLD_SIZE": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "--mpi=pmix"),
        ({"PMI_SIZE": "8"}, "use the mpirun that came with"),
    ],
)
def test_a_world_of_one(environ, advice):
    problem = split_world_problem("Open MPI", environ)
    assert advice in problem if advice else problem is None


def test_ranks_fold_and_every_rank_is_a_candidate():
    assert fold([0, 1, 2, 3, 4, 6, 7, 5]) == "0-4,6-7,5" and unfold("0-2,9") == (0, 1, 2, 9)
    assert all(sorted(candidates(size)) == list(range(size)) for size in range(1, 40))


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(refcomm.MonitoredBarrierError("text", [2], [3, 2])))
    assert (str(error), error.culprits, error.missing_ranks) == ("text", [2], [2, 3])


def test_signatures_are_pytorchs():
    theirs = pytest.importorskip("torch").distributed

    def parameters(function):
        return [
            (item.name, getattr(item.default, "name", item.default))
            for item in inspect.signature(function).parameters.values()
            if item.kind != item.KEYWORD_ONLY
        ]

    names = [name for name in refcomm.__all__ if inspect.isfunction(getattr(theirs, name, None))]
    assert len(names) >= 38
    for name in [*names, "P2POp"]:
        assert parameters(getattr(refcomm, name)) == parameters(getattr(theirs, name)), name
