"""Twenty minutes of mixed, rude and wrong requests on the default model."""

import contextlib
import itertools
import random
import statistics
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster

pytestmark = [pytest.mark.ray, pytest.mark.download]

SECONDS, CLIENTS = 1200, 6
MODES = [
    {"mode": "auto"},
    {"mode": "off"},
    {"mode": "chain", "budget": 3},
    {"mode": "tree", "budget": 7},
]
WORDS = ["river", "stone", "lamp", "seven", "quickly", "under", "garden", "write", "blue", "why"]
WRONG = [
    {"temperature": -1},
    {"messages": []},
    {"max_tokens": 10**9},
    {"logit_bias": {"99999999": 1}},
    {"structured_outputs": {"regex": "("}},
    {"model": "another"},
]


def chat_body(chance):
    words = chance.choice([8] * 24 + [100] * 7 + [1500])
    content = " ".join(chance.choices(WORDS, k=words))
    field = {f"field{chance.randrange(10**6)}": {"type": "integer"}}
    extra = chance.choice(
        [
            *[{}] * 4,
            {"n": 2},
            {"logprobs": True, "top_logprobs": 3},
            {"prediction": {"type": "content", "content": content}},
            {"structured_outputs": {"json": {"type": "object", "properties": field}}},
        ]
    )
    return extra | {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": chance.randint(1, 48),
        "temperature": chance.choice([0, 0.8]),
        "speculation": chance.choice(MODES),
    }


def visit(http, chance):
    """What was done, and the status that it got."""
    kind = chance.choice(["whole", "streamed", "hung up", "wrong", "garbled", "watching"])
    body, path = chat_body(chance), "/v1/chat/completions"
    if kind == "whole":
        return kind, http.post(path, json=body).status_code
    if kind == "wrong":
        return kind, http.post(path, json=body | chance.choice(WRONG)).status_code
    if kind == "garbled":
        return kind, http.post(path, content=chance.randbytes(200)).status_code
    if kind == "watching":
        return kind, http.get(chance.choice(["/metrics", "/v1/cluster", "/"])).status_code
    if kind == "hung up":
        body |= {"max_tokens": 500}
    with http.stream("POST", path, json=body | {"stream": True}) as response:
        lines = list(itertools.islice(response.iter_lines(), 2 if kind == "hung up" else None))
    assert not any(line.startswith('data: {"error"') for line in lines), lines
    assert kind == "hung up" or "data: [DONE]" in lines, lines
    return kind, response.status_code


@pytest.mark.soak
def test_no_server_error_and_flat_memory(tmp_path):
    # A small cache, which the prefixes fill early.
    arguments = "--kv-cache-memory-bytes", str(2**28), "--max-model-len", "2200"
    with Cluster.serve(tmp_path / "log", *arguments) as cluster:
        deadline, held = time.monotonic() + SECONDS, defaultdict(list)
        roles = {each["pid"]: pool for pool, its in cluster.replicas().items() for each in its}

        def client(seed):
            chance, seen = random.Random(seed), Counter()
            while time.monotonic() < deadline:
                seen[visit(cluster.http, chance)] += 1
            return seen

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
            while time.monotonic() < deadline:
                for process in cluster.processes():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        held[process].append(process.memory_full_info().uss / 1e6)
                time.sleep(10)
        seen = sum((each.result() for each in clients), Counter())
        eventually(lambda: not any(cluster.requests_held()), seconds=30)
        assert {each["pid"] for its in cluster.replicas().values() for each in its} == set(roles)
        lasting = {
            f"{roles.get(p.pid) or p.name()} {p.pid}": held[p] for p in held if p.is_running()
        }

    print(dict(seen))
    for kind, status in seen:
        assert status in ({400, 404} if kind in ("wrong", "garbled") else {200}), kind
    growth = {}
    for name, sizes in lasting.items():
        fifth = len(sizes) // 5
        middle, end = map(statistics.median, (sizes[2 * fifth : 3 * fifth], sizes[-fifth:]))
        print(f"{name}: {middle:.0f} MB half way, {end:.0f} MB at the end")
        growth[name] = end - 1.03 * middle
    assert {name for name, grown in growth.items() if grown > 3} == set()
