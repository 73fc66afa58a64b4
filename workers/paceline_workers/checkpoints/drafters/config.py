"""The descriptions that every drafter format resolves to."""

from dataclasses import dataclass, replace
from typing import ClassVar, Generic, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from typing_extensions import TypeVar

from paceline_workers.checkpoints.description import Description
from paceline_workers.checkpoints.drafters.heads import Domino, Head, Markov, Selector
from paceline_workers.checkpoints.overrides import MAX_BLOCK_SIZE
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, Stack
from paceline_workers.checkpoints.weights import Shapes, Weights

_PROJECTION = "fc.", "fc_norm.", "input_norm.", "aux_hidden_norms."
STEPWISE_ROWS = 64
"""The most nodes of a tree that a stepwise drafter runs for one request in a pass."""


class Convolution(Description):
    """DFlash2's mixing of a block's neighbouring rows, before and after each sublayer."""

    conv_kernel_size: PositiveInt
    conv_group_size: PositiveInt


class DrafterConfig(Description):
    """What every kind of drafter has."""

    borrows: ClassVar[bool] = True
    """Whether it uses the target's embedding and head where it has none of its own."""
    projects: ClassVar[bool] = False
    """Whether it starts with a projection of each position's taps, which a target can apply."""

    stack: Stack
    taps: tuple[NonNegativeInt, ...] = ()
    """Tap `t` is the target's residual stream entering layer `t`. Empty if not stated."""
    num_target_layers: PositiveInt | None = None
    vocab_size: PositiveInt | None = None
    """The target's."""

    @property
    def lineage(self) -> str:
        raise NotImplementedError

    @property
    def scratch_rows(self) -> int:
        """The most that drafting puts in the cache after a request's context."""
        return STEPWISE_ROWS

    @property
    def state_slots(self) -> int:
        """With recurrent layers, the most requests that it drafts for. Each takes megabytes."""
        return 16 if len(self.stack.attentions) < len(self.stack.layers) else 0


class BlockConfig(DrafterConfig):
    projects = True

    block_size: int = Field(ge=2, le=MAX_BLOCK_SIZE)
    first_row: Literal[0, 1]
    """The block row that drafts the token after the anchor. Fixed by training."""
    mask_token_id: NonNegativeInt
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: NonNegativeFloat = 0.0
    tap_norms: bool = False
    """Whether each tap has a norm of its own, as in Laguna."""
    context_norm: bool = False
    """Whether the context goes through each layer's input norm, as in Laguna."""
    convolution: Convolution | None = None
    head: Head | None = None

    @property
    def scratch_rows(self) -> int:
        return self.block_size

    @property
    def num_drafts(self) -> int:
        return self.block_size - self.first_row

    @property
    def lineage(self) -> str:
        names: dict[type, str] = {Markov: "dspark", Domino: "domino", Selector: "dflash2"}
        return names.get(type(self.head), "dflash")

    def shapes(self, taps: int, vocab_size: int, drafted: int) -> Shapes:
        """`drafted` is the size of the vocabulary that it drafts from."""
        width = self.stack.hidden_size
        shapes = self.stack.shapes() | {
            "fc.weight": (width, taps * width),
            "hidden_norm.weight": (width,),
            EMBEDDING: (vocab_size, width),
            HEAD: (drafted, width),
            "d2t": (drafted,),
        }
        if self.tap_norms:
            shapes["aux_hidden_norms.weight"] = (taps, width)
        if self.convolution:
            size, groups = (
                self.convolution.conv_kernel_size,
                width // self.convolution.conv_group_size,
            )
            for index in range(len(self.stack.layers)):
                for at in (f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"):
                    shapes[f"{at}.base_kernel"] = (2, size, width)
                    shapes[f"{at}.kernel_projection.weight"] = (2 * size * groups, width)
        return shapes | (self.head.shapes(width, vocab_size, drafted) if self.head else {})


Config = TypeVar("Config", bound=DrafterConfig, default=DrafterConfig, covariant=True)


@dataclass(frozen=True)
class DrafterCheckpoint(Generic[Config]):
    config: Config
    weights: Weights
    """`d2t`, if it is there, holds the target's id of each token in a reduced vocabulary."""
    format: str = "Paceline"
    window_stated: bool = True
    """False if the file comes from Lucebox's converter, which drops any window."""

    @property
    def doubts(self) -> list[str]:
        window = self.config.stack.attentions[0].sliding_window or "none"
        doubt = (
            f"Lucebox's converter writes no window, so this drafter runs with {window}. "
            "If it was trained with another, give that with --drafter-window"
        )
        return [] if self.window_stated else [doubt]

    @property
    def num_taps(self) -> int:
        from_fc = self.weights.size("fc.weight", -1) // self.config.stack.hidden_size
        return len(self.config.taps) or max(from_fc, 1)

    def cut_after_projection(self) -> tuple[Self, Self]:
        """With only the tensors of its input projection, and with only the others."""
        weights, stored = self.weights, self.weights.stored
        first = {name: each for name, each in stored.items() if name.startswith(_PROJECTION)}
        rest = {name: each for name, each in stored.items() if name not in first}
        return (
            replace(self, weights=replace(weights, stored=first)),
            replace(self, weights=replace(weights, stored=rest)),
        )


BlockCheckpoint = DrafterCheckpoint[BlockConfig]
