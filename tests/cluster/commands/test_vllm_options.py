"""Command lines and config files that were written for vLLM."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from paceline import LLM, vllm_options
from paceline.config import Settings, read_settings
from paceline.deployments.config_file import parse_config
from paceline.frontend.preflight import resolve_models
from paceline_workers.errors import PacelineError
from tests.support import GREEDY, PROMPT, ROOT, TINY

YARN = '{"rope_type": "yarn", "factor": 4}'
NGRAM = '{"method": "ngram", "num_speculative_tokens": 4}'


@pytest.fixture
def config(paceline):
    return lambda line: paceline("config", *shlex.split(line))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m -tp 2 -dp=3", "m --tensor-parallel-size 2 --targets 3"),
        ("--data_parallel_size 2 --model=m -asc 4", "m --targets 2 --max-ingresses 4"),
        ("-tp 4 --tensor-parallel-size 2", "--tensor-parallel-size 2"),
        ("--max-model-len 4k --dtype half", "--max-model-len 4000 --dtype float16"),
        ("--max-model-len 4K --dtype float", "--max-model-len 4096 --dtype float32"),
        ("--max-num-batched-tokens 32.3k", "--max-num-batched-tokens 32300"),
        ("--kv-cache-memory-bytes 2G", f"--kv-cache-memory-bytes {2**31}"),
        ("--max-model-len -1 m", "m"),
        ("--attention-backend TRITON_ATTN", "--attention-backend triton"),
        ("--kv-cache-dtype fp8_e4m3 -q awq_marlin", "--kv-cache-dtype fp8"),
        ("""m --lora-modules a=x '{"name": "b", "path": "y"}'""", "m --lora-modules a=x b=y"),
        ("m --enable-lora --max-lora-rank 64 --scheduling-policy priority", "m"),
        ("--disable-prefix-caching --disable-log-requests m", "m --no-enable-prefix-caching"),
        ("--enable-chunked-prefill m --trust-remote-code -pp 1", "m"),
        ("--no-enable-expert-parallel --tool-call-parser hermes m --tokenizer m", "m"),
        ("m --served-model-name a b", "m --served-model-name a --served-model-name b"),
        ("--served-model-name a m", "m --served-model-name a"),
        (
            """--allowed-origins '["*", "app://a"]'""",
            "--allowed-origins * --allowed-origins app://a",
        ),
        (f"""--hf-overrides '{{"rope_scaling": {YARN}}}'""", f"--rope-scaling '{YARN}'"),
        (f"--hf-overrides.text_config.rope_parameters '{YARN}'", f"--rope-scaling '{YARN}'"),
        ("--speculative-config.method ngram --spec-tokens 4", f"--speculative-config '{NGRAM}'"),
        ("--served-model-name -tp -- -m", "--model=-m --served-model-name=-tp"),
    ],
    ids=lambda line: line[:30],
)
def test_both_spellings_mean_the_same(config, theirs, ours):
    printed = config(ours)
    assert printed.startswith("http_options")
    assert config(theirs) == printed


def test_what_is_always_on_gets_a_note(config, caplog):
    vllm_options._note.cache_clear()
    config("--enable-chunked-prefill --block-size 16")
    assert caplog.messages == [
        "--enable-chunked-prefill is not needed: long prompts are always prefilled in chunks",
        "--block-size is not needed: a page is always 16 positions",
    ]


def test_one_message_names_all_that_is_refused_and_no_value(config):
    refused = "-pp 2 --no-enable-chunked-prefill --hf-token secret -q bitsandbytes -O3 --seed -1"
    refused += """ --enable-sleep-mode --max-model-length 8 --hf-overrides '{"vocab_size": 2}'"""
    assert config(f"m -tp 2 {refused} --dtype half").split(". ") == [
        "paceline: '-pp': a target's layers stay together, on one node",
        "'--no-enable-chunked-prefill': long prompts are always prefilled in chunks",
        "'--hf-token': set HF_TOKEN",
        "'-q': the choices are auto, none, q8_0",
        "'-O3', '--enable-sleep-mode': unknown, or not supported here",
        "'--seed': send a seed with each request",
        "'--max-model-length' is not an option; the nearest is '--max-model-len'",
        "'--hf-overrides': only rope_scaling can be overridden",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--port", "--port needs a value"),
        ("--enforce-eager=maybe", "enforce_eager is true or false"),
        ("m --tokenizer other", "always the model's own"),
        (f"-sc '{NGRAM}' --spec-tokens 2", "speculative_config is given twice"),
        ("--config /nowhere.yaml", "cannot read /nowhere.yaml"),
    ],
)
def test_mistakes(config, line, cause):
    assert cause in config(line)


FILE = """
model: m
port: 9000
tensor-parallel-size: 4
max_model_len: 8K
enforce-eager: true
enable-prefix-caching: false
enable-chunked-prefill: true
served-model-name: [a, b]
speculative-config: {method: ngram, num_speculative_tokens: 4}
quantization: null
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_options_yields_to_the_command_line(config, tmp_path, encoding):
    (tmp_path / "vllm.yaml").write_text(FILE, encoding, newline="\r\n")
    typed = "n -tp 2 --port 9000 --max-model-len 8192 --enforce-eager --no-enable-prefix-caching"
    printed = config(f"{typed} --served-model-name a b -sc '{NGRAM}'")
    assert yaml.safe_load(printed)["applications"][0]["args"]["tensor_parallel_size"] == 2
    assert config(f"n -tp 2 --config {tmp_path}/vllm.yaml") == printed


