"""Target models in Hugging Face folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from paceline_workers.checkpoints.hub import locate, read_json
from paceline_workers.checkpoints.stack import Description, Stack, parse, read_stack
from paceline_workers.checkpoints.weights import Weights, open_safetensors
from paceline_workers.errors import PacelineError

EMBEDDING = "model.embed_tokens.weight"


class _Architecture(Description):
    model_type: Literal["llama", "qwen3"]
    quantization_config: None = None
    use_sliding_window: Literal[False] = False
    vocab_size: PositiveInt
    tie_word_embeddings: bool = False


class _EndTokens(Description):
    eos_token_id: int | list[int] = []  # noqa: RUF012 - Pydantic copies defaults


@dataclass(frozen=True)
class TargetConfig:
    folder: Path
    stack: Stack
    vocab_size: int
    head: str
    """The name of the output matrix, which may be the embedding."""
    end_token_ids: frozenset[int]


@dataclass(frozen=True)
class TargetCheckpoint:
    config: TargetConfig
    weights: Weights


def read_target_config(folder: Path) -> TargetConfig:
    if not folder.is_dir():
        raise PacelineError(f"{folder} is a file, but a target must be a Hugging Face folder")
    source, generation = folder / "config.json", folder / "generation_config.json"
    config = read_json(source)
    architecture = parse(_Architecture, config, source)
    ends: set[int] = set()
    for path, values in ((source, config), (generation, read_json(generation, required=False))):
        ids = parse(_EndTokens, values, path).eos_token_id
        ends.update([ids] if isinstance(ids, int) else ids)
    stack = read_stack(config, source, qk_norm=architecture.model_type == "qwen3")
    head = EMBEDDING if architecture.tie_word_embeddings else "lm_head.weight"
    return TargetConfig(folder, stack, architecture.vocab_size, head, frozenset(ends))


def open_target(ref: str) -> TargetCheckpoint:
    config = read_target_config(locate(ref))
    weights = open_safetensors(config.folder)
    table = (config.vocab_size, config.stack.hidden_size)
    expected = config.stack.shapes("model.") | {EMBEDDING: table, "lm_head.weight": table}
    # Some tied checkpoints store the head a second time.
    weights.check(expected, optional=["lm_head.weight"] if config.head == EMBEDDING else [])
    return TargetCheckpoint(config, weights)
