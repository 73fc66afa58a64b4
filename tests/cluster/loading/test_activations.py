"""Which engines round their activations to 8 bits."""

import pytest

from paceline.config import Settings
from paceline.loading.backends import Card, drafter_backend, target_backend
from paceline_kernels.select import has_native_core
from paceline_workers.errors import PacelineError
from tests.support import tiny_target

pytestmark = pytest.mark.skipif(not has_native_core(), reason="the native core is not built")


@pytest.mark.parametrize(
    ("values", "target", "drafter"),
    [
        ({}, False, True),
        ({"activation_dtype": "int8"}, True, True),
        ({"dtype": "float32"}, False, False),
    ],
)
def test_a_drafter_does_unasked(values, target, drafter):
    arguments = Settings(**values), tiny_target().config.stack, 0
    backends = target_backend(*arguments), drafter_backend(*arguments)
    assert ["8-bit activations" in str(each) for each in backends] == [target, drafter]


@pytest.mark.parametrize(
    ("values", "card"),
    [({"dtype": "float32"}, None), ({"quantization": "q8_0"}, Card(2**30, runs=False))],
)
def test_a_target_that_cannot_refuses(values, card):
    settings = Settings(activation_dtype="int8", **values)
    with pytest.raises(PacelineError, match="activation_dtype int8 needs"):
        target_backend(settings, tiny_target().config.stack, 0, card)