def test_a_file_s_refusals_join_those_of_the_command_line(paceline, tmp_path):
    (tmp_path / "vllm.yaml").write_text(FILE + "uds: /tmp/socket\n")
    message = paceline("serve", "--config", tmp_path / "vllm.yaml", "--enable-dbo")
    assert message == "paceline: 'uds', '--enable-dbo': unknown, or not supported here"


def test_a_serve_config_s_args_take_the_same_names():
    args = {"data-parallel-size": 2, "max_model_len": "4K", "dtype": "half", "swap_space": 4}
    assert read_settings(args) == Settings(targets=2, max_model_len=4096, dtype="float16")
    with pytest.raises(PacelineError, match=r"'targets': targets is given twice\. 'seed': send"):
        read_settings(args | {"targets": 3, "seed": 0})


def test_a_serve_config_is_completed_under_our_names(config):
    values = yaml.safe_load(config("m"))
    values["applications"][0]["args"] = {"tp": 2, "chat-template": "t"}
    read = parse_config(values)
    assert read.schema.applications[0].args == {"tensor_parallel_size": 2, "chat_template": "t"}


def test_the_manual_names_every_option_that_is_noted_or_advised_on():
    named = re.findall(r"`(--[\w-]+)", (ROOT / "docs" / "migrating.md").read_text())
    listed = {*vllm_options._NEEDLESS, *vllm_options._ADVICE}
    assert listed - set(map(vllm_options.name_of, named)) == set()


def test_generate_with_the_model_s_defaults_replaced(paceline):
    options = f"--model {TINY} --dtype float --max-tokens 8 --temperature 2 --json --prompt-ids"
    options = [*options.split(), ",".join(map(str, PROMPT)), "--override-generation-config"]
    reply = json.loads(paceline("generate", *options, '{"top_k": 1}'))
    assert reply["choices"][0]["token_ids"] == GREEDY[:8]
    assert "override_generation_config: top_q" in paceline("generate", *options, '{"top_q": 1}')


def test_the_model_s_defaults_can_be_left_out(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 5, "top_p": 0.5}')

    def defaults(**settings):
        given = Settings(model=str(folder), override_generation_config={"top_k": 2}, **settings)
        return resolve_models(given).sampling

    assert defaults() == {"top_k": 2, "top_p": 0.5}
    assert defaults(generation_config="vllm") == {"top_k": 2}


def test_a_request_s_template_variables_replace_the_server_s():
    template = "{{ tone }} {{ messages[0].content }}"
    settings = {"chat_template": template, "default_chat_template_kwargs": {"tone": "dry"}}
    messages = [{"role": "user", "content": "Hi"}]
    with LLM(TINY, drafter="none", dtype="float", trust_remote_code=True, **settings) as llm:
        (plain,), (warm,) = (
            llm.chat(messages, chat_template_kwargs=given) for given in ({}, {"tone": "warm"})
        )
        typed = llm.generate(["dry Hi", "warm Hi"])
    assert [plain.prompt_token_ids, warm.prompt_token_ids] == [t.prompt_token_ids for t in typed]
    with pytest.raises(PacelineError, match="chat_template_kwargs may not set messages"):
        LLM(TINY, default_chat_template_kwargs={"messages": []})
