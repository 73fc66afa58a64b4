"""JetSpec's causal block, against the equations written out in torch."""

import json

import pytest
import torch
from safetensors.torch import load_file

from paceline_workers.checkpoints.drafters import describe_drafter, open_drafter
from paceline_workers.checkpoints.drafters.writer import write_gguf
from paceline_workers.checkpoints.formats import absent
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.targets.folder import read_config
from paceline_workers.drafter.proposer import Context
from paceline_workers.link.messages import Ask
from tests.support import GOLDEN, ROOT, block_drafter, edited, tiny_target, wanted
from tests.workers.goldens import close

ZLAB = GOLDEN / "drafters" / "zlab_dflash"
EXPECTED = load_file(ZLAB / "expected.safetensors")
STEPS = json.loads((ZLAB / "expected.json").read_text())["steps"]
CONFIGS = ROOT.parent / "shared" / "outside" / "configs"


def plain_logits(features, anchor, causal):
    """One pass with no cache: 8 rows, 4 heads of 32 over one key head, two layers."""
    w = {name: each.float() for name, each in load_file(ZLAB / "model.safetensors").items()}
    target = {k: each.float() for k, each in load_file(GOLDEN / "target/model.safetensors").items()}
    positions = torch.arange(len(features) + 8)
    angles = positions[:, None, None] * 1e4 ** -(torch.arange(16) / 16)

    def norm(x, name):
        return w[f"{name}.weight"] * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def times(x, name):
        return x @ w[f"{name}.weight"].T

    def heads(x, name):
        a, b = norm(times(x, f"{name}_proj").view(len(x), -1, 32), f"{name}_norm").chunk(2, -1)
        cos, sin = angles[-len(x) :].cos(), angles[-len(x) :].sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    context = norm(times(features, "fc"), "hidden_norm")
    x = target["model.embed_tokens.weight"][[anchor, *[259] * 7]]
    hidden = (positions > positions[-8:, None, None]) & causal
    for layer in ("layers.0", "layers.1"):
        rows, at = norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        both = torch.cat([context, rows])
        scores = heads(rows, f"{at}.q") @ heads(both, f"{at}.k")[:, 0].T / 32**0.5
        mixed = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ times(both, f"{at}.v_proj")
        x = x + times(mixed.flatten(1), f"{at}.o_proj")
        rows = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (times(rows, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + times(torch.nn.functional.silu(gate) * up, f"{layer}.mlp.down_proj")
    return norm(x, "norm")[1:] @ target.get("lm_head.weight", target["model.embed_tokens.weight"]).T


def test_without_its_mask_the_reference_gives_dflash_s_numbers():
    given = EXPECTED["features"][: STEPS[0]["start"]], STEPS[0]["anchor"]
    close(plain_logits(*given, causal=False), EXPECTED["step0.base_logits"])
    assert (plain_logits(*given, causal=True) - EXPECTED["step0.base_logits"]).abs().max() > 0.05


@pytest.mark.parametrize("converted", [False, True])
def test_a_causal_block_round_after_round(tmp_path, converted):
    path = edited(ZLAB, tmp_path, {"dflash_config": {"causal_head": True}})
    if converted:
        write_gguf(tmp_path / "out.gguf", open_drafter(path, tiny_target().config), "", "bf16")
    drafter, context = block_drafter(tmp_path / "out.gguf" if converted else path), Context()
    for step in STEPS:
        features, anchor = EXPECTED["features"][: step["start"]], step["anchor"]
        ask = Ask(False, 99, 99, (), 0, 0)
        (block,) = drafter.propose(
            [wanted(drafter, features[context.length :], anchor, ask, context)]
        )
        logits = [block.node((0,) * depth).base_logits[0] for depth in range(7)]
        close(torch.stack(logits), plain_logits(features, anchor, causal=True))


@pytest.mark.skipif(not CONFIGS.exists(), reason="published configs are not in the repository")
@pytest.mark.parametrize(
    ("drafter", "target", "causal_layers"),
    [
        ("JetSpec--jetspec-qwen3-8b", "Qwen3-8B", 5),
        ("SpecForge--qwen3-8b-dflash", "Qwen3-8B", 0),
        ("SpecForge--qwen3-8b-domino", "Qwen3-8B", 0),
        ("SpecForge--qwen3-8b-dspark", "Qwen3-8B", 0),
        ("SpecForge--qwen3.6-27b-dflash", "Qwen3.6-27B", 4),
        ("z-lab--Qwen3.8-27B-DFlash2", "Qwen3.6-27B", 0),
    ],
)
def test_published_configs(drafter, target, causal_layers):
    model = read_config(CONFIGS / f"Qwen--{target}.json")
    config = describe_drafter(CONFIGS / f"{drafter}.json", model, Overrides(), absent).config
    assert sum(layer.causal for layer in config.stack.attentions) == causal_layers
