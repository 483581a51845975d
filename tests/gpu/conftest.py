import pytest


@pytest.fixture(scope="session")
def hopper():
    import cupy

    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("needs an sm_90 GPU")
