"""Targets as people have them on disk, whole and damaged."""

import json
import logging
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies
from safetensors.torch import load_file

from paceline_kernels.formats import WEIGHT_FORMATS
from paceline_kernels.layout import Layout, Segment, chain
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.errors import PacelineError
from paceline_workers.models.target import TargetModel
from tests.support import ABSENT, DSPARK, GOLDEN, TARGETS, TINY, backend, edited, tiny_target

QWEN3, MOE, LAGUNA = (TARGETS / name / "model-f32.gguf" for name in ("qwen3", "qwen3moe", "laguna"))
SHARDS = sorted(TARGETS.glob("llama/*.gguf"))
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def logits(path):
    model = TargetModel(open_target(str(path)), backend(), 64, 4)
    layout = Layout([Segment([0], 0, chain(9), settled=True)], torch.device("cpu"))
    return model.logits(model.forward(torch.arange(9), layout)[0])


def tensors_of(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("source", "config", "tensors", "message"),
    [
        (TINY, {"model_type": "gpt2"}, {}, "'gpt2' is not supported.*qwen3_5"),
        (TINY, {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "rope_type.*'dynamic'"),
        (TINY, {"rope_scaling": {"rope_type": "llama3"}}, {}, "lacks its factor"),
        (TINY, {"hidden_size": ABSENT}, {}, "hidden_size: Field required"),
        (TINY, {}, {"lm_head.weight": ABSENT}, "lacks the tensor lm_head.weight"),
        (
            TINY,
            {},
            {"lm_head.weight": torch.ones(272, 64).to(torch.float8_e4m3fn)},
            "lacks the tensor lm_head.weight_scale_inv",
        ),
        (
            TARGETS / "laguna/hf",
            {},
            {"model.layers.2.mlp.experts.3.up_proj.weight": ABSENT},
            "lacks the tensor model.layers.2.mlp.experts.3.up_proj",
        ),
        (DSPARK, {}, {}, "is a drafter, not a target"),
        (GOLDEN / "drafters/laguna", {}, {}, "is a drafter, not a target"),
        (GOLDEN / "gguf/lucebox_dflash.gguf", {}, {}, "is a drafter, not a target"),
        (QWEN3, {"general.architecture": "gemma2"}, {}, "'gemma2' is not supported.*qwen35"),
        (QWEN3, {"qwen3.block_count": ABSENT}, {}, "lacks the key qwen3.block_count"),
        (QWEN3, {"qwen3.block_count": 1}, {}, "unexpected tensor blk.1"),
        (QWEN3, {}, {"blk.1.ffn_up.weight": ABSENT}, "lacks the tensor blk.1.ffn_up.weight"),
        (
            TARGETS / "qwen35/model-f32.gguf",
            {},
            {"blk.0.attn_gate.weight": ABSENT},
            "lacks the tensor blk.0.attn_gate.weight",
        ),
        (SHARDS[0], {}, {}, "one of 2 shards, which must keep their names"),
    ],
)
def test_refusals(tmp_path, source, config, tensors, message):
    with pytest.raises(PacelineError, match=f"a model.*{message}"):
        open_target(edited(source, tmp_path, config, tensors))


@pytest.mark.parametrize("size", [0, 3, 100, 5000, -1])
@pytest.mark.parametrize("source", [QWEN3, TARGETS / "qwen3/hf/model.safetensors"])
def test_a_truncated_file(tmp_path, source, size):
    shutil.copytree(source.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / source.name).write_bytes(source.read_bytes()[:size])
    with pytest.raises(PacelineError, match=f"{source.name} is not a whole .* Download it again"):
        open_target(str(tmp_path))


@pytest.mark.parametrize("source", [QWEN3, TARGETS / "qwen3/hf/model.safetensors"])
def test_a_git_lfs_pointer(tmp_path, source):
    shutil.copytree(source.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / source.name).write_text(POINTER)
    with pytest.raises(PacelineError, match=f"{source.name} is a Git LFS pointer"):
        open_target(str(tmp_path))


def test_a_missing_shard(tmp_path):
    with pytest.raises(PacelineError, match=r"put model-f32-00002-of-00002\.gguf beside it"):
        open_target(shutil.copy(SHARDS[0], tmp_path))
    folder = shutil.copytree(TINY, tmp_path / "folder")
    index = {"weight_map": {"a": "model.safetensors", "b": "layers-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(PacelineError, match=r"lacks the shard layers-1\.safetensors"):
        open_target(str(folder))


@settings(max_examples=150)
@given(
    place=strategies.integers(0, 2000) | strategies.integers(7000, 14000),
    byte=strategies.integers(0, 255),
)
def test_a_damaged_header_opens_or_is_refused(tmp_path, place, byte):
    data = bytearray(LAGUNA.read_bytes())
    data[place] = byte
    (tmp_path / "damaged.gguf").write_bytes(data)
    try:
        outcome = open_target(str(tmp_path / "damaged.gguf")).config.source.name
    except PacelineError as error:
        outcome = str(error)
    assert "damaged.gguf" in outcome


@pytest.mark.parametrize(("number", "name"), [(31, "Q4_0_4_4"), (41, "Q1_0"), (200, "200")])
def test_an_unread_type_is_refused_by_name(tmp_path, number, name):
    data, tensor = bytearray(LAGUNA.read_bytes()), b"token_embd.weight"
    data[data.index(tensor) + len(tensor) + 4 + 2 * 8] = number  # After its two dimensions.
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(PacelineError, match=f"{tensor.decode()} is of GGML type {name}, which"):
        open_target(str(tmp_path / "model.gguf"))


def test_our_header_parser_agrees_with_the_library():
    path = TARGETS / "qwen35-q4km/model-Q4_K_M.gguf"
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    assert ours.keys == {k: f.contents() for k, f in theirs.fields.items() if k[:4] != "GGUF"}
    for stored, tensor in zip(ours.tensors().values(), theirs.tensors, strict=True):
        assert np.array_equal(stored.values(), gguf.dequantize(tensor.data, tensor.tensor_type))


def test_a_config_as_windows_saves_it(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert open_target(str(folder)).config.stack == tiny_target().config.stack


def test_a_stored_head_wins_over_a_config_that_calls_it_tied(tmp_path):
    assert torch.equal(logits(edited(TINY, tmp_path, {"tie_word_embeddings": True})), logits(TINY))


def test_scaling_added_by_hand_to_a_newer_config(tmp_path):
    folder = edited(
        TARGETS / "qwen35/hf",
        tmp_path,
        {"text_config": {"rope_scaling": {"type": "yarn", "factor": 4}}},
    )
    rope = open_target(folder).config.stack.attentions[0].rope
    assert (rope.rope_type, rope.factor, rope.partial_rotary_factor) == ("yarn", 4, 0.25)


def test_merged_attention_and_experts(tmp_path):
    stored = tensors_of(MOE)
    qkv, gate_up = (
        [f"blk.0.attn_{x}.weight" for x in "qkv"],
        [f"blk.1.ffn_{x}_exps.weight" for x in ("gate", "up")],
    )
    merged = {
        "blk.0.attn_qkv.weight": np.concatenate([stored[name] for name in qkv]),
        "blk.1.ffn_gate_up_exps.weight": np.concatenate([stored[name] for name in gate_up], axis=1),
    }
    assert torch.equal(
        logits(edited(MOE, tmp_path, {}, merged | dict.fromkeys(qkv + gate_up, ABSENT))),
        logits(MOE),
    )


def test_qwen2_in_gguf(tmp_path):
    """The Qwen3 fixture in both forms, with biases in the place of its norms."""
    generator, ours, theirs = torch.Generator().manual_seed(0), {}, {}
    for layer in range(2):
        for name, rows in {"q": 128, "k": 64, "v": 64}.items():
            bias = torch.randn(rows, generator=generator)
            at, block = f"model.layers.{layer}.self_attn.{name}", f"blk.{layer}.attn_{name}"
            ours |= {f"{at}_proj.bias": bias, f"{at}_norm.weight": ABSENT}
            theirs |= {f"{block}.bias": bias.numpy(), f"{block}_norm.weight": ABSENT}
    parts = [f"blk.0.attn_{name}.bias" for name in "qkv"]
    theirs["blk.0.attn_qkv.bias"] = np.concatenate([theirs.pop(name) for name in parts])
    keys = {key.replace("qwen3.", "qwen2."): value for key, value in GgufFile(QWEN3).keys.items()}
    file = edited(QWEN3, tmp_path, keys | {"general.architecture": "qwen2"}, theirs)
    folder = edited(TARGETS / "qwen3/hf", tmp_path, {"model_type": "qwen2"}, ours)
    assert torch.equal(logits(file), logits(folder))


def test_laguna_as_transformers_renames_it(tmp_path):
    source, changes = TARGETS / "laguna/hf", {}
    for name, tensor in load_file(source / "model.safetensors").items():
        new = name.replace("shared_expert.", "shared_experts.").replace("experts.e_", "gate.e_")
        changes |= {name: ABSENT} | {new: tensor}
    stray = {"rope_parameters": {"original_max_position_embeddings": 128}}
    assert torch.equal(logits(edited(source, tmp_path, stray, changes)), logits(source))


def test_a_type_without_a_kernel_is_dequantised_with_a_note(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(WEIGHT_FORMATS["Q4_1"], "kernels", ())  # The others need wider rows.
    name, kind = "blk.0.attn_k.weight", gguf.GGMLQuantizationType.Q4_1
    blocks = gguf.quantize(tensors_of(QWEN3)[name], kind)
    with caplog.at_level(logging.INFO):
        quantised = logits(edited(QWEN3, tmp_path, {}, {name: (blocks, kind)}))
    assert caplog.text.count("Q4_1 tensors have no kernel") == 1
    assert torch.equal(
        quantised, logits(edited(QWEN3, tmp_path, {}, {name: gguf.dequantize(blocks, kind)}))
    )


def test_a_quantisation_declared_beside_the_config_is_refused_by_name(tmp_path):
    folder = Path(edited(TINY, tmp_path))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "INT8_SQ"}}')
    with pytest.raises(PacelineError, match=r"hf_quant_config\.json.*ModelOpt INT8_SQ"):
        open_target(str(folder))


YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({"rope_scaling": YARN | {"rope_type": "yarn"}}, 131072),
        ({"rope_scaling": YARN | {"type": "yarn", "factor": 2}}, 65536),
        ({"rope_parameters": YARN | {"rope_type": "yarn"}}, 131072),
        ({"rope_scaling": {"type": "yarn", "factor": 1.5}}, 61440),
        ({"rope_scaling": YARN | {"type": "yarn", "factor": 1.1}}, 40960),
        ({"rope_scaling": YARN | {"rope_type": "llama3"}}, 40960),
    ],
)
def test_yarn_raises_the_context_limit(keys, limit, tmp_path):
    folder = edited(TINY, tmp_path, {"max_position_embeddings": 40960} | keys)
    assert open_target(folder).config.stack.max_position_embeddings == limit
