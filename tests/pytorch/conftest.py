import importlib.util
import traceback
import warnings
from pathlib import Path

import pytest

import refcomm

PACKAGE, TESTS = str(Path(refcomm.__file__).parent), str(Path(__file__).parent)


def pytest_ignore_collect(collection_path, config):
    """These import PyTorch as they are collected, which takes seconds. Without it, the other files say so."""
    is_wanted = config.getoption("markexpr") != "not extended" and importlib.util.find_spec("torch")
    return (collection_path.stem in ("test_calls", "test_devices", "test_training") and not is_wanted) or None


@pytest.fixture
def rank(comm):
    return comm.rank


@pytest.fixture
def size(comm):
    return comm.size


@pytest.fixture
def world(shared_tmp_path, monkeypatch):
    """A world on the backend, in which refcomm must use nothing that PyTorch has deprecated."""
    import torch.distributed as dist

    import refcomm.torch  # noqa: F401

    def note(message, category, *_):
        # Which line PyTorch blames depends on its stacklevel, so the stack decides who caused it.
        files = [frame.filename for frame in traceback.extract_stack()[:-1]]
        caller = next((name for name in reversed(files) if name.startswith((PACKAGE, TESTS))), "")
        if issubclass(category, (DeprecationWarning, FutureWarning)) and caller.startswith(PACKAGE):
            deprecations.append(f"{caller}: {message}")

    monkeypatch.chdir(shared_tmp_path)
    deprecations = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        dist.init_process_group("refcomm", init_method="mpi://")
        yield
        if dist.is_initialized():
            dist.destroy_process_group()
    assert not deprecations
