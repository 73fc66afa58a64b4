"""Each option against its plain definition, and the same in every mode."""

import json
import re
from pathlib import Path

import pytest
import torch

from paceline.frontend.request.defaults import read_defaults
from paceline_workers.errors import PacelineError
from tests.cluster.harness import events
from tests.support import DSPARK, GREEDY, PROMPT, TARGETS, TINY, ReplayLink, edited

THREE = '{"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3}'


@pytest.fixture(scope="module")
def server(serve):
    with serve(model=TINY, drafter=DSPARK, dtype="float32", max_num_batched_tokens=5) as server:
        yield server


@pytest.fixture(scope="module")
def oracle():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(TINY, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach()


def in_every_mode(server, **fields):
    """With a drafter that knows the text, and then with the real one."""
    plain, _ = server.complete(PROMPT, "off", **fields)
    with server.drafting_with(ReplayLink(PROMPT + plain["token_ids"] * 2)):
        for mode in ("chain", "tree"):
            choice, summary = server.complete(PROMPT, mode, 9, **fields)
            assert (choice, summary["accepted"] > summary["rounds"]) == (plain, True)
    assert server.complete(PROMPT, "tree", 15, **fields)[0] == plain
    return plain


@pytest.mark.parametrize(
    ("presence", "frequency", "repetition"), [(2, 0, 1), (0, 2, 1), (0, 0, 1.5), (-1, 0.5, 0.8)]
)
def test_penalties(server, oracle, presence, frequency, repetition):
    fields = {
        "presence_penalty": presence,
        "frequency_penalty": frequency,
        "repetition_penalty": repetition,
    }
    output = in_every_mode(server, max_tokens=60, ignore_eos=True, **fields)["token_ids"]
    assert output != GREEDY[:60]
    for place, logits in enumerate(oracle(PROMPT + output)[len(PROMPT) - 1 : -1]):
        for token in set(PROMPT + output[:place]):
            logits[token] *= repetition if logits[token] < 0 else 1 / repetition
            count = output[:place].count(token)
            logits[token] -= frequency * count + presence * bool(count)
        assert output[place] == logits.argmax()


def test_min_p(server, oracle):
    def shares(**fields):
        output = in_every_mode(
            server, temperature=1.5, seed=1, max_tokens=60, ignore_eos=True, **fields
        )["token_ids"]
        chances = (oracle(PROMPT + output)[len(PROMPT) - 1 : -1] / 1.5).softmax(-1)
        return chances[range(60), output] / chances.amax(-1)

    assert shares().min() < 0.3 <= shares(min_p=0.3).min() < 1


def test_min_tokens_and_stop_tokens(server):
    stopped = in_every_mode(server, stop_token_ids=[GREEDY[12]], max_tokens=30)
    assert stopped["token_ids"] == GREEDY[: GREEDY.index(GREEDY[12]) + 1]
    assert (stopped["finish_reason"], stopped["stop_reason"]) == ("stop", GREEDY[12])
    assert in_every_mode(server, logit_bias={"258": 100}, min_tokens=7)["token_ids"] == [
        *GREEDY[:7],
        258,
    ]
    early = {"logit_bias": {"64": 100}, "stop": server.frontend.tokenizer.decode([64])}
    assert in_every_mode(server, min_tokens=7, **early)["token_ids"] == [64] * 8


def test_bad_words(server, oracle):
    tokenizer, letters = server.frontend.tokenizer, map(str, range(97, 123))
    fields = {"max_tokens": 40, "ignore_eos": True, "logit_bias": dict.fromkeys(letters, 100)}
    usual = server.complete(PROMPT, "off", **fields)[0]["text"]
    words = [usual[1:4], usual[8:10], usual[20]]
    choice = in_every_mode(server, bad_words=words, **fields)
    assert not any(word in choice["text"] for word in words)
    output = choice["token_ids"]
    for place, logits in enumerate(oracle(PROMPT + output)[len(PROMPT) - 1 : -1]):
        ranked = (logits[97:123].argsort(descending=True) + 97).tolist()
        texts = {token: tokenizer.decode([*output[:place], token]) for token in ranked}
        assert output[place] == next(t for t in ranked if not texts[t].endswith(tuple(words)))


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"regex": "[a-c]{20}-[0-9]{9}"}, "[a-c]{20}-[0-9]{9}"),
        ({"choice": ['a "quoted" é🙂', "another one"]}, 'a "quoted" é🙂|another one'),
        ({"grammar": 'root ::= "yes, sir" | "no, never"'}, "yes, sir|no, never"),
        ({"grammar": 'start: "(" /[xy]{9}/ ")"'}, r"\([xy]{9}\)"),
        ({"grammar": '?start: "a long one" | "by far"'}, "a long one|by far"),
        ({"regex": r"^\d{20}$"}, "[0-9]{20}"),
        ({"regex": r"a<\|im_end\|>b"}, r"a<\|im_end\|>b"),
        (
            {"json": THREE},
            r"\[((true|false),? ?){3}\]",
        ),
    ],
)
def test_grammars(server, shape, pattern):
    fields = {
        "max_tokens": 60,
        "min_tokens": 50,
        "temperature": 1,
        "seed": 3,
        "frequency_penalty": 1,
    }
    choice = in_every_mode(server, structured_outputs=shape, **fields)
    assert re.fullmatch(pattern, choice["text"])
    assert choice["finish_reason"] == "stop"


def test_forced_text_is_drafted_and_forbidden_text_is_not(server):
    choice, summary = server.complete(
        PROMPT, "tree", 7, guided_regex="[ab]0123456789abcdef", max_tokens=40
    )
    assert (
        summary["drafted"]
        == summary["accepted"]
        == len(choice["token_ids"]) - 1 - summary["rounds"]
    )
    assert summary["rounds"] == 3


