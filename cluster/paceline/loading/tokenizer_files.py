"""The tokenizer in a Hugging Face folder: tokenizer.json, or the files that came before it."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, RootModel
from tokenizers import AddedToken, Tokenizer

from paceline.loading import bpe
from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import read_json, read_text, refuse_lfs_pointer
from paceline_workers.errors import PacelineError

_SPLITTING_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}


class _Token(Description):
    content: str
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


def _spelt_out(token: Any) -> Any:
    return {"content": token} if isinstance(token, str) else token


_Named = Annotated[_Token, BeforeValidator(_spelt_out)]


class _SpecialTokens(Description):
    bos_token: _Named | None = None
    eos_token: _Named | None = None
    unk_token: _Named | None = None
    pad_token: _Named | None = None
    additional_special_tokens: tuple[_Named, ...] = ()


class _Config(_SpecialTokens):
    tokenizer_class: str = ""
    added_tokens_decoder: dict[NonNegativeInt, _Token] = {}  # noqa: RUF012 - Pydantic copies
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool = True


def read_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """With the text of `bos_token` and its like."""
    config = _read_config(folder)
    special = {name: token.content for name, token in config if isinstance(token, _Token)}
    if (path := folder / "tokenizer.json").exists():
        text = read_text(path)
        try:
            return Tokenizer.from_str(text), special
        except Exception as error:  # The library raises nothing narrower.
            raise PacelineError(f"cannot read {path}: {error}") from None
    added = {token: index for index, token in config.added_tokens_decoder.items()} or {
        _Token(content=text, special=False): index
        for text, index in _read_ids(folder / "added_tokens.json", required=False).items()
    }
    ids = {token.content: index for token, index in added.items()}
    if (folder / "vocab.json").exists():
        tokenizer, usually_begins = _from_merges(folder, config, ids), False
    elif (path := folder / "tokenizer.model").exists():
        tokenizer, usually_begins = _from_sentencepiece(path, config, ids), True
    else:
        raise PacelineError(
            f"{folder} has no tokenizer.json, nor vocab.json and merges.txt, nor tokenizer.model"
        )
    named = [*special.values(), *(each.content for each in config.additional_special_tokens)]
    tokenizer.add_tokens([AddedToken(**dict(token)) for token in added])
    tokenizer.add_special_tokens(
        [each for each in named if tokenizer.token_to_id(each) is not None]
    )
    if usually_begins if config.add_bos_token is None else config.add_bos_token:
        bpe.begin_with(tokenizer, special.get("bos_token"))
    return tokenizer, special


def _read_config(folder: Path) -> _Config:
    """Older folders name their special tokens in a file of their own."""
    older, path = folder / "special_tokens_map.json", folder / "tokenizer_config.json"
    named = parse(_SpecialTokens, read_json(older, required=False), older)
    config = parse(_Config, read_json(path, required=False), path)
    return config.model_copy(update={k: v for k, v in named if k not in config.model_fields_set})


def _read_ids(path: Path, required: bool = True) -> dict[str, int]:
    return parse(RootModel[dict[str, NonNegativeInt]], read_json(path, required), path).root


def _from_merges(folder: Path, config: _Config, added: dict[str, int]) -> Tokenizer:
    """These files do not say where text is split before merging. The tokenizer's class does."""
    name = _SPLITTING_OF_CLASS.get(config.tokenizer_class.removesuffix("Fast"))
    if name is None or config.add_prefix_space:
        raise PacelineError(
            f"{folder} has no tokenizer.json. Without one, tokenizer_config.json must have a "
            f"tokenizer_class of {' or '.join(_SPLITTING_OF_CLASS)}, and no add_prefix_space"
        )
    ids, path = _read_ids(folder / "vocab.json"), folder / "merges.txt"
    lines = read_text(path).split("\n")
    merges = [line.strip() for line in lines if line.strip() and not line.startswith("#version")]
    # SmolLM and StarCoder claim GPT-2's class but set digits apart, so no merge of theirs has one.
    if name == "gpt-2" and not re.search("[0-9]", "".join(merges)):
        name = "smollm"
    return bpe.byte_level(path, ids | added, merges, bpe.SPLITTINGS[name])


def _from_sentencepiece(path: Path, config: _Config, added: dict[str, int]) -> Tokenizer:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from transformers.utils import sentencepiece_model_pb2_new as messages

    refuse_lfs_pointer(path)
    try:
        model = vars(messages)["ModelProto"].FromString(path.read_bytes())
    except DecodeError:
        raise PacelineError(f"{path} is not a SentencePiece model. Add tokenizer.json") from None
    training, spec = model.trainer_spec, model.normalizer_spec
    if training.model_type != training.BPE or spec.precompiled_charsmap:
        raise PacelineError(f"{path} is not plain BPE, as Llama's is. Add tokenizer.json")
    tokens = [each.piece for each in model.pieces]
    tokenizer = bpe.sentencepiece(
        {token: index for index, token in enumerate(tokens)} | added,
        ((each.score, each.piece) for each in model.pieces),
        spec.add_dummy_prefix and config.add_prefix_space is not False,
        config.legacy,
    )
    bpe.keep_whole(tokenizer, tokens, [each.type for each in model.pieces])
    return tokenizer
