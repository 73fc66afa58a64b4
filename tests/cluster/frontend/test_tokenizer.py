"""A GGUF file's tokenizer and chat template, against the folder that it was converted from."""

from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies
from safetensors import safe_open

from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline_workers.checkpoints.targets import read_target_config
from paceline_workers.errors import PacelineError
from tests.support import ABSENT, TARGETS, edited

FILES = [next(folder.parent.glob("*.gguf")) for folder in sorted(TARGETS.glob("*/hf"))]
QWEN3 = TARGETS / "qwen3/model-f32.gguf"
PIECES = [
    *"ab 12\n\r\t'S.,/é你🙂",
    "e\u0301",
    " the",
    "12345",
    "<think>",
    "[PAD311]",
    "<|im_end|>",
    *("<|user|>", "<end_of_turn>", "<turn|>", "<|end|>", "</s>", "It's"),
]
ENDS = {  # Of the fixtures from make_targets.py.
    "mixtral": {"</s>"},
    "phi3": {"</s>", "<|end|>", "<|endoftext|>"},
    "gemma3": {"<eos>", "<end_of_turn>"},
    **dict.fromkeys(
        ["gemma4moe", "gemma4small"], frozenset({"<eos>", "<turn|>", "<|tool_response>"})
    ),
    "gptoss": {"<|return|>", "<|call|>", "<|endoftext|>"},
    "qwen3next": {"<|im_end|>", "<|endoftext|>"},
}


@cache
def tokenizer(path):
    return Tokenizer(read_target_config(TARGETS / path))


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("form", ["hf", "model-bf16.gguf"])
def test_end_tokens(name, form):
    ours = tokenizer(f"{name}/{form}")
    assert ours.end_token_ids == {ours.encode(each, False)[0] for each in ENDS[name]}


@pytest.mark.parametrize(
    "file",
    [file for file in FILES if file.parent.name not in ENDS],
    ids=lambda file: file.parent.name,
)
def test_the_fixture_text_and_a_chat(file):
    ours, theirs = tokenizer(file), tokenizer(file.parent / "hf")
    with safe_open(file.parent / "expected.safetensors", "numpy") as expected:
        assert ours.encode(expected.metadata()["text"]) == expected.get_tensor("input_ids").tolist()
    chat = [{"role": "user", "content": "Hi"}]
    assert ours.render_chat(chat) == theirs.render_chat(chat)
    assert ours.decode([319]) == ""
    assert ours.end_token_ids >= {306}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.parent.name)
@settings(max_examples=40)
@given(text=strategies.lists(strategies.sampled_from(PIECES)).map("".join))
def test_any_text(file, text):
    ours, theirs = tokenizer(file), tokenizer(file.parent / "hf")
    ids = theirs.encode(text)
    assert (ours.encode(text), ours.decode(ids)) == (ids, theirs.decode(ids))


@pytest.mark.parametrize("name", ["phi3", "gemma4small"])
def test_a_stream_goes_on_after_byte_tokens_that_are_not_utf_8(name):
    ours = tokenizer(f"{name}/hf")
    word, plus, stray = ours.encode("a the", False)[-1], 3 + ord("+"), 3 + 0x80
    texts = map(ours.stream(after=word), [plus, stray, word, plus, word])
    assert list(texts) == ["+", None, "\ufffd the", "+", " the"]


def test_a_bos_token_starts_plain_prompts_only(tmp_path):
    ours = tokenizer(edited(QWEN3, tmp_path, {"tokenizer.ggml.add_bos_token": True}))
    assert ours.encode("a") == [304, *ours.encode("a", add_special_tokens=False)]


def test_sentencepiece(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "bc", "ab", "▁a"]
    keys = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3, 6, 6] + [1] * 7,
        "scores": [-float(index) for index in range(12)],
        "bos_token_id": 1,
        **dict.fromkeys(["merges", "pre", "add_bos_token"], ABSENT),
    }
    ours = tokenizer(edited(QWEN3, tmp_path, {f"tokenizer.ggml.{k}": v for k, v in keys.items()}))
    ids = ours.encode("abc abé</s>")
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>", "</s>"]
    assert ours.decode(ids) == "abc abé"


@pytest.mark.parametrize("key", ["pre", "model"])
def test_an_unknown_tokenizer_is_refused(tmp_path, key):
    with pytest.raises(PacelineError, match=f"tokenizer.ggml.{key} is 'other'"):
        tokenizer(edited(QWEN3, tmp_path, {f"tokenizer.ggml.{key}": "other"}))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", "é".encode("utf-16"), "is not UTF-8"),
        ("chat_template.jinja", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer_config.json", b'{"eos_token": 7}', "found 7"),
    ],
)
def test_damaged_files_beside_the_tokenizer(tmp_path, name, content, cause):
    folder = Path(edited(TARGETS / "qwen3/hf", tmp_path))
    (folder / name).write_bytes(content)
    with pytest.raises(PacelineError, match=f"{name}.*{cause}"):
        tokenizer(folder)
