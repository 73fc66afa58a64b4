"""An 8-bit cache: what it rounds to, and what it takes."""

import pytest
import torch

from paceline_kernels.cache import EIGHT_BITS, decode, encode, head_bytes
from paceline_kernels.layout import PAGE_SIZE
from paceline_kernels.reference import Backend
from tests.kernels.cases import SHAPES, attend, random

CPU = torch.device("cpu")

pytestmark = pytest.mark.parametrize("name", EIGHT_BITS)


def test_each_head_is_rounded_by_its_own_size(name):
    x = random(40, 64) * torch.logspace(-12, 12, 40)[:, None]
    x[7] = 0
    error, peak = (decode(*encode(x, EIGHT_BITS[name])) - x).abs(), x.abs().amax(1, keepdim=True)
    assert (error <= (peak / 253 if name == "int8" else x.abs() / 16 + peak / 448 / 1000)).all()


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_attention_is_near_that_over_floats(name, shape):
    rounded, exact = (attend(Backend(CPU, torch.float32, False, x), *shape) for x in (name, "auto"))
    assert 0 < (rounded - exact).norm() / exact.norm() < (0.015 if name == "int8" else 0.06)


def test_its_size_is_as_planned(name):
    cache = Backend(CPU, torch.float32, kv_cache_dtype=name).cache(3, 5, 2, 64)
    assert sum(x.nbytes for x in cache.tensors) == 2 * 3 * 5 * 2 * PAGE_SIZE * head_bytes(64, 1)
