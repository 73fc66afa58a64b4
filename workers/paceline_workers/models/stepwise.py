"""Draft models that guess one token a pass."""

from typing import Protocol

from torch import Tensor

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend


class StepwiseModel(Protocol):
    """It keeps its own paged cache, which `forward` writes as the layout says.

    A row is a token and a state. If the model reads features, row `p` pairs the token at `p + 1`
    with the projected feature at `p`, and a draft's row has its parent's result in place of that.
    Otherwise row `p` is the token at `p`, and `forward` is given no states.
    """

    backend: Backend
    positions: int
    pages: int
    vocab_size: int
    """The target's."""
    token_ids: Tensor | None
    """With a reduced vocabulary, the target's id for each column of the logits: int32."""
    feature_width: int
    """Of the target's features for each position. 0 if it reads tokens alone."""
    state_width: int

    def project(self, features: Tensor) -> Tensor:
        """[rows, feature_width] to states, [rows, state_width]."""

    def forward(self, tokens: Tensor, states: Tensor, layout: Layout) -> Tensor:
        """The state that each row hands to its children. It may overwrite `states`."""

    def logits(self, states: Tensor) -> Tensor:
        """Of the token after each row, from what `forward` gave."""
