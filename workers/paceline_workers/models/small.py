"""An ordinary model as a drafter: it reads the target's token ids, and no features."""

import torch
from torch import Tensor

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafters import DrafterCheckpoint
from paceline_workers.checkpoints.drafters.small import SmallModelConfig
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.models.target import TargetModel

_STAND_IN = 0  # Read in place of a token that the model lacks.


class SmallModel:
    feature_width = 0

    def __init__(
        self,
        checkpoint: DrafterCheckpoint[SmallModelConfig],
        backend: Backend,
        positions: int,
        pages: int,
    ) -> None:
        config = checkpoint.config
        self.backend, self.pages, self.state_width = backend, pages, config.stack.hidden_size
        self.positions = min(positions, config.stack.max_position_embeddings)
        self.vocab_size = config.vocab_size or config.own.vocab_size

        every = torch.arange(self.vocab_size, dtype=torch.int32)
        known = every < config.shared
        known[[at for at in config.differing if at < config.shared]] = False
        self._own_ids = every.where(known, _STAND_IN).to(backend.device)
        drafted = None if known.sum() == config.own.vocab_size else every[known]
        self.token_ids = None if drafted is None else drafted.to(backend.device)

        own = TargetCheckpoint(config.own, checkpoint.weights)
        self._model = TargetModel(
            own, backend, self.positions, pages, (), config.state_slots, None, drafted, rings=False
        )

    def project(self, features: Tensor) -> Tensor:
        return features

    def forward(self, tokens: Tensor, states: Tensor, layout: Layout) -> Tensor:
        return self._model.forward(self._own_ids.index_select(0, tokens), layout)[0]

    def logits(self, states: Tensor) -> Tensor:
        return self._model.logits(states)
