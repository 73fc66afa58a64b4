"""Adapters that PEFT made give what transformers gives, whatever else is in their batch."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.loading.sizing import adapter_bytes
from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import Backend, Lora
from paceline_kernels.select import has_native_core
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.targets.lora import open_adapter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.errors import PacelineError
from paceline_workers.link.local import LocalLink
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Request
from tests import support
from tests.support import ADAPTED, LORA, PROMPT, TARGETS, TINY, backend, with_adapters

CPU = torch.device("cpu")
FAMILIES = sorted(path.parent.name for path in LORA.glob("*/expected.safetensors"))
FILES = [
    *(f"{family}/hf" for family in FAMILIES),
    *(f"{family}/{min((TARGETS / family).glob('*.gguf')).name}" for family in FAMILIES),
]


def logits(model, tokens, *adapters):
    """Of the last two rows, for the same tokens with each adapter in one batch."""
    rows = chain(len(tokens))
    segments = [Segment([2 * i, 2 * i + 1], 0, rows, i, True, n) for i, n in enumerate(adapters)]
    residual, _ = model.forward(tokens.repeat(len(adapters)), Layout(segments, CPU))
    return model.logits(residual).unflatten(0, (len(adapters), -1))[:, -2:]


@pytest.mark.parametrize("name", FILES)
def test_every_family_and_format_matches_transformers(name):
    family = name.partition("/")[0]
    expected = load_file(LORA / family / "expected.safetensors")
    model = TargetModel(with_adapters(TARGETS / name, family), backend(), 20, 4, state_slots=2)
    base, adapted = logits(model, expected["input_ids"], 0, 1)
    torch.testing.assert_close(adapted, expected["logits"], atol=2e-4, rtol=0)
    assert (base - adapted).abs().max() > 0.02


@pytest.mark.parametrize("plan", [support.OFF, support.chain(5), support.tree(9)], ids=str)
@pytest.mark.parametrize("on", [backend(), Backend(CPU, torch.float32)], ids=["best", "reference"])
def test_two_adapters_and_the_base_model_in_one_batch(plan, on):
    engine = support.target_engine(target=with_adapters(TINY, "all", "some"), on=on, chunk_rows=40)
    link = LocalLink(support.drafter_engine(lookup=True))
    for name, tokens in ADAPTED.items():
        engine.add(
            Request(name, PROMPT, len(tokens), adapter=name.removeprefix("base")), plan, link
        )
    commits = support.finish(engine)
    assert {name: support.tokens_of(each) for name, each in commits.items()} == ADAPTED
    for each in commits.values():
        assert any(one.tokens for one in support.rounds_of(each)) == bool(plan.budget)


@pytest.mark.skipif(not has_native_core(), reason="only the native core fixes the order of sums")
@pytest.mark.parametrize(
    ("target", "names"), [(TINY, ["all", "some"]), (TARGETS / "llama/hf", ["llama"])]
)
def test_over_quantised_weights_a_row_does_not_depend_on_its_batch(target, names, monkeypatch):
    tokens, on = torch.arange(10, 29), backend(quantized=True)
    model = TargetModel(with_adapters(target, *names), on, 64, 8)
    numbers = [1, 0, len(names), 1]
    together = logits(model, tokens, *numbers)
    assert torch.equal(together, torch.cat([logits(model, tokens, each) for each in numbers]))
    exact = logits(TargetModel(with_adapters(target, *names), backend(), 64, 8), tokens, 1, 0)
    assert (together[0] - exact[0]).norm() < 0.2 * (exact[1] - exact[0]).norm()
    monkeypatch.delattr(Lora, "__call__")  # The base model alone never reaches it.
    plain = logits(TargetModel(open_target(str(target)), on, 64, 8), tokens, 0)
    assert torch.equal(logits(model, tokens, 0), plain)
    assert torch.equal(together[1], plain[0])


def test_an_adapter_draws_only_on_its_own_earlier_replies():
    engine = support.target_engine((), target=with_adapters(TINY, "all"))
    link = LocalLink(DrafterEngine(None, ["replies"]))

    def drafted(adapter):
        request = Request("a", PROMPT, 32, adapter=adapter, output=ADAPTED["all"][:8])
        rounds = support.rounds_of(support.run(engine, request, support.chain(4), link))
        return rounds[0].tokens

    assert [bool(drafted(each)) for each in ("all", "all", "")] == [False, True, False]


def test_each_adapter_has_its_own_prefixes_in_the_target_and_the_drafter():
    target, drafter = with_adapters(TINY, "all", "some"), support.drafter_engine()
    engine = support.target_engine(target=target, max_cached=None)
    asked = [("", ""), ("all", ""), ("", "all="), ("some", ""), ("all", "x"), ("all", "")]
    for index, (adapter, salt) in enumerate(asked):
        request = Request("a", PROMPT * 3, 12, adapter=adapter, cache_salt=salt)
        warm = support.run(engine, request, support.tree(7), LocalLink(drafter))
        fresh = support.target_engine(target=target), LocalLink(support.drafter_engine())
        cold = support.run(fresh[0], request, support.tree(7), fresh[1])
        assert bool(warm[0].cached_tokens) == ((adapter, salt) in asked[:index])
        assert [replace(each, cached_tokens=0) for each in warm] == cold


@pytest.mark.parametrize("name", ["qwen3next", "gemma4small"])
def test_the_planned_size_is_what_is_held(name, monkeypatch):
    target, on, held = with_adapters(TARGETS / name / "hf", name), backend(), []
    monkeypatch.setattr(on, "lora", lambda factors: held.extend(factors[1]))
    TargetModel(target, on, 64, 4)
    assert adapter_bytes(target, on) == sum(each.nbytes for each in held)


def changed(folder, keys=(), tensors=()):
    shutil.copytree(LORA / "all", folder, dirs_exist_ok=True)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(keys)))
    stored = load_file(LORA / "all" / weights.name)
    save_file(stored | {f"base_model.model.{k}": v for k, v in dict(tensors).items()}, weights)
    return str(folder)


@pytest.mark.parametrize(
    ("keys", "tensor", "cause"),
    [
        ({"use_dora": True}, None, r"use_dora \(DoRA\)"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, None, "target_parameters"),
        ({"alora_invocation_tokens": [3]}, None, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({"peft_type": "IA3"}, None, "IA3"),
        ({"rank_pattern": {"(": 2}}, None, "rank_pattern"),
        ({"r": 8}, None, r"has shape \[4, 96\], but the configuration calls for \[8, 96\]"),
        ({}, "lm_head.lora_A.weight", "lm_head"),
        ({}, "model.embed_tokens.lora_embedding_A", "embed_tokens"),
        ({}, "model.layers.0.mlp.experts.3.up_proj.lora_A.weight", "not experts"),
        ({}, "model.layers.0.self_attn.q_proj.base_layer.bias", "base_layer.bias"),
        ({}, "model.layers.6.self_attn.q_proj.lora_A.weight", "layers.6.* does not have"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, keys, tensor, cause):
    ref = changed(tmp_path, keys, {tensor: torch.ones(4, 64)} if tensor else {})
    with pytest.raises(PacelineError, match=cause):
        open_adapter(ref, support.tiny_target().config)


@pytest.mark.parametrize("start", ["gaussian", "eva", "orthogonal", "mica", "nora"])
def test_a_start_that_leaves_the_base_alone_makes_no_difference(tmp_path, start):
    ref = changed(tmp_path, {"init_lora_weights": start})
    assert len(open_adapter(ref, support.tiny_target().config)) == 6 * 7


def test_a_diverged_adapter_is_refused(tmp_path):
    name = "model.layers.1.mlp.down_proj.lora_B.weight"
    target = with_adapters(TINY, changed(tmp_path, tensors={name: torch.ones(64, 4) / 0}))
    with pytest.raises(PacelineError, match=r"infinite weights for layers\.1\.mlp\.down_proj"):
        TargetModel(target, backend(), 64, 4)


def test_an_adapter_in_pytorch_s_own_file(tmp_path):
    shutil.copy(LORA / "all/adapter_config.json", tmp_path)
    torch.save(load_file(LORA / "all/adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    engine = support.target_engine(target=with_adapters(TINY, str(tmp_path)))
    commits = support.run(engine, Request("a", PROMPT, 32, adapter=str(tmp_path)))
    assert support.tokens_of(commits) == ADAPTED["all"]


@pytest.mark.parametrize(
    "name", ["vision_tower.q_proj.lora_A.weight", "layers.0.mlp.up_proj.lora_velora_embed"]
)
def test_what_the_text_model_does_not_read_is_left_out(tmp_path, name):
    ref = changed(tmp_path, tensors={f"model.{name}": torch.ones(4, 8)})
    assert len(open_adapter(ref, support.tiny_target().config)) == 6 * 7
