"""`LLM`, and `paceline chat`."""

import asyncio
import threading

import pytest
from typer.testing import CliRunner

from paceline import LLM, PacelineError, SamplingParams
from paceline.cli import app
from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from tests.cluster.harness import Server
from tests.cluster.scripted import HELLO, TEMPLATES, Scripted
from tests.support import DSPARK, GREEDY, PROMPT, TINY


@pytest.fixture(scope="module")
def llm():
    with LLM(TINY, drafter=DSPARK, dtype="float32", max_num_seqs=4) as llm:
        yield llm


def test_a_batch_larger_than_any_queue_keeps_its_order(llm):
    lengths = [1 + index % 9 for index in range(400)]
    results = llm.generate(
        [PROMPT] * 400,
        [SamplingParams(temperature=0, max_tokens=n) for n in lengths],
        use_tqdm=True,
    )
    assert [each.outputs[0].token_ids for each in results] == [GREEDY[:n] for n in lengths]


def test_the_forms_of_a_prompt_and_of_its_outputs(llm):
    params = SamplingParams(
        n=2, seed=1, logprobs=2, prompt_logprobs=0, stop=("zzz",), ignore_eos=True
    )
    (text,) = llm.generate("Hello", params)
    (ids,) = llm.generate({"prompt_token_ids": text.prompt_token_ids}, params)
    assert (text.prompt, text.outputs) == ("Hello", ids.outputs)
    assert [each and list(each) for each in text.prompt_logprobs] == [
        None,
        *([t] for t in text.prompt_token_ids[1:]),
    ]
    first, second = text.outputs
    assert len(first.token_ids) == 16
    assert first.text != second.text
    chosen = [
        table[token].logprob for token, table in zip(first.token_ids, first.logprobs, strict=True)
    ]
    assert first.cumulative_logprob == pytest.approx(sum(chosen))
    assert llm.generate([]) == []


def test_chats_from_inside_a_running_loop(llm):
    async def notebook():
        return llm.chat([HELLO, HELLO], SamplingParams(structured_outputs={"choice": ["yes"]}))

    assert [each.outputs[0].text for each in asyncio.run(notebook())] == ["yes", "yes"]


def test_mistakes_harm_nothing(llm):
    for mistake, cause in (
        (lambda: SamplingParams(temprature=1), "temprature"),
        (lambda: LLM(TINY, targets=2), "targets is a setting of the server"),
        (lambda: LLM("/no/model"), "/no/model"),
        (lambda: llm.generate(["a", [999]]), "token id 999"),
        (lambda: llm.generate([None]), "a prompt is a text"),
        (lambda: llm.generate(["a"], [SamplingParams()] * 2), "1 prompts, but 2"),
        (lambda: llm.generate("a", SamplingParams(structured_outputs={"regex": "("})), "refused"),
    ):
        with pytest.raises(PacelineError, match=cause):
            mistake()
    assert (
        llm.generate(PROMPT, SamplingParams(temperature=0))[0].outputs[0].token_ids == GREEDY[:16]
    )


def test_closing_ends_its_threads():
    before = set(threading.enumerate())
    with LLM(TINY) as llm:
        started = {
            each for each in threading.enumerate() if each.name in ("llm", "target")
        } - before
    assert [each.is_alive() for each in started] == [False, False]
    with pytest.raises(PacelineError, match="closed"):
        llm.generate("a")


def test_the_chat_command_keeps_the_conversation():
    with Scripted(Server, "qwen3") as server, server.saying("<think>Hm</think>Hello there"):
        arguments = ["chat", "--url", server.url, "--speculation", "chain", "--budget", "3"]
        result = CliRunner().invoke(app, arguments, input="\ufeffHi\r\n\r\nAgain\r\n")
        turns = [
            *HELLO,
            {"role": "assistant", "content": "Hello there"},
            {"role": "user", "content": "Again"},
        ]
        prompted = len(server.chat_prompt(HELLO)) + len(server.chat_prompt(turns))
        assert (
            f'paceline_prompt_tokens_total{{replica="t"}} {prompted}.0'
            in server.http.get("/metrics").text
        )
    assert (result.exit_code, result.stdout) == (0, "Hello there\n" * 2)
    assert result.stderr.count("Hm") == result.stderr.count(" a round") == 2


def test_a_chat_template_file(tmp_path):
    def read(content):
        (tmp_path / "my template").write_bytes(content)
        return resolve_models(
            Settings(model=TINY, chat_template=str(tmp_path / "my template"))
        ).chat_template

    template = TEMPLATES["plain"]
    assert read(template.replace("\n", "\r\n").encode("utf-8-sig")) == template
    for content, cause in (
        (template.encode("utf-16"), "not UTF-8"),
        (b"\n{% if %}", "line 2"),
        (b"", "not a chat"),
    ):
        with pytest.raises(PacelineError, match=cause):
            read(content)
    with pytest.raises(PacelineError, match="cannot read"):
        resolve_models(Settings(model=TINY, chat_template="no such file"))
