"""`paceline plan`, and that a load takes what it says."""

import gc
import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

from paceline import PacelineError, Settings
from paceline.cli import app
from paceline.loading import capacity, engines
from paceline.loading.backends import Card
from paceline.loading.described import describe_models
from paceline.loading.planning import Setup
from paceline_kernels.layout import Segment, Shape, chain
from paceline_workers.checkpoints.drafters import Overrides, describe_drafter, open_drafter
from paceline_workers.checkpoints.formats import absent
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.targets.shapes_only import PUBLISHED
from paceline_workers.requests import Sampling
from paceline_workers.target.verifier import Job
from tests.cluster.allocations import Allocations
from tests.support import DSPARK, GOLDEN, ROOT, TARGETS, TINY, tiny_target

GIB = 2**30
OUTSIDE = ROOT.parent / "shared" / "outside" / "configs"


def plan(*options):
    result = CliRunner().invoke(app, ["plan", *map(str, options), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def write_pair(folder, name, drafter=None, **changes):
    """A published target, and a drafter of the shape that z-lab gives it."""
    target = PUBLISHED[name] | changes
    layers = min(5, target["num_hidden_layers"])
    shared = ("vocab_size", "hidden_size", "max_position_embeddings", "rope_theta")
    keys = {key: target[key] for key in shared} | {
        "architectures": ["DFlashDraftModel"],
        "intermediate_size": target.get("intermediate_size", 6144),
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mask_token_id": 1,
        "target_layer_ids": list(range(layers)),
    }
    for part, values in (("target", target), ("drafter", keys | (drafter or {}))):
        (folder / part).mkdir()
        (folder / part / "config.json").write_text(json.dumps(values))
    return str(folder / "target"), str(folder / "drafter")


@pytest.mark.parametrize(
    ("name", "weights", "size"), [("Qwen3-8B", "BF16", 16.38e9), ("Qwen3.6-27B", "q4_k_m", 16.6e9)]
)
def test_a_target_and_its_drafter_fit_24_gib(tmp_path, name, weights, size):
    target, drafter = write_pair(tmp_path, name)
    made = plan(target, "--drafter", drafter, "--weights", weights, "--gpu-memory", 24)
    assert (made["fits"], made["placement"]) == (True, "colocated")
    assert made["cache_tokens"] >= made["max_model_len"] >= 16_384
    assert made["weight_bytes"] == pytest.approx(size, rel=3e-3)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_an_8_bit_cache_holds_nearly_twice_the_tokens(tmp_path, dtype):
    target, drafter = write_pair(tmp_path, "Qwen3-8B")
    wide, narrow = (
        plan(target, "--drafter", drafter, "--kv-cache-dtype", each)["cache_tokens"]
        for each in ("auto", dtype)
    )
    assert narrow / wide == pytest.approx(256 / 132, rel=0.01)


def test_each_remedy_for_a_model_that_does_not_fit_is_true(tmp_path):
    target, drafter = write_pair(tmp_path, "Qwen3.6-27B")
    asked = target, "--drafter", drafter, "--gpus", 1, "--gpu-memory", 24
    made = plan(*asked)
    assert (made["fits"], made["cache_tokens"]) == (False, 0)
    assert {"--weights Q4_K_M", "--gpus 4 --tensor-parallel-size 4"} <= made["would_fit"].keys()
    for options, tokens in made["would_fit"].items():
        other = plan(*asked, *options.split())
        assert (other["fits"], other["cache_tokens"]) == (True, tokens)
        assert options in made["message"]


def test_four_bits_are_planned_at_their_stored_size(tmp_path):
    made = plan(write_pair(tmp_path, "Qwen3-8B")[0], "--weights", "Q4_0", "--gpu-memory", 24)
    assert made["weight_types"] == {"Q4_0": "Q4_0", "Q6_K": "Q6_K"}
    assert made["weight_bytes"] == pytest.approx(4.77e9, rel=0.01)


@pytest.mark.parametrize(
    ("weights", "held", "size"),
    [("awq", "INT4_G128", 6.18e9), ("FP8", "FP8_G128", 9.65e9), ("NVFP4", "NVFP4_SCALED", 6.44e9)],
)
def test_quantised_safetensors_keep_16_bit_tables(tmp_path, weights, held, size):
    made = plan(write_pair(tmp_path, "Qwen3-8B")[0], "--weights", weights, "--drafter", "none")
    assert made["weight_types"] == {held: held, "BF16": "bfloat16"}
    assert made["weight_bytes"] == pytest.approx(size, rel=5e-3)


@pytest.mark.skipif(not OUTSIDE.exists(), reason="needs published configs, in ../shared")
@pytest.mark.parametrize(
    ("name", "held", "size"),
    [
        ("Qwen--Qwen3-30B-A3B-FP8", {"FP8_G128"}, 32.1e9),
        ("Qwen--Qwen3-32B-FP8-Static-PerTensor", {"FP8_G128"}, 35.3e9),
        ("nvidia--Qwen3.6-27B-NVFP4", {"FP8_G128", "NVFP4_SCALED"}, 20.47e9),
    ],
)
def test_published_quantisations_are_sized_from_their_configs(name, held, size):
    made = plan(OUTSIDE / f"{name}.json", "--drafter", "none", "--gpu-memory", 80)
    assert made["weight_types"] == {each: each for each in held} | {"BF16": "bfloat16"}
    assert made["weight_bytes"] == pytest.approx(size, rel=1e-2)


def test_a_small_model_is_planned_from_its_config_alone():
    whole, described = (plan(TINY, "--drafter", ref) for ref in (TINY, f"{TINY}/config.json"))
    assert described["card_bytes"] == whole["card_bytes"]


def test_split_is_recommended_where_a_drafter_crowds_out_the_cache(tmp_path):
    target, drafter = write_pair(tmp_path, "Qwen3-8B")
    options = target, "--drafter", drafter, "--gpus", 5, "--gpu", "h100", "--requests"
    roomy, crowded = plan(*options, 4), plan(*options, 100, "--gpu-memory", 21)
    # One round of four tokens or so takes 7.5 ms, most of it to read 18 GB of weights.
    assert 2000 < roomy["simulated"][0].pop("tokens_per_second") < 4000
    assert roomy["simulated"][0] == {"placement": "colocated", "targets": 5, "drafters": 0}
    assert "Simulated, not measured" in crowded["message"]
    assert crowded["simulated"][0]["placement"] == "split"
    assert not plan(*options, 1, "--prompt-tokens", 10**6)["simulated"]


def test_cards_and_ranks(tmp_path):
    target, drafter = write_pair(tmp_path, "Qwen3-8B")
    asked = target, "--drafter", drafter, "--gpu-memory", 24
    split = plan(*asked, "--gpus", 2, "--link-features", "taps")
    sharded = plan(*asked, "--tensor-parallel-size", 2)
    assert plan(*asked, "--gpus", 2)["placement"] == "split"
    assert (split["placement"], sharded["placement"], sharded["gpus"]) == ("split", "colocated", 2)
    assert sharded["weight_bytes"] == pytest.approx(split["weight_bytes"], rel=1e-3)
    # A rank has half the vocabulary, so the drafter needs an embedding of its own there too.
    own = "the drafter's weights"
    assert sharded["card_bytes"][own] == split["drafter_card_bytes"][own]
    assert split["drafter_card_bytes"][own] - plan(*asked)["card_bytes"][own] == 151_936 * 4096 * 2
    crowded = plan(*asked, "--placement", "split", "--max-model-len", 16_384)
    assert "--placement colocated" in crowded["would_fit"]


def test_a_round_reads_little_more_than_a_plain_step(tmp_path):
    """A colocated drafter reads all that it holds, and the target all but its embedding."""
    target, drafter = write_pair(tmp_path, "Qwen3-8B")
    held = plan(target, "--drafter", drafter)["card_bytes"]
    assert 1.1 < 1 + held["the drafter's weights"] / (held["weights"] - 151_936 * 4096 * 2) <= 1.13


DSPARK_KEYS = {"architectures": ["Qwen3DSparkModel"], "markov_rank": 256, "block_size": 7}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "weights", "drafter", "values"),
    [
        ("Qwen3-8B", {}, None, {}, {}),
        ("Qwen3-8B", {"tie_word_embeddings": True}, None, {}, {"drafter_quantization": "none"}),
        ("Qwen3-8B", {"tie_word_embeddings": True}, "Q4_0", DSPARK_KEYS, {"quantization": "q8_0"}),
        ("Qwen3.6-27B", {}, "Q4_K_M", {}, {}),
        ("Qwen3.6-35B-A3B", {}, "Q5_K_M", {}, {}),
    ],
)
def test_a_load_takes_what_was_planned(tmp_path, name, changes, weights, drafter, values):
    pytest.importorskip("triton", reason="Triton is only installed on Linux")
    target, drafter = write_pair(tmp_path, name, drafter, num_hidden_layers=4, **changes)
    settings = Settings(model=target, drafter=drafter, max_num_seqs=4, **values)
    models = describe_models(settings, weights)
    made = Setup(settings, models, 1, 12 * GIB).plan()
    with Allocations() as memory:
        loaded = engines.load_colocated(settings, models, card=Card(12 * GIB))
    gc.collect()
    model, held = loaded[0].model, made.card_bytes
    assert (model.pages * 16, model.positions) == (made.cache_tokens, made.max_model_len)
    lasting = held["weights"] + held["the drafter's weights"] + held["the cache"]
    assert 0 <= memory.live - lasting < 64 * 2**20  # The steps' buffers.


