"""Cycles of training on the stored replies. Each ends with a candidate, which may be promoted."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from paceline_workers.checkpoints.files import write_atomically
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.errors import PacelineError
from paceline_workers.learning.folder import LearningFolder
from paceline_workers.learning.replies import Stored, list_replies, remove_abandoned
from paceline_workers.training.corpus import Answer, Corpus
from paceline_workers.training.recipe import QUICK
from paceline_workers.training.replay import tokens_per_round
from paceline_workers.training.trainer import Trainer

logger = logging.getLogger(__name__)

RECIPE = replace(QUICK, recency=1)
# A cycle's anchors. It waits for a quarter of all before it, since a short one undoes a long one.
MIN_CYCLE, MAX_CYCLE = 12_000, 120_000
MIN_HELD_OUT, _MAX_HELD_OUT = 4, 48
# To be promoted, a candidate needs so many times the tokens a round. The first model to draft
# must also pay for its pass.
_MARGIN, _FIRST_MODEL_MARGIN = 1.01, 1.1
_REPORT_SECONDS = 2


class Learner:
    """The only writer of the folder's state, so its process must hold the folder's lock."""

    def __init__(
        self,
        folder: LearningFolder,
        target: TargetCheckpoint,
        configured: str,
        load: Callable[[Path | None], DrafterEngine],
    ) -> None:
        """`load` makes an engine of a drafter's file, or else of the `configured` drafter."""
        self._folder, self._target, self._configured, self._load = folder, target, configured, load
        self._corpus, self._state = Corpus(folder.replies), folder.read()
        self.progress = self._state.progress
        self._end_cycle()

    def advance(self) -> bool:
        """Count the new replies, and run a cycle if one is due. Returns whether one was."""
        stored, progress = list_replies(self._corpus), self.progress
        self._count(stored)
        owed = RECIPE.epochs * progress.tokens - progress.anchors
        held_out = [each for each in stored if each.held_out][-_MAX_HELD_OUT:]
        if owed < min(max(MIN_CYCLE, progress.anchors / 4), MAX_CYCLE):
            return False
        training = self._open(each for each in stored if not each.held_out)
        unseen = self._open(held_out)
        if not training or len(unseen) < MIN_HELD_OUT:
            return False

        # Nothing is owed for replies that were evicted before the trainer got to them.
        tokens = _tokens(training.values())
        progress.anchors += max(0, round(owed - RECIPE.epochs * tokens))
        anchors = min(owed, RECIPE.epochs * tokens, MAX_CYCLE, MIN_CYCLE + progress.anchors)
        trainer = self._train(training, anchors / tokens)
        candidate = self._folder.drafter.with_suffix(".candidate")
        trainer.export(candidate, f"Drafter for {Path(self._state.model).name}")
        self._judge(candidate, list(unseen.values()))
        data = save(trainer.student.memory())
        write_atomically(self._folder.student, lambda path: path.write_bytes(data))
        progress.anchors += round(anchors)
        progress.cycles += 1
        self._end_cycle()
        return True

    def _count(self, stored: list[Stored]) -> None:
        state, progress = self._state, self.progress
        new = [each for each in stored if each.written_ns > state.counted_ns]
        if new or progress.replies != len(stored):
            progress.replies = len(stored)
            progress.tokens += _tokens(self._open(e for e in new if not e.held_out).values())
            state.counted_ns = new[-1].written_ns if new else state.counted_ns
            self._folder.write(state)

    def _open(self, stored: Iterable[Stored]) -> dict[str, Answer]:
        """They are mapped, and so outlive their eviction."""
        answers = {}
        for each in stored:
            try:
                answers[each.name] = self._corpus.read(each.name)
            except (FileNotFoundError, SafetensorError):  # Evicted, or cut short by a power cut.
                self._corpus.path(each.name).unlink(missing_ok=True)
        return answers

    def _train(self, answers: dict[str, Answer], epochs: float) -> Trainer:
        progress, recipe = self.progress, replace(RECIPE, epochs=epochs)
        earlier = None
        if self._folder.student.exists():
            try:
                earlier = load_file(self._folder.student)
            except SafetensorError as error:
                logger.warning("Learning afresh: %s is damaged (%s)", self._folder.student, error)
        cpu = torch.device("cpu")
        trainer = Trainer(self._target, answers.__getitem__, [*answers], recipe, cpu, earlier)
        logger.info(
            "Learning, cycle %d: %d steps on %d replies",
            *(progress.cycles + 1, trainer.steps, len(answers)),
        )
        reported_at = 0.0
        while trainer.step < trainer.steps:
            if time.monotonic() - reported_at > _REPORT_SECONDS:
                progress.step, progress.steps = trainer.step, trainer.steps
                self._folder.write(self._state)
                reported_at = time.monotonic()
            trainer.take_step(seed=progress.anchors + trainer.step)
        return trainer

    def _judge(self, candidate: Path, unseen: list[Answer]) -> None:
        threads, progress, current = torch.get_num_threads(), self.progress, self._current()
        serving = tokens_per_round(current, unseen)
        progress.candidate = found = tokens_per_round(self._load(candidate), unseen)
        torch.set_num_threads(threads)  # An engine leaves torch only one.
        if promoted := found >= serving * (_MARGIN if current.proposer else _FIRST_MODEL_MARGIN):
            candidate.replace(self._folder.drafter)
            self._state.beats = self._configured
            progress.promotions += 1
        else:
            candidate.unlink()
        progress.serving = found if promoted else serving
        logger.info(
            "Learning, cycle %d: %.2f tokens a round on %d held-out replies, against %.2f. %s",
            *(progress.cycles + 1, found, len(unseen), serving),
            "Promoted" if promoted else "Not promoted",
        )

    def _current(self) -> DrafterEngine:
        if self._state.beats == self._configured:
            try:
                return self._load(self._folder.drafter)
            except PacelineError as error:
                logger.warning("The learned drafter is unusable, and will be replaced: %s", error)
        return self._load(None)

    def _end_cycle(self) -> None:
        self.progress.step = self.progress.steps = 0
        self._folder.write(self._state)
        remove_abandoned(self._folder.path)


def _tokens(answers: Iterable[Answer]) -> int:
    return sum(len(answer.output) for answer in answers)
