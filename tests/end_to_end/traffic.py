"""Seeded streams that keep a cluster busy, and must all come back whole."""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

_MODES = [{"mode": "auto"}, {"mode": "tree", "budget": 7}, {"mode": "chain", "budget": 3}]


class Traffic:
    def __init__(self, cluster, prompt, max_tokens):
        """`prompt` makes the prompt for a stream's number, which is also its seed."""
        self.cluster, self.prompt, self.max_tokens = cluster, prompt, max_tokens
        self.texts, self.longest_pause = {}, 0.0

    def stream(self, number, speculation):
        body = {"prompt": self.prompt(number), "seed": number, "temperature": 0.8 * (number % 2)}
        body |= {"max_tokens": self.max_tokens, "ignore_eos": True, "return_token_ids": True}
        body |= {"speculation": speculation, "stream": True}
        tokens, heard_at = [], time.monotonic()
        with self.cluster.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    assert "error" not in chunk, chunk
                    tokens += chunk["choices"][0]["token_ids"]
                    self.longest_pause = max(self.longest_pause, time.monotonic() - heard_at)
                    heard_at = time.monotonic()
        assert len(tokens) == self.max_tokens
        return tokens

    @contextlib.contextmanager
    def flowing(self, at_once, at_least=0, seconds=1200):
        numbers, done = itertools.count(len(self.texts)), threading.Event()
        deadline = time.monotonic() + seconds

        def client():
            for number in numbers:
                self.texts[number] = self.stream(number, _MODES[number % 3])
                if (done.is_set() and number >= at_least) or time.monotonic() > deadline:
                    return

        with ThreadPoolExecutor(at_once) as pool:
            clients = [pool.submit(client) for _ in range(at_once)]
            try:
                yield
            finally:
                done.set()
        for each in clients:
            each.result()

    def check_against_an_undisturbed_run(self):
        with ThreadPoolExecutor(16) as pool:
            plain = pool.map(lambda number: self.stream(number, {"mode": "off"}), self.texts)
            assert dict(zip(self.texts, plain, strict=True)) == self.texts