@pytest.mark.parametrize(
    ("name", "weights", "drafter", "rows", "deterministic"),
    [
        ("Qwen3-8B", None, {}, 256, False),
        ("Qwen3.6-27B", "Q4_K_M", DSPARK_KEYS, 64, False),
        ("Qwen3.6-35B-A3B", "Q4_K_M", {}, 128, False),
        ("Qwen3.6-35B-A3B", "Q4_K_M", {}, 64, True),
    ],
)
def test_the_largest_steps_stay_within_their_estimates(
    monkeypatch, tmp_path, name, weights, drafter, rows, deterministic
):
    triton = pytest.importorskip("triton", reason="Triton is only installed on Linux")
    for kind in (triton.JITFunction, triton.runtime.interpreter.InterpretedFunction):
        monkeypatch.setattr(kind, "run", lambda *_, **__: None)
    monkeypatch.setattr(capacity, "GRAPH_ROWS", [rows])
    target, drafter = write_pair(tmp_path, name, drafter, num_hidden_layers=4)
    settings = Settings(
        model=target,
        drafter=drafter,
        max_model_len=4096,
        max_num_seqs=4,
        deterministic=deterministic,
    )
    models = describe_models(settings, weights)
    planned = Setup(settings, models, 1, 24 * GIB).plan().card_bytes
    engine, drafting = engines.load_colocated(settings, models, card=Card(24 * GIB))
    verifier, blocks = engine.verifier, drafting.proposer
    trees = [Segment(range(17), 1, chain(256))] * (engine.model.memory.max_drafts // 256)
    segments = [*trees, Segment(range(128), 0, chain(2048), settled=True)]
    jobs = [Job([0] * len(each.parents), each, Sampling()) for each in segments]
    steps = {
        "a step": lambda: verifier._launch(jobs),
        "graphs": lambda: verifier._replay([], verifier.shapes[0]),
        "the drafter's step": lambda: blocks._pass([], *blocks.shapes[0]),
    }
    for use, step in steps.items():
        with Allocations() as memory, torch.inference_mode():
            step()
        assert planned[use] / 4 < memory.peak <= planned[use], use


EAGLE3_KEYS = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 32_000,
    "target_layer_ids": None,
}


