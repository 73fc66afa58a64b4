"""Distillation: the loss, the schedule, and checkpoints to resume from."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from gguf import GGMLQuantizationType
from torch import Tensor
from torch.nn import functional

from paceline_workers.checkpoints.drafters import BlockCheckpoint
from paceline_workers.checkpoints.drafters.heads import MARKOV_IN
from paceline_workers.checkpoints.drafters.writer import write_gguf
from paceline_workers.checkpoints.files import write_atomically
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.checkpoints.weights import Weights, held
from paceline_workers.errors import PacelineError
from paceline_workers.training.corpus import Answer
from paceline_workers.training.muon import Muon
from paceline_workers.training.recipe import Recipe, drafter_config
from paceline_workers.training.student import Student

_SAVE_EVERY_SECONDS = 60
# Matmuls run in bfloat16 on a CPU that has it. Others would emulate it a hundred times slower.
_fast_matmuls = partial(torch.autocast, "cpu", enabled=torch.cpu._is_avx512_bf16_supported())


class Trainer:
    """Each step's batch follows from its number, so a resumed run ends as an unbroken one would."""

    def __init__(
        self,
        target: TargetCheckpoint,
        read: Callable[[str], Answer],
        names: Sequence[str],
        recipe: Recipe,
        device: torch.device,
        earlier: Mapping[str, Tensor] | None = None,
    ) -> None:
        """It trains on the named answers, starting from an `earlier` student's `memory`."""
        self._read, self._recipe, self._device = read, recipe, device
        outputs = {name: own.clone() for name in names if len(own := read(name).output) > 1}
        if not outputs:
            raise PacelineError("no answer is longer than one token, so there is nothing to learn")
        self._names = list(outputs)
        lengths = torch.tensor([len(output) for output in outputs.values()]).float()
        self._shares = lengths * torch.arange(1, len(lengths) + 1) ** recipe.recency
        per_step = recipe.answers_per_step * recipe.anchors_per_answer
        self.steps = math.ceil(recipe.epochs * int(lengths.sum()) / per_step)
        self.step = 0

        counts = torch.cat([*outputs.values()]).bincount(minlength=target.config.vocab_size)
        ranked = counts.argsort(descending=True, stable=True)
        sample = [read(name) for name in self._names[:16]]
        features = torch.cat([each.features[1:] for each in sample])
        torch.manual_seed(0)
        self.student = Student(
            drafter_config(target.config, recipe, mask_token_id=int(ranked[-1])),
            target,
            token_ids=ranked[: recipe.draft_vocab_size].sort().values,
            feature_scale=features.float().square().mean(0).clamp(min=1e-8).rsqrt(),
        )
        if earlier:
            self.student.recall(earlier)
        else:
            self.student.attend_nearby(torch.cat([each.output for each in sample]), features)
        matrices = self.student.to(device).matrices()
        others = [p for p in self.student.parameters() if all(p is not m for m in matrices)]
        self._muon = Muon(matrices, recipe.muon_rows)
        self._adam = torch.optim.AdamW(others, betas=(0.9, 0.98), eps=1e-10, weight_decay=0.01)

    def resume(self, checkpoint: Path) -> None:
        if checkpoint.exists():
            saved = torch.load(checkpoint, map_location=self._device, weights_only=True)
            self.step = saved["step"]
            self.student.load_state_dict(saved["student"])
            self._muon.load_state_dict(saved["muon"])
            self._adam.load_state_dict(saved["adam"])

    def train(self, checkpoint: Path, deadline: float = math.inf) -> Iterator[float]:
        """Take the remaining steps, yielding each one's loss. It saves now and then.

        The schedule shrinks to what its pace allows, so that it has cooled down by the deadline.
        """
        saved_at = began = time.monotonic()
        first, planned = self.step, self.steps
        while self.step < self.steps:
            loss = self.take_step(seed=self.step)
            now = time.monotonic()
            affordable = max(0, deadline - now) * (self.step - first) / (now - began)
            self.steps = int(min(planned, self.step + affordable))
            if self.step == self.steps or now - saved_at > _SAVE_EVERY_SECONDS:
                self.save(checkpoint)
                saved_at = time.monotonic()
            yield loss

    def save(self, checkpoint: Path) -> None:
        state = {
            "step": self.step,
            "student": self.student.state_dict(),
            "muon": self._muon.state_dict(),
            "adam": self._adam.state_dict(),
        }
        write_atomically(checkpoint, lambda path: torch.save(state, path))

    @torch.no_grad()
    def agreement(self, held_out: Iterable[Answer]) -> list[float]:
        """On these answers, how often each draft is the target's likeliest token.

        Each draft is given the true tokens before it, and both choose from the draft vocabulary.
        """
        generator = torch.Generator().manual_seed(0)
        hits = [self._loss(each, generator)[1] for each in held_out if len(each.output) > 1]
        return torch.cat(hits).nanmean(0).tolist() if hits else []

    def export(self, path: Path, name: str) -> None:
        checkpoint = BlockCheckpoint(
            self.student.config, Weights(path, held(self.student.export()))
        )
        # The Markov table has a row for every token, and would be half of the file in Q8_0.
        write_gguf(path, checkpoint, name, "q8_0", {MARKOV_IN: GGMLQuantizationType.Q4_0})

    def take_step(self, seed: int) -> float:
        recipe, generator = self._recipe, torch.Generator().manual_seed(seed)
        count = min(recipe.answers_per_step, len(self._names))
        total = 0.0
        self.student.zero_grad()
        for index in self._shares.multinomial(count, generator=generator).tolist():
            loss = self._loss(self._read(self._names[index]), generator)[0] / count
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)

        self.step += 1
        warm_up, cool_down = (
            self.step / (0.02 * self.steps),
            (1 - (self.step - 1) / self.steps) / 0.7,
        )
        rate = recipe.learning_rate * min(1, warm_up, cool_down)
        with _fast_matmuls():
            self._muon.step(rate)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        return total

    def _loss(self, answer: Answer, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The loss on some blocks of one answer, and their drafts' hits (NaN past its end)."""
        student, recipe = self.student, self._recipe
        tokens = answer.tokens[answer.first :].to(self._device)
        features, start = answer.features.to(self._device), answer.prompt_length - answer.first
        drawn = torch.randperm(len(features) - start, generator=generator)
        anchors = (start + drawn[: recipe.anchors_per_answer]).to(self._device)
        positions = anchors[:, None] + torch.arange(recipe.block_size, device=self._device)
        inside = positions < len(features)
        positions = positions.clamp(max=len(features) - 1)

        with _fast_matmuls():
            logits, confidence, base_logits = student(features, anchors, tokens[positions])
        log_chances = logits.float().log_softmax(-1)
        with torch.no_grad():
            needed, inverse = positions.unique(return_inverse=True)
            teacher = student.teacher_logits(features[needed]).softmax(-1)
            hits = (teacher.max(-1).indices[inverse] == logits.max(-1).indices).float()
            # Half the target's distribution, which teaches more per token, and half the token that
            # it then chose, which is what a draft must match.
            chosen = student.columns[tokens[needed + 1]]
            known = chosen < teacher.shape[1]
            teacher[known] *= 0.5
            teacher[known, chosen[known]] += 0.5
            # A draft matters only as far as those before it are accepted.
            own = log_chances.gather(-1, (chosen * known)[inverse, None]).squeeze(-1).exp()
            passes = 0.4 + 0.6 * own * known[inverse]
            weights = passes.cumprod(1) / passes * inside

        losses = -(teacher[inverse] * log_chances).sum(-1)
        # Domino's schedule: the backbone's own loss gives way to the corrected one by half time.
        if base_logits is not None and (share := 1 - 2 * self.step / self.steps) > 0:
            base = base_logits.float().log_softmax(-1)
            losses = losses.lerp(-(teacher[inverse] * base).sum(-1), share)
        if confidence is not None:
            losses = losses + functional.binary_cross_entropy_with_logits(
                confidence.float(), hits * known[inverse], reduction="none"
            )
        return (losses * weights).sum() / weights.sum(), hits.where(inside, torch.nan)
