"""What one request may take from the others, and who goes first."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from paceline.config import Settings
from paceline.errors import Overloaded
from paceline.router.policy import SpeculationOptions
from paceline.serving.admission import Admission
from paceline.serving.grammars import GrammarCompiler
from paceline.serving.service import TargetService
from paceline_workers.requests import Request
from tests.cluster.harness import Server, eventually
from tests.support import GREEDY, PROMPT, TINY, target_engine, tokens_of

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "completions": {"prompt": "a", "max_tokens": 2},
    "chat/completions": {"messages": HELLO, "max_tokens": 2},
    "responses": {"input": "Hello", "max_output_tokens": 16},
    "messages": {"messages": HELLO, "max_tokens": 2},
}


@pytest.fixture(scope="module")
def server():
    with Server(model=TINY, drafter="none", max_num_seqs=1, max_queued_requests=7) as server:
        yield server


@pytest.fixture
def held(server, monkeypatch):
    """Nothing runs until `go` is set. Then `finished` lists the requests as they end."""

    class Held:
        go, finished = threading.Event(), []

    step = server.engine.step

    def gated(_):
        if not Held.go.wait(0.01):
            return []
        return step(lambda sequence: Held.finished.append(sequence.request))

    monkeypatch.setattr(server.engine, "step", gated)
    yield Held
    Held.go.set()


def post(server, route, **fields):
    return server.http.post(f"/v1/{route}", json=BODIES[route] | fields)


def test_the_lowest_priority_goes_first_on_every_route(server, held):
    asked = [("completions", None), *zip(BODIES, [3, 2, -1, -(2**63)], strict=True)]
    with ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(post, server, route, priority=each) for route, each in asked]
        eventually(lambda: len(server.engine.sequences) == 5)
        held.go.set()
    assert [each.result().status_code for each in replies] == [200] * 5
    assert [each.priority for each in held.finished] == [-(2**63), -1, 0, 2, 3]


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("priority", ["high", 0.5, 2**63])
def test_a_priority_is_a_whole_number(server, route, priority):
    response = post(server, route, priority=priority)
    assert response.status_code == 400
    assert "priority" in response.json()["error"]["message"]


def test_a_list_of_prompts_that_fills_the_queue_shuts_nobody_out(server, held):
    with ThreadPoolExecutor(2) as pool:
        many = pool.submit(post, server, "completions", prompt=list("abcdefgh"))
        eventually(lambda: len(server.engine.sequences) == 8)
        chat = pool.submit(post, server, "chat/completions")
        eventually(lambda: len(server.engine.sequences) == 9)
        held.go.set()
    assert (many.result().status_code, chat.result().status_code) == (200, 200)
    assert chat.result().json()["id"].endswith(held.finished[1].id)


def test_a_reader_that_stalls_holds_nothing_once_its_reply_is_made():
    settings = Settings(max_num_seqs=1, max_queued_requests=0)

    async def run():
        with closing(TargetService(target_engine(), settings, None)) as service:
            stalled = service.generate(Request("stalled", PROMPT, 64), SpeculationOptions("off"))
            commits = await anext(stalled)
            await asyncio.to_thread(eventually, lambda: not service.requests)
            other = service.generate(Request("other", PROMPT, 8), SpeculationOptions("off"))
            assert tokens_of([each async for some in other for each in some]) == GREEDY[:8]
            assert tokens_of(commits + [each async for some in stalled for each in some]) == GREEDY

    asyncio.run(run())


def test_a_full_replica_takes_a_group_up_to_its_share():
    admission, taken = Admission(8), []

    def enter(group, count):
        before = len(taken)
        with suppress(Overloaded):
            for _ in range(count):
                admission.enter(request := Request(str(len(taken)), (), 1, group=group))
                taken.append(request)
        return len(taken) - before

    assert [enter(group, 9) for group in "abcdefghi"] == [8, 4, 2, 2, 1, 1, 1, 1, 0]
    admission.enter(resumed := Request("id", (), 1, resumed=True))
    for request in [resumed, *taken]:
        admission.leave(request.id)
    assert enter("a", 9) == 8


def test_a_group_compiles_its_grammars_one_at_a_time():
    compiler, other_is_done, started = GrammarCompiler(None), threading.Event(), []

    def compile_slowly(request):
        started.append(request.group)
        assert request.group == "other" or other_is_done.wait(60)

    async def run():
        groups = ["many"] * 32 + ["other"]
        requests = [Request("id", (), 1, group=group) for group in groups]
        *many, other = [asyncio.create_task(compiler.logits_processor(r)) for r in requests]
        await other
        assert started.count("many") <= 1
        other_is_done.set()
        await asyncio.gather(*many)

    compiler._compile = compile_slowly
    asyncio.run(run())
    assert len(started) == 33