def test_logprobs_of_the_prompt_and_the_output(server, oracle):
    prompt = PROMPT * 3  # Long enough to be cached, which must not skip any of it.
    for mode in ("off", "tree", "chain"):
        body = {
            "prompt": prompt,
            "echo": True,
            "logprobs": 3,
            "max_tokens": 24,
            "temperature": 0.7,
            "seed": 1,
        }
        body |= {
            "return_token_ids": True,
            "speculation": {"mode": mode, "budget": 7},
            "ignore_eos": True,
        }
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
        tokens, got = prompt + choice["token_ids"], choice["logprobs"]
        expected = oracle(tokens)[:-1].log_softmax(-1)
        assert got["token_logprobs"][0] is got["top_logprobs"][0] is None
        assert got["token_logprobs"][1:] == pytest.approx(
            expected[range(len(expected)), tokens[1:]].tolist(), abs=1e-3
        )
        for top, row in zip(got["top_logprobs"][1:], expected, strict=True):
            assert list(top.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        chunks = events(server.http.post("/v1/completions", json=body | {"stream": True}))
        for name, values in got.items():
            assert [v for chunk in chunks for v in chunk["choices"][0]["logprobs"][name]] == values
    only = {"prompt": "aéb", "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = server.http.post("/v1/completions", json=only).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("aéb", 0)
    assert reply["choices"][0]["logprobs"]["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]


def test_choices_and_batches(server):
    def texts(prompt, mode, **fields):
        body = {
            "prompt": prompt,
            "seed": 5,
            "ignore_eos": True,
            "speculation": {"mode": mode, "budget": 3},
        } | fields
        reply = server.http.post("/v1/completions", json=body).json()
        streamed = [""] * len(reply["choices"])
        *chunks, last = events(
            server.http.post(
                "/v1/completions",
                json=body | {"stream": True, "stream_options": {"include_usage": True}},
            )
        )
        for (choice,) in (chunk["choices"] for chunk in chunks):
            streamed[choice["index"]] += choice["text"]
        assert streamed == [choice["text"] for choice in reply["choices"]]
        assert last["usage"]["completion_tokens"] == 16 * len(streamed)
        return streamed, last["usage"]["prompt_tokens"]

    six, prompt_tokens = texts(["one", "three"], "tree", n=3)
    assert (len(set(six)), prompt_tokens) == (6, 8)
    assert texts(["one", "three"], "off", n=3)[0] == six
    assert texts("three", "chain")[0] == six[3:4]


def test_a_prediction_is_drafted_and_counted(server):
    letters = {
        "logit_bias": dict.fromkeys(map(str, range(64, 90)), 100),
        "temperature": 2,
        "seed": 1,
    }
    plain, _ = server.complete(PROMPT, "off", max_tokens=200, **letters)
    edited_text = plain["text"][:90] + "0123456789" + plain["text"][100:]
    for mode in ("off", "chain", "tree"):
        body = {
            "prompt": PROMPT,
            "max_tokens": 200,
            "prediction": {"type": "content", "content": edited_text},
        }
        reply = server.http.post(
            "/v1/completions", json=body | letters | {"speculation": {"mode": mode, "budget": 15}}
        ).json()
        counts = reply["usage"]["completion_tokens_details"]
        assert reply["choices"][0]["text"] == plain["text"]
        assert (
            185
            <= counts["accepted_prediction_tokens"]
            == 200 - counts["rejected_prediction_tokens"]
            <= 190
        )
        assert mode == "off" or reply["speculation"]["rounds"] < 40


def test_a_prediction_that_the_model_has_no_token_for_is_refused(serve, tmp_path):
    """Gemma 3's text models have such a token. A drafter would close the link that all share."""
    path = Path(folder := edited(TINY, tmp_path)) / "tokenizer.json"
    added = (tokenizer := json.loads(path.read_text()))["added_tokens"]
    added.append(added[-1] | {"id": 272, "content": "<image>"})
    path.write_text(json.dumps(tokenizer))
    with serve(model=folder, drafter=DSPARK, dtype="float32") as server:
        body = {"prompt": PROMPT, "prediction": {"type": "content", "content": "<image>"}}
        reply = server.http.post("/v1/completions", json=body | {"speculation": {"mode": "chain"}})
        assert "prediction: token id 272 is outside" in reply.json()["error"]["message"]
        body = {"prompt": PROMPT, "temperature": 0, "speculation": {"mode": "chain", "budget": 3}}
        assert server.http.post("/v1/completions", json=body).json()["speculation"]["drafted"]


def test_defaults_come_from_the_model(serve, tmp_path):
    folder = edited(TINY, tmp_path)
    (config := tmp_path / "a model" / "generation_config.json").write_text(
        '{"top_k": 1, "temperature": 2}'
    )
    with serve(model=folder, dtype="float32") as server:
        body = {"prompt": PROMPT, "return_token_ids": True, "seed": 1}
        for own, greedy in (({}, True), ({"top_k": None}, True), ({"top_k": 0}, False)):
            (choice,) = server.http.post("/v1/completions", json=body | own).json()["choices"]
            assert (choice["token_ids"] == GREEDY[:16]) == greedy
    config.write_text('{"top_p": 7}')
    with pytest.raises(PacelineError, match=r"generation_config\.json: top_p"):
        read_defaults(config.parent)
    file = edited(
        TARGETS / "qwen3/model-f32.gguf",
        tmp_path,
        {"general.sampling.temp": 0.5, "general.sampling.top_k": 20},
    )
    assert read_defaults(Path(file)) == {"temperature": 0.5, "top_k": 20}
