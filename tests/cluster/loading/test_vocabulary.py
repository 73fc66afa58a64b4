"""Tokenizers and chat templates in each of the layouts that folders have had."""

import json
import shutil

import pytest
from huggingface_hub import hf_hub_download
from transformers.utils import sentencepiece_model_pb2_new as sentencepiece
from transformers.utils.chat_template_utils import render_jinja_template

from paceline.loading.vocabulary import read_template, read_vocabulary
from paceline_workers.errors import PacelineError
from tests.support import SMOL, TARGETS, edited

QWEN3 = TARGETS / "qwen3"
TEXTS = ["It's  12\n\n3 the the", "<|im_start|>e\u0301 你🙂<think>a</think><|im_end|>\r\n ", "#"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def assert_same(folder, original):
    (ours, named, _), (theirs, their_named, _) = map(read_vocabulary, (folder, original))
    assert named == their_named
    for text in TEXTS:
        ids = theirs.encode(text).ids
        assert (ours.encode(text).ids, ours.decode(ids)) == (ids, theirs.decode(ids))


def qwen2_files(listed=True):
    whole = json.loads((QWEN3 / "hf" / "tokenizer.json").read_text())
    added = {token.pop("id"): token for token in whole["added_tokens"]}
    named = {"eos_token": "<|im_end|>", "pad_token": {"content": "<|endoftext|>"}}
    special = [token["content"] for token in added.values() if token["special"]]
    return {
        "vocab.json": whole["model"]["vocab"],
        "merges.txt": "\ufeff#version: 0.2\r\n"
        + "".join(f"{' '.join(pair)}\r\n" for pair in whole["model"]["merges"]),
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"}
        | (named | {"added_tokens_decoder": added} if listed else {}),
        "added_tokens.json": {token["content"]: index for index, token in added.items()},
        "special_tokens_map.json": named | {"additional_special_tokens": special},
    }


@pytest.mark.parametrize("listed", [True, False])
def test_vocab_and_merges(tmp_path, listed):
    assert_same(write(tmp_path, qwen2_files(listed)), QWEN3 / "hf")


@pytest.mark.download
def test_smollm2_without_its_tokenizer_json(tmp_path):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "tokenizer.json"):
        shutil.copy(hf_hub_download(SMOL, name), tmp_path)
    older = shutil.copytree(tmp_path, tmp_path / "older")
    (older / "tokenizer.json").unlink()
    assert_same(older, tmp_path)


@pytest.mark.parametrize(("legacy", "after"), [(True, "▁a"), (False, "a")])
def test_a_sentencepiece_model(tmp_path, legacy, after):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "bc", "ab", "▁a"]
    model = sentencepiece.ModelProto(trainer_spec={"model_type": "BPE"})
    for index, (piece, kind) in enumerate(zip(tokens, [2, 3, 3, 6, 6] + [1] * 7, strict=True)):
        model.pieces.add(piece=piece, score=-index, type=kind)
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    config = {"bos_token": "<s>", "legacy": legacy}
    write(tmp_path, {"tokenizer_config.json": config, "added_tokens.json": {"<more>": 12}})
    tokenizer, *_ = read_vocabulary(tmp_path)
    expected = ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>", "</s>", after, "<more>"]
    assert tokenizer.encode("abcé</s>a<more>").ids == list(map([*tokens, "<more>"].index, expected))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tekken.json": {}}, "no tokenizer.json, nor vocab.json"),
        ({"tokenizer.model": "IQ== 0\n"}, "not a SentencePiece model"),
        ({"tokenizer.model": ""}, "not plain BPE"),
        ({"vocab.json": {}}, "tokenizer_class of GPT2Tokenizer or Qwen2Tokenizer"),
        (qwen2_files() | {"merges.txt": "no such"}, "merges.txt: its merges do not fit"),
        (qwen2_files() | {"vocab.json": {"a": "b"}}, "vocab.json: a: .*integer"),
        (qwen2_files() | {"chat_template.json": {"chat_template": [7]}}, "json: chat_template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file(tmp_path, files, cause):
    with pytest.raises(PacelineError, match=cause):
        read_vocabulary(write(tmp_path, files))


NAMED = {
    "default": "\n{{ messages[0].content }}\n  \n",
    "tool_use": "{% macro f(t) %}<{{ t.name }}>{% endmacro %}\n{{ f(tools[0]) }}\n\n",
}
LISTED = [{"name": name, "template": text} for name, text in NAMED.items()]
LAYOUTS = {
    "list": {"tokenizer_config.json": {"chat_template": LISTED}},
    "table": {"tokenizer_config.json": {"chat_template": NAMED}},
    "processor": {"tokenizer_config.json": {}, "chat_template.json": {"chat_template": LISTED}},
    "files": {
        "chat_template.jinja": NAMED["default"],
        "additional_chat_templates/tool_use.jinja": NAMED["tool_use"],
    },
}


@pytest.mark.parametrize("layout", [*LAYOUTS, "gguf"])
def test_tools_choose_the_tool_use_template(tmp_path, layout):
    if layout == "gguf":
        key = "tokenizer.chat_template"
        keys = {key: NAMED["default"], f"{key}.tool_use": NAMED["tool_use"]}
        source = tmp_path / edited(QWEN3 / "model-f32.gguf", tmp_path, keys)
    else:
        source = write(tmp_path / edited(QWEN3 / "hf", tmp_path), LAYOUTS[layout])
    chats, ours = [[{"role": "user", "content": "Hi"}]], read_vocabulary(source).template
    for name, tools in {"default": None, "tool_use": [{"name": "f"}]}.items():
        expected = render_jinja_template(chats, tools, chat_template=NAMED[name])
        assert render_jinja_template(chats, tools, chat_template=ours) == expected


def test_a_json_file_named_as_the_template_is_not_taken_for_jinja(tmp_path):
    write(tmp_path, {"chat_template.json": {"chat_template": "{{ messages }}"}})
    assert read_template(tmp_path / "chat_template.json") == "{{ messages }}"
