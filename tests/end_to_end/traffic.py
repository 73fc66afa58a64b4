"""Streams that keep a cluster busy, and must all come back whole."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2

from tests.cluster.harness import identified

_MODES = [{"mode": "auto"}, {"mode": "tree", "budget": 7}, {"mode": "chain", "budget": 3}]


class Traffic:
    def __init__(self, cluster, prompt, max_tokens, resumes=False):
        """`prompt` makes the prompt for a stream's number, which is also its seed.

        With `resumes`, a broken stream is resumed, and every fourth stream has no seed.
        """
        self.cluster, self.prompt, self.max_tokens = cluster, prompt, max_tokens
        self.texts, self.longest_pause = {}, 0.0
        self.resumes, self.resumed, self._unseeded = resumes, set(), {}

    def stream(self, number, speculation):
        body = {"prompt": self.prompt(number), "seed": number, "temperature": 0.8 * (number % 2)}
        body |= {"max_tokens": self.max_tokens, "ignore_eos": True, "return_token_ids": True}
        body |= {"speculation": speculation, "stream": True}
        if self.resumes and number % 4 == 3:
            del body["seed"]
        # Only an event's id can repeat a stream that has no seed.
        body, last, tokens = self._unseeded.get(number, (body, "", []))
        for name, chunk in self._events(number, body, last):
            assert "error" not in chunk, chunk
            tokens = tokens + chunk["choices"][0]["token_ids"]
            if "seed" not in body:
                self._unseeded.setdefault(number, (body, name, tokens))
        assert len(tokens) == self.max_tokens
        return tokens

    def _events(self, number, body, last):
        heard_at, broken = time.monotonic(), (httpx2.HTTPError,) if self.resumes else ()
        while time.monotonic() - heard_at < 300:
            headers = {"Last-Event-ID": last} if last else {}
            request = self.cluster.http.stream(
                "POST", "/v1/completions", json=body, headers=headers
            )
            with contextlib.suppress(*broken), request as response:
                assert not response.is_client_error, response.read()
                for last, chunk in identified(response.raise_for_status().iter_lines()):
                    self.longest_pause = max(self.longest_pause, time.monotonic() - heard_at)
                    heard_at = time.monotonic()
                    yield last, chunk
                    if chunk["choices"][0]["finish_reason"]:
                        return
            assert self.resumes, f"stream {number} was cut"
            self.resumed |= {number} if last else set()
            time.sleep(0.2)
        raise TimeoutError(f"stream {number} was lost")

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
