"""Penalties, grammars and log-probabilities wherever else a token may be chosen."""

import asyncio
import pkgutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from paceline import LLM, SamplingParams
from paceline.serving.grammars import GrammarCompiler
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.requests import Request, Sampling
from paceline_workers.target.device_verifier import DeviceVerifier
from paceline_workers.target.engine import TargetEngine
from tests import support
from tests.cluster.harness import Server
from tests.gpu.device import REFERENCE
from tests.support import DSPARK, OFF, PROMPT, TARGETS, TINY, ReplayLink, finish, tokens_of, tree

SAMPLING = Sampling(0.8, top_p=0.9, seed=3, min_p=0.02, frequency_penalty=1, repetition_penalty=1.2)
GRAMMAR = 'start: /[a-z]{9}/ ", and " /[a-z0-9]{30}/'
REQUEST = Request("a", PROMPT, 40, SAMPLING, grammar=GRAMMAR, logprobs=2, prompt_logprobs=True)


def run(engine, request, plan=OFF, link=None):
    engine.add(
        request,
        plan,
        link,
        asyncio.run(GrammarCompiler(engine.model.config).logits_processor(request)),
    )
    commits = finish(engine)["a"]
    scores = [each.chosen for c in commits for each in (*c.prompt_logprobs, *c.logprobs)]
    return tokens_of(commits), scores


@pytest.mark.parametrize(
    "model",
    [TINY, TARGETS / "qwen35/hf", TARGETS / "laguna/hf"],
    ids=["full", "recurrent", "sliding"],
)
def test_on_the_device_and_after_a_move_to_another_target(model):
    host = support.target_engine((), target=open_target(str(model)), chunk_rows=5, on=REFERENCE)
    tokens, scores = run(host, REQUEST)
    assert len(scores) == len(PROMPT) - 1 + len(tokens)
    device = TargetEngine(DeviceVerifier(host.model, graphs=False), chunk_rows=5)
    for engine in (host, device):
        assert run(engine, REQUEST, tree(7), ReplayLink(PROMPT + tokens * 2)) == (
            tokens,
            pytest.approx(scores, abs=1e-4),
        )
    for cut in (1, 10, 20):
        resumed = replace(REQUEST, output=tokens[:cut], resumed=True)
        rest = run(host, resumed, tree(7), ReplayLink(PROMPT + tokens * 2))
        assert rest == (tokens[cut:], pytest.approx(scores[len(PROMPT) - 1 + cut :], abs=1e-4))


@pytest.mark.slow
def test_two_ranks_follow_the_same_rules():
    params = SamplingParams(
        seed=1,
        presence_penalty=2,
        logprobs=1,
        max_tokens=40,
        structured_outputs={"grammar": GRAMMAR},
        speculation={"mode": "tree", "budget": 7},
    )
    outputs = []
    for ranks in (1, 2):
        with LLM(TINY, drafter=DSPARK, dtype="float32", tensor_parallel_size=ranks) as llm:
            outputs += llm.generate(PROMPT, params)[0].outputs
    assert outputs[0].token_ids == outputs[1].token_ids
    assert outputs[0].cumulative_logprob == pytest.approx(outputs[1].cumulative_logprob, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "place",
    ["paceline.frontend.grammar.precheck._run", "paceline.serving.grammars.LogitsProcessor"],
)
def test_slow_grammars_hold_up_nobody_else(monkeypatch, place):
    real, entered, released = pkgutil.resolve_name(place), threading.Event(), threading.Event()

    def slow(*arguments):
        entered.set()
        assert released.wait(60)
        return real(*arguments)

    monkeypatch.setattr(place, slow)
    with Server(model=TINY) as server, ThreadPoolExecutor(40) as pool:
        body = {"prompt": "a", "guided_regex": f"b(?:{len(place)}){{0}}"}
        held = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(40)]
        assert entered.wait(60)
        assert server.complete("a", max_tokens=3)[0]["finish_reason"] == "length"
        released.set()
        assert {each.result().json()["choices"][0]["text"] for each in held} == {"b"}
