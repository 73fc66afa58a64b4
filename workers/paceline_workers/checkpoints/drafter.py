"""The one description that every drafter format resolves to, and its fit with a target."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from paceline_workers.checkpoints.stack import Description, Stack
from paceline_workers.checkpoints.target import TargetConfig
from paceline_workers.checkpoints.weights import Shapes, Weights
from paceline_workers.errors import PacelineError

MARKOV_IN = "markov_head.markov_w1.weight"
MARKOV_OUT = "markov_head.markov_w2.weight"
CONFIDENCE = "confidence_head.proj"


class LayerMask(Description):
    causal: bool = False
    window: PositiveInt | None = None


class DrafterConfig(Description):
    stack: Stack
    masks: tuple[LayerMask, ...]
    taps: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """Tap `t` is the target's residual stream entering layer `t`."""
    block_size: int = Field(ge=2)
    first_row: Literal[0, 1]
    """The block row that drafts the token after the anchor. Fixed by training."""
    mask_token_id: NonNegativeInt
    num_target_layers: PositiveInt | None = None
    vocab_size: PositiveInt | None = None
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: NonNegativeFloat = 0.0
    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = True

    @property
    def num_drafts(self) -> int:
        return self.block_size - self.first_row


@dataclass(frozen=True)
class DrafterCheckpoint:
    config: DrafterConfig
    weights: Weights

    def check(self, target: TargetConfig) -> None:
        """A misread drafter leaves the text right and only loses speed, so be strict here."""
        if fault := self._misfit(target):
            raise PacelineError(
                f"{self.weights.source} was not made for {target.folder}: {fault}. "
                "Use a drafter trained for this model, or the lookup drafter"
            )
        if len(self.config.masks) != self.config.stack.num_hidden_layers:
            raise PacelineError(
                f"{self.weights.source} lists {len(self.config.masks)} layer types "
                f"for {self.config.stack.num_hidden_layers} layers"
            )
        self._check_heads()
        optional = ["embed_tokens.weight", "lm_head.weight", "d2t", f"{CONFIDENCE}.bias"]
        self.weights.check(self._shapes(target.vocab_size), optional)

    def _check_heads(self) -> None:
        config, source = self.config, self.weights.source
        for key, name in (
            ("markov_rank", MARKOV_IN),
            ("enable_confidence_head", f"{CONFIDENCE}.weight"),
        ):
            value = getattr(config, key)
            if bool(value) != (name in self.weights):
                verb = "lacks" if value else "has"
                raise PacelineError(
                    f"{source} {verb} the tensor {self.weights.spell(name)}, but {key} is {value}"
                )

    def _misfit(self, target: TargetConfig) -> str | None:
        config, width = self.config, self.config.stack.hidden_size
        layers, vocab = target.stack.num_hidden_layers, target.vocab_size
        if width != target.stack.hidden_size:
            return f"its width is {width} and the target's {target.stack.hidden_size}"
        if max(config.taps) > layers:
            return f"it taps layer {max(config.taps) - 1} and the target has {layers} layers"
        if config.num_target_layers not in (None, layers):
            return f"num_target_layers is {config.num_target_layers} and the target has {layers}"
        if config.vocab_size not in (None, vocab):
            return f"its vocabulary has {config.vocab_size} tokens and the target's {vocab}"
        if config.mask_token_id >= vocab:
            return f"its mask id is {config.mask_token_id} and the target has {vocab} tokens"
        return None

    def _shapes(self, vocab_size: int) -> Shapes:
        config, width = self.config, self.config.stack.hidden_size
        drafted = self.weights.stored["d2t"].shape[-1] if "d2t" in self.weights else vocab_size
        rank = config.markov_rank
        shapes = config.stack.shapes() | {
            "fc.weight": (width, len(config.taps) * width),
            "hidden_norm.weight": (width,),
            "embed_tokens.weight": (vocab_size, width),
            "lm_head.weight": (drafted, width),
            "d2t": (drafted,),
        }
        projections = {}
        if rank:
            shapes |= {MARKOV_IN: (vocab_size, rank), MARKOV_OUT: (drafted, rank)}
            if config.markov_head_type == "gated":
                projections["markov_head.gate_proj"] = (rank, width + rank)
            if config.markov_head_type == "rnn":
                projections["markov_head.joint_proj"] = (3 * rank, width + 2 * rank)
            if config.enable_confidence_head:
                projections[CONFIDENCE] = (1, width + rank * config.confidence_head_with_markov)
        for name, shape in projections.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes
