"""The drafter that a user gets without naming one, and vLLM's way to name one."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from paceline import LLM, PacelineError, SamplingParams, Settings
from paceline.cli import app
from paceline.config import read_settings
from paceline.frontend.preflight import resolve_models
from paceline.loading import capacity, choices, engines, models
from paceline.loading.choices import drafter_choices
from paceline.loading.known import PAIRS, Pair, known_pair
from paceline_workers.checkpoints.targets import read_target_config
from paceline_workers.checkpoints.targets.shapes_only import PUBLISHED
from paceline_workers.drafter.guesses import NO_GUESSES, Text
from tests.cluster.loading.test_plan import plan, write_pair
from tests.support import DSPARK, GOLDEN, GREEDY, PROMPT, TARGETS, TINY, edited, tiny_target

QWEN = PUBLISHED["Qwen3-8B"] | {"eos_token_id": 151645}
LLAMA = QWEN | {"model_type": "llama", "vocab_size": 128256, "eos_token_id": [128001, 128009]}
LLAMA |= {"num_hidden_layers": 32, "rope_theta": 5e5, "max_position_embeddings": 131072}
SMOL = QWEN | {"model_type": "llama", "vocab_size": 49152, "eos_token_id": 2, "rope_theta": 1e5}
SMOL_135M = SMOL | {"num_hidden_layers": 30, "hidden_size": 576}
SMOL_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3}
DFLASH, SIBLING = "z-lab/Qwen3-8B-DFlash-b16", "Qwen/Qwen3-0.6B+lookup"
PACKAGED = "packaged:smollm2-135m-instruct.gguf+lookup"


def described(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return read_target_config(folder)


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("Qwen3-8B", QWEN, [DFLASH, SIBLING]),
        ("qwen3_8b-FP8-dynamic", QWEN, [DFLASH, SIBLING]),
        ("current", QWEN, [DFLASH, SIBLING]),
        ("current.gguf", QWEN, [DFLASH, SIBLING]),
        ("my-8b", QWEN, [DFLASH, SIBLING]),
        ("models--Qwen--Qwen3-8B-AWQ/snapshots/12fd", QWEN, [DFLASH, SIBLING]),
        ("models--acme--Tuned-Qwen3-8B/snapshots/12fd", QWEN, [SIBLING]),
        ("Qwen3-8B-abliterated", QWEN, [SIBLING]),
        ("Qwen3-8B-Base", QWEN | {"eos_token_id": 151643}, []),
        ("current", QWEN | {"eos_token_id": 151643}, []),
        ("current", QWEN | {"hidden_size": 2560, "rope_theta": 5e6}, [SIBLING]),
        ("Qwen3-0.6B", QWEN | {"hidden_size": 1024}, []),
        ("current", SMOL_135M, [PACKAGED]),
        ("smollm2-135m", SMOL_135M, [PACKAGED]),
        ("SmolLM2-135M", SMOL_135M | {"eos_token_id": 0}, []),
        ("current", SMOL_135M | {"rope_theta": 1e4}, []),
        ("current", SMOL | {"hidden_size": 2048}, ["HuggingFaceTB/SmolLM2-135M-Instruct+lookup"]),
        ("SmolLM2-360M-Instruct", SMOL | {"hidden_size": 960}, []),
        (
            "Meta-Llama-3.1-8B-Instruct-quantized.w4a16",
            LLAMA,
            [PAIRS[-3].drafter, "meta-llama/Llama-3.2-1B-Instruct+lookup"],
        ),
        (
            "current",
            LLAMA | {"max_position_embeddings": 8192},
            ["meta-llama/Llama-3.2-1B-Instruct+lookup"],
        ),
        ("Llama-3.1-8B", LLAMA | {"eos_token_id": 128001}, []),
        ("Qwen3.5-27B", PUBLISHED["Qwen3.6-27B"], ["z-lab/Qwen3.5-27B-DFlash"]),
        ("Qwen3.6-27B-NVFP4", PUBLISHED["Qwen3.6-27B"], ["z-lab/Qwen3.6-27B-DFlash"]),
        ("Qwen3.5-27B-Base", PUBLISHED["Qwen3.6-27B"], []),
        ("current", PUBLISHED["Qwen3.6-27B"], []),
    ],
)
def test_the_choices_for_a_folder(tmp_path, name, config, expected):
    target = described(tmp_path / name, config)
    found = drafter_choices(None, str(target.source), target)
    assert list(map(str, found)) == [*expected, "lookup"]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.model)
def test_every_known_model_by_its_hub_ids(pair):
    owner, name = pair.model.split("/")
    for ref in (
        *(pair.model, pair.model.lower(), f"{pair.model}-FP8", f"{pair.model}-GPTQ-Int4"),
        f"unsloth/{name}-GGUF:UD-Q4_K_XL",
        f"bartowski/{owner.replace('meta-llama', 'Meta')}_{name}-GGUF:Q8_0",
    ):
        assert known_pair(ref, tiny_target().config) == pair


@pytest.mark.parametrize(
    ("file", "stated", "matches"),
    [
        ("Qwen3.6-27B-UD-IQ4_NL.gguf", "", True),
        ("qwen3.6-27b.Q4_K_M-00001-of-00002.gguf", "", True),
        ("Qwen3.6-27B-MTP-GGUF/model.gguf", "", True),
        ("sha256-3b9a.gguf", "Qwen3.6 27B", True),
        ("sha256-3b9a", "Qwen3.6 27B", True),
        ("Qwen3.6-27B-GGUF/Tuned-27B.gguf", "Qwen3.6 27B", False),
    ],
)
def test_the_names_of_a_gguf_file(tmp_path, file, stated, matches):
    (path := tmp_path / file).parent.mkdir(exist_ok=True)
    source = GOLDEN / "gguf/llamacpp_dflash.gguf"  # Only its name is read.
    shutil.move(edited(source, tmp_path, {"general.name": stated or "Model"}), path)
    pair = known_pair(str(path), replace(tiny_target().config, source=path))
    assert (pair and pair.model) == ("Qwen/Qwen3.6-27B" if matches else None)


def test_default_takes_the_sources_that_follow_it(tmp_path):
    target = described(tmp_path / "a", QWEN)
    found = drafter_choices("default+replies", "Qwen/Qwen3-8B", target)
    assert list(map(str, found)) == [
        f"{name}+replies" for name in (DFLASH, "Qwen/Qwen3-0.6B", "lookup")
    ]


@pytest.mark.parametrize(
    ("ref", "options"),
    [
        *(
            (ref, {"enable_thinking": False})
            for ref in ("Qwen/Qwen3-8B", "qwen/qwen3-8b", "Qwen/Qwen3-8B-FP8", "Qwen3-4B-Q8_0")
        ),
        *((ref, {}) for ref in ("Qwen/Qwen3-14B", "Qwen/Qwen3-4B-Thinking-2507")),
    ],
)
@pytest.mark.parametrize("drafter", [None, "none"])
def test_thinking_follows_the_model_and_not_its_name_or_drafter(monkeypatch, ref, options, drafter):
    monkeypatch.setattr(models, "open_target", lambda ref: tiny_target())
    monkeypatch.setattr(models.Models, "open_drafter", lambda *_: None)
    assert resolve_models(Settings(model=ref, drafter=drafter)).template_options == options


@pytest.fixture
def offer(monkeypatch, caplog):
    """Gives every model this known drafter and this sibling."""
    caplog.set_level(logging.INFO, "paceline")

    def give(drafter, sibling=None):
        monkeypatch.setattr(choices, "known_pair", lambda *_: Pair("its/id", drafter))
        monkeypatch.setattr(choices, "small_sibling", lambda *_: sibling)

    return give


def test_an_unnamed_drafter_that_is_absent_or_unsound_gives_way(offer, tmp_path, caplog):
    unsound, absent = edited(DSPARK, tmp_path, {"hidden_size": 128}), str(tmp_path / "absent")
    offer(absent, DSPARK)
    chosen = resolve_models(Settings(model=TINY))
    assert (chosen.drafter, chosen.taps) == (DSPARK, (1, 3, 4))
    assert f"Going on without the drafter {absent}: " in caplog.text
    assert "(a small model of the same family). --drafter names another" in caplog.text

    offer(unsound, absent)
    chosen = resolve_models(Settings(model=TINY, drafter="default+replies"))
    assert (chosen.drafter, chosen.sources, chosen.taps) == (None, ("lookup", "replies"), ())
    assert "width is 128" in caplog.text
    for values in ({"drafter": unsound}, {"drafter_block_size": 4}):
        with pytest.raises(PacelineError, match="width is 128"):
            resolve_models(Settings(model=TINY, **values))


def test_a_model_s_own_head_comes_after_its_known_drafter(offer):
    qwen = str(TARGETS / "qwen35moe" / "hf")
    config = {"method": "qwen3_next_mtp", "model": qwen}
    assert resolve_models(Settings(model=qwen, speculative_config=config)).drafter == "mtp"
    offer(DSPARK, TINY)
    chosen = resolve_models(Settings(model=qwen))
    assert [chosen.drafter, *map(str, chosen.fallbacks)] == ["mtp", f"{TINY}+lookup", "lookup"]


def test_an_unnamed_drafter_gives_way_to_learning(offer, monkeypatch, tmp_path):
    offer(DSPARK, TINY)
    settings = Settings(model=TINY, learn=str(tmp_path), max_model_len=16, dtype="float32")
    chosen = resolve_models(settings)
    monkeypatch.setattr(capacity, "host_bytes", lambda: 1_500_000)
    target, drafter = engines.load_colocated(settings, chosen, gpu_share=0)
    assert (chosen.drafter, drafter.proposer) == (TINY, None)
    assert target.model.taps == chosen.taps != ()


def test_an_unnamed_drafter_gives_way_on_a_small_host(offer, monkeypatch, caplog):
    offer(DSPARK)
    settings = Settings(model=TINY, max_model_len=16, dtype="float32")
    chosen = resolve_models(settings)
    assert engines.load_drafter(settings, chosen, gpu_share=0).proposer
    monkeypatch.setattr(capacity, "host_bytes", lambda: 1_500_000)
    target, drafter = engines.load_colocated(settings, chosen, gpu_share=0)
    assert (target.model.taps, drafter.proposer) == ((), None)
    assert engines.load_drafter(settings, chosen, gpu_share=0).proposer is None
    assert caplog.text.count("with it the weights take") == 2


def test_an_unnamed_drafter_gives_way_on_a_node_that_lacks_it(offer, tmp_path, caplog):
    offer(copy := str(shutil.copytree(DSPARK, tmp_path / "drafter")))
    settings = Settings(model=TINY, max_model_len=16, dtype="float32")
    chosen, named = (
        resolve_models(settings.model_copy(update={"drafter": d})) for d in (None, copy)
    )
    shutil.rmtree(copy)
    target, drafter = engines.load_colocated(settings, chosen, gpu_share=0)
    assert (target.model.taps, drafter.proposer) == ((), None)
    assert engines.load_drafter(settings, chosen, gpu_share=0).proposer is None
    assert caplog.text.count(f"Going on without the drafter {copy}") == 2
    for load in (engines.load_colocated, engines.load_drafter):
        with pytest.raises(PacelineError, match="not an existing file"):
            load(settings, named, gpu_share=0)


def test_a_small_model_is_planned_beside_a_config_alone():
    found = plan(f"{TINY}/config.json", "--drafter", TINY, "--gpu-memory", 24)
    assert "the drafter's weights" in found["card_bytes"]


def test_an_unnamed_drafter_gives_way_on_a_small_card(offer, tmp_path, caplog):
    target, drafter = write_pair(tmp_path, "Qwen3-8B")
    offer(drafter)
    assert not plan(target, "--gpu-memory", 10)["fits"]
    assert not plan(target, "--gpu-memory", 18.5, "--drafter", drafter)["fits"]
    assert "Going on without" not in caplog.text
    assert plan(target, "--gpu-memory", 18.5) == plan(
        target, "--gpu-memory", 18.5, "--drafter", "lookup"
    )
    assert "Going on without" in caplog.text
    assert "the drafter's weights" in plan(target, "--gpu-memory", 24)["card_bytes"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"method": "dspark", "model": DSPARK, "num_speculative_tokens": 7}, (DSPARK, ())),
        ({"model": DSPARK, "method": None, "draft_tensor_parallel_size": 1}, (DSPARK, ())),
        ({"method": "draft_model", "model": TINY}, (TINY, ())),
        ({"model": "[ngram]"}, (None, ("lookup",))),
        ({"method": "suffix"}, (None, ("lookup", "replies"))),
        ({"method": "suffix", "suffix_decoding_max_cached_requests": 0}, (None, ("lookup",))),
    ],
)
def test_speculative_config(config, expected):
    for given in (config, json.dumps(config)):
        chosen = resolve_models(read_settings({"model": TINY, "speculative_config": given}))
        assert (chosen.drafter, chosen.sources) == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{method: ngram}", "Invalid JSON"),
        ("", "Invalid JSON"),
        ("[]", "a JSON object"),
        ({}, "needs a model"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "medusa", "model": "a/b"}, "'medusa' is not one of"),
        ({"method": "ngram", "model": "a/b"}, "takes no model"),
        ({"method": "ngram", "model": ["a"]}, "model: Input should be a valid string"),
        ({"method": "eagle3", "model": DSPARK}, "method is eagle3, but .* dspark"),
        ({"method": "mtp", "model": f"{TINY}/"}, "small model. Leave the model out"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "is above"),
        ({"model": DSPARK, "prompt_lookup_max": 2}, "prompt_lookup_max needs the method ngram"),
        ({"method": "suffix", "suffix_decoding_min_token_prob": 0.1}, "prob: .*not supported"),
        ({"model": DSPARK, "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size"),
    ],
)
def test_refused_speculative_configs(config, cause):
    with pytest.raises(PacelineError, match=f"speculative_config.*{cause}"):
        resolve_models(read_settings({"model": TINY, "speculative_config": config}))


def test_speculative_config_excludes_drafter():
    with pytest.raises(PacelineError, match="give one"):
        read_settings({"drafter": "none", "speculative_config": {"method": "ngram"}})


def test_the_bounds_of_a_match_reach_the_sources():
    def source(**config):
        settings = read_settings({"model": TINY, "speculative_config": config})
        return resolve_models(settings).open_sources(settings)[-1]

    lookup = source(method="ngram", prompt_lookup_min=2, prompt_lookup_max=3)
    assert lookup.start(Text([1, 2, 3, 4, 5, 4, 6, 1, 2, 3, 4])).matches(()) == {5: 3}
    assert lookup.start(Text([1, 2, 3, 2])).matches(()) == {}
    store = source(method="suffix", suffix_decoding_corpus_tokens=4)
    store.remember([1, 2, 3, 4, 5, 6, 7], "")
    guesses = [store.start(Text([token])).guesses((), 0, NO_GUESSES).tokens for token in (1, 6)]
    assert guesses == [[], [7]]


def test_num_speculative_tokens_bounds_a_round_unless_the_request_has_a_budget():
    with LLM(TINY, speculative_config={"model": DSPARK, "num_speculative_tokens": 2}) as llm:
        for asked, most in (({"mode": "chain"}, 2), ({"mode": "chain", "budget": 5}, 5), ({}, 2)):
            params = SamplingParams(temperature=0, speculation=asked | {"trace": True})
            (output,) = llm.generate(PROMPT, params)
            longest = max(len(each["tokens"]) for each in output.speculation["trace"])
            assert longest == most or (not asked and longest < most)
            assert output.outputs[0].token_ids == GREEDY[:16]


def test_the_flag_reaches_a_config_file():
    printed = CliRunner().invoke(app, ["config", "--speculative-config", '{"method": "ngram"}'])
    assert """speculative_config: '{"method": "ngram"}'""" in printed.stdout
