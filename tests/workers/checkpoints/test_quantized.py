"""Quantised safetensors, as their makers' tools write and read them."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from paceline.loading.sizing import target_bytes
from paceline_kernels.formats import FLOATS, dense, to_q8
from paceline_workers.checkpoints.drafters import Overrides, open_drafter
from paceline_workers.checkpoints.formats import absent, weights_in
from paceline_workers.checkpoints.targets import folder, open_target
from paceline_workers.checkpoints.targets.sharding import shard
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.errors import PacelineError
from paceline_workers.link.local import LocalLink
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Request
from tests.support import (
    ABSENT,
    ROOT,
    TARGETS,
    backend,
    chain,
    edited,
    run,
    stepwise_drafter,
    target_engine,
    tokens_of,
)
from tests.workers.models.test_target_model import close, forward, on_every_backend
from tests.workers.target.test_parallel import check as check_ranks

MADE = ROOT / "tests" / "data" / "quantized"
HELD_AS = {  # That of a matrix with 128 inputs.
    **dict.fromkeys(["awq", "gptq", "autoawq", "gptqmodel-v1", "gptqmodel-v2"], "INT4_G32"),
    **dict.fromkeys(["fp8-channel", "fp8-tensor", "modelopt-fp8"], "FP8_G128"),
    **dict.fromkeys(["fp8-block", "qwen-fp8"], "FP8_G64"),
    **dict.fromkeys(["autogptq-8", "w8a16"], "INT8_G32"),
    **dict.fromkeys(["nvfp4", "modelopt-nvfp4"], "NVFP4_SCALED"),
    "autogptq-ordered": "INT4_G32_ORDERED",
    "w8a8": "INT8_G128",
    "mxfp4": "MXFP4",
    "mxfp8": "FP8_G32",
}
MLP, DOWN = "model.layers.0.mlp", "model.layers.0.mlp.down_proj"
every_maker = pytest.mark.parametrize("name", HELD_AS)


def opened(path):
    return open_target(str(path))


def tensors_of(name):
    return load_file(MADE / name / "model.safetensors")


def stated(name, **changes):
    config = json.loads((MADE / name / "config.json").read_text())
    return {"quantization_config": config["quantization_config"] | changes}


def logits(path, on=None):
    return forward(TargetModel(opened(path), on or backend(), 64, 8), list(range(20)), [])[0]


def types(weights):
    return {name: each.type for name, each in weights.stored.items() if each.format is not FLOATS}


def planned(path):
    config = folder.read_config(path)
    return weights_in(folder.read_format(path), path, config.shapes(), 1, absent)


@on_every_backend
@every_maker
def test_tokens_score_as_with_the_makers_reader(on, name):
    expected, target = load_file(MADE / name / "expected.safetensors"), opened(MADE / name)
    assert target.weights.matrix("layers.0.mlp.down_proj.weight").format.name == HELD_AS[name]
    tokens = expected["input_ids"][0]
    found, _ = forward(TargetModel(target, on, 64, 8), tokens.tolist(), [9, 10])
    within = 2e-2 if name == "nvfp4" else 2e-4  # Its reader rounds the weights to bfloat16.
    close(found[:-1].log_softmax(1).gather(1, tokens[1:, None]).T, expected["log_probs"], within)


@every_maker
def test_the_config_alone_gives_the_same_types(name):
    assert types(planned(MADE / name)) == types(opened(MADE / name).weights)


def test_opening_does_without_torch():
    code = f"""
import sys
from paceline_workers.checkpoints.targets import open_target
for name in {list(HELD_AS)}:
    open_target({str(MADE)!r} + "/" + name)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@every_maker
def test_a_rank_s_part_stays_quantised(name):
    whole = opened(MADE / name)
    part = shard(whole, 1, 2).weights
    up, down = (f"layers.0.mlp.{each}_proj.weight" for each in ("up", "down"))
    assert torch.equal(part[up], whole.weights[up][64:])
    assert torch.equal(part[down], whole.weights[down][:, 64:])
    assert up in types(part)
    assert (down in types(part)) != HELD_AS[name].endswith(("G128", "ORDERED"))


def with_experts(name, tmp_path):
    """The MLP as two experts, the second with its gate and its up projection exchanged."""
    tensors = {f"{MLP}.gate.weight": torch.linspace(-1, 1, 128).view(2, 64)}
    for key, tensor in tensors_of(name).items():
        if "embed" in key or "lm_head" in key:
            tensors[key] = tensor.repeat(2, 1)
        if key.startswith(MLP):
            part, rest = key.removeprefix(f"{MLP}.").split("_", 1)
            other = {"gate": "up", "up": "gate"}.get(part, part)
            tensors[key] = ABSENT
            tensors[f"{MLP}.experts.0.{part}_{rest}"] = tensor
            tensors[f"{MLP}.experts.1.{other}_{rest}"] = tensor
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
    return edited(
        MADE / name, tmp_path, {"model_type": "qwen3_moe", "vocab_size": 64, **sizes}, tensors
    )


@every_maker
def test_experts_stay_quantised_unless_each_has_its_own_order(name, tmp_path):
    dense, path = opened(MADE / name).weights, with_experts(name, tmp_path)
    weights, key = opened(path).weights, "layers.0.mlp.experts.up_proj.weight"
    each = [dense[f"layers.0.mlp.{part}_proj.weight"] for part in ("up", "gate")]
    assert torch.equal(weights[key], torch.stack(each))
    assert (key in types(weights)) != HELD_AS[name].endswith("ORDERED")
    assert types(planned(tmp_path / "a model")) == types(weights)


@pytest.mark.parametrize("name", ["autoawq", "autogptq-ordered", "qwen-fp8", "modelopt-nvfp4"])
def test_experts_on_two_ranks(name, tmp_path):
    check_ranks(with_experts(name, tmp_path), 2, tmp_path)


def test_experts_in_different_formats(tmp_path):
    path, at = with_experts("autoawq", tmp_path / "first"), f"{MLP}.experts.1.down_proj"
    plain = opened(path).weights["layers.0.mlp.experts.down_proj.weight"][1]
    tensors = {f"{at}.{part}": ABSENT for part in ("qweight", "qzeros", "scales")}
    close(logits(edited(path, tmp_path, {}, tensors | {f"{at}.weight": plain})), logits(path))


@pytest.mark.parametrize(("name", "axis"), [("autoawq", 1), ("autogptq-ordered", 1), ("awq", 0)])
def test_a_fused_matrix(name, axis, tmp_path):
    stored, tensors = tensors_of(name), {}
    for key in [key for key in stored if ".q_proj." in key]:
        keys = [key.replace("q_proj", f"{each}_proj") for each in "qkv"]
        if key.endswith(("g_idx", "shape")):
            fused = stored[key] if key.endswith("g_idx") else torch.tensor([256, 64])
        else:
            fused = torch.cat([stored[each] for each in keys], axis)
        tensors |= dict.fromkeys(keys, ABSENT) | {key.replace("q_proj", "qkv_proj"): fused}
    path = edited(MADE / name, tmp_path, {}, tensors)
    assert types(opened(path).weights) == types(opened(MADE / name).weights)
    assert torch.equal(logits(path), logits(MADE / name))