@pytest.mark.parametrize(
    ("name", "weights", "kind"),
    [
        ("Qwen3-8B", None, "eagle3"),
        ("Qwen3.6-27B", "Q4_K_M", "mtp"),
        ("Qwen3.6-35B-A3B", "FP8", "mtp"),
    ],
)
def test_a_stepwise_drafter_takes_what_was_planned(monkeypatch, tmp_path, name, weights, kind):
    triton = pytest.importorskip("triton", reason="Triton is only installed on Linux")
    for each in (triton.JITFunction, triton.runtime.interpreter.InterpretedFunction):
        monkeypatch.setattr(each, "run", lambda *_, **__: None)
    layers = {"num_hidden_layers": 4, "mtp_num_hidden_layers": 1}
    target, eagle3 = write_pair(tmp_path, name, EAGLE3_KEYS, **layers)
    drafter = eagle3 if kind == "eagle3" else kind
    settings = Settings(model=target, drafter=drafter, max_model_len=4096, max_num_seqs=4)
    models = describe_models(settings, weights)
    planned = Setup(settings, models, 1, 24 * GIB).plan().card_bytes
    with Allocations() as memory:
        _engine, drafting = engines.load_colocated(settings, models, card=Card(24 * GIB))
    gc.collect()
    lasting = planned["weights"] + planned["the drafter's weights"] + planned["the cache"]
    assert 0 <= memory.live - lasting < 64 * 2**20  # The steps' buffers.

    passes, model = drafting.proposer._passes, drafting.proposer.model
    with Allocations() as memory, torch.inference_mode():
        prompt = model.project(torch.empty(2048, model.feature_width, device="meta").bfloat16())
        passes._step([], [], Shape(passes.max_rows, 1, passes.max_rows), prompt[:1])
        passes._rank([], passes.max_rows)
    assert planned["the drafter's step"] / 4 < memory.peak <= planned["the drafter's step"]


