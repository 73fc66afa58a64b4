"""Requests with several completions, which make several calls between replicas at once."""

from concurrent.futures import ThreadPoolExecutor

from paceline.frontend.frontend import _GOLDEN_STEP
from tests.cluster.harness import events

FAN_OUTS = {
    "list": {"prompt": ["a b", "c d"]},
    "token lists": {"prompt": [[1, 2], [3], [4, 5, 6]]},
    "n": {"prompt": ["a b"], "n": 16},
    "list and n": {"prompt": ["one", "two", "three"], "n": 3},
    "chat": {"messages": [{"role": "user", "content": "Hi"}], "n": 4},
    # Each is cancelled at its own time, while its siblings run on.
    "stops": {"prompt": ["a", "b"], "n": 4, "stop": list("aeiou0123"), "max_tokens": 40},
}
_MODES = [{"mode": "auto"}, {"mode": "tree", "budget": 3}, {"mode": "off"}]


def choices(server, body):
    """The tokens of each, in order."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    response = server.http.post(route, json=body | {"return_token_ids": True})
    assert response.status_code == 200, response.text
    tokens, finished = {}, []
    for reply in events(response) if body.get("stream") else [response.json()]:
        for choice in reply["choices"]:
            tokens.setdefault(choice["index"], []).extend(choice.get("token_ids") or ())
            finished += [choice["index"]] * bool(choice["finish_reason"])
    assert sorted(finished) == list(range(len(tokens)))
    return [tokens[index] for index in range(len(tokens))]


def check_fan_outs(server, fields, repeats, clients=3):
    """Streamed and not, in each mode, and against one request for each completion."""
    body = {"max_tokens": 8, "seed": 5} | fields
    prompts = [{"prompt": each} for each in body["prompt"]] if "prompt" in body else [{}]
    seeds = [(5 + each * _GOLDEN_STEP) % 2**64 for each in range(body.get("n", 1))]
    singles = [body | prompt | {"n": 1, "seed": seed} for prompt in prompts for seed in seeds]
    varied = [
        body | {"stream": bool(turn % 2), "speculation": _MODES[turn % 3]}
        for turn in range(repeats)
    ]
    with ThreadPoolExecutor(clients) as pool:
        alone = [tokens for (tokens,) in pool.map(lambda each: choices(server, each), singles)]
        assert list(pool.map(lambda each: choices(server, each), varied)) == [alone] * repeats
