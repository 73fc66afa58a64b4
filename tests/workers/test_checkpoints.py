"""Unsound files and pairs are refused at the start, naming the cause."""

import json
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline_workers.checkpoints.formats import open_drafter
from paceline_workers.checkpoints.target import open_target
from paceline_workers.errors import PacelineError
from tests.support import DSPARK, GOLDEN, TINY, tiny_target

ZLAB = GOLDEN / "drafters" / "zlab_dflash"
ABSENT = object()


def edited(source, tmp_path, config=None, tensors=None):
    folder = shutil.copytree(source, tmp_path / "a model")
    values = json.loads((folder / "config.json").read_text()) | (config or {})
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in values.items() if v is not ABSENT})
    )
    stored = load_file(f"{source}/model.safetensors") | (tensors or {})
    save_file({k: v for k, v in stored.items() if v is not ABSENT}, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("source", "config", "tensors", "message"),
    [
        (
            DSPARK,
            {},
            {"markov_head.markov_w1.weight": ABSENT},
            "lacks the tensor markov_head.markov_w1",
        ),
        (
            DSPARK,
            {"enable_confidence_head": False},
            {},
            "confidence_head.proj.*enable_confidence_head is False",
        ),
        (
            DSPARK,
            {"markov_rank": 0, "enable_confidence_head": False},
            {},
            "markov_w1.*markov_rank is 0",
        ),
        (DSPARK, {"markov_rank": 0}, {}, "markov_rank"),
        (
            DSPARK,
            {},
            {"norm.weight": torch.ones(64, 1)},
            r"norm.weight has shape \[64, 1\].*\[64\]",
        ),
        (DSPARK, {}, {"d2t": torch.zeros(272, dtype=torch.int64)}, "d2t"),
        (DSPARK, {"target_layer_ids": ABSENT}, {}, "lacks target_layer_ids"),
        (DSPARK, {"mask_token_id": ABSENT}, {}, "mask_token_id: Field required"),
        (DSPARK, {"mask_token_id": 272}, {}, "mask id is 272 and the target has 272"),
        (DSPARK, {"hidden_size": 128}, {}, "width is 128 and the target's 64"),
        (DSPARK, {"target_layer_ids": [0, 2, 6]}, {}, "layer 6 and the target has 6"),
        (DSPARK, {"num_target_layers": 36}, {}, "is 36 and the target has 6"),
        (DSPARK, {"vocab_size": 300}, {}, "vocabulary has 300 tokens and the target's 272"),
        (DSPARK, {"markov_head_type": "lstm"}, {}, "markov_head_type.*'lstm'"),
        (
            ZLAB,
            {},
            {"fc.weight": ABSENT, "fc.weight_packed": torch.ones(1)},
            "lacks the tensor fc.weight and has the unexpected tensor fc.weight_packed",
        ),
        (ZLAB, {"architectures": ["DFlash2DraftModel"]}, {}, "DFlash2DraftModel"),
        (ZLAB, {"projector_type": "domino"}, {}, "projector_type.*'domino'"),
        (ZLAB, {"is_neox_style": False}, {}, "is_neox_style"),
        (ZLAB, {"layer_types": ["sliding_attention"] * 2}, {}, "lacks sliding_window"),
    ],
)
def test_refused_drafter_folders(tmp_path, source, config, tensors, message):
    with pytest.raises(PacelineError, match=message):
        open_drafter(edited(source, tmp_path, config, tensors), tiny_target().config)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "llamacpp_bad_confidence_true_no_markov",
            "confidence_head is True.*markov_w1.weight is absent",
        ),
        ("llamacpp_bad_confidence_false_with_head", "confidence_head is False.*is present"),
        ("llamacpp_dflash2", "unexpected tensor"),
        ("lucebox_dflash", "general.architecture"),
    ],
)
def test_refused_gguf_files(name, message):
    with pytest.raises(PacelineError, match=message):
        open_drafter(str(GOLDEN / "gguf" / f"{name}.gguf"), tiny_target().config)


@pytest.mark.parametrize("size", [0, 3, 100, 5000, 100_000])
def test_a_cut_gguf_file(tmp_path, size):
    path = tmp_path / "cut.gguf"
    path.write_bytes((GOLDEN / "gguf" / "llamacpp_dspark.gguf").read_bytes()[:size])
    with pytest.raises(PacelineError, match="not a whole GGUF file"):
        open_drafter(str(path), tiny_target().config)


def test_a_gguf_file_from_a_later_release(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "later.gguf", "dflash")
    writer.add_uint32("paceline.format_version", 2)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    with pytest.raises(PacelineError, match="format version 2"):
        open_drafter(str(tmp_path / "later.gguf"), tiny_target().config)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gpt2"}, {}, "'llama' or 'qwen3' .found 'gpt2'"),
        (
            {"quantization_config": {"quant_method": "awq"}},
            {},
            "quantization_config.*not supported",
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "rope_type.*'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "lacks its factor"),
        ({"hidden_size": ABSENT}, {}, "hidden_size: Field required"),
        ({}, {"lm_head.weight": ABSENT}, "lacks the tensor lm_head.weight"),
    ],
)
def test_refused_targets(tmp_path, config, tensors, message):
    with pytest.raises(PacelineError, match=message):
        open_target(edited(TINY, tmp_path, config, tensors))


def test_a_config_as_windows_saves_it(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert open_target(str(folder)).config.stack == tiny_target().config.stack
