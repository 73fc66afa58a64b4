"""Which target and drafter the settings mean, checked before anything heavy starts."""

import json
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from paceline.config import DRAFTER_OVERRIDES, Settings
from paceline.loading.choices import AS_ASKED, Choice, drafter_choices, split_drafter
from paceline.loading.known import PACKAGED, known_pair
from paceline.loading.pairing import match_vocabularies
from paceline.loading.vocabulary import read_template
from paceline.speculative_config import SpeculativeConfig
from paceline_workers.checkpoints.drafters import MTP, DrafterCheckpoint, Overrides, open_drafter
from paceline_workers.checkpoints.hub import local_path
from paceline_workers.checkpoints.repository import at_revision
from paceline_workers.checkpoints.targets import TargetCheckpoint, TargetConfig, open_target
from paceline_workers.checkpoints.targets.lora import open_adapter
from paceline_workers.checkpoints.targets.scaling import with_rope_scaling
from paceline_workers.checkpoints.targets.sharding import shard
from paceline_workers.drafter.guesses import Source
from paceline_workers.drafter.sources import SOURCES
from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "Qwen/Qwen3-4B"
_GPU_MODEL_BYTES = 20 * 2**30  # Its weights and its drafter's, and a cache for its whole context.
# As their drafters were trained. Whatever the drafter, so that none changes a model's text.
_THINKING_OFF = (GPU_MODEL, "Qwen/Qwen3-8B")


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
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The defaults for a request."""
    rope_scaling: str | None = None
    aliases: tuple[str, ...] = ()
    fallbacks: tuple[Choice, ...] = ()
    """What to try next, if the user did not name the drafter."""
    learn: str | None = None
    """The folder in which a drafter is being learned."""
    adapters: Mapping[str, str] = field(default_factory=dict)
    """Where each LoRA adapter is, by its name in the API."""
    vocabulary: str = ""
    """A digest of the target's tokens and their ids."""
    hidden_size: int = 0
    projected_width: int = 0
    """Of what the drafter's projection makes of a position's taps. 0 if it has none."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.aliases, *self.adapters]))

    @property
    def draft_model(self) -> str | None:
        return _unpack(self.drafter) if self.drafter else None

    @property
    def drafts(self) -> bool:
        return self.draft_model is not None or bool(self.sources)

    def without_draft_model(self) -> Self:
        sources = self.fallbacks[-1].sources if self.fallbacks else ("lookup",)
        return replace(
            self, drafter=None, sources=sources, taps=(), fallbacks=(), projected_width=0
        )

    def open_target(self) -> TargetCheckpoint:
        return with_rope_scaling(open_target(self.target), self.rope_scaling)

    def open_with_adapters(self) -> TargetCheckpoint:
        target = self.open_target()
        adapters = {name: open_adapter(ref, target.config) for name, ref in self.adapters.items()}
        return replace(target, adapters=adapters)

    def open_drafter(self, target: TargetConfig, overrides: Overrides) -> DrafterCheckpoint | None:
        ref = self.draft_model
        return match_vocabularies(open_drafter(ref, target, overrides), target) if ref else None

    def open_sources(self, settings: Settings) -> list[Source]:
        options = settings.speculative.source_options if settings.speculative else {}
        return [SOURCES[name](**options.get(name, {})) for name in self.sources]


M = TypeVar("M", bound=Models)


def choose_models(settings: Settings, kind: Callable[..., M]) -> tuple[M, TargetConfig]:
    """Downloads what is missing, and refuses unsound pairs. `kind` opens the checkpoints."""
    ref = settings.model or _default_model()
    template = _read_template(settings.chat_template) if settings.chat_template else None
    speculative = settings.speculative
    asked = speculative.drafter(ref) if speculative else settings.drafter
    split_drafter(asked or "default")  # A slip in it should not have to wait for a download.
    served = settings.served_model_name or ref
    name, *aliases = [served] if isinstance(served, str) else served
    if taken := settings.adapters.keys() & {name, *aliases}:
        raise PacelineError(f"lora_modules: {min(taken)!r} is already the model's own name")
    models = kind(name, _pin(_revised(ref, settings.revision)), None, (), (), 0, {}, template)

    models = replace(
        models,
        parse_special_tokens=settings.parse_special_tokens,
        rope_scaling=settings.rope_scaling,
        adapters={each: _pin(path) for each, path in settings.adapters.items()},
    )
    checkpoint = models.open_with_adapters()
    target = checkpoint.config
    shard(checkpoint, 0, settings.tensor_parallel_size)
    limit = target.stack.max_position_embeddings
    if (length := settings.max_model_len or limit) > limit:
        raise PacelineError(f"max_model_len is {length}, but {ref} allows {limit}")
    logger.info("Target: %s", ref)
    choices = drafter_choices(asked, ref, target)
    _check_settings(choices[0], settings)
    if any(value is not None for value in settings.overrides):  # They are for the first alone.
        del choices[1:]
    pair = known_pair(ref, target)
    options = {"enable_thinking": False} if pair and pair.model in _THINKING_OFF else {}
    options |= json.loads(settings.default_chat_template_kwargs or "{}")
    models = replace(models, max_model_len=length, aliases=tuple(aliases), template_options=options)
    return _with_first(choices, models, target, settings), target


def with_next_drafter(models: M, settings: Settings, refusal: PacelineError) -> M:
    """In place of a drafter that the user did not name, and that cannot be used."""
    if not models.fallbacks:
        raise refusal
    logger.warning("Going on without the drafter %s: %s", models.drafter, refusal)
    return _with_first(models.fallbacks, models, models.open_target().config, settings)


def _with_first(
    choices: Sequence[Choice], models: M, target: TargetConfig, settings: Settings
) -> M:
    choice = choices[0]
    drafter = choice.drafter and _pin(choice.drafter, drafter=True)
    models = replace(models, drafter=drafter, sources=choice.sources, fallbacks=tuple(choices[1:]))
    try:
        checkpoint = models.open_drafter(target, settings.overrides)
    except PacelineError as refusal:
        return with_next_drafter(models, settings, refusal)
    change = "" if choice.reason == AS_ASKED else ". --drafter names another, or none"
    logger.info("Drafter: %s (%s)%s", choice, choice.reason, change)
    taps = _check_drafter(checkpoint, settings.speculative) if checkpoint else ()
    width = checkpoint.config.stack.hidden_size if checkpoint and checkpoint.config.projects else 0
    return models if models.learn else replace(models, taps=taps, projected_width=width)


def _check_drafter(
    checkpoint: DrafterCheckpoint, speculative: SpeculativeConfig | None
) -> tuple[int, ...]:
    """Returns its taps."""
    config = checkpoint.config
    if speculative and not speculative.allows(config.lineage):
        remedy = (
            "model out, for the target's own head" if speculative.method == MTP else "method out"
        )
        raise PacelineError(
            f"speculative_config: the method is {speculative.method}, but {speculative.model} is "
            f"of the kind {config.lineage}. Leave the {remedy}"
        )
    for doubt in checkpoint.doubts:
        logger.warning("%s", doubt)
    if config.lineage == "eagle3":  # Whose files number them in several ways.
        logger.info("Its taps are %s (see --drafter-taps)", list(config.taps))
    return config.taps


def _read_template(given: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    inline = "{{" in given or "{%" in given
    name, text = (
        ("chat_template", given) if inline else (given, read_template(Path(given).expanduser()))
    )
    try:
        render_jinja_template([], chat_template=text)
    except TemplateSyntaxError as error:
        raise PacelineError(f"{name}, line {error.lineno}: {error.message}") from None
    if "messages" not in text:
        raise PacelineError(f"{name} is not a chat template: it never reads `messages`")
    return text


def _check_settings(choice: Choice, settings: Settings) -> None:
    for name in () if choice.drafter else (*DRAFTER_OVERRIDES, "drafter_quantization"):
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise PacelineError(f"{name} is set, but there is no draft model for it to change")


def _unpack(ref: str) -> str:
    """Wherever this node has the package installed."""
    name = ref.removeprefix(PACKAGED)
    return ref if name == ref else str(Path(__file__).parents[1] / "data" / name)


def _revised(ref: str, revision: str | None) -> str:
    if revision and local_path(ref):
        raise PacelineError(f"revision is set, but {ref} is on this machine, not on the hub")
    return at_revision(ref, revision)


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
