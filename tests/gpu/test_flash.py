"""The FlashAttention adapter, on stand-ins and on the real module if there is one."""

import contextlib
import sys
from dataclasses import replace

import pytest

from paceline_kernels.layout import chain
from paceline_kernels.select import Unusable, gpu_backend
from tests.gpu.device import DEVICE, HALF, ON_GPU, REFERENCE, close, triton
from tests.gpu.flash_stand_ins import STAND_INS, in_vllm
from tests.kernels.cases import SHAPES, TREE, attend

from paceline_kernels.gpu import flash  # isort: skip

MODULES = list(STAND_INS)
with contextlib.suppress(ImportError):
    MODULES += [flash.find_flash()] if ON_GPU else []


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
@pytest.mark.parametrize(
    ("shape", "tree", "pad"),
    [
        (SHAPES[1], chain(9), None),
        (SHAPES[3], chain(9), None),
        ((2, 1, 16, 16, 0, {"causal": False}), chain(9), None),
        ((4, 2, 16, 16, 0, {}), TREE, None),
        ((2, 1, 16, 16, 0, {}), TREE, (48, 4)),
        (SHAPES[3], TREE, None),
        (SHAPES[6], chain(9), None),
    ],
)
def test_attention(module, shape, tree, pad):
    backend = triton(HALF, flash=module, flash_trees=True)
    close(attend(backend, *shape, tree, pad), attend(REFERENCE, *shape, tree), HALF)


@pytest.fixture
def choose(monkeypatch):
    for name in flash.MODULES:
        monkeypatch.setitem(sys.modules, name, None)
    return lambda attention, deterministic=False: (
        gpu_backend(DEVICE, HALF, False, attention, (2, 1, 16), deterministic).name
    )


def test_without_flash(choose, caplog):
    assert choose("auto") == choose("triton") == "Triton"
    assert "WARNING" not in caplog.text
    with pytest.raises(Unusable, match=r"flash is not usable: vllm\.vllm_flash_attn"):
        choose("flash")


def test_an_8_bit_cache_is_left_to_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_flash_attn", STAND_INS[1])
    assert gpu_backend(DEVICE, HALF, False, "auto", (2, 1, 16), False, "fp8").name == "Triton"


def test_with_flash(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_flash_attn", STAND_INS[1])
    assert choose("auto") == "Triton, and vllm_flash_attn for prompts"
    assert choose("flash") == "Triton, and vllm_flash_attn for attention"


@pytest.mark.parametrize(("supported", "version"), [({2}, 2), ({2, 3, 4}, 3), ({2, 4}, 2)])
def test_hopper_gets_version_3(choose, monkeypatch, supported, version):
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", module := in_vllm(supported))
    assert choose("flash") == "Triton, and vllm.vllm_flash_attn for attention"
    assert set(module.ran) == {version}


def test_a_failed_check_of_flash_is_logged(choose, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm_flash_attn", STAND_INS[1])
    monkeypatch.setattr(STAND_INS[1], "flash_attn_varlen_func", lambda q, **_: q)
    assert choose("auto") == "Triton"
    assert [record.levelname for record in caplog.records][-1:] == ["WARNING"]
    assert "vllm_flash_attn failed its check, so it is not used: Tensor-likes" in caplog.text


def test_flash_is_never_deterministic(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_flash_attn", STAND_INS[1])
    assert choose("auto", deterministic=True) == "Triton"
    with pytest.raises(Unusable, match="flash is not usable: its sums depend on the batch"):
        choose("flash", deterministic=True)


def test_the_start_up_check_catches_a_wrong_kernel(choose, monkeypatch, caplog):
    def two_way(self, spec, *cache):
        return flash.TritonAttention(replace(spec, causal=False), *cache)

    monkeypatch.setattr(type(triton()), "attention", two_way)
    assert choose("auto") == "the torch reference"
    assert "Triton is not usable" in caplog.text
    with pytest.raises(Unusable, match="deterministic needs Triton, which is not usable"):
        choose("auto", deterministic=True)
