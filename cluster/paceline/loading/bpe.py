"""Tokenizers built from lists of tokens, for models that come without a tokenizer.json."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Metaspace, Split
from tokenizers.pre_tokenizers import Sequence as InTurn

from paceline_workers.errors import PacelineError

_SPACE = "\u2581"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = _CONTRACTIONS + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_QWEN35 = _CONTRACTIONS + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _BLANKS
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS
_TEKKEN = "|".join(_WORDS) + r"|\p{N}" + _SIGNS
_GPT4O = "".join(f"{word}{_CONTRACTIONS[:-1]}?|" for word in _WORDS) + r"\p{N}{1,3}" + _SIGNS
_GPT4 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    nfc: bool = False
    whole_words: bool = False
    """Whether a piece that is in the vocabulary skips merging."""


# GGUF stores no pattern, only one of these names.
SPLITTINGS = {
    "gpt-2": Splitting((_GPT2,)),
    "smollm": Splitting((r"\p{N}", _GPT2)),
    "qwen2": Splitting((_QWEN2,), nfc=True),
    "deepseek-r1-qwen": Splitting((_QWEN2,), nfc=True),
    "qwen35": Splitting((_QWEN35,), nfc=True),
    "llama-bpe": Splitting((_GPT4,), whole_words=True),
    "dbrx": Splitting((_GPT4,)),
    "gpt-4o": Splitting((_GPT4O,), whole_words=True),
    "tekken": Splitting((_TEKKEN,), whole_words=True),
    "laguna": Splitting((r"[^\n]+|\n+", _QWEN2)),
}


def byte_level(
    source: Path, ids: dict[str, int], merges: Iterable[str], splitting: Splitting
) -> Tokenizer:
    tokenizer = _from_merges(source, ids, merges, ignore_merges=splitting.whole_words)
    if splitting.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = InTurn([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(
    ids: dict[str, int], scores: Iterable[tuple[float, str]], prefixed: bool, legacy: bool = True
) -> Tokenizer:
    """It joins whichever two neighbours make the best-scoring token, which is a list of merges.

    `prefixed` puts a space before the text, and with `legacy` also after each special token.
    """
    merges = [
        (token[:cut], token[cut:])
        for _, token in sorted(scores, key=lambda scored: -scored[0])
        for cut in range(1, len(token))
        if token in ids and token[:cut] in ids and token[cut:] in ids
    ]
    return _mark_spaces(Tokenizer(BPE(ids, merges, byte_fallback=True)), prefixed, legacy)


def sentencepiece_of_merges(source: Path, ids: dict[str, int], merges: Iterable[str]) -> Tokenizer:
    """Gemma 4's, which lists its merges in place of scores."""
    return _mark_spaces(_from_merges(source, ids, merges, byte_fallback=True), False, True)


def _from_merges(
    source: Path, ids: dict[str, int], merges: Iterable[str], **options: Any
) -> Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    try:
        return Tokenizer(BPE(ids, pairs, **options))
    except Exception as error:  # The library raises nothing narrower.
        raise PacelineError(f"{source}: its merges do not fit its tokens: {error}") from None


def _mark_spaces(tokenizer: Tokenizer, prefixed: bool, legacy: bool) -> Tokenizer:
    if legacy or not prefixed:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE * prefixed), normalizers.Replace(" ", _SPACE)]
        )
    else:
        tokenizer.pre_tokenizer = Metaspace(_SPACE, prepend_scheme="first", split=False)
    to_text = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*to_text, decoders.Strip(" ", int(prefixed))])
    return tokenizer


def keep_whole(
    tokenizer: Tokenizer,
    tokens: Sequence[str],
    types: Sequence[int],
    strips: Callable[[str], bool] = lambda _: False,
) -> None:
    """GGUF numbers the types of tokens as SentencePiece does.

    A token that `strips` takes the white space after it.
    """
    whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                rstrip=strips(token),
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
            )
            for token, kind in zip(tokens, types, strict=True)
            if kind in whole
        ]
    )


def begin_with(tokenizer: Tokenizer, bos: str | None) -> None:
    if bos and (index := tokenizer.token_to_id(bos)) is not None:
        begin = {"id": "bos", "ids": [index], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[begin])
