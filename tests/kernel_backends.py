"""Run a test with the NumPy back end, and again with the Numba back end."""

import math

import pytest


@pytest.fixture(scope="module", params=["numpy", "compiled"])
def each_backend(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streamcca.kernels._is_numba_enabled", request.param == "compiled")
        patch.setattr("streamcca.config.NUMBA_LOAD_SECONDS", math.inf)
        yield request.param
