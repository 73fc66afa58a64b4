"""Which target and drafter the settings mean, checked before anything heavy starts."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from paceline.config import DRAFTER_OVERRIDES, Settings
from paceline.loading.pairing import match_vocabularies
from paceline_workers.checkpoints.drafters import MTP, DrafterCheckpoint, Overrides, open_drafter
from paceline_workers.checkpoints.files import read_text
from paceline_workers.checkpoints.hub import local_path
from paceline_workers.checkpoints.targets import TargetCheckpoint, TargetConfig, open_target
from paceline_workers.checkpoints.targets.sharding import shard
from paceline_workers.drafter.sources import SOURCES
from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "Qwen/Qwen3-4B"
_GPU_MODEL_BYTES = 20 * 2**30  # Its weights and its drafter's, and a cache for its whole context.


@dataclass(frozen=True)
class _Pair:
    drafter: str
    sources: tuple[str, ...] = ()
    """Those that add to its tokens a round."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """The chat template's settings that the drafter was trained under."""


_PACKAGED = "packaged:"
_NO_THINKING = {"enable_thinking": False}
_KNOWN_PAIRS = {
    CPU_MODEL: _Pair(f"{_PACKAGED}smollm2-135m-instruct.gguf", ("lookup",)),
    GPU_MODEL: _Pair("z-lab/Qwen3-4B-DFlash-b16", template_options=_NO_THINKING),
    "Qwen/Qwen3-8B": _Pair("z-lab/Qwen3-8B-DFlash-b16", template_options=_NO_THINKING),
}


@dataclass(frozen=True)
class Models:
    """Hub ids stay as they are, so that a replica on any node can fetch its own copy."""

    name: str
    """The target's name in the API."""
    target: str
    drafter: str | None
    sources: tuple[str, ...]
    """Of guesses that need no model."""
    taps: tuple[int, ...]
    max_model_len: int
    """Unless the settings give it, a target shortens this to what its memory holds."""
    template_options: Mapping[str, Any]
    chat_template: str | None = None
    """In place of the model's own."""
    parse_special_tokens: bool = False
    aliases: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.aliases]))

    @property
    def draft_model(self) -> str | None:
        return _unpack(self.drafter) if self.drafter else None

    @property
    def drafts(self) -> bool:
        return self.draft_model is not None or bool(self.sources)

    def open_target(self) -> TargetCheckpoint:
        return open_target(self.target)

    def open_drafter(self, target: TargetConfig, overrides: Overrides) -> DrafterCheckpoint | None:
        ref = self.draft_model
        return match_vocabularies(open_drafter(ref, target, overrides), target) if ref else None


M = TypeVar("M", bound=Models)


def choose_models(settings: Settings, kind: Callable[..., M]) -> tuple[M, TargetConfig]:
    """Downloads what is missing, and refuses unsound pairs. `kind` opens the checkpoints."""
    ref = settings.model or _default_model()
    template = _read_template(settings.chat_template) if settings.chat_template else None
    pair = _KNOWN_PAIRS.get(ref)
    block, sources = _choose_drafter(settings.drafter, pair)
    # Whatever the drafter, since the choice of drafter must not change the text.
    options = pair.template_options if pair else {}
    served = settings.served_model_name or ref
    name, *aliases = [served] if isinstance(served, str) else served
    models = kind(name, _pin(ref), block and _pin(block, True), sources, (), 0, options, template)

    models = replace(models, parse_special_tokens=settings.parse_special_tokens)
    checkpoint = models.open_target()
    target = checkpoint.config
    shard(checkpoint, 0, settings.tensor_parallel_size)
    limit = target.stack.max_position_embeddings
    if (length := settings.max_model_len or limit) > limit:
        raise PacelineError(f"max_model_len is {length}, but {ref} allows {limit}")
    taps = _check_drafter(models.open_drafter(target, settings.overrides), settings)
    reason = "as asked" if settings.drafter else "its known pair" if pair else "no pair is known"
    named = " with ".join(filter(None, [block, *sources])) or "none"
    logger.info("Target: %s. Drafter: %s (%s)", ref, named, reason)
    return replace(models, taps=taps, max_model_len=length, aliases=tuple(aliases)), target


def _read_template(given: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    inline = "{{" in given or "{%" in given
    name, text = (
        ("chat_template", given) if inline else (given, read_text(Path(given).expanduser()))
    )
    try:
        render_jinja_template([], chat_template=text)
    except TemplateSyntaxError as error:
        raise PacelineError(f"{name}, line {error.lineno}: {error.message}") from None
    if "messages" not in text:
        raise PacelineError(f"{name} is not a chat template: it never reads `messages`")
    return text


def _check_drafter(checkpoint: DrafterCheckpoint | None, settings: Settings) -> tuple[int, ...]:
    """Returns its taps."""
    if checkpoint is None:
        for name in (*DRAFTER_OVERRIDES, "drafter_quantization"):
            if getattr(settings, name) != Settings.model_fields[name].default:
                raise PacelineError(
                    f"{name} is set, but there is no block drafter for it to change"
                )
        return ()
    for doubt in checkpoint.doubts:
        logger.warning("%s", doubt)
    if checkpoint.config.lineage == "eagle3":  # Whose files number them in several ways.
        logger.info("Its taps are %s (see --drafter-taps)", list(checkpoint.config.taps))
    return checkpoint.config.taps


def split_drafter(asked: str) -> tuple[str, tuple[str, ...]]:
    """`--drafter` as the part that names a model, which may be empty, and the sources after it."""
    parts, sources = asked.split("+"), list[str]()
    while parts and parts[-1] in SOURCES:
        sources.insert(0, parts.pop())
    name = "+".join(parts)
    if sources and ((parts and name in ("", "none")) or len(set(sources)) < len(sources)):
        raise PacelineError(f"drafter {asked!r}: +{sources[-1]} must follow a block drafter")
    return name, tuple(sources)


def _choose_drafter(asked: str | None, pair: _Pair | None) -> tuple[str | None, tuple[str, ...]]:
    """The draft model, if any, and the sources that add branches."""
    if asked is None:
        return (pair.drafter, pair.sources) if pair else (None, ("lookup",))
    name, sources = split_drafter(asked)
    if name == "default":
        return (pair.drafter, sources) if pair else (None, sources or ("lookup",))
    return name if name not in ("", "none") else None, sources


def _unpack(ref: str) -> str:
    """Wherever this node has the package installed."""
    name = ref.removeprefix(_PACKAGED)
    return ref if name == ref else str(Path(__file__).parents[1] / "data" / name)


def _pin(ref: str, drafter: bool = False) -> str:
    """The same for a process with another home or working folder."""
    path = None if drafter and ref == MTP else local_path(ref, drafter)
    return str(path.absolute()) if path else ref


def _default_model() -> str:
    return GPU_MODEL if max(local_gpus(), default=0) >= _GPU_MODEL_BYTES else CPU_MODEL


def local_gpus() -> list[int]:
    """The bytes of memory in each of this machine's GPUs."""
    if not shutil.which("nvidia-smi"):  # Spares a CPU server's launcher the import of torch.
        return []
    import torch

    cards = range(torch.cuda.device_count())
    return [torch.cuda.get_device_properties(card).total_memory for card in cards]
