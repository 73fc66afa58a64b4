"""A model's tokenizer, special tokens and chat template, from its folder or its GGUF file."""

from pathlib import Path
from typing import NamedTuple

import tokenizers
from gguf import TokenType

from paceline.loading import bpe
from paceline.loading.tokenizer_files import read_tokenizer
from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import read_json, read_text
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.errors import PacelineError

_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_PHI3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"


class Vocabulary(NamedTuple):
    tokenizer: tokenizers.Tokenizer
    special: dict[str, str]
    """The text of `bos_token` and its like, which chat templates name."""
    template: str | None


class _NamedTemplate(Description):
    name: str
    template: str


class _Templates(Description):
    chat_template: str | list[_NamedTemplate] | dict[str, str] = {}  # noqa: RUF012 - It is copied

    @property
    def by_name(self) -> dict[str, str]:
        if isinstance(stated := self.chat_template, list):
            return {each.name: each.template for each in stated}
        return {"default": stated} if isinstance(stated, str) else stated


def read_vocabulary(source: Path) -> Vocabulary:
    if source.is_dir():
        return Vocabulary(*read_tokenizer(source), _folder_template(source))
    return _read_gguf(GgufFile(source))


def read_template(path: Path) -> str:
    """A Jinja file, or a JSON file that holds one under `chat_template`."""
    if path.suffix != ".json":
        return read_text(path)
    named = parse(_Templates, read_json(path), path).by_name
    return _one_template(named.get("default"), named.get("tool_use")) or ""


def _folder_template(folder: Path) -> str | None:
    named: dict[str, str] = {}
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        named |= parse(_Templates, read_json(path, required=False), path).by_name
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if in_files := {name: read_text(path) for name, path in files.items() if path.exists()}:
        named = in_files if "default" in in_files else named | in_files
    return _one_template(named.get("default"), named.get("tool_use"))


def _one_template(default: str | None, tool_use: str | None) -> str | None:
    """One that is `tool_use` when there are tools, as transformers chooses."""
    if not (default and tool_use):
        return default or tool_use
    # Jinja drops a template's last newline. A plus keeps it from trimming any more.
    default, tool_use = default.removesuffix("\n"), tool_use.removesuffix("\n")
    return "{% if tools +%}" + tool_use + "{%+ else +%}" + default + "{%+ endif %}"


def _read_gguf(file: GgufFile) -> Vocabulary:
    tokens = file.require("tokenizer.ggml.tokens", list[str])
    types = file.require("tokenizer.ggml.token_type", list[int])
    model = file.require("tokenizer.ggml.model", str)
    readers = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
    if model not in readers:
        raise PacelineError(
            f"{file.path}: tokenizer.ggml.model is {model!r}, and only these are supported: "
            f"{', '.join(readers)}"
        )
    if len(types) != len(tokens):
        raise PacelineError(f"{file.path} lists {len(types)} token types for {len(tokens)} tokens")
    ids = {token: index for index, token in enumerate(tokens)}
    # Padding at the end is left out: no text encodes to it, and it decodes to nothing.
    while len(ids) > 1 and types[len(ids) - 1] == TokenType.UNUSED:
        ids.popitem()
    tokenizer = readers[model](file, ids)
    # GGUF has no key for this, which Phi-3's tokenizer does and its prompts rely on.
    phi3 = (file.architecture, model) == ("phi3", "llama")
    bpe.keep_whole(tokenizer, tokens, types, lambda token: phi3 and token not in _PHI3_UNSTRIPPED)
    special = {
        ours: tokens[index]
        for ours, theirs in _SPECIAL.items()
        if 0 <= (index := file.get(f"tokenizer.ggml.{theirs}_token_id", int, -1)) < len(tokens)
    }
    usual = model != "gpt2" or file.get("tokenizer.ggml.pre", str, "") in ("llama-bpe", "tekken")
    if file.get("tokenizer.ggml.add_bos_token", bool, usual):
        bpe.begin_with(tokenizer, special.get("bos_token"))
    templates = (file.get(f"tokenizer.chat_template{end}", str, None) for end in ("", ".tool_use"))
    return Vocabulary(tokenizer, special, _one_template(*templates))


def _byte_level(file: GgufFile, ids: dict[str, int]) -> tokenizers.Tokenizer:
    name = file.require("tokenizer.ggml.pre", str)
    if name not in bpe.SPLITTINGS:
        raise PacelineError(
            f"{file.path}: tokenizer.ggml.pre is {name!r}, and only these are supported: "
            f"{', '.join(bpe.SPLITTINGS)}. Use the model's Hugging Face folder"
        )
    splitting, merges = bpe.SPLITTINGS[name], file.require("tokenizer.ggml.merges", list[str])
    nfc = file.get("tokenizer.ggml.normalizer.nfc", bool, splitting.nfc)
    return bpe.byte_level(file.path, ids, merges, splitting._replace(nfc=nfc))


def _sentencepiece(file: GgufFile, ids: dict[str, int]) -> tokenizers.Tokenizer:
    tokens = file.require("tokenizer.ggml.tokens", list[str])
    scores = zip(file.require("tokenizer.ggml.scores", list[float]), tokens, strict=False)
    return bpe.sentencepiece(ids, scores, file.get("tokenizer.ggml.add_space_prefix", bool, True))


def _gemma4(file: GgufFile, ids: dict[str, int]) -> tokenizers.Tokenizer:
    merges = file.require("tokenizer.ggml.merges", list[str])
    return bpe.sentencepiece_of_merges(file.path, ids, merges)
