"""What `make run` does on a machine that has never fetched a model."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.fan_out import choices
from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster

pytestmark = [pytest.mark.ray, pytest.mark.download]

WORDS = ["clock", "river", "seven", "blue", "bread", "winter", "letter", "stone"]


def fan_out(number):
    """Up to 16 completions: of a list of prompts, of one prompt, or of a chat."""
    draw = random.Random(number)
    texts = [" ".join(draw.sample(WORDS, 3)) for _ in range(2 + number // 3 % 15)]
    fields = [
        {"prompt": texts},
        {"prompt": texts[0], "n": len(texts)},
        {"messages": [{"role": "user", "content": texts[0]}], "n": len(texts)},
    ][number % 3]
    return fields | {"max_tokens": 4, "ignore_eos": True, "stream": number % 2 == 1}, len(texts)


@pytest.mark.long
def test_from_an_empty_cache_every_fan_out_is_answered(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_CACHE"}
    environment["HF_HOME"] = str(tmp_path / "hub")
    bodies, counts = zip(*map(fan_out, range(200)), strict=True)
    began = time.monotonic()
    with Cluster.serve(tmp_path / "log", environment=environment) as cluster:
        ready = time.monotonic()
        assert list((tmp_path / "hub").rglob("*.safetensors"))
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda body: choices(cluster, body), bodies))
        answered = time.monotonic()
        assert [list(map(len, each)) for each in answers] == [[4] * count for count in counts]
        assert cluster.total("request_success_total", finished_reason="length") == sum(counts)
        assert cluster.total("failovers_total") == 0
        eventually(lambda: not any(cluster.requests_held()))
        assert "lost its target" not in cluster.log.read_text()
    print(f"Ready in {ready - began:.0f} s; {sum(counts)} completions in {answered - ready:.0f} s")
