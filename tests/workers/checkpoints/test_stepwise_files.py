"""What the files of MTP heads and EAGLE-3 drafters say, and what is refused."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from paceline_workers.checkpoints.drafters import (
    Overrides,
    describe_drafter,
    mtp,
    open_block_drafter,
    open_drafter,
)
from paceline_workers.checkpoints.formats import absent
from paceline_workers.checkpoints.targets import open_target, read_target_config
from paceline_workers.checkpoints.targets.scaling import with_rope_scaling
from paceline_workers.checkpoints.targets.shapes_only import PUBLISHED, shapes_only
from paceline_workers.errors import PacelineError
from tests.support import ABSENT, DSPARK, STEPWISE, TARGETS, TINY, edited, tiny_target

YUHUILI, SPECFORGE, ANGELSLIM, SPECULATORS, DEEPSPEC = (
    STEPWISE / f"eagle3_{name}"
    for name in ("yuhuili", "specforge", "angelslim", "speculators", "deepspec")
)
GGUF = SPECULATORS / "model.gguf"
DENSE, MOE = TARGETS / "qwen35/hf", TARGETS / "qwen35moe/hf"
DENSE_GGUF, ALONE = TARGETS / "qwen35/model-f32.gguf", STEPWISE / "mtp_qwen35moe/mtp-model.gguf"


def eagle(path, **overrides):
    return open_drafter(str(path), tiny_target().config, Overrides(**overrides))


def head_of(path):
    return open_drafter("mtp", open_target(str(path)).config)


def assert_same_tensors(ours, theirs):
    assert ours.weights.stored.keys() == theirs.weights.stored.keys()
    for name in theirs.weights.stored:
        assert torch.equal(ours.weights[name], theirs.weights[name]), name


def shapes_of(checkpoint):
    return {name: stored.shape for name, stored in checkpoint.weights.stored.items()}


def nested(**keys):
    return {"eagle_config": keys}


@pytest.mark.parametrize(
    ("source", "config", "taps"),
    [
        (SPECFORGE, nested(eagle_aux_hidden_state_layer_ids=[1, 2, 5]), (2, 3, 6)),
        (SPECFORGE, nested(eagle_aux_hidden_state_layer_ids=[2, 4, 6]), (2, 4, 6)),
        (SPECFORGE, nested(eagle_aux_hidden_state_layer_ids=[]), (2, 3, 3)),
        (SPECULATORS, {"eagle_aux_hidden_state_layer_ids": None}, (2, 3, 3)),
        (GGUF, {"eagle3.target_layers": ABSENT, "eagle3.extract_layers": [0, 1, 4]}, (0, 1, 4)),
    ],
)
def test_taps_in_each_numbering(tmp_path, source, config, taps):
    assert eagle(edited(source, tmp_path, config)).config.taps == taps


def test_default_taps_and_positions_come_from_the_target():
    keys = PUBLISHED["Qwen3-8B"] | {"hidden_size": 64, "vocab_size": 272}
    config = open_drafter(str(YUHUILI), shapes_only(keys).config).config
    assert (config.taps, config.stack.max_position_embeddings) == ((2, 18, 33), 40_960)
    assert config.stack.attentions[0].rope.rope_theta == 10_000


@pytest.mark.parametrize("source", [SPECFORGE, GGUF, DSPARK])
def test_overrides(source):
    config = eagle(source, taps=(0, 5, 6), rope_theta=123.0, window=9).config
    layer = config.stack.attentions[0]
    assert (config.taps, layer.rope.rope_theta, layer.sliding_window) == ((0, 5, 6), 123, 9)


@pytest.mark.parametrize(
    ("source", "config", "window"),
    [
        (ANGELSLIM, {"sliding_window": 8}, None),
        (ANGELSLIM, {"sliding_window": 8, "use_sliding_window": True}, 8),
        (ANGELSLIM, {"sliding_window": 8, "layer_types": ["sliding_attention"]}, 8),
        (GGUF, {"eagle3.attention.sliding_window": 8}, 8),
    ],
)
def test_windows(tmp_path, source, config, window):
    (layer,) = eagle(edited(source, tmp_path, config)).config.stack.attentions
    assert layer.sliding_window == window


def test_only_speculators_norms_before_the_residual_unless_told(tmp_path):
    unstated = edited(SPECULATORS, tmp_path, {"norm_before_residual": ABSENT})
    assert eagle(unstated).config.norm_before_residual
    assert not eagle(ANGELSLIM).config.norm_before_residual


def test_tensors_mark_a_drafter_whose_config_does_not(tmp_path):
    stored = load_file(DEEPSPEC / "model.safetensors")
    tensors = dict.fromkeys(stored, ABSENT) | {f"model.{k}": v for k, v in stored.items()}
    tensors["verifier_norm.weight"] = torch.ones(64)
    unmarked = edited(DEEPSPEC, tmp_path, {"architectures": ["LlamaForCausalLM"]}, tensors)
    assert_same_tensors(eagle(unmarked), eagle(DEEPSPEC))


EAGLE_2 = {
    "midlayer.hidden_norm.weight": ABSENT,
    "midlayer.self_attn.q_proj.weight": torch.ones(160, 64),
}


@pytest.mark.parametrize(
    ("source", "config", "tensors", "message"),
    [
        (SPECFORGE, nested(use_aux_hidden_state=False), {}, "use_aux_hidden_state.*False"),
        (SPECFORGE, nested(use_last_layernorm=False), {}, "use_last_layernorm.*False"),
        (SPECFORGE, nested(norm_before_fc=True), {}, "norm_before_fc and fc_norm exclude"),
        (SPECFORGE, {"embedding_multiplier": 12}, {}, "embedding_multiplier is 12"),
        (SPECFORGE, {"fc_norm": False}, {}, "unexpected tensor fc_norm.0.weight"),
        (SPECFORGE, {"eagle_config": [1]}, {}, "eagle_config"),
        (SPECFORGE, nested(eagle_aux_hidden_state_layer_ids=[1, 2]), {}, "not 2 taps of 64"),
        (SPECFORGE, nested(eagle_aux_hidden_state_layer_ids=[1, 2, 6]), {}, "its tap 7"),
        (ANGELSLIM, {"norm_before_fc": True}, {}, "lacks the tensor input_norm.weight"),
        (ANGELSLIM, {}, {"d2t": ABSENT}, "lacks the tensor d2t"),
        (ANGELSLIM, {}, {"midlayer.hidden_norm.weight": ABSENT}, "lacks the tensor midlayer.hid"),
        (ANGELSLIM, {}, EAGLE_2, "EAGLE-1 or 2"),
        (ANGELSLIM, {"vocab_size": 300}, {}, "vocabulary has 300 tokens and the target's 272"),
        (ANGELSLIM, {"target_hidden_size": 128}, {}, "width is 128 and the target's 64"),
        (ANGELSLIM, {"head_dim": ABSENT}, {}, r"proj.weight has shape"),
        (DEEPSPEC, {"num_target_layers": 36}, {}, "is 36 and the target has 6"),
        (YUHUILI / "model.gguf", {}, {"token_embd.weight": ABSENT}, "lacks the tensor token_embd"),
        (GGUF, {"eagle3.logit_scale": 0.5}, {}, "eagle3.logit_scale is 0.5"),
        (GGUF, {"eagle3.norm_before_fc": False}, {}, "unexpected tensor enc.output_norm"),
    ],
)
def test_unsound_eagle3_is_refused(tmp_path, source, config, tensors, message):
    with pytest.raises(PacelineError, match=message):
        eagle(edited(source, tmp_path, config, tensors))


def test_a_pickle_keeps_its_types():
    assert {each.type for each in eagle(YUHUILI).weights.stored.values()} == {"BF16", "I64"}


def test_a_cut_pickle_is_refused(tmp_path):
    weights = shutil.copytree(YUHUILI, tmp_path / "cut") / "pytorch_model.bin"
    weights.write_bytes(weights.read_bytes()[:9000])
    with pytest.raises(PacelineError, match="not a whole PyTorch file"):
        eagle(weights.parent)


def test_options_that_do_not_apply_are_refused():
    with pytest.raises(PacelineError, match=r"drafter_block_size is set.*EAGLE-3"):
        eagle(SPECFORGE, block_size=4)
    with pytest.raises(PacelineError, match=r"drafter_taps is set.*MTP head"):
        open_drafter("mtp", open_target(str(DENSE)).config, Overrides(taps=(1,)))


@pytest.mark.parametrize("source", [YUHUILI, SPECULATORS, GGUF, ALONE])
def test_a_stepwise_drafter_is_neither_a_target_nor_a_block_drafter(source):
    with pytest.raises(PacelineError, match="is a drafter, not a target"):
        open_target(str(source))
    with pytest.raises(PacelineError, match="only block drafters"):
        open_block_drafter(str(source), None)


@pytest.mark.parametrize("source", [YUHUILI, SPECFORGE, ANGELSLIM, DEEPSPEC])
def test_a_config_alone_gives_the_same_eagle3(source):
    described = describe_drafter(source / "config.json", tiny_target().config, Overrides(), absent)
    assert described.config == eagle(source).config
    assert shapes_of(described) == shapes_of(eagle(source))


@pytest.mark.parametrize("source", [DENSE, MOE])
def test_a_config_alone_gives_the_same_head(source):
    described = mtp.describe(read_target_config(source), Overrides(), "BF16", absent)
    assert described.config == head_of(source).config
    assert shapes_of(described) == shapes_of(head_of(source))


@pytest.mark.parametrize("source", [DENSE, DENSE_GGUF])
def test_a_models_own_head_is_stretched_with_it(source):
    yarn = '{"rope_type": "yarn", "factor": 4}'
    target = with_rope_scaling(open_target(str(source)), yarn).config
    stack = open_drafter("mtp", target).config.stack
    assert stack.attentions[0].rope == target.stack.attentions[-1].rope
    assert stack.max_position_embeddings == 4 * head_of(source).config.stack.max_position_embeddings


def test_the_tensors_say_whether_there_is_a_head(tmp_path):
    stored = load_file(DENSE / "model.safetensors")
    stripped = edited(DENSE, tmp_path, tensors={k: ABSENT for k in stored if k.startswith("mtp.")})
    for source in (stripped, TARGETS / "qwen35moe/model-f32.gguf", TINY):
        assert not open_target(str(source)).config.has_mtp_head
        with pytest.raises(PacelineError, match="has no MTP head"):
            head_of(source)
    undeclared = edited(DENSE, tmp_path, {"text_config": {"mtp_num_hidden_layers": ABSENT}})
    assert_same_tensors(head_of(undeclared), head_of(DENSE))


def test_experts_one_by_one_and_under_the_models_prefix(tmp_path):
    head = {k: v for k, v in load_file(MOE / "model.safetensors").items() if k.startswith("mtp.")}
    tensors, at = dict.fromkeys(head, ABSENT), "mtp.layers.0.mlp.experts"
    parts = (*head.pop(f"{at}.gate_up_proj").chunk(2, dim=1), head.pop(f"{at}.down_proj"))
    for part, experts in zip(("gate", "up", "down"), parts, strict=True):
        head |= {f"{at}.{n}.{part}_proj.weight": each for n, each in enumerate(experts)}
    tensors |= {f"model.{name}": tensor for name, tensor in head.items()}
    assert_same_tensors(head_of(edited(MOE, tmp_path, tensors=tensors)), head_of(MOE))


def test_an_fp8_head_with_fc_left_in_bfloat16(tmp_path):
    name, scale = "mtp.layers.0.mlp.up_proj.weight", torch.full([1, 1], 0.5)
    rounded = load_file(DENSE / "model.safetensors")[name].to(torch.float8_e4m3fn)
    keys = {"quantization_config": {"quant_method": "fp8"}}
    head = head_of(edited(DENSE, tmp_path, keys, {name: rounded, f"{name}_scale_inv": scale}))
    assert torch.equal(head.weights[name.removeprefix("mtp.")], rounded.float() / 2)
    assert head.weights.stored["fc.weight"].type == "BF16"


def test_a_gguf_head_may_lack_its_norm_and_have_its_own_tables(tmp_path):
    table = np.ones((320, 64), np.float32)
    tensors = {f"blk.4.nextn.{name}.weight": table for name in ("embed_tokens", "shared_head_head")}
    tensors["blk.4.nextn.shared_head_norm.weight"] = ABSENT
    weights = head_of(edited(DENSE_GGUF, tmp_path, tensors=tensors)).weights
    assert torch.equal(weights["norm.weight"], open_target(str(DENSE_GGUF)).weights["norm.weight"])
    assert weights["embed_tokens.weight"].eq(1).all()
    assert weights["lm_head.weight"].eq(1).all()


@pytest.mark.parametrize(
    ("source", "tensors", "message"),
    [
        (DENSE, {"mtp.pre_fc_norm_hidden.weight": ABSENT}, "lacks the tensor mtp.pre_fc_norm_hid"),
        (DENSE, {"mtp.layers.1.input_layernorm.weight": torch.ones(64)}, "tensor mtp.layers.1"),
        (DENSE_GGUF, {"blk.4.nextn.enorm.weight": ABSENT}, "lacks the tensor blk.4.nextn.enorm"),
        (DENSE_GGUF, {"blk.4.attn_k.weight": ABSENT}, "lacks the tensor blk.4.attn_k.weight"),
    ],
)
def test_an_unsound_head_is_refused_but_its_target_opens(tmp_path, source, tensors, message):
    target = open_target(edited(source, tmp_path, tensors=tensors)).config
    with pytest.raises(PacelineError, match=message):
        open_drafter("mtp", target)


def test_a_head_in_its_own_file_must_fit_the_target():
    with pytest.raises(PacelineError, match="vocabulary has 320 tokens and the target's 272"):
        eagle(ALONE)


def test_they_open_without_torch():
    pairs = [(MOE, "mtp"), (DENSE_GGUF, "mtp"), (MOE, ALONE), (TINY, SPECFORGE), (TINY, GGUF)]
    code = f"""
import sys
from paceline_workers.checkpoints.drafters import open_drafter, open_target
for target, drafter in {[tuple(map(str, pair)) for pair in pairs]}:
    open_drafter(drafter, open_target(target).config)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
