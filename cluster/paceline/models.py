"""Which target and drafter the settings mean, checked before anything heavy starts."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.config import Settings
from paceline_workers.checkpoints.formats import open_drafter
from paceline_workers.checkpoints.target import open_target
from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "Qwen/Qwen3-4B"
_GPU_MODEL_BYTES = 20 * 2**30  # Its weights and its drafter's, and a cache for its whole context.


@dataclass(frozen=True)
class _Pair:
    drafter: str
    lookup_pays: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """The chat template's settings that the drafter was trained under."""


_NO_THINKING = {"enable_thinking": False}
_KNOWN_PAIRS = {
    CPU_MODEL: _Pair(str(Path(__file__).parent / "data" / "smollm2-135m-instruct.gguf"), True),
    GPU_MODEL: _Pair("z-lab/Qwen3-4B-DFlash-b16", template_options=_NO_THINKING),
    "Qwen/Qwen3-8B": _Pair("z-lab/Qwen3-8B-DFlash-b16", template_options=_NO_THINKING),
}


@dataclass(frozen=True)
class Models:
    """References rather than paths, so that a replica on any node can open them."""

    target: str
    block_drafter: str | None
    lookup: bool
    taps: tuple[int, ...]
    max_model_len: int
    template_options: Mapping[str, Any]

    @property
    def drafts(self) -> bool:
        return self.block_drafter is not None or self.lookup


def resolve_models(settings: Settings) -> Models:
    """Downloads what is missing, and refuses unsound checkpoints and pairs."""
    ref = settings.model or _default_model()
    target = open_target(ref).config
    limit = target.stack.max_position_embeddings
    if (settings.max_model_len or limit) > limit:
        raise PacelineError(f"max_model_len is {settings.max_model_len}, but {ref} allows {limit}")

    pair = _KNOWN_PAIRS.get(ref)
    block, lookup = _choose_drafter(settings.drafter, pair)
    taps = open_drafter(block, target).config.taps if block else ()
    reason = "as asked" if settings.drafter else "its known pair" if pair else "no pair is known"
    named = " with ".join(filter(None, [block, "lookup" if lookup else None])) or "none"
    logger.info("Target: %s. Drafter: %s (%s)", ref, named, reason)
    # Whatever the drafter, since the choice of drafter must not change the text.
    options = pair.template_options if pair else {}
    return Models(ref, block, lookup, taps, settings.max_model_len or limit, options)


def _choose_drafter(asked: str | None, pair: _Pair | None) -> tuple[str | None, bool]:
    """The block drafter, if any, and whether lookup adds branches."""
    if asked is None:
        return (pair.drafter, pair.lookup_pays) if pair else (None, True)
    if asked in ("none", "lookup"):
        return None, asked == "lookup"
    name = asked.removesuffix("+lookup")
    if name in ("", "none", "lookup"):
        raise PacelineError(f"drafter {asked!r}: +lookup must follow a block drafter")
    if name == "default":
        return (pair.drafter, name != asked) if pair else (None, True)
    return name, name != asked


def _default_model() -> str:
    if not shutil.which("nvidia-smi"):  # Spares a CPU server's launcher the import of torch.
        return CPU_MODEL
    import torch

    roomy = torch.cuda.is_available() and (
        torch.cuda.get_device_properties(0).total_memory >= _GPU_MODEL_BYTES
    )
    return GPU_MODEL if roomy else CPU_MODEL