def test_activation_order_in_compressed_tensors(tmp_path):
    order = torch.randperm(128, generator=torch.Generator().manual_seed(0))
    plain, key = opened(MADE / "gptq").weights, "layers.0.mlp.down_proj.weight"
    scales = tensors_of("gptq")[f"{DOWN}.weight_scale"].float()
    for g_idx, kind in (order // 32, "INT4_G32_ORDERED"), (order % 3, "F32"):
        path = edited(MADE / "gptq", tmp_path, {}, {f"{DOWN}.weight_g_idx": g_idx.int()})
        weights = opened(path).weights
        assert weights.stored[key].type == kind
        close(weights[key], plain[key] / scales.repeat_interleave(32, 1) * scales[:, g_idx], 1e-6)


def test_a_group_that_128_could_be_mistaken_for(tmp_path):
    """192 inputs are two groups of 96, and also a group of 128 and a short one."""
    tensors = {f"{DOWN}.qweight": words(192, 8) + 0x11111111, f"{DOWN}.qzeros": words(2, 8)}
    tensors[f"{DOWN}.scales"] = torch.tensor([[1.0], [2.0]]).repeat(1, 64)
    edited(MADE / "autoawq", tmp_path, stated("autoawq", group_size=96), tensors)
    weights = folder.read_tensors(tmp_path / "a model")[2]
    assert weights["layers.0.mlp.down_proj.weight"][0].tolist() == [1] * 96 + [2] * 96


def test_autogptq_s_spare_biases_and_the_cache_s_scales_are_dropped(tmp_path):
    tensors = {f"{DOWN}.bias": torch.zeros(64), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    path = edited(MADE / "autogptq-8", tmp_path, {}, tensors)
    assert torch.equal(logits(path), logits(MADE / "autogptq-8"))


def test_modelopt_s_own_config_file_is_enough(tmp_path):
    edited(MADE / "modelopt-nvfp4", tmp_path, {"quantization_config": ABSENT})
    assert types(planned(tmp_path / "a model")) == types(opened(MADE / "modelopt-nvfp4").weights)


def test_nvfp4_rows_that_are_not_whole_blocks_are_expanded(tmp_path):
    tensors, key = {}, "layers.0.mlp.down_proj.weight"
    for name, tensor in tensors_of("modelopt-nvfp4").items():
        if name.startswith(MLP) and tensor.ndim == 2:
            tensors[name] = tensor[:, : tensor.shape[1] * 3 // 4] if DOWN in name else tensor[:96]
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    weights = opened(
        edited(MADE / "modelopt-nvfp4", tmp_path, {"intermediate_size": 96}, tensors)
    ).weights
    assert key not in types(weights)
    assert torch.equal(weights[key], opened(MADE / "modelopt-nvfp4").weights[key][:, :96])


def test_an_mtp_head_with_quantised_experts(tmp_path):
    source, tensors = TARGETS / "qwen35moe/hf", {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.startswith("mtp.") and ".experts." in name and "down_proj" not in name:
            tensors[name] = (tensor * 4).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.tensor(0.25)
    targets = opened(source), opened(edited(source, tmp_path, {}, tensors))
    plain, rounded = (open_drafter("mtp", each.config, Overrides()).weights for each in targets)
    key = "layers.0.mlp.experts.up_proj.weight"
    assert rounded.matrix(key).format.name == "FP8_G64"
    assert torch.equal(rounded[key], (plain[key] * 4).to(torch.float8_e4m3fn).float() / 4)


def test_a_tied_embedding_is_held_once(tmp_path):
    path = edited(
        MADE / "autoawq", tmp_path, {"tie_word_embeddings": True}, {"lm_head.weight": ABSENT}
    )
    on, tied = backend(quantized=True), opened(path)
    table = tied.weights["embed_tokens.weight"]
    found = TargetModel(tied, on, 64, 8).embed(torch.arange(32))
    assert torch.equal(found, dense(to_q8(table, on.device)))
    assert target_bytes(tied, on) == target_bytes(opened(MADE / "autoawq"), on) - table.nbytes


def test_a_quantised_small_model_drafts():
    target, request = opened(MADE / "fp8-channel"), Request("a", [1, 2, 3], 24)
    link = LocalLink(DrafterEngine(stepwise_drafter(MADE / "autogptq-ordered", target)))
    plain = tokens_of(run(target_engine((), target=target), request))
    drafted = run(target_engine((), target=target), request, chain(4), link)
    assert tokens_of(drafted) == plain
    assert len(drafted) < 20


ROTATED = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
MIXED = {"a": {"quant_algo": "W4A16_AWQ"}, "b": {"quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("autoawq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("autoawq", {"quant_method": None}, "MLX"),
        ("autoawq", {"version": "GEMV"}, "awq in the layout GEMV"),
        ("autogptq-8", {"bits": 3}, "gptq with 3 bits"),
        ("autogptq-8", {"checkpoint_format": "marlin"}, "gptq in the layout marlin"),
        ("autogptq-8", {"is_marlin_format": True}, "gptq in the layout marlin"),
        ("gptq", {"format": "marlin-24"}, "compressed-tensors in the layout marlin-24"),
        ("gptq", {"config_groups": {"a": {"weights": {"num_bits": 2}}}}, ".* with 2 bits"),
        ("gptq", {"sparsity_config": {"format": "sparse-bitmask"}}, ".* layout sparse-bitmask"),
        ("gptq", {"transform_config": ROTATED}, ".* with transforms of activations"),
        ("modelopt-fp8", {"quant_algo": "nvfp4_awq"}, "ModelOpt NVFP4_AWQ"),
        ("modelopt-fp8", {"quantized_layers": MIXED}, "ModelOpt W4A16_AWQ"),
    ],
)
def test_an_unread_config_is_refused_by_name(name, config, message, tmp_path):
    with pytest.raises(PacelineError, match=f"is for {message}, which Paceline cannot read"):
        opened(edited(MADE / name, tmp_path, stated(name, **config)))


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("gptq", {"weight.absmax": torch.ones(1)}, "holds bitsandbytes weights"),
        ("gptq", {"biases": torch.ones(1)}, "holds MLX weights"),
        ("gptq", {"trellis": words(1)}, "holds EXL3 weights"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(128)}, "holds ModelOpt AWQ"),
        ("gptq", {"qweight": words(16, 64)}, "holds AWQ or GPTQ weights, but"),
        ("autogptq-8", {"qzeros": words(4, 6)}, "holds GPTQ weights with 3 bits"),
        ("autogptq-8", {"qzeros": ABSENT}, f"lacks the tensor {DOWN}.qzeros"),
        ("autogptq-8", {"scales": ABSENT}, f"lacks the tensor {DOWN}.scales"),
        ("autogptq-8", {"g_idx": words(128) + 4}, "names groups other than the 4"),
        ("autoawq", {"qweight": words(16, 64)}, r"qweight has shape \[16, 64\]"),
        ("autoawq", {"qweight": words(0, 8)}, "has 0 inputs"),
        ("autoawq", {"qzeros": torch.ones(4, 8)}, "qzeros is of type F32, and not I32"),
        ("gptq", {"weight_scale": torch.ones(64, 3)}, "which 3 groups do not divide"),
        ("gptq", {"weight_shape": torch.tensor([64, 1000])}, "weight_packed has shape"),
        ("awq", {"weight_zero_point": ABSENT}, f"lacks the tensor {DOWN}.weight_zero_point"),
        ("nvfp4", {"weight_global_scale": ABSENT}, "lacks the tensor .*weight_global_scale"),
        ("qwen-fp8", {"weight_scale_inv": torch.ones(3, 3)}, "weight_scale_inv has shape"),
        ("w8a8", {"weight_scale": ABSENT}, "is of type I8, but must hold"),
    ],
)
def test_unread_or_damaged_tensors_are_refused(name, tensors, message, tmp_path):
    tensors = {f"{DOWN}.{part}": tensor for part, tensor in tensors.items()}
    with pytest.raises(PacelineError, match=message):
        opened(edited(MADE / name, tmp_path, {}, tensors))


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({"modules_to_not_convert": ["self_attn", "mlp.gate"]}, "gate up down"),
        ({"modules_to_not_convert": ["model.layers.*.mlp*"]}, "q k v o"),
        ({"modules_to_not_convert": ["re:.*[qkv]_proj$"]}, "o gate up down"),
        ({"dynamic": {"-:.*attn.*": {}}}, "gate up down"),
    ],
)
def test_a_plan_leaves_out_what_the_config_does(changes, left, tmp_path):
    edited(MADE / "autogptq-8", tmp_path, stated("autogptq-8", **changes))
    found = [name.split(".")[-2] for name in types(planned(tmp_path / "a model"))]
    assert found == [f"{part}_proj" for part in left.split()]