@pytest.mark.parametrize("folder", sorted((GOLDEN / "drafters").glob("*/config.json")))
def test_a_drafter_s_config_describes_its_tensors(folder):
    target = tiny_target().config
    real = open_drafter(str(folder.parent), target)
    described = describe_drafter(folder, target, Overrides(), absent)
    assert described.config == real.config
    ours, theirs = (
        {name: stored.shape for name, stored in each.weights.stored.items()}
        for each in (described, real)
    )
    if folder.parent.name == "speculators_dspark_legacy":  # Its config does not show this copy.
        del theirs["embed_tokens.weight"]
    assert ours == theirs


def test_the_mix_of_q4_k_m_is_llama_cpp_s():
    path = str(TARGETS / "qwen35-q4km")
    real, described = (
        {name: stored.type for name, stored in checkpoint.weights.stored.items()}
        for checkpoint in (
            open_target(path),
            describe_models(Settings(model=path), "Q4_K_M").open_target(),
        )
    )
    assert described == real


def test_a_config_alone_gives_the_same_plan_as_the_whole_model(tmp_path):
    bare = [
        shutil.copy(f"{each}/config.json", tmp_path / f"{index}.json")
        for index, each in enumerate((TINY, DSPARK))
    ]
    bare[0].write_bytes(bare[0].read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert plan(bare[0], "--drafter", bare[1], "--weights", "F32") == plan(
        TINY, "--drafter", DSPARK
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([TINY, "--weights", "EXL2"], "'EXL2' is not a format of weights. Use one of BF16"),
        ([f"{TINY}/config.json", "--drafter", "mtp"], "has no MTP head"),
        ([TINY, "--gpu-memory", "nan"], "--gpu-memory is in GiB"),
        ([TINY, "--gpu-memory", 0], "--gpu-memory is in GiB"),
        ([TINY, "--gpu-memory", 24 * GIB], "--gpu-memory is in GiB"),
        ([TINY, "--gpus", 1, "--tensor-parallel-size", 2], "needs a GPU of its own"),
        ([f"{DSPARK}/config.json"], "is a drafter, not a target"),
        ([TARGETS / "llama/hf", "--drafter", f"{DSPARK}/config.json"], "was not made for"),
        ([TINY, "--requests", 4], "give the kind of card with --gpu"),
        ([TINY, "--gpu", "TPU"], "as one of L4"),
        ([TINY, "--acceptance", 0.5], "need --requests"),
        ([TINY, "--gpu", "L4", "--requests", 4, "--acceptance", "nan"], "between 0 and 1"),
        ([TINY, "--gpu", "L4", "--requests", 4], "there is no draft model"),
        ([ROOT / "README.md"], "is not valid JSON"),
        ([ROOT / "docs"], "cannot read .*config.json"),
        (["owner/model-GGUF:Q4_K_M"], "with --weights Q4_K_M"),
    ],
)
def test_mistakes(options, cause):
    with pytest.raises(PacelineError, match=cause):
        plan(*options)


@pytest.mark.skipif(not OUTSIDE.is_dir(), reason="needs published configs in ../shared/outside")
@pytest.mark.parametrize(
    ("target", "drafter", "options"),
    [
        ("Qwen--Qwen3-8B", "SpecForge--qwen3-8b-dflash", []),
        ("Qwen--Qwen3.6-27B", "SpecForge--qwen3.6-27b-dflash", ["--weights", "Q4_K_M"]),
    ],
)
def test_published_configs(target, drafter, options):
    pair = OUTSIDE / f"{target}.json", "--drafter", OUTSIDE / f"{drafter}.json"
    assert plan(*pair, *options, "--gpu-memory", 24)["cache_tokens"] >= 16_384


def test_deterministic_sums_are_planned_for(tmp_path):
    target, drafter = write_pair(tmp_path, "Qwen3-8B")
    asked = target, "--drafter", drafter, "--gpu-memory", 24
    assert 0 < plan(*asked, "--deterministic")["cache_tokens"] < plan(*asked)["cache_tokens"]
