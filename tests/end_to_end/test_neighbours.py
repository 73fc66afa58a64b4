"""A chat beside greedy neighbours, through Serve and a split drafter with a thin link."""

from contextlib import ExitStack

import pytest

from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster
from tests.support import SMOL

pytestmark = pytest.mark.long

STORY = {"messages": [{"role": "user", "content": "Tell me a story."}], "ignore_eos": True}
CHAT = STORY | {"max_tokens": 24, "temperature": 0, "speculation": {"mode": "tree", "budget": 7}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = ["--drafter", "default", "--link-features", "q8_0", "--max-num-seqs", "16"]
    with Cluster.serve(tmp_path_factory.mktemp("serve") / "log", SMOL, *options) as cluster:
        yield cluster


def chat(cluster):
    reply = cluster.http.post("/v1/chat/completions", json=CHAT).json()
    assert reply["speculation"]["accepted"]
    return reply["choices"][0]["message"]["content"]


def stream(cluster, **fields):
    return cluster.http.stream(
        "POST", "/v1/chat/completions", json=STORY | fields | {"stream": True}
    )


@pytest.mark.parametrize(
    ("count", "fields"), [(8, {"speculation": {"mode": "tree", "budget": 255}}), (1, {"n": 128})]
)
def test_a_chat_ends_while_its_neighbours_go_on(cluster, count, fields):
    alone, held = chat(cluster), count * fields.get("n", 1)
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(stream(cluster, max_tokens=4000, **fields))
        eventually(lambda: cluster.requests_held()[0] == held)
        assert chat(cluster) == alone
        eventually(lambda: cluster.requests_held()[0] == held)
    eventually(lambda: cluster.requests_held() == [0, 0])


def test_a_client_that_stops_reading_holds_no_replica(cluster):
    """Its reply is megabytes, which is more than the sockets between them hold."""
    before = cluster.total("generation_tokens_total")
    with stream(cluster, n=16, max_tokens=400, logprobs=True, top_logprobs=20) as unread:
        eventually(lambda: cluster.total("generation_tokens_total") >= before + 16 * 400, 600)
        eventually(lambda: cluster.requests_held() == [0, 0])
        eventually(lambda: cluster.replicas()["ingresses"][0]["requests"] == 0)
        assert len(unread.read()) > 8 * 2**20
    assert unread.text.endswith("data: [DONE]\n\n")
