"""Real agents and their real requests, against a scripted model with published chat templates.

The agents are other people's programs, so they run only where there is nothing but loopback:

    unshare -rn sh -c 'ip link set lo up && pytest -m long -s tests/end_to_end/test_real_agents.py'
"""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer

from paceline.http import errors
from paceline.http.errors import describe_error
from paceline_workers.checkpoints.hub import locate
from paceline_workers.errors import PacelineError
from tests.cluster.harness import Server
from tests.support import ROOT, SMOL, TARGETS, edited

pytestmark = pytest.mark.download

OUTSIDE = ROOT.parent / "shared" / "outside"
CONTEXT = 40960
COMMAND, PRINTED, VERDICT = "expr 123400 + 56", "123456", "The sum is in."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tiny and random, but with a real vocabulary, so that prompts have their real length."""
    if not OUTSIDE.exists():
        pytest.skip("needs published templates and requests, which are not ours to commit")
    tokenizer = Tokenizer.from_file(str(locate(SMOL, weights=False) / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    size, end = tokenizer.get_vocab_size(), tokenizer.token_to_id("<|im_end|>")
    config = {"vocab_size": size, "max_position_embeddings": CONTEXT, "eos_token_id": end}
    table = torch.randn(size, 64, generator=torch.Generator().manual_seed(0)) / 50
    source, folder = TARGETS / "qwen3" / "hf", tmp_path_factory.mktemp("model")
    made = Path(edited(source, folder, config, {"model.embed_tokens.weight": table}))
    tokenizer.save(str(made / "tokenizer.json"))
    (made / "generation_config.json").unlink()
    return str(made)


def json_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml_call(name, arguments):
    values = "".join(
        f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


CALLS = {"Qwen-Qwen3-0.6B": json_call, "Qwen3.5-4B": xml_call, "Qwen3-Coder": xml_call}


@pytest.fixture(scope="module", params=list(CALLS))
def server(request, model):
    template = str(OUTSIDE / "templates" / f"{request.param}.jinja")
    with Server(model=model, drafter="none", chat_template=template, served_model_name="m") as made:
        made.write_call = CALLS[request.param]
        yield made


@pytest.mark.long
def test_every_captured_request_is_served(server):
    paths = sorted((OUTSIDE / "requests").glob("*.json"))
    assert paths
    with Actor(server, "none", {}):
        for path in paths:
            case = json.loads(path.read_text())
            response = server.http.post(f"/v1/{case['route']}", json=case["body"])
            assert response.status_code == 200, (path.name, response.text)
            assert '"error":{' not in response.text, path.name


class Actor:
    """Makes the model call a tool if it is offered, and conclude once it has seen the result."""

    def __init__(self, server, tool, arguments):
        self.accounts, self.refusals, self._scripts = [], [], {}
        self._server, self._tool, self._call = server, tool, server.write_call(tool, arguments)

    def __enter__(self):
        engine, frontend = self._server.engine, self._server.frontend
        choose = engine.verifier._choose

        def scripted(job, logits, row):
            (own,) = (s for s in engine.sequences.values() if s.pages is job.segment.pages)
            place = job.segment.cached + job.segment.depth(row) + 1 - len(own.request.prompt)
            script = self._script(own.request)
            logits[row - job.scored.start, script[min(place, len(script) - 1)]] += 1000
            return choose(job, logits, row)

        self._patches = [
            mock.patch.object(engine.verifier, "_choose", scripted),
            mock.patch.object(frontend, "_on_end", self.accounts.append),
            mock.patch.object(errors, "describe_error", self._refuse),
        ]
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *_):
        for patch in self._patches:
            patch.stop()

    def prompt(self, request):
        return self._server.frontend.tokenizer.decode(request.prompt, skip_special_tokens=False)

    def _refuse(self, error, **shape):
        if isinstance(error, PacelineError):
            self.refusals.append(error)
        return describe_error(error, **shape)

    def _script(self, request):
        if request.id not in self._scripts:
            prompt, tokenizer = self.prompt(request), self._server.frontend.tokenizer
            text = self._call if self._tool in prompt and PRINTED not in prompt else VERDICT
            if prompt.rstrip().endswith("<think>"):
                text = f"Let me see.\n</think>\n\n{text}"
            self._scripts[request.id] = [*tokenizer.encode(text, False), *tokenizer.end_token_ids]
        return self._scripts[request.id]


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"""
model = "m"
model_provider = "paceline"
model_context_window = {CONTEXT}
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.paceline]
name = "Paceline"
base_url = "{url}/v1"
""")
    return ["exec", "--skip-git-repo-check"], {}, "exec_command", {"cmd": COMMAND}


def claude(url, home):
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": "m",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "m",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return ["--allowedTools=Bash(expr:*)", "--print"], variables, "Bash", {"command": COMMAND}


def opencode(url, home):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"m": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config = {"provider": {"paceline": provider}, "model": "paceline/m", "autoupdate": False}
    variables = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
    }
    return ["run"], variables, "bash", {"command": COMMAND, "description": "Add"}


@pytest.mark.long
@pytest.mark.parametrize("agent", [codex, claude, opencode])
def test_an_agent_finishes_a_tool_loop_and_reuses_its_prompt(server, agent, tmp_path):
    if not (program := shutil.which(agent.__name__)):
        pytest.skip(f"{agent.__name__} is not on the PATH")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs a network namespace with only loopback")
    options, variables, tool, arguments = agent(server.url, tmp_path)
    with Actor(server, tool, arguments) as actor:
        done = subprocess.run(
            [program, *options, "Add the numbers."],
            cwd=tmp_path,
            env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert (done.returncode, VERDICT in done.stdout) == (0, True), done.stdout + done.stderr
    assert actor.refusals == []  # An agent may hide them, by trying again in other ways.
    *_, first, second = (each for each in actor.accounts if tool in actor.prompt(each.request))
    assert PRINTED in actor.prompt(second.request), done.stdout + done.stderr
    length = len(first.request.prompt)
    print(f"{agent.__name__}: {second.cached_tokens} tokens reused, after a prompt of {length}")
    assert second.cached_tokens >= 0.95 * length
