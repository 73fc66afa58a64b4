"""The shapes of published targets and of their drafters."""

from dataclasses import dataclass
from typing import Any, Literal

from paceline_workers.checkpoints.drafters import BlockConfig
from paceline_workers.checkpoints.drafters.eagle3 import Eagle3Config
from paceline_workers.checkpoints.drafters.heads import Markov
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, Attention, Experts, Layer, Mlp
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.checkpoints.targets.shapes_only import PUBLISHED, shapes_only
from paceline_workers.checkpoints.weights import Shapes

_TOY = {
    "vocab_size": 64,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_TOY_HYBRID = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "intermediate_size": 256,
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
}


@dataclass(frozen=True)
class Pair:
    """A published target, and a drafter. DFlash has blocks of 16, and the shape of z-lab's."""

    name: str
    q4_k_m: bool = False
    toy: bool = False
    head: bool = False
    """Whether the drafter has DSpark's Markov and confidence heads."""
    layers: int | None = None
    """Fewer than the published number, at the same widths."""
    vocab_size: int | None = None
    kind: Literal["DFlash", "EAGLE-3", "MTP"] = "DFlash"

    @property
    def keys(self) -> dict[str, Any]:
        toy = _TOY | (_TOY_HYBRID if self.q4_k_m else {})
        fewer = {"num_hidden_layers": self.layers, "vocab_size": self.vocab_size}
        changes = toy if self.toy else {name: size for name, size in fewer.items() if size}
        return PUBLISHED[self.name] | changes

    @property
    def taps(self) -> tuple[int, ...]:
        layers = self.keys["num_hidden_layers"]
        if self.kind != "DFlash":
            return (layers,) if self.kind == "MTP" else (0, layers // 2, layers)
        few = self.toy or self.layers
        return (1,) if few else tuple(2 + k * (layers - 4) // 4 for k in range(5))

    @property
    def target(self) -> TargetConfig:
        return shapes_only(self.keys).config

    @property
    def drafter(self) -> BlockConfig:
        stack = self.target.stack
        sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
        first = stack.attentions[0]
        plain = first.rope.model_copy(update={"partial_rotary_factor": 1})
        sizes = first.model_dump(include=set(sizes)) if self.toy else sizes
        mlp = stack.layers[0].mlp
        if isinstance(mlp, Experts):
            mlp = Mlp(intermediate_size=3 * stack.hidden_size)
        layer = Layer(mixer=Attention(**sizes, rope=plain, qk_norm=True, causal=False), mlp=mlp)
        head = Markov(markov_rank=16 if self.toy else 256, enable_confidence_head=True)
        return BlockConfig(
            stack=stack.with_plain_layers((layer,) * len(self.taps)),
            taps=self.taps,
            block_size=16,
            first_row=1,
            mask_token_id=1,
            head=head if self.head else None,
        )

    @property
    def eagle3(self) -> Eagle3Config:
        """One of the target's layers, without the norms of its queries and keys."""
        stack = self.target.stack
        mixer = stack.attentions[0].model_copy(update={"qk_norm": False})
        one = stack.model_copy(update={"layers": (Layer(mixer=mixer, mlp=stack.layers[0].mlp),)})
        return Eagle3Config(stack=one, taps=self.taps, target_hidden_size=stack.hidden_size)

    @property
    def drafter_shapes(self) -> Shapes:
        """It borrows the target's embedding and head."""
        shapes = self.drafter.shapes(len(self.taps), *[self.keys["vocab_size"]] * 2)
        return {name: shapes[name] for name in shapes if name not in (EMBEDDING, HEAD, "d2t")}
