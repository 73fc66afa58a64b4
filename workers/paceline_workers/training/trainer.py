"""Distillation: the loss, the schedule, and checkpoints to resume from."""

import math
import time
from collections.abc import Iterator, Sequence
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
from paceline_workers.requests import Request
from paceline_workers.training.corpus import Answer, Corpus
from paceline_workers.training.muon import Muon
from paceline_workers.training.recipe import Recipe, digest, drafter_config
from paceline_workers.training.student import Student

HELD_OUT_EVERY = 41  # A prime, so that it never keeps step with the sets taking turns.
_SAVE_EVERY_SECONDS = 60


class Trainer:
    """Each step's batch follows from its number, so a resumed run ends as an unbroken one would."""

    def __init__(
        self,
        target: TargetCheckpoint,
        corpus: Corpus,
        requests: Sequence[Request],
        recipe: Recipe,
        device: torch.device,
    ) -> None:
        self._corpus, self._recipe, self._device = corpus, recipe, device
        outputs = {request.id: corpus.output(request) for request in requests}
        usable = [request for request in requests if len(outputs[request.id]) > 1]
        if not usable:
            raise PacelineError("no answer is longer than one token, so there is nothing to learn")
        self.held_out = usable[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
        self._training = [r for index, r in enumerate(usable, start=1) if index % HELD_OUT_EVERY]
        answers = [outputs[request.id] for request in self._training]
        self._lengths = torch.tensor([len(answer) for answer in answers]).float()
        per_step = recipe.answers_per_step * recipe.anchors_per_answer
        self.steps = math.ceil(recipe.epochs * int(self._lengths.sum()) / per_step)
        self.step = 0

        counts = torch.cat(answers).bincount(minlength=target.config.vocab_size)
        ranked = counts.argsort(descending=True, stable=True)
        sample = torch.cat([corpus.read(request).features[1:] for request in self._training[:32]])
        torch.manual_seed(0)
        self.student = Student(
            drafter_config(target.config, recipe, mask_token_id=int(ranked[-1])),
            target,
            token_ids=ranked[: recipe.draft_vocab_size].sort().values,
            feature_scale=sample.float().square().mean(0).clamp(min=1e-8).rsqrt(),
        ).to(device)
        matrices = self.student.matrices()
        others = [p for p in self.student.parameters() if all(p is not m for m in matrices)]
        self._muon = Muon(matrices)
        self._adam = torch.optim.AdamW(others, betas=(0.9, 0.98), eps=1e-10, weight_decay=0.01)

        self._checkpoint = corpus.folder / f"{digest(recipe, list(outputs))}.pt"
        if self._checkpoint.exists():
            saved = torch.load(self._checkpoint, map_location=device, weights_only=True)
            self.step = saved["step"]
            self.student.load_state_dict(saved["student"])
            self._muon.load_state_dict(saved["muon"])
            self._adam.load_state_dict(saved["adam"])

    def train(self) -> Iterator[float]:
        """Take the remaining steps, yielding each one's loss."""
        saved_at = time.monotonic()
        while self.step < self.steps:
            loss = self._take_step()
            if self.step == self.steps or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                self.save()
                saved_at = time.monotonic()
            yield loss

    def save(self) -> None:
        state = {
            "step": self.step,
            "student": self.student.state_dict(),
            "muon": self._muon.state_dict(),
            "adam": self._adam.state_dict(),
        }
        write_atomically(self._checkpoint, lambda path: torch.save(state, path))

    @torch.no_grad()
    def agreement(self) -> list[float]:
        """On held-out answers, how often each draft is the target's likeliest token.

        Each draft is given the true tokens before it, and both choose from the draft vocabulary.
        """
        generator = torch.Generator().manual_seed(0)
        hits = [self._loss(self._corpus.read(request), generator)[1] for request in self.held_out]
        return torch.cat(hits).nanmean(0).tolist() if hits else []

    def export(self, path: Path, name: str) -> None:
        checkpoint = BlockCheckpoint(
            self.student.config, Weights(path, held(self.student.export()))
        )
        # The Markov table has a row for every token, and would be half of the file in Q8_0.
        write_gguf(path, checkpoint, name, "q8_0", {MARKOV_IN: GGMLQuantizationType.Q4_0})

    def _take_step(self) -> float:
        recipe, generator = self._recipe, torch.Generator().manual_seed(self.step)
        count = min(recipe.answers_per_step, len(self._training))
        total = 0.0
        self.student.zero_grad()
        for index in self._lengths.multinomial(count, generator=generator).tolist():
            loss = self._loss(self._corpus.read(self._training[index]), generator)[0] / count
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)

        self.step += 1
        warm_up, cool_down = (
            self.step / (0.02 * self.steps),
            (1 - (self.step - 1) / self.steps) / 0.7,
        )
        rate = recipe.learning_rate * min(1, warm_up, cool_down)
        self._muon.step(rate)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        return total

    def _loss(self, answer: Answer, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The loss on some blocks of one answer, and their drafts' hits (NaN past its end)."""
        student, recipe = self.student, self._recipe
        tokens, features = answer.tokens.to(self._device), answer.features.to(self._device)
        drawn = torch.randperm(len(features) - answer.prompt_length, generator=generator)
        anchors = (answer.prompt_length + drawn[: recipe.anchors_per_answer]).to(self._device)
        positions = anchors[:, None] + torch.arange(recipe.block_size, device=self._device)
        inside = positions < len(features)
        positions = positions.clamp(max=len(features) - 1)

        logits, confidence, base_logits = student(features, anchors, tokens[positions])
        log_chances = logits.log_softmax(-1)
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
            losses = losses.lerp(-(teacher[inverse] * base_logits.log_softmax(-1)).sum(-1), share)
        if confidence is not None:
            losses = losses + functional.binary_cross_entropy_with_logits(
                confidence, hits * known[inverse], reduction="none"
            )
        return (losses * weights).sum() / weights.sum(), hits.where(inside, torch.nan)
