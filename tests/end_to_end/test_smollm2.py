"""The default model with its packaged drafter: drafts never change the text.

The inputs here are those that show faults that speculative servers are prone to.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from paceline_workers.link.local import LocalLink
from tests.cluster.harness import Server
from tests.support import SMOL, ReplayLink

pytestmark = pytest.mark.download

STORY = [{"role": "user", "content": "Write a short story about a clockmaker."}]
COUNT = "1, 2, 3, 4, 5, 6,"
DRAFTING = ["chain", "tree"]


@pytest.fixture(scope="module")
def exact():
    with Server(model=SMOL, dtype="float32") as server:
        yield server


@pytest.fixture(scope="module")
def quantized():
    with Server(model=SMOL, max_model_len=256) as server:
        yield server


def token_ids(server, prompt, mode, budget=None, **fields):
    body = {"prompt": prompt, "temperature": 0, "return_token_ids": True} | fields
    reply = server.http.post(
        "/v1/completions", json=body | {"speculation": {"mode": mode, "budget": budget}}
    ).json()
    assert mode == "off" or reply["speculation"]["accepted"] > 0
    return reply["choices"][0]["token_ids"]


def replaying(server, text, count):
    prompt = server.frontend.prompter.encode(text)
    plain = token_ids(server, prompt, "off", max_tokens=count, ignore_eos=True)
    return server.drafting_with(ReplayLink(prompt + plain))


def test_greedy_tokens_equal_transformers(exact):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        STORY, add_generation_prompt=True, return_tensors="pt"
    )
    prompt = exact.chat_prompt(STORY)
    assert prompt == inputs["input_ids"][0].tolist()
    oracle = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = oracle.generate(**inputs, do_sample=False, max_new_tokens=128)[
        0, len(prompt) :
    ].tolist()
    plans = [("off", 0), *((mode, budget) for mode in DRAFTING for budget in (1, 7, 15))]
    with ThreadPoolExecutor(len(plans)) as pool:
        for tokens in pool.map(lambda plan: token_ids(exact, prompt, *plan, max_tokens=128), plans):
            assert tokens == expected


def test_modes_agree_on_q8_0(quantized):
    prompt = quantized.chat_prompt(STORY)
    plain = token_ids(quantized, prompt, "off", max_tokens=128)
    for mode in DRAFTING:
        assert token_ids(quantized, prompt, mode, 7, max_tokens=128) == plain


@pytest.mark.parametrize(
    "setting",
    [
        {"activation_dtype": "int8"},
        pytest.param({"kv_cache_dtype": "int8"}, marks=pytest.mark.long),
        pytest.param({"kv_cache_dtype": "fp8"}, marks=pytest.mark.long),
    ],
)
def test_modes_agree_in_8_bits(setting):
    with Server(model=SMOL, max_model_len=256, **setting) as server:
        prompt = server.chat_prompt(STORY)
        for sampling in {}, {"temperature": 0.7, "seed": 1}:
            fields = {"max_tokens": 128, "ignore_eos": True, **sampling}
            plain = token_ids(server, prompt, "off", **fields)
            for mode in DRAFTING:
                assert token_ids(server, prompt, mode, 7, **fields) == plain


@pytest.mark.parametrize("name", [pytest.param("exact", marks=pytest.mark.long), "quantized"])
def test_a_seed_fixes_the_text_in_every_mode_and_batch(request, name):
    server = request.getfixturevalue(name)
    prompt = server.chat_prompt(STORY)

    def sample(mode, seed):
        return token_ids(server, prompt, mode, 7, temperature=1, seed=seed, max_tokens=32)

    plain = sample("off", 42)
    assert [sample(mode, 42) for mode in DRAFTING] == [plain] * 2
    with ThreadPoolExecutor(8) as pool:
        crowd = list(pool.map(sample, ["tree", "chain", *["off"] * 6], [42, 42, *range(42, 48)]))
    assert crowd[:3] == [plain] * 3
    assert plain not in crowd[3:]


@pytest.mark.parametrize("name", ["exact", "quantized"])
@pytest.mark.parametrize("repeats", [5, 21, 43])
def test_masks_at_several_lengths_and_context_limits(request, monkeypatch, name, repeats):
    server, prompt, finite = request.getfixturevalue(name), " red green blue" * repeats, []
    logits = server.engine.model.logits

    def checked(residual):
        rows = logits(residual)
        finite.append(bool(rows.isfinite().all()))
        return rows

    monkeypatch.setattr(server.engine.model, "logits", checked)
    plain = token_ids(server, prompt, "off", max_tokens=20)
    assert [token_ids(server, prompt, mode, 15, max_tokens=20) for mode in DRAFTING] == [plain] * 2
    assert all(finite)


@pytest.mark.parametrize("mode", ["off", *DRAFTING])
def test_a_stop_string_and_the_length_cap_in_one_block(quantized, mode):
    with replaying(quantized, COUNT, 16):
        choice, summary = quantized.complete(COUNT, mode, 15, stop=[", 8"], max_tokens=7)
    assert (choice["text"], choice["finish_reason"], choice["usage"]["completion_tokens"]) == (
        " 7",
        "stop",
        5,
    )
    assert summary["rounds"] == (4 if mode == "off" else 1)


@pytest.mark.parametrize("word", ["blue", "green blue red"])
def test_bad_words_within_a_block(quantized, word):
    prompt, fields = " red green blue" * 5, {"bad_words": [word], "max_tokens": 16}
    plain = token_ids(quantized, prompt, "off", **fields)
    assert word not in quantized.frontend.tokenizer.decode(plain)
    with replaying(quantized, prompt, 32):
        assert [token_ids(quantized, prompt, mode, 9, **fields) for mode in DRAFTING] == [plain] * 2


def test_no_token_past_the_end_is_sent_or_counted(quantized):
    with replaying(quantized, COUNT, 40):
        for count in range(1, 21):
            plain, _ = quantized.complete(COUNT, "off", max_tokens=count)
            choice, summary = quantized.complete(COUNT, DRAFTING[count % 2], 20, max_tokens=count)
            assert choice == plain
            assert summary["rounds"] == min(count - 1, 1)


def test_the_packaged_drafter_alone_pays_even_after_a_long_prompt(exact):
    from paceline_workers.drafter.engine import DrafterEngine

    assert Path(exact.models.draft_model).stat().st_size <= 12e6
    question = "Tom has 12 apples and buys 7 more. How many has he now? Reason step by step."
    filler = " ".join(f"Day {day} was calm." for day in range(100))
    with exact.drafting_with(LocalLink(DrafterEngine(exact.drafter.proposer))):
        for text in (question, f"{filler}\n\n{question}"):
            prompt = exact.chat_prompt([{"role": "user", "content": text}])
            body = {
                "prompt": prompt,
                "temperature": 0,
                "max_tokens": 48,
                "speculation": {"mode": "tree", "budget": 7},
            }
            summary = exact.http.post("/v1/completions", json=body).json()["speculation"]
            assert summary["accepted"] > 0.6 * summary["rounds"]


def test_a_second_turn_finds_as_much_cached_with_drafts_as_without(exact):
    system = {"role": "system", "content": "Be brief. " * 100}

    def cached(mode, question):
        body = {"messages": [system, {"role": "user", "content": question}], "max_tokens": 4}
        body |= {"cache_salt": mode, "speculation": {"mode": mode, "budget": 3}}
        usage = exact.http.post("/v1/chat/completions", json=body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    for mode in ("off", "tree"):
        assert [cached(mode, question) for question in ("Why?", "How?")] == [0, 304]


@pytest.mark.parametrize("penalty", [{"frequency_penalty": 2}, {"repetition_penalty": 1.5}])
def test_penalties_move_within_a_block(quantized, penalty):
    prompt = quantized.frontend.prompter.encode(" red green blue" * 10)
    fields = {"max_tokens": 32, "ignore_eos": True}
    plain = token_ids(quantized, prompt, "off", **fields | penalty)
    assert plain != token_ids(quantized, prompt, "off", **fields)
    with quantized.drafting_with(ReplayLink(prompt + plain)):
        for mode in DRAFTING:
            assert token_ids(quantized, prompt, mode, 15, **fields | penalty) == plain


@pytest.mark.long
def test_drafting_backs_off_after_a_prompt_far_longer_than_the_drafter_s_training():
    days = " ".join(f"On day {day} the tide rose {day * 7 % 13} feet." for day in range(545))
    with Server(model=SMOL, drafter="default") as server:
        prompt = server.chat_prompt([{"role": "user", "content": f"{days}\nSummarise this."}])
        assert len(prompt) > 7000
        plain, _ = server.complete(prompt, "off", max_tokens=48, ignore_eos=True)
        choice, summary = server.complete(prompt, "auto", max_tokens=48, ignore_eos=True)
    assert choice == plain
    assert summary["drafted"] - summary["accepted"] < 2 * summary["rounds"]
