"""A model's tokenizer, special tokens and chat template, from its folder or its GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import read_json, refuse_lfs_pointer
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.errors import PacelineError

_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPACE = "\u2581"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = _CONTRACTIONS + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_QWEN35 = _CONTRACTIONS + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _BLANKS
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN += r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    nfc: bool = False
    whole_words: bool = False
    """Whether a piece that is in the vocabulary skips merging."""


# GGUF stores no pattern, only one of these names.
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "qwen2": _Splitting((_QWEN2,), nfc=True),
    "deepseek-r1-qwen": _Splitting((_QWEN2,), nfc=True),
    "qwen35": _Splitting((_QWEN35,), nfc=True),
    "llama-bpe": _Splitting((_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),), whole_words=True),
    "tekken": _Splitting((_TEKKEN,), whole_words=True),
    "laguna": _Splitting((r"[^\n]+|\n+", _QWEN2)),
}


class Vocabulary(NamedTuple):
    tokenizer: tokenizers.Tokenizer
    special: dict[str, str]
    """The text of `bos_token` and its like, which chat templates name."""
    template: str | None


class _Token(Description):
    content: str


def read_vocabulary(source: Path) -> Vocabulary:
    return _read_folder(source) if source.is_dir() else _read_gguf(GgufFile(source))


def _read_folder(folder: Path) -> Vocabulary:
    path = folder / "tokenizer.json"
    refuse_lfs_pointer(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise PacelineError(f"cannot read {path}: {error}") from None
    source = folder / "tokenizer_config.json"
    config = read_json(source, required=False)
    special = {
        name: token if isinstance(token, str) else parse(_Token, token, source).content
        for name in _SPECIAL
        if (token := config.get(name))
    }
    return Vocabulary(tokenizer, special, _chat_template(folder, config))


def read_template(path: Path) -> str:
    try:
        refuse_lfs_pointer(path)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PacelineError(f"{path} is not UTF-8 text. Save it as that") from None


def _chat_template(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_template(path)
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None


def _read_gguf(file: GgufFile) -> Vocabulary:
    tokens = file.require("tokenizer.ggml.tokens", list[str])
    types = file.require("tokenizer.ggml.token_type", list[int])
    model = file.require("tokenizer.ggml.model", str)
    if model not in ("gpt2", "llama"):
        raise PacelineError(
            f"{file.path}: tokenizer.ggml.model is {model!r}, and only gpt2 and llama are supported"
        )
    if len(types) != len(tokens):
        raise PacelineError(f"{file.path} lists {len(types)} token types for {len(tokens)} tokens")
    ids = {token: index for index, token in enumerate(tokens)}
    # Padding at the end is left out: no text encodes to it, and it decodes to nothing.
    while len(ids) > 1 and types[len(ids) - 1] == TokenType.UNUSED:
        ids.popitem()
    tokenizer = _byte_level(file, ids) if model == "gpt2" else _sentencepiece(file, ids)
    whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
            for token, kind in zip(tokens, types, strict=True)
            if kind in whole
        ]
    )
    special = {
        ours: tokens[index]
        for ours, theirs in _SPECIAL.items()
        if 0 <= (index := file.get(f"tokenizer.ggml.{theirs}_token_id", int, -1)) < len(tokens)
    }
    usual = model == "llama" or file.get("tokenizer.ggml.pre", str, "") in ("llama-bpe", "tekken")
    if file.get("tokenizer.ggml.add_bos_token", bool, usual) and (bos := special.get("bos_token")):
        begin = {"id": "bos", "ids": [tokens.index(bos)], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[begin])
    return Vocabulary(tokenizer, special, file.get("tokenizer.chat_template", str, None))


def _byte_level(file: GgufFile, ids: dict[str, int]) -> tokenizers.Tokenizer:
    name = file.require("tokenizer.ggml.pre", str)
    if name not in _SPLITTINGS:
        raise PacelineError(
            f"{file.path}: tokenizer.ggml.pre is {name!r}, and only these are supported: "
            f"{', '.join(_SPLITTINGS)}. Use the model's Hugging Face folder"
        )
    splitting, listed = _SPLITTINGS[name], file.require("tokenizer.ggml.merges", list[str])
    merges = [merge.partition(" ")[::2] for merge in listed]
    try:
        tokenizer = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=splitting.whole_words))
    except Exception as error:
        raise PacelineError(f"{file.path}: its merges do not fit its tokens: {error}") from None
    if file.get("tokenizer.ggml.normalizer.nfc", bool, splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """It joins whichever two neighbours make the best-scoring token, which is a list of merges."""
    tokens = file.require("tokenizer.ggml.tokens", list[str])
    scores = zip(file.require("tokenizer.ggml.scores", list[float]), tokens, strict=False)
    merges = [
        (token[:cut], token[cut:])
        for _, token in sorted(scores, key=lambda scored: -scored[0])
        for cut in range(1, len(token))
        if token in ids and token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = tokenizers.Tokenizer(BPE(ids, merges, byte_fallback=True))
    prefixed = file.get("tokenizer.ggml.add_space_prefix", bool, True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE * prefixed), normalizers.Replace(" ", _SPACE)]
    )
    to_text = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*to_text, decoders.Strip(" ", int(prefixed))])
    return tokenizer
