"""`paceline plan` for Mixtral, Phi, Qwen3-Next, Gemma and gpt-oss, at their real dimensions."""

import json
import math

import pytest
import torch
import transformers

from paceline_workers.checkpoints.drafters import Overrides, describe_drafter
from paceline_workers.checkpoints.formats import absent
from paceline_workers.checkpoints.targets import read_target_config
from paceline_workers.checkpoints.targets.shapes_only import PUBLISHED
from tests.cluster.loading.test_plan import plan

GEMMA4 = {key: value for key, value in PUBLISHED["gemma-4-26B-A4B"].items() if key != "model_type"}
DENSE = {
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "enable_moe_block": False,
}
UNIFIED = {
    "hidden_size": 3840,
    "intermediate_size": 15_360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 1,
}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


def defaults(model_type, **changes):
    """Those of transformers, which are a published model's."""
    return json.loads(transformers.AutoConfig.for_model(model_type, **changes).to_json_string())


def gemma(model_type, **text):
    return {"model_type": model_type, "text_config": text | {"model_type": f"{model_type}_text"}}


MODELS = {
    "Mixtral-8x7B": defaults("mixtral"),
    "Phi-3-mini-4k": defaults("phi3", sliding_window=2047),
    "Phi-4": defaults(
        "phi3",
        hidden_size=5120,
        intermediate_size=17_920,
        num_hidden_layers=40,
        num_attention_heads=40,
        num_key_value_heads=10,
        vocab_size=100_352,
        max_position_embeddings=16_384,
        original_max_position_embeddings=16_384,
    ),
    "Qwen3-Next-80B-A3B": defaults("qwen3_next"),
    "gpt-oss-20b": PUBLISHED["gpt-oss-20b"],
    "gpt-oss-120b": defaults("gpt_oss") | MXFP4,
    "gemma-3-4b": gemma(  # It leaves the rest to the defaults.
        "gemma3",
        hidden_size=2560,
        intermediate_size=10_240,
        num_hidden_layers=34,
        sliding_window=1024,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma-4-E2B": gemma(
        "gemma4",
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=35,
        num_key_value_heads=1,
        layer_types=[*["sliding_attention"] * 4, "full_attention"] * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
    ),
    "gemma-4-12B": gemma("gemma4_unified", **GEMMA4 | DENSE | UNIFIED),
    "gemma-4-26B-A4B": gemma("gemma4", **GEMMA4),
    "gemma-4-31B": gemma("gemma4", **GEMMA4 | DENSE),
}
# The shapes of z-lab's.
DRAFTERS = {
    "gemma-4-31B": {
        "model_type": "qwen3",
        "hidden_size": 5376,
        "intermediate_size": 10_752,
        "num_hidden_layers": 5,
        "head_dim": 128,
        "layer_types": [*["sliding_attention"] * 4, "full_attention"],
        "sliding_window": 2048,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262_144,
        "rope_theta": 1e6,
        "dflash_config": {"mask_token_id": 4, "target_layer_ids": [1, 12, 23, 35, 46, 57]},
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "hidden_size": 2880,
        "intermediate_size": 7680,
        "num_hidden_layers": 8,
        "head_dim": 64,
        "attention_bias": True,
        "block_size": 8,
        "initial_context_length": 4096,
        "max_position_embeddings": 131_072,
        "rope_theta": 150_000,
        "rope_scaling": PUBLISHED["gpt-oss-20b"]["rope_scaling"],
        "dflash_config": {"mask_token_id": 200_000, "target_layer_ids": [1, 6, 11, 16, 21]},
    },
}


def written(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_each_fits_one_large_card(tmp_path, name):
    target, drafter = (
        written(tmp_path / "target", MODELS[name]),
        "mtp" if "Next" in name else "lookup",
    )
    if name in DRAFTERS:
        heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
        keys = DRAFTERS[name] | heads | {"architectures": ["DFlashDraftModel"]}
        drafter = written(tmp_path / "drafter", keys)
    weights = ("--weights", "Q4_K_M") if name.startswith(("Mixtral", "Qwen")) else ()
    made = plan(target, "--drafter", drafter, *weights, "--gpu-memory", 80)
    assert made["fits"]


def test_deepspec_s_drafter_for_gemma_has_its_published_size(tmp_path):
    keys = MODELS["gemma-4-12B"]["text_config"] | {
        "architectures": ["Gemma4DSparkModel"],
        "model_type": "gemma4_text",
        "num_hidden_layers": 5,
        "layer_types": ["full_attention"] * 5,
        "block_size": 7,
        "mask_token_id": 4,
        "target_layer_ids": [5, 17, 29, 41, 46],
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    target, drafter = written(tmp_path / "t", MODELS["gemma-4-12B"]), written(tmp_path / "d", keys)
    described = describe_drafter(drafter, read_target_config(target), Overrides(), absent)
    assert round(described.weights.count / 1e9, 2) == 3.43
    assert plan(target, "--drafter", drafter, "--gpu-memory", 48)["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_has_as_many_parameters_as_in_transformers(tmp_path, name):
    target = written(tmp_path / "target", MODELS[name])
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(target).get_text_config()
        oracle = transformers.AutoModelForCausalLM.from_config(config)
    shapes = read_target_config(target).shapes()
    counted = (math.prod(shape) for key, shape in shapes.items() if "layer_scalar" not in key)
    assert sum(counted) == oracle.num_parameters()
