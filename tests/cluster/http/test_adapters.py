"""LoRA adapters, as a client and an operator meet them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline import LLM, PacelineError, SamplingParams
from tests.cluster.harness import Server
from tests.cluster.loading.test_plan import plan
from tests.support import ADAPTED, DSPARK, LORA, PROMPT, TINY

MODULES = [f"{name}={LORA / name}" for name in ("all", "some")]


@pytest.fixture(scope="module")
def server():
    models = {"model": TINY, "drafter": DSPARK, "served_model_name": "base"}
    with Server(**models, lora_modules=MODULES, dtype="float32") as server:
        yield server


def test_they_are_listed_as_models(server):
    cards = server.http.get("/v1/models").json()["data"]
    parents = {card["id"]: card.get("parent") for card in cards}
    assert list(parents.items()) == [("base", None), ("all", "base"), ("some", "base")]
    assert server.http.get("/v1/models/some").json() == cards[2]
    refused = server.http.post("/v1/completions", json={"model": "other", "prompt": "a"})
    assert (refused.status_code, "'some'" in refused.text) == (404, True)


def test_a_request_picks_one_by_its_model(server):
    def tokens(name):
        choice, _ = server.complete(PROMPT, "tree", 7, model=name, max_tokens=32, ignore_eos=True)
        return choice["token_ids"]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(tokens, ADAPTED)) == list(ADAPTED.values())
    assert server.service.details["acceptance_by_adapter"].keys() == {"all", "some"}


@pytest.mark.parametrize("route", ["chat/completions", "messages"])
def test_the_reply_names_it(server, route):
    body = {"model": "some", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert server.http.post(f"/v1/{route}", json=body).json()["model"] == "some"


def test_from_python():
    options = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}
    with LLM(TINY, lora_modules=MODULES, dtype="float32") as llm:
        each = [SamplingParams(model=name, **options) for name in (None, "all", "some")]
        results = llm.generate([PROMPT] * 3, each)
    assert [result.outputs[0].token_ids for result in results] == list(ADAPTED.values())


def test_a_plan_counts_them():
    assert plan(TINY, "--lora-modules", MODULES[0])["card_bytes"]["adapters"] > 0


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        (["all"], "'all' is not of the form NAME=PATH"),
        (["=x"], "NAME=PATH"),
        ([MODULES[0]] * 2, "two adapters are named 'all'"),
        ([f"{TINY}={LORA / 'all'}"], "already the model's own name"),
        ([f"a={TINY}"], "is not a PEFT adapter"),
        (["a=/no/such/folder"], "not an existing file or folder"),
        ([f"a={LORA / 'phi3'}"], "has shape"),
    ],
)
def test_mistakes_are_refused_before_anything_loads(modules, cause):
    with pytest.raises(PacelineError, match=cause):
        LLM(TINY, lora_modules=modules)
