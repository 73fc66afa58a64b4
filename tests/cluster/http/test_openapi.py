"""Schemathesis, on the document that the server publishes."""

import hypothesis
import jsonschema
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.cluster.scripted import HELLO, TOOLS, Scripted, tagged

CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def server(serve):
    with Scripted(serve, "qwen3", max_model_len=256) as server:
        yield server


@pytest.fixture(scope="module")
def document(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


@pytest.mark.slow
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_no_request_is_a_server_error(document, mode):
    @hypothesis.settings(max_examples=100, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(document.as_strategy(generation_mode=mode))
    def check(case):
        case.call_and_validate(checks=CHECKS)

    check()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": HELLO, "tools": TOOLS, "logprobs": True, "user": None}),
        ("completions", {"prompt": ["a"], "logprobs": 1, "echo": True, "stop": "x"}),
        ("responses", {"input": "Hi", "tools": [{"type": "function", "name": "weather"}]}),
        ("messages", {"messages": HELLO, "tools": [{"name": "weather", "input_schema": {}}]}),
    ],
)
def test_rich_requests_and_their_replies_fit_the_document(server, document, path, body):
    published = server.http.get("/openapi.json").json()
    schema = published["paths"][f"/v1/{path}"]["post"]["requestBody"]["content"]["application/json"]
    jsonschema.validate(body, schema["schema"] | {"components": published["components"]})
    with server.saying("<think>a</think>b" + tagged("{}")):
        case = document[f"/v1/{path}"]["POST"].Case(body=body | {"speculation": {"trace": True}})
        assert case.call_and_validate(checks=CHECKS).status_code == 200
