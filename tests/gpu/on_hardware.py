"""`make test-gpu` runs this: the SPMD suite on a real GPU, which the ranks share."""

import pytest

from tests.test_spmd import run_suite


@pytest.mark.parametrize(("ranks", "arrays"), [(2, "cupy"), (3, "cuda-torch"), (4, "cuda-interface")])
def test_suite(ranks, arrays, tmp_path, pytestconfig):
    run_suite(ranks, "gpu or arrays", tmp_path, pytestconfig, TEST_ARRAYS=arrays)
