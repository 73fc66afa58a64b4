"""Triton's DeltaNet against its reference, at awkward sizes."""

import pytest

from tests.gpu.device import REFERENCE, close, triton
from tests.kernels.cases import delta_spec, recur


@pytest.mark.parametrize(("tiled", "taps", "value_dim"), [(False, 4, 40), (True, 2, 16)])
def test_delta_net(tiled, taps, value_dim):
    ours, expected = (
        recur(backend, delta_spec(backend, tiled, value_dim=value_dim, taps=taps))
        for backend in (triton(), REFERENCE)
    )
    close(ours, expected)
