"""What is particular to the files of Gemma, Phi, Mixtral and gpt-oss."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from paceline_workers.checkpoints.drafters import open_drafter
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.targets.scaling import with_rope_scaling
from paceline_workers.errors import PacelineError
from paceline_workers.training.recipe import Recipe, drafter_config
from tests.support import ABSENT, GOLDEN, TARGETS, edited, tiny_target
from tests.workers.checkpoints.test_target_files import logits

GEMMA3, MOE, SMALL, PHI, GPT_OSS = (
    TARGETS / name / "hf" for name in ("gemma3", "gemma4moe", "gemma4small", "phi3", "gptoss")
)
GGUF = "model-bf16.gguf"
BLOCKS = "model.layers.0.mlp.experts.down_proj_blocks"


@pytest.mark.parametrize(
    ("source", "config", "tensors", "message"),
    [
        (SMALL, {"model_type": "gemma3n"}, {}, "'gemma3n' is not supported"),
        (SMALL, {"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention"),
        (SMALL, {"hidden_activation": "relu"}, {}, "hidden_activation"),
        (SMALL, {"num_kv_shared_layers": 3}, {}, "leaves layer 1 with no earlier one"),
        (SMALL, {"per_layer_config": {"0": {"sliding_window": 3}}}, {}, "sliding_window"),
        (SMALL, {"rope_scaling": {"rope_type": "linear", "factor": 2}}, {}, "rope_scaling"),
        (GEMMA3, {"text_config": {"attn_logit_softcapping": 50}}, {}, "attn_logit_softcapping"),
        (GEMMA3.parent / GGUF, {"gemma3.attention.causal": False}, {}, "bidirectional"),
        (
            PHI,
            {"partial_rotary_factor": 1, "rope_parameters": {"partial_rotary_factor": 1}},
            {},
            "each have 8",
        ),
        (GPT_OSS, {"swiglu_limit": 10}, {}, "swiglu_limit"),
        (GPT_OSS, {"swiglu_alpha": 1.0}, {}, "swiglu_alpha"),
        (GPT_OSS, {}, {BLOCKS.replace("blocks", "scales"): ABSENT}, "lacks the tensor.*_scales"),
        (GPT_OSS, {}, {BLOCKS: torch.ones(4, 32, 2, 16)}, "must be of type U8"),
    ],
)
def test_refusals(tmp_path, source, config, tensors, message):
    with pytest.raises(PacelineError, match=f"a model.*{message}"):
        open_target(edited(source, tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("source", "config"),
    [
        (
            GEMMA3,
            {
                "text_config": {
                    **dict.fromkeys(["layer_types", "rope_parameters"], ABSENT),
                    **dict.fromkeys(["hidden_activation", "tie_word_embeddings"], ABSENT),
                    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                },
                "tie_word_embeddings": ABSENT,
            },
        ),
        (
            MOE,
            {
                "text_config": {
                    "per_layer_config": ABSENT,
                    "global_head_dim": 32,
                    "num_global_key_value_heads": 1,
                    "hidden_size_per_layer_input": None,
                }
            },
        ),
        (GPT_OSS.parent / GGUF, {"gpt-oss.rope.scaling.yarn_truncate": ABSENT}),
        (PHI.parent / GGUF, {"phi3.rope.freq_base": ABSENT}),
    ],
)
def test_keys_as_they_were_first_published(tmp_path, source, config):
    assert torch.equal(logits(edited(source, tmp_path, config)), logits(source))


def test_keys_and_values_that_no_layer_reads_are_dropped(tmp_path):
    stored = load_file(SMALL / "model.safetensors")
    unread = {
        name.replace("layers.0.", "layers.2."): tensor
        for name, tensor in stored.items()
        if "layers.0.self_attn.k_" in name or "layers.0.self_attn.v_" in name
    }
    assert len(unread) == 3
    assert torch.equal(logits(edited(SMALL, tmp_path, tensors=unread)), logits(SMALL))


def test_suppressed_tokens_never_win(tmp_path):
    expected = logits(SMALL)
    banned = expected.argmax(1).unique().tolist()
    folder = edited(SMALL, tmp_path)
    with open(f"{folder}/generation_config.json", "w") as file:
        json.dump({"suppress_tokens": [*banned, 10**6]}, file)
    gguf = edited(SMALL.parent / GGUF, tmp_path, {"tokenizer.ggml.suppress_tokens": banned})
    expected[:, banned] = -1e4
    for path in folder, gguf:
        torch.testing.assert_close(logits(path), expected)


def test_a_llama_file_with_experts_is_mixtral():
    file = TARGETS / "mixtral" / GGUF
    assert GgufFile(file).architecture == "llama"
    assert open_target(str(file)).config.architecture == "mixtral"


def test_mxfp4_stays_packed_and_has_the_bytes_of_llama_cpp():
    folder, file = (open_target(str(path)).weights for path in (GPT_OSS, GPT_OSS.parent / GGUF))
    for part in ("gate", "up", "down"):
        ours, theirs = (
            each.matrix(f"layers.1.mlp.experts.{part}_proj.weight") for each in (folder, file)
        )
        assert ours.format.name == "MXFP4"
        assert torch.equal(ours.data, theirs.data)


def test_rope_scaling_leaves_gemma_s_sliding_layers_alone():
    scaling = '{"rope_type": "linear", "factor": 2}'
    stack = with_rope_scaling(open_target(str(GEMMA3)), scaling).config.stack
    assert [layer.rope.factor for layer in stack.attentions] == [1, 1, 1, 1, 1, 2]
    with pytest.raises(PacelineError, match="does not apply to gemma4"):
        with_rope_scaling(open_target(str(MOE)), scaling)


@pytest.mark.parametrize(
    ("source", "config", "scale"),
    [
        ("drafters/zlab_dflash", {}, 8),
        ("drafters/zlab_dflash", {"dflash_config": {"input_embedding_scale": 1.0}}, 1),
        ("drafters/speculators_dflash", {}, 1),
        ("drafters/deepspec_dflash", {}, 1),
    ],
)
def test_a_drafter_that_borrows_a_scaled_embedding(tmp_path, source, config, scale):
    target = tiny_target().config
    target = replace(target, stack=target.stack.model_copy(update={"embedding_scale": 8}))
    drafter = open_drafter(edited(GOLDEN / source, tmp_path, config), target)
    assert drafter.config.input_embedding_scale == scale


def test_lucebox_s_drafters_for_gemma(tmp_path):
    file = GgufFile(GOLDEN / "gguf/lucebox_dflash.gguf")
    keys = {k.replace(file.architecture, "gemma4-dflash-draft"): v for k, v in file.keys.items()}
    keys["general.architecture"] = "gemma4-dflash-draft"
    keys["gemma4-dflash-draft.final_logit_softcapping"] = 30.0
    drafter = open_drafter(edited(file.path, tmp_path, keys), tiny_target().config)
    assert drafter.config.final_logit_softcapping == 30


def test_a_drafter_trained_for_gemma_has_ordinary_layers():
    config = drafter_config(open_target(str(SMALL)).config, Recipe(), mask_token_id=1)
    assert (config.stack.activation, config.stack.hidden_size_per_layer_input) == ("silu", 0)
    assert config.input_embedding_scale == 32**0.5
