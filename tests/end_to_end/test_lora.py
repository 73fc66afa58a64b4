"""`paceline serve --lora-modules` on real Ray, with two targets and all else that keeps state."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster
from tests.support import ADAPTED, LORA, PROMPT, TINY

pytestmark = [pytest.mark.ray, pytest.mark.long]

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    options = [TINY, "--served-model-name", "base", "--drafter", "lookup+replies"]
    options += ["--targets", "2", "--cpu-threads", "1", "--dtype", "float32"]
    options += ["--learn", str(folder / "learned"), "--enable-lora", "--lora-modules"]
    options += [f"{name}={os.path.relpath(LORA / name)}" for name in ("all", "some")]
    with Cluster.serve(folder / "log", *options) as cluster:
        eventually(lambda: cluster.sizes()["targets"] == 2, seconds=240)
        yield cluster


def body(model, mode, prompt=PROMPT, max_tokens=32):
    asked = {"model": model, "prompt": prompt, "max_tokens": max_tokens}
    return GREEDY | asked | {"speculation": {"mode": mode, "budget": 7}}


def complete(cluster, *asked, **more):
    response = cluster.http.post("/v1/completions", json=body(*asked, **more))
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("mode", ["off", "chain", "tree"])
def test_each_model_gives_the_tokens_of_transformers(cluster, mode):
    names = [card["id"] for card in cluster.http.get("/v1/models").json()["data"]]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda name: complete(cluster, name, mode), names))
    assert {each["model"]: each["choices"][0]["token_ids"] for each in replies} == ADAPTED


def test_each_adapter_has_its_own_acceptance_and_only_the_base_model_is_learned_from(cluster):
    def targets():
        return cluster.replicas()["targets"]

    eventually(
        lambda: {x for each in targets() for x in each["acceptance_by_adapter"]} == {"all", "some"}
    )
    assert eventually(lambda: max(each["learning"]["replies"] for each in targets())) == 1


def test_a_prefix_is_found_again_only_by_its_own_adapter(cluster):
    def cached(name):
        usage = complete(cluster, name, "off", PROMPT * 20, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    for name in ADAPTED:
        assert not cached(name)
        eventually(lambda name=name: cached(name))


def test_a_stream_keeps_its_adapter_when_its_target_dies(cluster):
    (plain,), tokens = complete(cluster, "all", "off", max_tokens=480)["choices"], []
    asked = body("all", "tree", max_tokens=480) | {"stream": True}
    before = {each["pid"] for each in cluster.replicas()["targets"]}
    with cluster.http.stream("POST", "/v1/completions", json=asked) as response:
        for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
            for pid in () if tokens else before:
                os.kill(pid, signal.SIGKILL)
            tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
    assert tokens == plain["token_ids"]
    assert eventually(lambda: cluster.total("failovers_total"))
