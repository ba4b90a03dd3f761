"""`make test-matrix` runs this in each of its environments, which have no PyTorch."""

import pytest

from tests.test_spmd import GPU, ON_THE_LIBRARY, SMALL, run_suite


@pytest.mark.parametrize(
    ("ranks", "selection", "settings"),
    [
        pytest.param(3, "not huge and not torch", {}, id="3"),
        pytest.param(2, "not huge and not torch", {**ON_THE_LIBRARY, "TEST_PROCESSORS": "plenty"}, id="2-library"),
        pytest.param(3, f"{SMALL} and not checked", {"REFCOMM_CHECK": 0}, id="3-unchecked"),
        # An MPI that is wrongly taken for CUDA-aware crashes on the simulated GPU's pointers, as on real ones.
        pytest.param(
            2, f"({GPU}) and not torch", {"TEST_ARRAYS": "simulated", "TEST_PROCESSORS": "plenty"}, id="2-gpu"
        ),
    ],
)
def test_suite(ranks, selection, settings, tmp_path, pytestconfig):
    run_suite(ranks, selection, tmp_path, pytestconfig, **settings)
