"""The models that have a known drafter or a small sibling, and how a copy of one is recognised."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from paceline_workers.checkpoints.files import config_file, read_json
from paceline_workers.checkpoints.gguf_file import SHARD, GgufFile
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.errors import PacelineError

PACKAGED = "packaged:"


class _Family(NamedTuple):
    """Chat models that share a tokenizer."""

    architectures: tuple[str, ...]
    vocab_sizes: tuple[int, ...]
    end_of_turn: int
    """Not among a base model's end tokens."""
    sibling: str
    least_width: int
    """A narrower model is too close to the sibling's size for that to pay."""

    def holds(self, target: TargetConfig) -> bool:
        alike = target.architecture in self.architectures and target.vocab_size in self.vocab_sizes
        return alike and self.end_of_turn in target.end_token_ids


_SMOLLM2 = _Family(("llama",), (49152,), 2, "HuggingFaceTB/SmolLM2-135M-Instruct", 2048)
_QWEN2 = _Family(("qwen2",), (151936, 152064), 151645, "Qwen/Qwen2.5-0.5B-Instruct", 2048)
_QWEN3 = _Family(("qwen3", "qwen3_moe"), (151936,), 151645, "Qwen/Qwen3-0.6B", 2560)
_LLAMA3 = _Family(("llama",), (128256,), 128009, "meta-llama/Llama-3.2-1B-Instruct", 4096)


class _Shape(NamedTuple):
    family: _Family
    layers: int
    width: int
    rope_theta: float
    least_context: int = 0

    def fits(self, target: TargetConfig) -> bool:
        stack = target.stack
        return (
            self.family.holds(target)
            and (len(stack.layers), stack.hidden_size) == (self.layers, self.width)
            and stack.attentions[0].rope.rope_theta == self.rope_theta
            and stack.max_position_embeddings >= self.least_context
        )


class Pair(NamedTuple):
    model: str
    drafter: str
    shape: _Shape | None = None
    """If no other model of the publisher's has it."""
    sources: tuple[str, ...] = ()
    """Those that are known to add to its tokens a round."""


def _qwen(model: str, drafter: str, *sizes: int) -> Pair:
    shape = _Shape(_QWEN3, sizes[0], sizes[1], 1e6) if sizes else None
    return Pair(f"Qwen/{model}", drafter.format(model), shape)


PAIRS = (
    Pair(
        _SMOLLM2.sibling,
        f"{PACKAGED}smollm2-135m-instruct.gguf",
        _Shape(_SMOLLM2, 30, 576, 1e5),
        ("lookup",),
    ),
    _qwen("Qwen3-1.7B", "AngelSlim/{}_eagle3", 28, 2048),
    _qwen("Qwen3-4B", "z-lab/{}-DFlash-b16", 36, 2560),
    _qwen("Qwen3-8B", "z-lab/{}-DFlash-b16", 36, 4096),
    _qwen("Qwen3-14B", "deepseek-ai/dspark_qwen3_14b_block7", 40, 5120),
    _qwen("Qwen3-32B", "RedHatAI/{}-speculator.eagle3", 64, 5120),
    _qwen("Qwen3-30B-A3B", "RedHatAI/{}-speculator.dflash", 48, 2048),
    _qwen("Qwen3-30B-A3B-Instruct-2507", "RedHatAI/{}-speculator.dflash"),
    _qwen("Qwen3-Coder-30B-A3B-Instruct", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
    _qwen("Qwen3-235B-A22B", "RedHatAI/{}-speculator.eagle3", 94, 4096),
    *(
        _qwen(f"Qwen3.5-{size}", "z-lab/{}-DFlash")
        for size in ("4B", "9B", "27B", "35B-A3B", "122B-A10B")
    ),
    _qwen("Qwen3.6-27B", "z-lab/{}-DFlash"),
    _qwen("Qwen3.6-35B-A3B", "z-lab/{}-DFlash"),
    _qwen("Qwen3.8-27B", "z-lab/{}-DFlash2"),
    _qwen("Qwen3-Coder-Next", "z-lab/{}-DFlash"),
    *(
        Pair(f"{owner}/{name}", f"z-lab/{name}-DFlash")
        for owner, names in (
            ("openai", ("gpt-oss-20b", "gpt-oss-120b")),
            ("google", ("gemma-4-26B-A4B-it", "gemma-4-31B-it")),
        )
        for name in names
    ),
    Pair("google/gemma-4-12B-it", "deepseek-ai/dspark_gemma4_12b_block7"),
    Pair(
        "meta-llama/Llama-3.1-8B-Instruct",
        "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
        _Shape(_LLAMA3, 32, 4096, 5e5, least_context=131072),
    ),
    Pair("meta-llama/Llama-3.3-70B-Instruct", "RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3"),
    Pair("poolside/Laguna-XS-2.1", "poolside/Laguna-XS-2.1-DFlash"),
)

_WORD = r"(?<![a-z0-9])(?:{})(?![a-z0-9])"
_SIZE = re.compile(_WORD.format(r"\d+(\.\d+)?[bm]"), re.I)
# What the name of a copy adds: the publisher, the format, the precision.
_PACKAGING = re.compile(
    _WORD.format(
        r"meta|huggingfacetb|poolside|openai|google|unsloth|my|local|copy|model|hf|json|gguf|"
        r"mtp|128k|[it]?q\d(_[01kmslxn]+)*|ud|i1|imat(rix)?|(b?f|(nv|mx)?fp|int)\d+|w\da\d+|\dbits?|"
        r"awq|gptq|qat|quantized|dynamic|static|block|pertensor"
    )
)


def known_pair(ref: str, target: TargetConfig) -> Pair | None:
    """By a name, or else by the shape, unless a name with a size in it is another model's."""
    cached = [part for part in target.source.parts if part.startswith("models--")]
    paths = Path(ref.partition(":")[0]), target.source, target.source.resolve()
    given = [*cached[-1:], *(path.name for path in paths)]
    sized = next(filter(_SIZE.search, given), None)
    for name in [sized] if sized else [*given, *_other_names(target.source)]:
        if pair := next((each for each in PAIRS if _words(each.model) == _words(name)), None):
            return pair
    shaped = (pair for pair in PAIRS if pair.shape and pair.shape.fits(target))
    return next((pair for pair in shaped if _words(sized or "") <= _words(pair.model)), None)


def small_sibling(target: TargetConfig) -> str | None:
    for family in (_SMOLLM2, _QWEN2, _QWEN3, _LLAMA3):
        if family.holds(target) and target.stack.hidden_size >= family.least_width:
            return family.sibling
    return None


def _other_names(source: Path) -> list[str]:
    """These can only confirm, since converters and trainers leave all sorts of things in them."""
    with contextlib.suppress(PacelineError):  # The suffix cannot tell: Ollama's files have none.
        return [source.parent.name, GgufFile(source).get("general.name", str, "")]
    config = config_file(source)
    return [config.parent.name, str(read_json(config).get("_name_or_path"))]


def _words(name: str) -> set[str]:
    """`Qwen_Qwen3-8B-Q4_K_M.gguf` and `qwen3 8b` both have qwen, 3 and 8b."""
    name = re.split("/|--", SHARD.sub("", name).lower())[-1]
    return set(re.findall(r"[a-z]+|\d+(?:\.\d+)?[bm]?", _PACKAGING.sub("", name)))
