"""`paceline run-batch`, and its resuming."""

import json
import subprocess
import sys

import pytest

from paceline.commands.support.batch_files import BatchRequest, open_results, read_requests
from paceline.errors import Unavailable
from paceline.frontend.frontend import Frontend
from paceline_workers.errors import PacelineError
from tests.cluster.harness import Server, eventually
from tests.support import ADAPTED, LORA, PROMPT, TINY

CHAT = {"messages": [{"role": "user", "content": "Héllo\u2028"}], "max_tokens": 6, "seed": 1}
OPTIONS = ["--model", TINY, "--drafter", "none", "--dtype", "float32"]


def request(name, url="/v1/chat/completions", body=CHAT):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def write(path, requests):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in requests))
    return path


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def batch(paceline, tmp_path):
    def run(requests, *options):
        files = "-i", write(tmp_path / "in", requests), "-o", tmp_path / "out"
        message = paceline("run-batch", *OPTIONS, *files, *options)
        return message or {row["custom_id"]: row for row in rows(tmp_path / "out")}

    return run


def test_each_line_gets_what_the_server_would_answer(batch):
    def steady(body):
        made = ("id", "created", "created_at", "completed_at", "usage", "store")
        if not isinstance(body, dict):
            return list(map(steady, body)) if isinstance(body, list) else body
        return {name: steady(value) for name, value in body.items() if name not in made}

    requests = [
        request("chat"),
        request("text", "/v1/completions", {"prompt": PROMPT, "n": 2, "seed": 3}),
        request("response", "/v1/responses", {"input": "Hi", "max_output_tokens": 4, "seed": 2}),
        request("message", "/v1/messages", CHAT),
        request("bad field", body=CHAT | {"top_p": 2}),
        request("other model", body=CHAT | {"model": "other"}),
        request("too long", "/v1/completions", {"prompt": PROMPT * 100}),
    ]
    others = [request("stream", body=CHAT | {"stream": True}), request("url", "/v1/embeddings")]
    results = batch(requests + others)
    statuses = [results[each["custom_id"]]["response"]["status_code"] for each in requests + others]
    assert statuses == [200] * 4 + [400, 404, 400, 400, 404]
    assert results["too long"]["error"]["code"] == "context_length_exceeded"
    assert results["chat"]["error"] is None
    with Server(model=TINY, drafter="none", dtype="float32") as server:
        for each in requests:
            served = server.http.post(each["url"], json=each["body"]).json()
            assert steady(results[each["custom_id"]]["response"]["body"]) == steady(served)


def test_a_failure_of_the_engine_is_tried_again_and_a_result_is_not(batch, monkeypatch):
    async def fail(*_):
        raise Unavailable("the engine stopped")

    requests = [request("a", "/v1/completions", {"prompt": PROMPT}), request("b")]
    first = batch(requests[:1])
    with monkeypatch.context() as patch:
        patch.setattr(Frontend, "chat", fail)
        assert "the engine failed on 1 request" in batch(requests)
    second = batch(requests)
    assert (second["a"], second["b"]["response"]["status_code"]) == (first["a"], 200)
    assert "answers another request with the custom_id 'a'" in batch([request("a")])


def test_a_batch_for_another_model_writes_nothing(batch):
    requests = [request("a", body=CHAT | {"model": "gpt"})]
    assert "ask for the model 'gpt'" in batch(requests)
    assert batch(requests, "--served-model-name", "gpt")["a"]["error"] is None


@pytest.mark.slow
def test_the_output_resumes_from_a_cut_at_any_byte(tmp_path):
    requests, path = {name: BatchRequest(**request(name)) for name in "aé"}, tmp_path / "out"

    def finish():
        with open_results(path, requests) as results:
            for name in [name for name in requests if name not in results.statuses]:
                results.add(requests[name], 200, {"text": "é\n"})
        return path.read_bytes()

    whole = finish()
    assert [row["custom_id"] for row in rows(path)] == ["a", "é"]
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        assert finish() == whole


@pytest.mark.parametrize("text", ["my notes", json.dumps(request("a")), '{"id": "paceline-\n{}\n'])
def test_a_file_that_is_not_an_output_is_left_alone(batch, tmp_path, text):
    (tmp_path / "out").write_text(text)
    assert "line 1, is not a batch's result" in batch([request("a")])
    assert (tmp_path / "out").read_text() == text


def test_two_runs_do_not_share_an_output(batch, tmp_path):
    with open_results(tmp_path / "out", {}):
        assert "another run is writing" in batch([request("a")])


def test_an_input_saved_on_windows(tmp_path):
    clean = write(tmp_path / "clean", map(request, "ab"))
    (tmp_path / "in").write_text(clean.read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert read_requests(tmp_path / "in") == read_requests(clean)


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([], "holds no requests"),
        ([request("a"), request("a")], "line 2: custom_id 'a' is taken"),
        ([request("a"), CHAT], "line 2: custom_id: Field required"),
        ([request("a") | {"method": "GET"}], "line 1: method"),
        ([[request("a")]], "line 1: it must be a JSON object"),
    ],
)
def test_a_bad_input_is_refused_whole(tmp_path, requests, cause):
    with pytest.raises(PacelineError, match=cause):
        read_requests(write(tmp_path / "in", requests))


@pytest.mark.long
def test_it_resumes_after_sigkill(batch, tmp_path):
    body = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True}
    requests = [request(str(n), "/v1/completions", body | {"seed": n}) for n in range(60)]
    out, undisturbed = tmp_path / "out", batch(requests)
    out.write_text("")
    command = [sys.executable, "-m", "paceline", "run-batch", *OPTIONS, "--max-num-seqs", "2"]
    with subprocess.Popen([*command, "-i", tmp_path / "in", "-o", out]) as process:
        eventually(lambda: out.read_text().count("\n") >= 4, seconds=180)
        process.kill()
    kept = out.read_text()
    resumed = batch(requests)
    assert kept.count("\n") < len(rows(out)) == len(requests)
    assert out.read_text().startswith(kept[: kept.rindex("\n")])
    for name, row in undisturbed.items():
        assert resumed[name]["response"]["body"]["choices"] == row["response"]["body"]["choices"]


def test_a_line_picks_an_adapter_by_its_model(batch):
    body = {"model": "some", "prompt": PROMPT, "temperature": 0, "max_tokens": 32}
    body |= {"ignore_eos": True, "return_token_ids": True}
    results = batch([request("a", "/v1/completions", body)], "--lora-modules", f"some={LORA}/some")
    assert results["a"]["response"]["body"]["choices"][0]["token_ids"] == ADAPTED["some"]
