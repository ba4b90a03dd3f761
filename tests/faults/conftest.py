import contextlib

import pytest

from tests.faults.harness import Fault


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Fault(tmp_path, *arguments, **options))


@pytest.fixture
def run(start):
    return lambda *arguments, **options: start(*arguments, **options).wait()
